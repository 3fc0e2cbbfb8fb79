"""How a run ended."""

from enum import StrEnum
from typing import Any

from handrail.models.base import Record
from handrail.models.handoff import Question
from handrail.models.ledger import Entry
from handrail.models.limits import RunReason, TaskReason
from handrail.models.progress import TaskStatus
from handrail.models.spend import Spend, Usage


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


class RunResult(Record):
    """The fields of a `Result`."""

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

    def __str__(self) -> str:
        accepted = sum(task.status == TaskStatus.ACCEPTED for task in self.tasks.values())
        outcome = f"{self.status} ({self.reason})" if self.reason else self.status
        tasks = f"{accepted} of {len(self.tasks)} tasks accepted"
        return f"Run {self.run_id}: {outcome}. {tasks}; {self.spend}."
