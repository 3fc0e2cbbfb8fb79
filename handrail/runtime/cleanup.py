"""Clean up after a driver that has finished or was killed, and remove whole runs.

A driver is the process that drives a run. Its clones are in its home, a temporary folder.
"""

import json
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from handrail.address import lanes_of
from handrail.errors import InputError, StorageError
from handrail.models import PASSED, Audit, Finished, Landing, Receipt, TaskStatus, Work, read_event
from handrail.process import end_marked
from handrail.state import StateView
from handrail.store import Driver, Store, StoredRun
from handrail.store.files import locking
from handrail.store.store import RUN_ID, saved_state
from handrail.workspace.clones import Clone
from handrail.workspace.git import WorkspaceError
from handrail.workspace.repository import Repository
from handrail.workspace.trees import Trees
from handrail.workspace.workspace import ORIGIN, keep_receipt, keep_unsaved, tasks_with_kept_edits

_NOTE_SUFFIX = ".driver"
_LEFT_OUT = (TaskStatus.CANCELLED, TaskStatus.FAILED)
_FIELDS = {
    *("kind", "lease_id", "task_id", "role", "change"),
    *("base", "head", "refusal", "dropped", "is_as_rejected", "culprit"),
}


def clean_up_dead_drivers(store: Store, run_id: str, but: Driver | None = None) -> list[str]:
    """Clean up after the run's drivers on this host, except `but`, and return any errors.

    The caller must hold the run's lock, which proves that the other drivers are dead.
    """
    faults = []
    for driver in store.drivers.of(run_id):
        if driver != but and not driver.is_elsewhere:
            end_marked(driver.mark)
            faults.append(clean_up(store, driver, is_dead=True))
    return [fault for fault in faults if fault]


def clean_up(
    store: Store, driver: Driver, *, is_dead: bool, has_closed: bool = False
) -> str | None:
    """Save a driver's edits under refs and remove its clones, or return why the clones stay.

    `has_closed` says that the driver closed its run, which saved the edits in its receipts.
    """
    note = driver.home.with_suffix(_NOTE_SUFFIX)
    noted = [] if has_closed or store.address else _lines_of(note)[1:]
    if not (fault := _keep_and_remove(driver, _unlanded_in_note(noted), is_dead=is_dead)):
        store.drivers.remove(driver)
    return fault


@contextmanager
def leaving_a_note(store: Store, driver: Driver, repo: Path | None) -> Iterator[None]:
    """Keep a note file from which to clean up if a driver that has no database is killed.

    The lock on the note shows that the driver is alive. The first line names the run and the
    repository. The other lines hold the edits that turns have returned, which are otherwise only in
    memory.
    """
    note = driver.home.with_suffix(_NOTE_SUFFIX)

    def add(line: object) -> None:
        with note.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(line)}\n")

    def add_record(finished: Finished) -> None:
        if not isinstance(finished, Receipt):
            add(finished.model_dump(mode="json", include=_FIELDS))
        elif finished.change and finished.change.files and not finished.check:
            add(finished.model_dump(mode="json", include=_FIELDS) | {"returned": {"kind": "done"}})

    with ExitStack() as held:
        with suppress(OSError):  # a run that makes no clone needs no temporary folder
            held.enter_context(locking(note, seconds=-1, keep=driver.home.exists))
            add([driver.run_id, repo and str(repo)])
            store.on_record[driver.run_id] = add_record
            held.callback(store.on_record.pop, driver.run_id)
        yield


def clean_up_by_notes(repo: Path | None = None) -> list[str]:
    """Clean up after this user's dead drivers that had no database, in `repo` or everywhere.

    Return a message about each.
    """
    messages = []
    for note in Path(tempfile.gettempdir()).resolve().glob(f"handrail-*{_NOTE_SUFFIX}"):
        with suppress(OSError, ValueError):
            messages += _clean_up_by_note(note, repo)
    return messages


def discard(driver: Driver) -> None:
    """Remove the driver's home, and keep none of its edits."""
    # Rename it first, so that a half-removed home is never searched for edits after a kill.
    discarded = driver.home.with_name(f"{driver.home.name}.discarded")
    with suppress(OSError):
        driver.home.rename(discarded)
    remove_tree(discarded)
    remove_tree(driver.home)  # a full disk can refuse the new name


def remove_tree(root: Path) -> None:
    """Remove a folder with all that is in it, even if some folders are read-only."""
    # Go's module cache, for one, is made of folders that cannot be written to.
    for folder, _, _ in os.walk(root):
        with suppress(OSError):
            Path(folder).chmod(stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)


def _clean_up_by_note(note: Path, only: Path | None) -> list[str]:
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
        fault = _keep_and_remove(driver, _unlanded_in_note(lines[1:]), is_dead=True)
        is_needed = bool(fault)
    kept = f"; any edits that did not land are under refs/handrail/{run_id}/ in {repo}"
    return [fault or f"Removed what was left of the killed run {run_id}{kept if repo else ''}."]


def _lines_of(note: Path) -> list[bytes]:
    """Return the note's complete lines. A kill may have cut the last line short."""
    try:
        return note.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []


