"""Put approved work on the run's branch, if it passes its checks there."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from handrail.errors import first_few
from handrail.models import GOAL, CheckRun, Landing, Lease, Receipt, Task
from handrail.rules.dropped_edits import open_conflict
from handrail.state import Roster, StateView
from handrail.workspace.checks import Checker
from handrail.workspace.commits import commit_message, with_trailers
from handrail.workspace.git import GitError, WorkspaceError
from handrail.workspace.workspace import Command, GitWorkspace


class Candidate(NamedTuple):
    """A task's work, merged into a commit that is the head of the branch or may become that."""

    task_id: str
    base: str
    commit: str
    """The same as `base` if the work changes nothing there, or has a conflict."""
    message: str
    conflicts: list[str]
    refusal: str | None = None


def candidate_for(workspace: GitWorkspace, view: StateView, task_id: str, base: str) -> Candidate:
    trees, progress = workspace.trees, view.progress(task_id)
    role = progress.role or ""
    message = commit_message(workspace.settings.commit_message, view.task(task_id), role)
    tree, conflicts = trees.merge(base, _work_of(view, task_id).change)
    if earlier := open_conflict(view, task_id):
        # A turn may have begun without these edits, and its agent is told only here.
        conflicts = sorted({*conflicts, *({*earlier.files} - {*progress.claims})})
    if conflicts:
        refusal = (
            f"other work has changed {first_few(conflicts)} meanwhile, in the same places, or has "
            "moved or deleted them. Your other edits are kept; make the lost ones again"
        )
        return Candidate(task_id, base, base, message, conflicts, refusal)
    is_empty = trees.tree_of(tree) == trees.tree_of(base)
    commit = base if is_empty else trees.commit(tree, base, message, role, workspace.user)
    return Candidate(task_id, base, commit, message, [])


def verify(
    checker: Checker, view: StateView, check: Command | None, work: Candidate, slot: Future[None]
) -> Candidate:
    """Run the hooks, the task's check and the guard. The result has a `refusal` if one fails."""
    workspace, on_base = checker.workspace, list[Future[CheckRun]]()

    def on_red_guard() -> None:
        # Is the work to blame? Finding that out beside the guard's second try saves a whole run.
        if workspace.guard and not on_base:
            on_base.append(checker.start_afresh(workspace.guard, work.base))
        checker.on_failure()

    with checker.checks.slot(checker.cancel_scope, slot):
        work = _checked(checker, replace(checker, on_failure=on_red_guard), view, check, work)
    for run in on_base:
        checker.checks.threads.wait_for(run)
        if work.refusal and not run.result().passed:
            raise WorkspaceError(
                "the guard fails on the branch even without the next task's work, so something "
                f"outside the repository has changed. Mend that, and resume. {run.result()}"
            )
    return work


def land(
    checker: Checker | None,
    view: StateView,
    lease: Lease,
    roster: Roster,
    verified: Callable[[], Candidate],
    check: Command | None,
) -> Landing:
    """Commit the task's work on the head of the branch, if `verified` finds nothing wrong."""
    task, head = view.task(lease.task_id), view.head or ""
    outcome = partial(Landing, lease_id=lease.id, task_id=task.id, base=head, head=head)
    trailer = f"Handrail-Lease: {lease.id}"
    if checker and not view.sync and (commit := checker.workspace.repository.landed(head, trailer)):
        return outcome(head=commit)
    # Check the write to shared state now: afterwards the commit would be on the branch.
    if write := view.shared_write(task.id):
        since = view.progress(task.id).since
        if refusal := roster.shared.refusal(write, view.state["shared"], since):
            return outcome(refusal=refusal, is_conflict=True)
    if checker is None:
        return outcome()
    workspace, work = checker.workspace, verified()
    if work.refusal:
        is_conflict = bool(work.conflicts)
        return outcome(refusal=work.refusal, is_conflict=is_conflict, conflicts=work.conflicts)
    if _is_as_rejected(workspace, view, task.id):
        return outcome(is_as_rejected=True)
    is_judged = task.approval or roster.reviewers_of(task)
    if not is_judged and (dropped := _lost_unnoticed(checker, view, task.id, check)):
        return outcome(dropped=dropped)
    if work.commit == work.base:
        return outcome(is_unchanged=_was_idle(checker, view, task, check))
    trailers = [f"Handrail-Task: {task.id}", f"Handrail-Role: {lease.role}", trailer]
    trailers += [edits.trailer] if (edits := view.edits(task.id)) else []
    trees, message = workspace.trees, with_trailers(work.message, *trailers)
    commit = trees.commit(trees.tree_of(work.commit), head, message, lease.role, workspace.user)
    if view.sync:
        workspace.repository.keep_for_sync(trees.gitdir, commit)
    else:
        workspace.repository.advance(trees.gitdir, commit)
    return outcome(head=commit)


