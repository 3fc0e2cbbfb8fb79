"""Tidying up after a driver, whether it has finished or was killed."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from handrail.errors import InputError
from handrail.process import end_marked
from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.keeping import keep_unsaved
from handrail.runtime.repo.repository import Repository
from handrail.runtime.repo.workspace import ORIGIN
from handrail.store import Driver, Store


def tidy_after_the_dead(store: Store, run_id: str, but: Driver | None = None) -> list[str]:
    """Hold the run's lock: that is how the others are known to be dead. Gives what went wrong."""
    faults = []
    for driver in store.drivers.of(run_id):
        if driver != but and not driver.is_elsewhere:
            end_marked(driver.mark)
            faults.append(tidy(store, driver, is_dead=True))
    return [fault for fault in faults if fault]


def tidy(store: Store, driver: Driver, *, is_dead: bool) -> str | None:
    """Remove its clones once their edits are under refs. Otherwise they stay, and this says why."""
    try:
        _keep_edits(driver, is_dead=is_dead)
    except (WorkspaceError, InputError, OSError) as error:
        return f"the clones in {driver.home} stay, as their edits could not be kept: {error}"
    discard(store, driver)
    return None


def discard(store: Store, driver: Driver) -> None:
    # Renamed first, or what a kill left half removed would be searched for edits to keep.
    discarded = driver.home.with_name(f"{driver.home.name}.discarded")
    with suppress(OSError):
        driver.home.rename(discarded)
    remove_tree(discarded)
    remove_tree(driver.home)  # a full disk can refuse the new name
    store.drivers.remove(driver)


def remove_tree(root: Path) -> None:
    # Go's module cache, for one, is made of folders that cannot be written to.
    for folder, _, _ in os.walk(root):
        with suppress(OSError):
            Path(folder).chmod(stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)


def _keep_edits(driver: Driver, *, is_dead: bool) -> None:
    clones = Clone.found_in(driver.home)
    unsaved = [clone for clone in clones if clone.unsaved_turn()]
    if not unsaved and not (is_dead and clones):
        return
    repository = Repository(
        Path(os.fsdecode((driver.home / ORIGIN).read_bytes())), driver.run_id, driver.mark
    )
    if is_dead:
        repository.remove_stale_locks()
    for clone in unsaved:
        clone.remove_stale_locks()
        keep_unsaved(clone, repository)
