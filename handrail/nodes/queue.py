"""Which tasks are ready for a lease, in what order, and which must fail or wait."""

from graphlib import TopologicalSorter

from handrail.errors import first_few
from handrail.models import (
    CLOSED,
    GOAL,
    PASSED,
    Kind,
    Planned,
    Progress,
    Reason,
    Stage,
    TaskReason,
    TaskStatus,
)
from handrail.models.progress import DROPPED
from handrail.rules.caps import escalation, may_replan, task_cap
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft, Roster
from handrail.state.stored import QueueItem, Urgency

_STOPPED = (TaskStatus.FAILED, TaskStatus.BLOCKED)
_GIVEN_UP = (*_STOPPED, *DROPPED)
_FRESH_ATTEMPTS = {
    "reason": None,
    "attempt": 1,
    "first_attempt": 1,
    "failed_reviews": 0,
    "stale": 0,
}


def requeue(draft: Draft, roster: Roster, task_id: str) -> None:
    """Queue a task that has just come back or, if it has ended, the tasks that waited for it."""
    if task_id == GOAL:
        return
    has_passed = draft.status(task_id) in PASSED
    ended = [task_id] if has_passed else _queue_or_stop(draft, roster, task_id)
    while ended:
        for later in draft.dependants(earlier := ended.pop()):
            if not _holds_up(draft, earlier, later):
                draft.patch(later, waits=draft.progress(later).waits - 1)
                ended += _queue_or_stop(draft, roster, later)


def requeue_all(draft: Draft, roster: Roster) -> None:
    """Build the queue again, after limits have changed, tasks were added or landings undone."""
    for item in draft.state["queue"]:
        draft.dequeue(item)
    untouched = {lease.task_id for lease in draft.leases.values()} | draft.left_out()
    # A task that has not begun may yet wait for those that it was to go without.
    needs = {each: [*draft.needs(each), *draft.without(each)] for each in draft.task_ids}
    if GOAL in draft.state["tasks"]:
        needs[GOAL] = draft.task_ids
    for task_id in TopologicalSorter(needs).static_order():
        status = draft.status(task_id)
        if status in CLOSED or task_id in untouched:
            continue
        if status == TaskStatus.FAILED and task_cap(draft, roster, task_id):
            continue
        if status == TaskStatus.BLOCKED and _is_still_blocked(draft, task_id):
            continue
        if status in _STOPPED:
            transition(draft, task_id, TaskEvent.REOPEN, reason=None)
            reason = Reason("unblocked", "the limit or the failure that stopped it may be gone")
            draft.log(Kind.REOPENED, reason, task_id)
        if (without := draft.without(task_id)) and not draft.progress(task_id).leases:
            draft.patch(
                task_id, without=[each for each in without if draft.status(each) in _GIVEN_UP]
            )
        if task_id != GOAL:
            draft.patch(task_id, waits=len(_waited_for(draft, task_id)))
            _queue_or_stop(draft, roster, task_id)


def queue_goal_task(draft: Draft, roster: Roster) -> None:
    """Queue the goal's own turn once all else has ended: to plan, to plan again, or to combine."""
    if GOAL not in draft.state["tasks"] or draft.open_leases() or draft.is_audit_due:
        return
    if draft.waiting_tasks() or draft.queue():
        return
    if not draft.failures() or (roster.coordinator and may_replan(draft)):
        _queue_or_stop(draft, roster, GOAL)


def retry(draft: Draft, task_id: str, reason: Reason, role: str | None = None) -> None:
    """Give a task all its attempts and handoffs back, and reopen it if it has failed."""
    if draft.status(task_id) != TaskStatus.OPEN:
        transition(draft, task_id, TaskEvent.REOPEN)
    draft.patch(task_id, **_FRESH_ATTEMPTS, handoffs=0, escalated_by=[])
    draft.log(Kind.REOPENED, reason, task_id, role)


def _escalate_if_due(draft: Draft, roster: Roster, task_id: str) -> None:
    if reason := escalation(draft, roster, task_id):
        progress = draft.progress(task_id)
        transition(draft, task_id, TaskEvent.ESCALATE, **_FRESH_ATTEMPTS, role=reason.data["to"])
        draft.patch(
            task_id,
            escalated_by=[*progress.escalated_by, progress.role],
            retries=progress.retries + 1,  # so that the repeat guard forgets the earlier work
            has_attempted=False,
        )
        draft.log(Kind.ESCALATED, reason, task_id, progress.role)


