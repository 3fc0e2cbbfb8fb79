"""Removing a run for good: its record, its clones and its kept edits. What landed is the user's."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from handrail.address import lanes_of
from handrail.errors import InputError, StorageError
from handrail.process import end_marked
from handrail.runtime.leftovers import discard, tidy_after_the_dead
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.repository import Repository
from handrail.runtime.run_ids import RUN_ID
from handrail.state import Receipt, StateView, Work
from handrail.state.frontier import PASSED
from handrail.store import Store, StoredRun
from handrail.store.reading import saved_state


def remove_runs(
    store: Store, runs: Sequence[StoredRun], *, force: bool
) -> Iterator[tuple[StoredRun, str | None]]:
    """Remove each run that is safe to remove, and give it with None, or with why it stays.

    `force` also removes a run that holds the only copy of some work, or that a fork needs. A run
    that is being driven always stays.
    """
    wanted = {run.run_id for run in runs}
    parents: dict[str, str] = {}  # of the forks that stay
    # Newest first, so a fork is settled before the run that it came from.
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
                repository.drop_kept()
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
    if run.done_at:  # any edits that did not land are attempts that accepted work has replaced
        return
    yield from tidy_after_the_dead(store, run.run_id)
    for driver in store.drivers.of(run.run_id) if run.repo else ():
        yield f"the clones of {driver} may hold edits, and cannot be reached from here"
    with suppress(StorageError):  # a damaged run can be removed too
        yield from _unfinished_work(store, run.run_id, saved_state(store, run.run_id))
    if repository and repository.kept():
        yield f"it has edits that did not land, under {repository.kept_under}"
    if any("edits" in parcel.label for parcel in store.parcels(run.run_id).listed("news")):
        yield "it has edits from a worker that did not land"


def _unfinished_work(store: Store, run_id: str, view: StateView) -> Iterator[str]:
    for question in view.questions():
        what = "approval" if question.is_approval else "an answer"
        yield f"its task {question.task_id!r} is waiting for {what}"
    arrivals = enumerate(view.state["arrivals"])
    collected = (view.receipt(index) for index, each in arrivals if each["kind"] == "receipt")
    # After a kill, the journal can have turns that the graph has not seen.
    for receipt in [*collected, *map(store.journal(run_id).recorded, view.leases)]:
        if not isinstance(receipt, Receipt):
            continue
        task_id, returned = receipt.task_id, receipt.returned
        if receipt.change and receipt.change.files and view.status(task_id) not in PASSED:
            yield f"its task {task_id!r} has edits that did not land"
        # In a workspace, what a writing task returns is only its account of its edits.
        is_account = view.head and view.task(task_id).writes
        if isinstance(returned, Work) and returned.output not in (None, "") and not is_account:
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
