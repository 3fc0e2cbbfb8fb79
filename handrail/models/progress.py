"""How far each task has got, and the leases under which it is worked on."""

from enum import StrEnum

from pydantic import Field

from handrail.models.base import Record
from handrail.models.events import Starved
from handrail.models.goal import Task
from handrail.models.handoff import Answer, MessageRef
from handrail.models.limits import TaskReason
from handrail.models.spend import NO_USAGE, Usage


class TaskStatus(StrEnum):
    OPEN = "open"
    ACCEPTED = "accepted"
    UNCHANGED = "unchanged"
    """It had files to write and changed none, and its check was green before the run."""
    FAILED = "failed"
    BLOCKED = "blocked"
    WAITING = "waiting"
    """It waits for a person's answer or approval."""
    REPLACED = "replaced"
    """The coordinator planned it, it failed, and a later plan does without it."""
    CANCELLED = "cancelled"
    """An amendment dropped it, or the run has only some other tasks."""


PASSED = (TaskStatus.ACCEPTED, TaskStatus.UNCHANGED)
"""A task with one of these has passed every gate, so the tasks after it can start."""
DROPPED = (TaskStatus.REPLACED, TaskStatus.CANCELLED)
"""A task with one of these is not part of the goal any more."""
CLOSED = (*PASSED, *DROPPED)
"""A task with one of these needs no more work."""
UNCHANGED_TEXT = "it changed no file, and its check already passed before the run"


class Stage(StrEnum):
    WORK = "work"
    REVIEW = "review"
    LAND = "land"
    MESSAGE = "message"
    """Only a lease has this stage. A role is woken to read its messages."""
    AUDIT = "audit"
    """Only a lease has this stage. Every accepted task's check runs again."""
    GRAPH = "graph"
    """Only a lease has this stage. A workflow's graph runs, for as many steps as it takes."""


class Planned(Record):
    """A task with its place among the others."""

    task: Task
    order: int
    """Its place in task order: as listed, but after those it depends on."""
    path: float
    """The expected seconds from its start to the end of the goal, including waits for files."""
    dependants: list[str] = Field(default_factory=list)
    name: str | None = None
    """The id that the agent which planned it asked for. None if the user listed it."""
    depth: int = 1
    parent: str | None = None
    """The task that was split into it."""
    parts: list[str] = Field(default_factory=list)
    """The tasks that it was split into."""

    @property
    def is_listed(self) -> bool:
        """Whether the user gave it, and not an agent."""
        return self.name is None


class Progress(Record):
    """How far one task has got. Large values stay in the events, and this holds their indexes."""

    status: TaskStatus = TaskStatus.OPEN
    reason: TaskReason | None = None
    stage: Stage = Stage.WORK
    waits: int = 0
    """How many tasks it still waits for."""
    without: list[str] = Field(default_factory=list)
    """The failed tasks that it goes on without. If it has begun, their retry does not affect it."""
    owns: bool = False
    """Whether it holds its `writes`, which it does from its first turn until it closes."""
    claims: list[str] = Field(default_factory=list)
    """The shared files that it owns, since its work had a conflict in them."""
    claimed_at: int = 0
    """The index of the landing with its first conflict."""
    leases: int = 0
    """How many leases it has had, which numbers the next."""
    role: str | None = None
    """The worker that has it."""
    reviewers: list[str] = Field(default_factory=list)
    """The reviewers that have not approved the work yet."""

    attempt: int = 1
    first_attempt: int = 1
    """The attempt at which `role` got it."""
    escalated_by: list[str] = Field(default_factory=list)
    """The roles that have failed at it, and so lost it to their `escalate_to`."""
    handoffs: int = 0
    replans: int = 0
    has_empty_split: bool = False
    """Whether its worker has returned a split with no tasks."""
    retries: int = 0
    """How often it was given fresh attempts, by a person or by an escalation."""
    stale: int = 0
    """How many replies brought almost no new words."""
    failed_reviews: int = 0
    """How many reviews of this work ended without a verdict."""
    spent: Usage = NO_USAGE
    starved: Starved | None = None

    work: int | None = None
    """The index of the receipt with the latest work. The indexes below are alike."""
    since: int = 0
    """The `Lease.since` of that work."""
    output: int | None = None
    edits: int | None = None
    """The latest edits, which the next turn starts from."""
    transfer: int | None = None
    """The transfer that gave the task to `role`."""
    landing: int | None = None
    rejected: int | None = None
    """The edits that a person sent back after they had landed."""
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
    notes: list[tuple[int, str]] = Field(default_factory=list)
    """A person's notes that no turn has read, each with the index of its event."""
    restarted_at: int = 0
    """The index of the event at which it was changed. Its earlier turns count for nothing."""

    @property
    def needs(self) -> Usage:
        """What must be free for its next turn, as far as that is known."""
        return self.starved.needs if self.starved else NO_USAGE

    @property
    def objections(self) -> list[str]:
        """The feedback and the failure together, so that a crash hides no earlier finding."""
        return [*self.feedback, self.failure] if self.failure else self.feedback


class Lease(Record):
    """Permission to do one job: a turn, a landing or an audit."""

    id: str
    """It stays the same when the run is resumed."""
    stage: Stage
    task_id: str = ""
    role: str = ""
    """Empty if no agent does the job."""
    takes_lane: bool = False
    """Whether it counts towards `max_children`, as all turns do but the coordinator's."""
    is_checking: bool = False
    """Whether its agent has returned, and it has left its lane while its check runs."""
    inbox: list[MessageRef] = Field(default_factory=list)
    since: int
    """How many events there were when it was granted. Its holder has seen no later one."""

    @property
    def is_turn(self) -> bool:
        return bool(self.role) and self.stage != Stage.LAND

    @property
    def calls_an_agent(self) -> bool:
        """Whether it is a turn of a team's role. A workflow's whole graph is a turn too."""
        return self.is_turn and self.stage != Stage.GRAPH
