"""Which tasks are ready for a lease, and which can go no further."""

from enum import IntEnum
from graphlib import TopologicalSorter
from typing import Any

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
from handrail.state import Draft, Roster

_LOST = (TaskStatus.FAILED, TaskStatus.BLOCKED)


def requeue(draft: Draft, roster: Roster, task_id: str) -> None:
    """Place a task that has just come back, and those that wait for it."""
    if task_id == GOAL:
        return
    if draft.status(task_id) not in PASSED:
        _place(draft, roster, task_id)
        return
    for later in draft.planned(task_id).dependants:
        draft.patch(later, waits=draft.progress(later).waits - 1)
        _place(draft, roster, later)


def requeue_all(draft: Draft, roster: Roster) -> None:
    """Place every task afresh: limits have changed, tasks been added, or landings been undone."""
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
        if status == TaskStatus.BLOCKED and any(each in _LOST for each in needed):
            continue
        if status in _LOST:
            _reopen(draft, task_id)
        if task_id != GOAL:
            draft.patch(task_id, waits=sum(each not in PASSED for each in needed))
            _place(draft, roster, task_id)


def queue_goal_task(draft: Draft, roster: Roster) -> None:
    """The goal's own turn comes when all else has ended: to plan, to replan, or to combine."""
    if GOAL not in draft.state["tasks"] or draft.held or draft.is_audit_due:
        return
    if draft.parked():
        return
    if not draft.queue() and (not draft.failures() or (roster.coordinator and may_replan(draft))):
        _place(draft, roster, GOAL)


def reset_attempts(draft: Draft, task_id: str, reason: Reason, role: str | None = None) -> None:
    counts = {"attempt": 1, "handoffs": 0, "failed_reviews": 0, "stale": 0}
    draft.patch(task_id, status=TaskStatus.OPEN, reason=None, **counts)
    draft.count("closed", -1)
    draft.log(Kind.REOPENED, reason, task_id, role)


def _place(draft: Draft, roster: Roster, task_id: str) -> None:
    progress = draft.progress(task_id)
    if progress.status != TaskStatus.OPEN or progress.waits:
        return
    if reached := task_cap(draft, roster, task_id):
        draft.patch(task_id, status=TaskStatus.FAILED, reason=reached.reason, owns=False)
        draft.count("closed")
        draft.log(Kind.FAILED, reached.as_reason(), task_id, progress.role)
        _block_dependants(draft, task_id)
    else:
        draft.enqueue(queue_item(draft.planned(task_id), progress))


def _block_dependants(draft: Draft, failed: str) -> None:
    reason = TaskReason.DEPENDENCY_FAILED
    for later in draft.downstream(failed):
        if draft.status(later) == TaskStatus.OPEN:
            draft.patch(later, status=TaskStatus.BLOCKED, reason=reason)
            draft.log(
                Kind.BLOCKED,
                Reason(reason.value, f"{reason}: it needs {failed}", needs=failed),
                later,
            )


def _reopen(draft: Draft, task_id: str) -> None:
    if draft.status(task_id) == TaskStatus.FAILED:
        draft.count("closed", -1)
    draft.log(Kind.REOPENED, Reason("unblocked", "what had stopped it may no longer hold"), task_id)
    draft.patch(task_id, status=TaskStatus.OPEN, reason=None)


class Urgency(IntEnum):
    LANDING = 0
    """And the goal's own turn: neither waits for a lane."""
    REVIEW = 1
    REWORK = 2
    FRESH = 3


def queue_item(planned: Planned, progress: Progress) -> list[Any]:
    """A task's place in the queue. Landings keep the order in which their work was done."""
    task = planned.task
    if progress.stage == Stage.LAND or task.id == GOAL:
        return [Urgency.LANDING.value, progress.work or 0, task.id]
    if progress.stage == Stage.REVIEW:
        urgency = Urgency.REVIEW
    else:
        urgency = Urgency.REWORK if progress.leases else Urgency.FRESH
    return [urgency.value, -task.priority, -planned.path, planned.order, task.id]