def _unlanded_in_note(lines: list[bytes]) -> list[Receipt]:
    """Return the receipts in a note whose edits are not on the run's branch."""
    receipts: list[Receipt] = []
    landed: dict[str, str] = {}  # by task, in the order of the branch
    for line in lines:
        try:
            noted = read_event(json.loads(line))
        except ValueError:  # a full disk cut the line short, and also stopped its turn
            continue
        if isinstance(noted, Receipt):
            receipts.append(noted)
        elif isinstance(noted, Landing) and not (noted.refusal or noted.needs_approval):
            lease_ids = [each.lease_id for each in receipts if each.task_id == noted.task_id]
            landed.update((noted.task_id, lease_id) for lease_id in lease_ids[-1:])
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
    origin = Path(os.fsdecode((driver.home / ORIGIN).read_bytes()))
    repository = Repository(origin, driver.run_id, driver.mark)
    if is_dead:
        repository.remove_stale_locks()
    for clone in unsaved:
        clone.remove_stale_locks()
        keep_unsaved(clone, repository)
    for receipt in receipts:
        keep_receipt(receipt, Trees(driver.home / "trees"), repository)


def remove_runs(
    store: Store, runs: Sequence[StoredRun], *, force: bool
) -> Iterator[tuple[StoredRun, str | None]]:
    """Remove each run that is safe to remove. Yield each run with None, or with why it stays.

    `force` also removes a run that holds the only copy of some work, or that a fork needs. A run
    that is being driven always stays.
    """
    wanted = {run.run_id for run in runs}
    parents: dict[str, str] = {}  # the parent of each fork that stays
    # Newest first, so that a fork is removed or kept before its parent is.
    for run in takewhile(lambda _: wanted, store.runs()):
        refusal = None
        if is_wanted := run.run_id in wanted:
            wanted.remove(run.run_id)
            try:
                forks = [fork for fork, parent in parents.items() if parent == run.run_id]
                _remove(store, run, forks, force=force)
            except InputError as error:
                refusal = str(error)
            yield run, refusal
        if (refusal or not is_wanted) and (parent := _parent_of(store, run.run_id)):
            parents[run.run_id] = parent


def _remove(store: Store, run: StoredRun, forks: list[str], *, force: bool) -> None:
    with store.drivers.lock(run.run_id):
        try:
            has_repo = run.repo and Path(run.repo, ".git").exists()
            repository = Repository(Path(run.repo or ""), run.run_id) if has_repo else None
            if not force and (why := next(_reasons_to_keep(store, run, forks, repository), None)):
                raise InputError(f"run {run.run_id!r} stays, as {why}; --force removes it anyway")
            for driver in store.drivers.of(run.run_id):
                if not driver.is_elsewhere:
                    end_marked(driver.mark)
                    discard(driver)
                store.drivers.remove(driver)
            if repository:
                repository.drop_kept(repository.kept())
                if start := _start_of(store, run.run_id):
                    repository.drop_branch_if_at(start)
        except (WorkspaceError, OSError) as error:
            raise InputError(f"cannot remove the refs of {run.run_id!r}: {error}") from None
        if store.address and RUN_ID.fullmatch(run.run_id):
            shutil.rmtree(lanes_of(store.address, run.run_id), ignore_errors=True)
        store.remove_run(run.run_id)


def _reasons_to_keep(
    store: Store, run: StoredRun, forks: list[str], repository: Repository | None
) -> Iterator[str]:
    for fork in forks:
        yield f"its fork {fork!r} reads its earlier steps from it"
    if run.done_at:  # the other edits that did not land are attempts that accepted work replaced
        if repository and (tasks := tasks_with_kept_edits(repository)):
            with suppress(StorageError):
                view = saved_state(store, run.run_id)
                for name in filter(view.state["tasks"].__contains__, tasks):
                    if view.status(name) in _LEFT_OUT:
                        yield f"its task {name!r} was left out, and has edits that did not land"
        return
    yield from clean_up_dead_drivers(store, run.run_id)
    for driver in store.drivers.of(run.run_id) if run.repo else ():
        yield f"the clones of {driver} may hold edits, and cannot be reached from here"
    with suppress(StorageError):  # a damaged run can be removed too
        yield from _unfinished_work(store, run.run_id, saved_state(store, run.run_id))
    if repository and repository.kept():
        yield f"it has edits that did not land, under {repository.kept_under}"
    if any("edits" in payload.label for payload in store.payloads(run.run_id).listed("news")):
        yield "it has edits from a worker that did not land"


def _unfinished_work(store: Store, run_id: str, view: StateView) -> Iterator[str]:
    """Yield a reason for each open question or unsaved result that a removal would lose."""
    for question in view.questions():
        what = "approval" if question.is_approval else "an answer"
        who = "it" if view.is_workflow else f"its task {question.task_id!r}"
        yield f"{who} is waiting for {what}"
    arrivals = enumerate(view.state["arrivals"])
    collected = (view.receipt(index) for index, each in arrivals if each["kind"] == "receipt")
    # After a kill, the journal can have turns that the graph has not seen.
    for receipt in [*collected, *map(store.journal(run_id).recorded, view.leases)]:
        if not isinstance(receipt, Receipt):
            continue
        task_id, returned = receipt.task_id, receipt.returned
        if receipt.change and receipt.change.files and view.status(task_id) not in PASSED:
            yield f"its task {task_id!r} has edits that did not land"
        # In a workspace, what a writing task returns is only a summary of its edits.
        is_summary = view.head and view.must_edit(task_id)
        if isinstance(returned, Work) and returned.output not in (None, "") and not is_summary:
            yield f"it is not done, and has the only copy of the output of task {task_id!r}"


def _parent_of(store: Store, run_id: str) -> str | None:
    with suppress(StorageError, InputError):  # it is damaged, or has just been removed
        opened = saved_state(store, run_id).opened
        return opened.origin.run_id if opened and opened.origin else None
    return None


def _start_of(store: Store, run_id: str) -> str | None:
    with suppress(StorageError):
        opened = store.checkpoints.view(store.checkpoints.latest(run_id, step=0)).opened
        return opened.head if opened else None
    return None
