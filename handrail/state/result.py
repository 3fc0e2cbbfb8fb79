"""How a run ended."""

from enum import StrEnum
from typing import Any

from handrail.state.frontier import TaskStatus
from handrail.state.ledger import Entry
from handrail.state.questions import Question
from handrail.state.reasons import RunReason, TaskReason
from handrail.state.record import Record
from handrail.state.spend import Spend, Usage


class RunStatus(StrEnum):
    DONE = "done"
    STOPPED = "stopped"
    WAITING = "waiting"
    """Nothing can run until a person answers."""


class TaskResult(Record):
    status: TaskStatus
    reason: TaskReason | None
    output: Any
    """The last output, accepted or not."""
    feedback: list[str]
    """What still stands against the work: findings, a red check, an error."""
    commit: str | None
    """Where it landed."""
    spend: Usage


class Result(Record):
    run_id: str
    status: RunStatus
    reason: RunReason | None
    """Why it stopped. The last ledger entry says more."""
    output: Any
    """The coordinator's last, if there is one."""
    tasks: dict[str, TaskResult]
    """By id, in the goal's order."""
    spend: Spend
    questions: list[Question]
    """Those that wait for a person, oldest first."""
    shared: dict[str, Any]
    branch: str | None
    ledger: list[Entry]
