"""Check the branch as a whole, and undo the landing that broke a check."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from handrail.models import Audit, CheckRun, Landing, Lease
from handrail.rules.sync import is_sync_ready
from handrail.state import StateView
from handrail.workspace.checks import Checker
from handrail.workspace.git import WorkspaceError
from handrail.workspace.workspace import Command

_MAX_SEARCHES = 3

CheckOf = Callable[[str], Command | None]
"""Gives the check that a task's files must pass, by the task's id."""


def audit(checker: Checker, view: StateView, lease: Lease, check_of: CheckOf) -> Audit:
    """Run every accepted task's check on the head."""
    head, landings, workspace = view.head, view.landings(), checker.workspace
    assert head is not None
    # A check that passed when the head landed needs no second run, unless its setup was stale.
    last = [] if workspace.settings.setup else [each for each in landings if each.head == head]
    green = {None, *(check_of(landing.task_id) for landing in last)}
    due: dict[Command, int] = {}
    for place, landing in enumerate(landings):
        if (check := check_of(landing.task_id)) and check not in green:
            due.setdefault(check, place)
    runs = [partial(_run, checker, check, head) for check in due]
    for (check, place), ran in zip(due.items(), _side_by_side(checker, runs), strict=True):
        broken = landings[place].task_id
        if not ran.passed and (culprit := _culprit(checker, check, landings[place:], ran)):
            if not view.sync:
                workspace.repository.rewind(head, to=culprit.base)
            return Audit(lease_id=lease.id, red=ran, broken=broken, culprit=culprit.task_id)
    if ends_sync := is_sync_ready(view):
        workspace.repository.end_sync(view.sync["tip"], head)
    elif not view.sync:
        workspace.repository.require_at(head)
    return Audit(lease_id=lease.id, ends_sync=ends_sync)


def _run(checker: Checker, check: Command, commit: str, *, afresh: bool = False) -> CheckRun:
    with checker.checks.slot(checker.cancel_scope):
        return checker.run(check, commit, is_exact=True, afresh=afresh)


def _side_by_side(checker: Checker, runs: Sequence[Callable[[], CheckRun]]) -> list[CheckRun]:
    results: dict[int, CheckRun] = {}
    to_do, threads = iter(list(enumerate(runs))), checker.checks.threads

    def work() -> None:
        try:
            for place, run in to_do:
                results[place] = run()
        finally:
            list(to_do)  # after an error, the other threads start no more

    workers = [threads.start_beside(work) for _ in runs[: checker.checks.limit]]
    for worker in workers:
        threads.wait_for(worker)
    for worker in workers:
        worker.result()
    return [results[place] for place in range(len(runs))]


def _culprit(
    checker: Checker, check: Command, landings: list[Landing], red: CheckRun
) -> Landing | None:
    """Find the landing at which a check began to fail. Return None if it was only a flake.

    The check passed for the first of `landings`, and has just failed at the last.
    """

    def is_red(landing: Landing, *, afresh: bool = False) -> bool:
        return not _run(checker, check, landing.head, afresh=afresh).passed

    has_setup = bool(checker.workspace.settings.setup)  # it may have been stale at the landing
    for _ in range(_MAX_SEARCHES):
        place = bisect_left(landings, True, hi=len(landings) - 1, key=is_red)
        if not is_red(landings[place], afresh=True):  # work is undone only for a lasting failure
            checker.flaked(red)
        elif has_setup or (place and not is_red(landings[place - 1], afresh=True)):
            return landings[place]
        if not is_red(landings[-1]):
            return None
    raise WorkspaceError(
        "a check fails on files that it has passed on, so no task is to blame. Mend the check, or "
        f"what it needs outside the repository, and resume. {red}"
    )
