"""How a run ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from handrail.state.drawing import draw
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


@dataclass(frozen=True)
class Source:
    """The state that a result is drawn from. It has no part in the result's value."""

    state: Mapping[str, Any] | None = field(default=None, compare=False)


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
    _source: Source = Source()

    def __str__(self) -> str:
        accepted = sum(task.status == TaskStatus.ACCEPTED for task in self.tasks.values())
        outcome = f"{self.status} ({self.reason})" if self.reason else self.status
        tasks = f"{accepted} of {len(self.tasks)} tasks accepted"
        return f"Run {self.run_id}: {outcome}. {tasks}; {self.spend}."

    def _repr_html_(self) -> str:
        return draw("result", result=self, state=self._source.state)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython keeps this beside the drawing, where the whole ledger would be too much."""
        printer.text(str(self))
