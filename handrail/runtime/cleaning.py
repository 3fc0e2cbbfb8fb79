"""Removing a run for good: its record, its clones and its kept edits. What landed is the user's."""

import shutil
from contextlib import suppress
from pathlib import Path

from handrail.address import lanes_of
from handrail.errors import InputError, StorageError
from handrail.process import end_marked
from handrail.runtime.leftovers import discard
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.repository import Repository
from handrail.runtime.run_ids import RUN_ID
from handrail.store import Store, StoredRun


def remove_run(store: Store, run: StoredRun) -> None:
    """Raises `RunBusy` for one that is being driven."""
    with store.drivers.lock(run.run_id):
        for driver in store.drivers.of(run.run_id):
            end_marked(driver.mark)
            discard(store, driver)
        if run.repo and Path(run.repo, ".git").exists():
            try:
                (repository := Repository(Path(run.repo), run.run_id)).drop_kept()
                if start := _start_of(store, run.run_id):
                    repository.drop_branch_if_at(start)
            except (WorkspaceError, OSError) as error:
                raise InputError(f"cannot remove the refs of {run.run_id!r}: {error}") from None
        if store.address and RUN_ID.fullmatch(run.run_id):
            shutil.rmtree(lanes_of(store.address, run.run_id), ignore_errors=True)
        store.remove_run(run.run_id)


def _start_of(store: Store, run_id: str) -> str | None:
    with suppress(StorageError):  # a damaged run can be removed too
        opened = store.checkpoints.view(store.checkpoints.latest(run_id, step=0)).opened
        return opened.head if opened else None
    return None
