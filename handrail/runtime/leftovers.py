"""Tidying up after a driver, whether it has finished or was killed."""

import json
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from handrail.errors import InputError
from handrail.process import end_marked
from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.keeping import keep_receipt, keep_unsaved
from handrail.runtime.repo.repository import Repository
from handrail.runtime.repo.trees import Trees
from handrail.runtime.repo.workspace import ORIGIN
from handrail.state import Audit, Finished, Landing, Receipt, read_arrival
from handrail.store import Driver, Store
from handrail.store.locks import locking

_NOTE = ".driver"
_NOTED = {"kind", "lease_id", "task_id", "role", "change", "base", "head", "refusal", "culprit"}


class Tidied(NamedTuple):
    """What became of a killed driver that had no database."""

    run_id: str
    repo: str | None
    fault: str | None

    def __str__(self) -> str:
        where = f"refs/handrail/{self.run_id}/ in {self.repo}"
        kept = f"; any edits that did not land are under {where}" if self.repo else ""
        return self.fault or f"Removed what was left of the killed run {self.run_id}{kept}."


def tidy_after_the_dead(store: Store, run_id: str, but: Driver | None = None) -> list[str]:
    """Hold the run's lock: that is how the others are known to be dead. Gives what went wrong."""
    faults = []
    for driver in store.drivers.of(run_id):
        if driver != but and not driver.is_elsewhere:
            end_marked(driver.mark)
            faults.append(tidy(store, driver, is_dead=True))
    return [fault for fault in faults if fault]


def tidy(store: Store, driver: Driver, *, is_dead: bool, has_closed: bool = False) -> str | None:
    """Remove its clones once their edits are under refs. Otherwise they stay, and this says why.

    A driver that `has_closed` its run has put what turns handed in under refs already.
    """
    noted = [] if has_closed or store.address else _lines_of(driver.home.with_suffix(_NOTE))[1:]
    if not (fault := _keep_and_remove(driver, _unlanded(noted), is_dead=is_dead)):
        store.drivers.remove(driver)
    return fault


@contextmanager
def leaving_a_note(store: Store, driver: Driver, repo: Path | None) -> Iterator[None]:
    """For a driver with no database, write beside its home what is needed to tidy up after it.

    The note's lock shows that the driver is alive. Its first line says whose it is. The others hold
    the edits that turns have handed in, which a kill would otherwise take along with the memory.
    """
    note = driver.home.with_suffix(_NOTE)

    def add(line: object) -> None:
        with note.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(line)}\n")

    def add_record(finished: Finished) -> None:
        if not isinstance(finished, Receipt):
            add(finished.model_dump(mode="json", include=_NOTED))
        elif finished.change and finished.change.files and not finished.check:
            add(finished.model_dump(mode="json", include=_NOTED) | {"returned": {"kind": "done"}})

    with ExitStack() as held:
        with suppress(OSError):  # a run that makes no clone needs no temporary folder
            held.enter_context(locking(note, seconds=-1, keep=driver.home.exists))
            add([driver.run_id, repo and str(repo)])
            store.on_record[driver.run_id] = add_record
            held.callback(store.on_record.pop, driver.run_id)
        yield


def tidy_by_notes(repo: Path | None = None) -> list[Tidied]:
    """Tidy up after this user's dead drivers that had no database, in one repository or in all."""
    tidied = []
    for note in Path(tempfile.gettempdir()).resolve().glob(f"handrail-*{_NOTE}"):
        with suppress(OSError, ValueError):
            tidied += _tidy_by_note(note, repo)
    return tidied


def discard(driver: Driver) -> None:
    # Renamed first, or what a kill left half removed would be searched for edits to keep.
    discarded = driver.home.with_name(f"{driver.home.name}.discarded")
    with suppress(OSError):
        driver.home.rename(discarded)
    remove_tree(discarded)
    remove_tree(driver.home)  # a full disk can refuse the new name


def remove_tree(root: Path) -> None:
    # Go's module cache, for one, is made of folders that cannot be written to.
    for folder, _, _ in os.walk(root):
        with suppress(OSError):
            Path(folder).chmod(stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)


def _tidy_by_note(note: Path, only: Path | None) -> list[Tidied]:
    found = note.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISREG(found.st_mode):
        return []
    is_needed = True
    with locking(note, seconds=0, keep=lambda: is_needed) as is_dead:
        if not (is_dead and (lines := _lines_of(note))):
            is_needed = False
            return []
        run_id, repo = json.loads(lines[0])
        mark = note.stem.removeprefix("handrail-")
        driver = Driver(mark, run_id, 0, socket.gethostname(), "", str(note.parent), "")
        if driver.is_elsewhere or (only and repo != str(only)):
            return []
        end_marked(mark)
        fault = _keep_and_remove(driver, _unlanded(lines[1:]), is_dead=True)
        is_needed = bool(fault)
    return [Tidied(run_id, repo, fault)]


def _lines_of(note: Path) -> list[bytes]:
    """What follows the last line break was cut short by a kill."""
    try:
        return note.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []


def _unlanded(lines: list[bytes]) -> list[Receipt]:
    """The noted receipts, but for those whose edits are on the run's branch."""
    receipts: list[Receipt] = []
    landed: dict[str, str] = {}  # by task, in the order of the branch
    for line in lines:
        try:
            noted = read_arrival(json.loads(line))
        except ValueError:  # a full disk cut it short, which also stopped its turn
            continue
        if isinstance(noted, Receipt):
            receipts.append(noted)
        elif isinstance(noted, Landing) and not noted.refusal:
            its_own = [each.lease_id for each in receipts if each.task_id == noted.task_id]
            landed.update((noted.task_id, lease_id) for lease_id in its_own[-1:])
        elif isinstance(noted, Audit):
            while noted.culprit in landed:
                landed.popitem()
    return [each for each in receipts if landed.get(each.task_id) != each.lease_id]


def _keep_and_remove(driver: Driver, receipts: list[Receipt], *, is_dead: bool) -> str | None:
    try:
        _keep_edits(driver, receipts, is_dead=is_dead)
    except (WorkspaceError, InputError, OSError) as error:
        return f"the clones in {driver.home} stay, as their edits could not be kept: {error}"
    discard(driver)
    return None


def _keep_edits(driver: Driver, receipts: list[Receipt], *, is_dead: bool) -> None:
    clones = Clone.found_in(driver.home)
    unsaved = [clone for clone in clones if clone.unsaved_turn()]
    if not (unsaved or (clones and (is_dead or receipts))):
        return
    repository = Repository(
        Path(os.fsdecode((driver.home / ORIGIN).read_bytes())), driver.run_id, driver.mark
    )
    if is_dead:
        repository.remove_stale_locks()
    for clone in unsaved:
        clone.remove_stale_locks()
        keep_unsaved(clone, repository)
    for receipt in receipts:
        keep_receipt(receipt, Trees(driver.home / "trees"), repository)