def _is_as_rejected(workspace: GitWorkspace, view: StateView, task_id: str) -> bool:
    """Return whether the task's edits are still those that a person sent back."""
    if (index := view.progress(task_id).rejected) is None:
        return False
    trees, changes = workspace.trees, (view.receipt(index).change, _work_of(view, task_id).change)
    before, now = (trees.tree(view.head or "", change) for change in changes)
    return bool(before and now and trees.tree_of(before) == trees.tree_of(now))


def _work_of(view: StateView, task_id: str) -> Receipt:
    work = view.progress(task_id).work
    assert work is not None
    return view.receipt(work)


def _checked(
    checker: Checker, for_guard: Checker, view: StateView, check: Command | None, work: Candidate
) -> Candidate:
    workspace, is_empty = checker.workspace, work.commit == work.base
    if work.refusal or (not is_empty and (work := _through_hooks(checker, view, work)).refusal):
        return work
    guard = None if is_empty else workspace.guard
    # If a broken setup landed, no clone could be made. Any command shows whether it works.
    setup = None if is_empty or check or guard else workspace.settings.setup and "true"
    check = None if _has_passed_there(workspace, view, work) else check
    for name, command in (("check", check), ("guard", guard), ("setup", setup)):
        runner = for_guard if name == "guard" else checker
        if command and not (ran := runner.run(command, work.commit)).passed:
            return work._replace(refusal=f"on the head of the branch, the {name} {ran}")
    return work


def _through_hooks(checker: Checker, view: StateView, work: Candidate) -> Candidate:
    workspace, change = checker.workspace, _work_of(view, work.task_id).change
    if not (change and (hooked := workspace.run_hooks(work.base, change, work.message))):
        return work
    if not hooked.ran.passed:
        checker.on_failure()
        return work._replace(refusal=f"the repository's hook {hooked.ran}")
    trees, role = workspace.trees, view.progress(work.task_id).role or ""
    tree = hooked.change and trees.tree(work.base, hooked.change)
    tree = trees.tree_of(tree or work.commit)
    is_empty = tree == trees.tree_of(work.base)
    commit = trees.commit(tree, work.base, hooked.message, role, workspace.user)
    return work._replace(commit=work.base if is_empty else commit, message=hooked.message)


def _has_passed_there(workspace: GitWorkspace, view: StateView, work: Candidate) -> bool:
    """Return whether the check passed on these very files at the end of the task's turn."""
    receipt, trees = _work_of(view, work.task_id), workspace.trees
    if not (receipt.change and receipt.check and receipt.check.passed):
        return False
    is_same_check = receipt.check.command == str(view.task(work.task_id).check)
    checked = trees.merge(receipt.change.base, receipt.change).tree
    return is_same_check and trees.tree_of(checked) == trees.tree_of(work.commit)


def _lost_unnoticed(
    checker: Checker, view: StateView, task_id: str, check: Command | None
) -> list[str]:
    """Return the files of a conflict that the agent did nothing about, if the rest is unproven.

    The other side may have made the same fix. Only a check that fails without it can show that.
    """
    conflict, edits = open_conflict(view, task_id), view.edits(task_id)
    if not (conflict and edits and conflict.is_ignored_by(edits)):
        return []
    if _is_settled(view, task_id, conflict.turn):
        return []
    if check:
        # Git may have pruned the old commit since.
        with suppress(GitError), checker.checks.slot(checker.cancel_scope):
            if not all(checker.run(check, conflict.base, rest).passed for rest in (edits, None)):
                return []
    return conflict.files


def _is_settled(view: StateView, task_id: str, since: int) -> bool:
    """Return whether the task has landed since this event, or has had its work approved."""
    work = view.progress(task_id).work or 0
    return any(
        "dropped" not in event or index > work
        for index, event in enumerate(view.state["arrivals"][since:], start=since)
        if event["kind"] == "landing" and event["task_id"] == task_id and "refusal" not in event
    )


def _was_idle(checker: Checker, view: StateView, task: Task, check: Command | None) -> bool:
    """Return whether a task with no edits shows nothing, not even a check that has turned green."""
    if task.id == GOAL or not view.must_edit(task.id) or _have_parts_landed(view, task.id):
        return False
    if view.edits(task.id):  # other work has made the same edits
        return False
    if not check or not view.start or view.head == view.start:
        return True
    with checker.checks.slot(checker.cancel_scope):
        return checker.run(check, view.start).passed


def _have_parts_landed(view: StateView, task_id: str) -> bool:
    parts = view.parts(task_id)
    return any(view.commit_of(part) or _have_parts_landed(view, part) for part in parts)