def _holds_up(draft: Draft, needed: str, task_id: str) -> bool:
    status = draft.status(needed)
    return not (status in PASSED or (status in _GIVEN_UP and draft.is_optional(needed, task_id)))


def _waited_for(draft: Draft, task_id: str) -> list[str]:
    return [each for each in draft.needs(task_id) if _holds_up(draft, each, task_id)]


def _is_still_blocked(draft: Draft, task_id: str) -> bool:
    if task_id == GOAL:
        return any(draft.status(each) in _STOPPED for each in draft.unfinished())
    if waited_for := _waited_for(draft, task_id):
        return any(draft.status(each) in _STOPPED for each in waited_for)
    return _too_few_passed(draft, task_id) is not None


def _too_few_passed(draft: Draft, task_id: str) -> Reason | None:
    task = draft.state["tasks"][task_id]["task"]
    if not (need := task.get("need")):
        return None
    after = set(task["after"]).difference(draft.without(task_id))
    if (passed := sum(draft.status(each) in PASSED for each in after)) >= need:
        return None
    code = TaskReason.DEPENDENCY_FAILED.value
    text = f"{code}: it needs {need} of the tasks before it, and {passed} passed"
    return Reason(code, text, need=need, passed=passed)


def _queue_or_stop(draft: Draft, roster: Roster, task_id: str) -> list[str]:
    """Queue a task unless it still waits. If it cannot go on, give the tasks that this stops."""
    if draft.status(task_id) != TaskStatus.OPEN or draft.progress(task_id).waits:
        return []
    _escalate_if_due(draft, roster, task_id)
    progress = draft.progress(task_id)
    if too_few := _too_few_passed(draft, task_id):
        transition(draft, task_id, TaskEvent.BLOCK, reason=TaskReason.DEPENDENCY_FAILED, without=[])
        draft.log(Kind.BLOCKED, too_few, task_id)
    elif cap := task_cap(draft, roster, task_id):
        transition(draft, task_id, TaskEvent.FAIL, reason=TaskReason(cap.code), without=[])
        draft.log(Kind.FAILED, cap, task_id, progress.role)
    else:
        _go_on_without_failures(draft, task_id)
        draft.enqueue(_queue_item(draft.planned(task_id), progress))
        return []
    return [task_id, *_block_behind(draft, task_id)]


def block_behind_failures(draft: Draft) -> None:
    """Block the new and restarted tasks that come after one which has failed."""
    for stopped in [name for name in draft.task_ids if draft.status(name) in _STOPPED]:
        _block_behind(draft, stopped)


def _block_behind(draft: Draft, task_id: str) -> list[str]:
    """Block the open tasks that can never start without this one, and give their ids."""
    code, stopped = TaskReason.DEPENDENCY_FAILED, []
    doomed = set(draft.downstream(task_id, strictly=True))
    for later in draft.downstream(task_id) if doomed else ():
        if later in doomed and draft.status(later) == TaskStatus.OPEN:
            transition(draft, later, TaskEvent.BLOCK, reason=code, without=[])
            reason = Reason(code.value, f"{code}: it needs {task_id}", needs=task_id)
            draft.log(Kind.BLOCKED, reason, later)
            stopped.append(later)
    return stopped


def _go_on_without_failures(draft: Draft, task_id: str) -> None:
    needs = () if task_id == GOAL else draft.needs(task_id)
    if failed := [each for each in needs if draft.status(each) not in PASSED]:
        draft.patch(task_id, without=[*draft.without(task_id), *failed])
        reason = Reason("without", f"it goes on without {first_few(failed)}", tasks=failed)
        draft.log(Kind.NOTICE, reason, task_id)


def _queue_item(planned: Planned, progress: Progress) -> QueueItem:
    task = planned.task
    if progress.stage == Stage.LAND or task.id == GOAL:  # in the order that the work was done
        return [Urgency.LANDING.value, progress.work or 0, task.id]
    if progress.stage == Stage.REVIEW:
        urgency = Urgency.REVIEW
    else:
        urgency = Urgency.REWORK if progress.leases else Urgency.FRESH
    return [urgency.value, -task.priority, -planned.path, planned.order, task.id]
