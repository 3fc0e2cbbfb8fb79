"""Where each task stands, and who holds it."""

from enum import StrEnum

from pydantic import Field

from handrail.models.base import Record
from handrail.models.events import Starved
from handrail.models.goal import Task
from handrail.models.handoff import Answer, MessageRef
from handrail.models.limits import TaskReason
from handrail.models.spend import Usage


class TaskStatus(StrEnum):
    OPEN = "open"
    ACCEPTED = "accepted"
    UNCHANGED = "unchanged"
    """It had files to write and changed none, and its check was green before the run."""
    FAILED = "failed"
    BLOCKED = "blocked"
    WAITING = "waiting"
    """For a person's answer or approval."""
    REPLACED = "replaced"
    """The coordinator planned it, it failed, and a later plan does without it."""


PASSED = (TaskStatus.ACCEPTED, TaskStatus.UNCHANGED)
"""These have passed every gate, so what comes after them can start."""
CLOSED = (*PASSED, TaskStatus.REPLACED)
"""Nothing more is owed for these."""


class Stage(StrEnum):
    WORK = "work"
    REVIEW = "review"
    LAND = "land"
    MESSAGE = "message"
    """Of a lease only: a role is woken to read its inbox."""
    AUDIT = "audit"
    """Of a lease only: every accepted task's check runs again."""


class Planned(Record):
    """A task with its place among the others."""

    task: Task
    order: int
    """Its place in task order: as listed, but after those it depends on."""
    path: float
    """The longest path from its start to the end of the goal, with the waits for its files."""
    dependants: list[str] = Field(default_factory=list)
    name: str | None = None
    """What the agent that planned it called it. None if the user did."""
    depth: int = 1
    parent: str | None = None
    """The task that was split into it."""
    parts: list[str] = Field(default_factory=list)
    """What it was split into."""

    @property
    def is_listed(self) -> bool:
        return self.name is None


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
    replans: int = 0
    retries: int = 0
    """Times that a person has given it fresh attempts."""
    stale: int = 0
    """Replies that brought almost no new words."""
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
    edits: int | None = None
    """The receipt of the latest edits, which the next turn starts from."""
    transfer: int | None = None
    """The receipt of the transfer that gave it to `role`."""
    landing: int | None = None
    has_attempted: bool = False
    """Whether `role` had worked on it by the time that it asked for a transfer."""
    held_for: str | None = None
    """The receiver of a handoff that waits for the budget."""

    feedback: list[str] = Field(default_factory=list)
    """Why the latest work was refused."""
    failure: str | None = None
    """Why the latest turn brought nothing."""
    tried: list[str] = Field(default_factory=list)
    decided: list[str] = Field(default_factory=list)
    answers: list[Answer] = Field(default_factory=list)

    @property
    def needs(self) -> Usage:
        """What must be free for its next turn, as far as that is known."""
        return self.starved.needs if self.starved else Usage()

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
    """Empty where the runtime does the work."""
    takes_lane: bool = False
    """Whether it counts towards `max_children`, as all turns do but the coordinator's."""
    is_checking: bool = False
    """Whether its agent has returned, and it has left its lane while its check runs."""
    inbox: list[MessageRef] = Field(default_factory=list)
    since: int
    """How many arrivals there were when it was granted: all that its holder can know of."""

    @property
    def is_turn(self) -> bool:
        return bool(self.role) and self.stage != Stage.LAND
