"""Where each task stands, and who holds it."""

from enum import StrEnum

from pydantic import Field

from handrail.state.arrivals import Starved
from handrail.state.goal import Task
from handrail.state.record import Record
from handrail.state.spend import Usage


class TaskStatus(StrEnum):
    OPEN = "open"
    ACCEPTED = "accepted"
    FAILED = "failed"
    BLOCKED = "blocked"


class TaskReason(StrEnum):
    MAX_ATTEMPTS = "max_attempts"
    MAX_HANDOFFS = "max_handoffs"
    MAX_TASK_USD = "max_task_usd"
    REPEAT = "repeat"
    DEPENDENCY_FAILED = "dependency_failed"


class Stage(StrEnum):
    WORK = "work"
    REVIEW = "review"
    LAND = "land"
    AUDIT = "audit"
    """Of the whole goal; no task is ever at this stage."""


class Planned(Record):
    """A task with its place among the others."""

    task: Task
    order: int
    """Its place in task order: as listed, but after those it depends on."""
    path: float
    """The longest path from its start to the end of the goal."""
    dependants: list[str] = Field(default_factory=list)


class Progress(Record):
    """One task's standing. Large values stay in `arrivals`, and are referred to by index."""

    status: TaskStatus = TaskStatus.OPEN
    reason: TaskReason | None = None
    stage: Stage = Stage.WORK
    waits: int = 0
    """Dependencies that are not accepted yet."""
    owns: bool = False
    """Whether it holds its `writes`, which it does from its first turn until it closes."""
    leases: int = 0
    """Leases granted so far, which numbers the next."""
    role: str | None = None
    """The worker that has it."""
    reviewers: list[str] = Field(default_factory=list)
    """Those yet to approve the work."""

    attempt: int = 1
    handoffs: int = 0
    failed_reviews: int = 0
    """Reviews of this work that ended without a verdict."""
    spent: Usage = Usage()
    starved: Starved | None = None

    work: int | None = None
    """The receipt of the latest work."""
    since: int = 0
    """The `Lease.since` of that work."""
    output: int | None = None
    """The receipt of the latest output."""
    transfer: int | None = None
    """The receipt of the transfer that gave it to `role`."""
    landing: int | None = None

    feedback: list[str] = Field(default_factory=list)
    """Why the latest work was refused."""
    failure: str | None = None
    """Why the latest turn brought nothing."""
    tried: list[str] = Field(default_factory=list)
    decided: list[str] = Field(default_factory=list)

    @property
    def objections(self) -> list[str]:
        """All that stands against the task. A crash does not hide the findings before it."""
        return [*self.feedback, self.failure] if self.failure else self.feedback


class Lease(Record):
    """The right to do one thing: a turn, a landing or the audit."""

    id: str
    """Stable across restarts."""
    stage: Stage
    task_id: str = ""
    role: str = ""
    since: int
    """How many arrivals there were when it was granted: all that its holder can know of."""

    @property
    def is_turn(self) -> bool:
        return self.stage in (Stage.WORK, Stage.REVIEW)
