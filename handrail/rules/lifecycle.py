"""A task's life cycle, as one table.

A node names an event, and `transition` gives the task its next state or raises. Nothing else sets a
task's status or stage. The diagram in docs/architecture.md is drawn from this table.
"""

from enum import StrEnum
from typing import Any, NamedTuple

from handrail.models import Stage, TaskStatus
from handrail.state import Draft


class TaskEvent(StrEnum):
    TRANSFER = "transfer"
    """The worker passed the task to another worker."""
    ESCALATE = "escalate"
    """The worker kept failing, so its `escalate_to` gets the task."""
    REQUEST_REVIEW = "request review"
    REQUEST_APPROVAL = "request approval"
    """Its stage becomes `land` at once, so it goes on from there when its question is closed."""
    REQUEST_LANDING = "request landing"
    ACCEPT = "accept"
    FIND_UNCHANGED = "find unchanged"
    """The landing had nothing to commit, and the check had passed before the run."""
    SEND_BACK = "send back"
    """The worker must have another turn: a gate refused the work, or a message woke it."""
    ASK = "ask"
    ANSWER = "answer"
    """A person answered a question, or asked for a change in place of approving."""
    APPROVE = "approve"
    WITHDRAW = "withdraw"
    """The task's question needs no answer any more."""
    FAIL = "fail"
    BLOCK = "block"
    REOPEN = "reopen"
    """What stopped the task is gone: a limit was raised, or someone asked for a retry."""
    REPLACE = "replace"
    UNDO = "undo"
    """The audit, a sync or a retry took the task's landing back."""
    INVALIDATE = "invalidate"
    """The work must be redone: a task that it needed was undone, or a fork lost its reviewer."""
    RESTART = "restart"
    """A fork or an amendment changed the task, or brought it back."""
    CANCEL = "cancel"


State = Stage | TaskStatus
"""The state of an open task is its stage. The state of any other task is its status."""


class Transition(NamedTuple):
    sources: tuple[State, ...]
    status: TaskStatus | None = None
    """The new status. None keeps the old one."""
    stage: Stage | None = None
    """The new stage. None keeps the old one, so a reopened task goes on where it stopped."""


WORK, REVIEW, LAND = Stage.WORK, Stage.REVIEW, Stage.LAND
ACTIVE = (WORK, REVIEW, LAND)
OPEN, WAITING, REPLACED = TaskStatus.OPEN, TaskStatus.WAITING, TaskStatus.REPLACED
ACCEPTED, UNCHANGED = TaskStatus.ACCEPTED, TaskStatus.UNCHANGED
FAILED, BLOCKED, CANCELLED = TaskStatus.FAILED, TaskStatus.BLOCKED, TaskStatus.CANCELLED
ENDED = (FAILED, BLOCKED, ACCEPTED, UNCHANGED, CANCELLED)

TRANSITIONS: dict[TaskEvent, Transition] = {
    TaskEvent.TRANSFER:         Transition((WORK,),                              stage=WORK),
    TaskEvent.ESCALATE:         Transition((WORK,),                              stage=WORK),
    TaskEvent.REQUEST_REVIEW:   Transition((WORK, REVIEW),                       stage=REVIEW),
    TaskEvent.REQUEST_APPROVAL: Transition(ACTIVE,                               WAITING, LAND),
    TaskEvent.REQUEST_LANDING:  Transition((WORK, REVIEW),                       stage=LAND),
    TaskEvent.ACCEPT:           Transition(ACTIVE,                               ACCEPTED),
    TaskEvent.FIND_UNCHANGED:   Transition((LAND,),                              UNCHANGED),
    TaskEvent.SEND_BACK:        Transition(ACTIVE,                               stage=WORK),
    TaskEvent.ASK:              Transition((WORK,),                              WAITING),
    TaskEvent.ANSWER:           Transition((WAITING,),                           OPEN, WORK),
    TaskEvent.APPROVE:          Transition((WAITING,),                           OPEN, LAND),
    TaskEvent.WITHDRAW:         Transition((WAITING,),                           OPEN),
    TaskEvent.FAIL:             Transition(ACTIVE,                               FAILED),
    TaskEvent.BLOCK:            Transition(ACTIVE,                               BLOCKED),
    TaskEvent.REOPEN:           Transition((FAILED, BLOCKED),                    OPEN),
    TaskEvent.REPLACE:          Transition((*ACTIVE, FAILED, BLOCKED),           REPLACED),
    TaskEvent.UNDO:             Transition((ACCEPTED, UNCHANGED),                OPEN, LAND),
    TaskEvent.INVALIDATE:       Transition((*ACTIVE, FAILED, BLOCKED),           stage=WORK),
    TaskEvent.RESTART:          Transition((*ACTIVE, *ENDED),                    OPEN, WORK),
    TaskEvent.CANCEL:           Transition((*ACTIVE, FAILED, BLOCKED),           CANCELLED),
}  # fmt: skip

_WORKED_TO_AN_END = (ACCEPTED, UNCHANGED, FAILED)


class InvalidTransition(RuntimeError):
    """A node named an event that the table does not allow in the task's state."""


def transition(draft: Draft, task_id: str, event: TaskEvent, **fields: Any) -> None:
    """Move a task to its next state, and set these other fields of its `Progress`."""
    progress, row = draft.progress(task_id), TRANSITIONS[event]
    state = progress.stage if progress.status == OPEN else progress.status
    if state not in row.sources:
        raise InvalidTransition(
            f"task {task_id!r} is in the state '{state}', and the event '{event}' is allowed only "
            f"in: {', '.join(row.sources)}. Check the order of the nodes in your graph"
        )
    draft.set_state(task_id, row.status or progress.status, row.stage or progress.stage)
    draft.patch(task_id, **fields)
    if row.status in _WORKED_TO_AN_END:
        draft.patch(task_id, owns=False)
        draft.count("closed")
    elif row.status == OPEN and state in _WORKED_TO_AN_END:
        draft.count("closed", -1)
