"""Which tasks are ready for a lease, in what order, and which must fail or wait."""

from enum import IntEnum
from graphlib import TopologicalSorter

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
from handrail.rules.caps import may_replan, task_cap
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft, Roster
from handrail.state.stored import QueueItem

_STOPPED = (TaskStatus.FAILED, TaskStatus.BLOCKED)


class Urgency(IntEnum):
    """The queue is sorted by this first, so that begun tasks finish before others start."""

    LANDING = 0
    """The goal's own turn has this too, as neither waits for a lane."""
    REVIEW = 1
    REWORK = 2
    FRESH = 3


def requeue(draft: Draft, roster: Roster, task_id: str) -> None:
    """Queue a task that has just come back or, if it has passed, the tasks that waited for it."""
    if task_id == GOAL:
        return
    if draft.status(task_id) not in PASSED:
        _queue_or_fail(draft, roster, task_id)
        return
    for later in draft.planned(task_id).dependants:
        draft.patch(later, waits=draft.progress(later).waits - 1)
        _queue_or_fail(draft, roster, later)


def requeue_all(draft: Draft, roster: Roster) -> None:
    """Build the queue again, after limits have changed, tasks were added or landings undone."""
    for item in draft.state["queue"]:
        draft.dequeue(item)
    leased = {lease.task_id for lease in draft.leases.values()}
    needs = {task_id: draft.needs(task_id) for task_id in draft.task_ids}
    if GOAL in draft.state["tasks"]:
        needs[GOAL] = draft.task_ids
    for task_id in TopologicalSorter(needs).static_order():
        status = draft.status(task_id)
        if status in CLOSED or task_id in leased:
            continue
        needed = [draft.status(name) for name in needs[task_id]]
        if status == TaskStatus.FAILED and task_cap(draft, roster, task_id):
            continue
        if status == TaskStatus.BLOCKED and any(each in _STOPPED for each in needed):
            continue
        if status in _STOPPED:
            transition(draft, task_id, TaskEvent.REOPEN, reason=None)
            reason = Reason("unblocked", "the limit or the failure that stopped it may be gone")
            draft.log(Kind.REOPENED, reason, task_id)
        if task_id != GOAL:
            draft.patch(task_id, waits=sum(each not in PASSED for each in needed))
            _queue_or_fail(draft, roster, task_id)


def queue_goal_task(draft: Draft, roster: Roster) -> None:
    """Queue the goal's own turn once all else has ended: to plan, to plan again, or to combine."""
    if GOAL not in draft.state["tasks"] or draft.open_leases() or draft.is_audit_due:
        return
    if draft.waiting_tasks() or draft.queue():
        return
    if not draft.failures() or (roster.coordinator and may_replan(draft)):
        _queue_or_fail(draft, roster, GOAL)


def retry(draft: Draft, task_id: str, reason: Reason, role: str | None = None) -> None:
    """Reopen a failed task, with all its attempts and handoffs back."""
    counts = {"attempt": 1, "handoffs": 0, "failed_reviews": 0, "stale": 0}
    transition(draft, task_id, TaskEvent.REOPEN, reason=None, **counts)
    draft.log(Kind.REOPENED, reason, task_id, role)


def _queue_or_fail(draft: Draft, roster: Roster, task_id: str) -> None:
    progress = draft.progress(task_id)
    if progress.status != TaskStatus.OPEN or progress.waits:
        return
    if not (cap := task_cap(draft, roster, task_id)):
        draft.enqueue(_queue_item(draft.planned(task_id), progress))
        return
    transition(draft, task_id, TaskEvent.FAIL, reason=TaskReason(cap.code))
    draft.log(Kind.FAILED, cap, task_id, progress.role)
    code = TaskReason.DEPENDENCY_FAILED
    for later in draft.downstream(task_id):
        if draft.status(later) == TaskStatus.OPEN:
            transition(draft, later, TaskEvent.BLOCK, reason=code)
            reason = Reason(code.value, f"{code}: it needs {task_id}", needs=task_id)
            draft.log(Kind.BLOCKED, reason, later)


def _queue_item(planned: Planned, progress: Progress) -> QueueItem:
    task = planned.task
    if progress.stage == Stage.LAND or task.id == GOAL:  # in the order that the work was done
        return [Urgency.LANDING.value, progress.work or 0, task.id]
    if progress.stage == Stage.REVIEW:
        urgency = Urgency.REVIEW
    else:
        urgency = Urgency.REWORK if progress.leases else Urgency.FRESH
    return [urgency.value, -task.priority, -planned.path, planned.order, task.id]
