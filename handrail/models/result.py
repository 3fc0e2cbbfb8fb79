"""The outcome of a run and of each of its tasks."""

from enum import StrEnum
from typing import Any, Self

from pydantic import model_validator

from handrail.errors import printable
from handrail.models.base import PublicRecord
from handrail.models.handoff import Question
from handrail.models.ledger import Entry
from handrail.models.limits import RunReason, TaskReason
from handrail.models.progress import TaskStatus
from handrail.models.spend import GraphSpend, Spend, Usage


class RunStatus(StrEnum):
    """How a run ended."""

    DONE = "done"
    STOPPED = "stopped"
    """The run ended before its goal was done. The result's `reason` says why."""
    WAITING = "waiting"
    """Nothing can run until a person answers."""


class TaskResult(PublicRecord):
    """The outcome of one task."""

    status: TaskStatus
    """Where the task stands, such as `accepted` or `failed`."""
    reason: TaskReason | None
    """Why the task failed or is blocked."""
    output: Any
    """The task's last output, accepted or not."""
    feedback: list[str]
    """The open objections to the work: a reviewer's findings, a failed check or an error."""
    commit: str | None
    """In a workspace, the commit in which the work landed."""
    spend: Usage
    """The tokens and dollars that the task used."""


class RunResult(PublicRecord):
    """The data of a `Result`, which adds the display in notebooks."""

    run_id: str
    """The id by which to resume or replay the run."""
    status: RunStatus
    """`done`, `stopped`, or `waiting` for a person."""
    reason: RunReason | None
    """Why the run stopped. The last ledger entry says more."""
    output: Any
    """The coordinator's last output, if the team has one. For a workflow, the graph's state."""
    tasks: dict[str, TaskResult]
    """The outcome of each task, by id, in the goal's order."""
    spend: Spend
    """The tokens, dollars, turns and seconds that the run used."""
    questions: list[Question]
    """The questions that wait for a person, oldest first."""
    shared: dict[str, Any]
    """The values of the team's shared keys."""
    branch: str | None
    """In a workspace, the branch on which the work landed."""
    ledger: list[Entry]
    """Every assignment, refusal, charge and stop of the run, in order."""

    @model_validator(mode="after")
    def _restore_graph_spend(self) -> Self:
        """JSON does not say that a run is a workflow's, but only a team's opens with a goal."""
        first = None if self.tasks or not self.ledger else self.ledger[0]
        if first and first.code == "started" and "goal" not in first.data:
            object.__setattr__(self, "spend", GraphSpend(**dict(self.spend)))
        return self

    def __str__(self) -> str:
        accepted = sum(task.status == TaskStatus.ACCEPTED for task in self.tasks.values())
        outcome = f"{self.status} ({self.reason})" if self.reason else self.status
        tasks = f"{accepted} of {len(self.tasks)} tasks accepted; " if self.tasks else ""
        # A run may stop well short of a cap on spend, and its last entry says why.
        needs_a_cause = self.reason in ("node_failed", "provider", "max_tokens", "max_usd")
        cause = f"\n{printable(self.ledger[-1].reason)}" if needs_a_cause else ""
        return f"Run {self.run_id}: {outcome}. {tasks}{self.spend}.{cause}"
