"""Everything slow or uncertain enters the state through `collect`, as one of these records.

The decisions are a pure function of the goal, the team and this list, which is why it is all that
a replay needs.
"""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from handrail.models.base import Json, Record, Tagged
from handrail.models.handoff import Message
from handrail.models.ledger import Kind
from handrail.models.limits import RunReason
from handrail.models.returns import Return
from handrail.models.role import Contract, RoleSignature
from handrail.models.spend import BudgetCap, Charge, Usage


class CheckRun(Record):
    """One run of a check or a guard."""

    command: str
    exit_code: int | None
    """None if it ran out of time."""
    output: str

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def __str__(self) -> str:
        ending = "ran out of time" if self.exit_code is None else f"exited {self.exit_code}"
        return f"`{self.command}` {ending}:\n{self.output}".rstrip(":\n")


class Change(Record):
    """What a turn did to its clone, read from the tree and not from the agent's account."""

    base: str
    """The commit it started from."""
    files: list[str]
    """Every path that it touched."""
    forbidden: list[str]
    """Those of them that the task may not change."""
    digest: str
    """Equal for equal edits, whatever commit they were made on."""
    diff: str
    """The permitted edits, for reading."""
    patch: str
    """The permitted edits, byte for byte: a binary patch, deflated, in base 64."""


class Starved(Tagged):
    """The budget ended a turn. It is no fault of the agent's, so no attempt is used."""

    kind: Literal["starved"] = "starved"
    cap: BudgetCap
    needs: Usage
    """What must be free for the turn to get further next time."""


class Incident(Record):
    """Something for the ledger that decides nothing, such as a late result or a dead worker."""

    kind: Kind
    reason: str
    task_id: str | None = None
    role: str | None = None

    @property
    def code(self) -> str:
        return "late_result" if self.kind == Kind.REFUSED else "notice"


class ForkOrigin(Record):
    """Where a fork left the run that it came from."""

    run_id: str
    step: int
    arrivals: int
    entries: int
    """How many arrivals, and how many ledger entries, are that run's."""
    limits: Json = Field(default_factory=dict)
    """Those that are not the team's own."""
    start: Json
    """The rest of the fork's first state, which is where a replay of it starts."""


class SharedRead(Record):
    """The shared keys as a turn read them, by which a replay notices a changed reducer."""

    at: int
    """The index of the latest arrival then."""
    shared: Json


class _Stamped(Tagged):
    seconds: float = 0.0
    """How long the run had been driven."""
    began: float = 0.0
    """What `seconds` was when the job that has now finished was started."""
    charges: list[Charge] = Field(default_factory=list)
    """What was charged since the arrival before, in any lane."""
    incidents: list[Incident] = Field(default_factory=list)
    is_stopping: bool = False
    """Whether the run has been told to stop, so that nothing new may start."""


class Opened(_Stamped):
    """A driver has taken the run, for the first time or to resume it."""

    kind: Literal["opened"] = "opened"
    run_id: str
    limits: Json = Field(default_factory=dict)
    """The limits that the user changed on resuming."""
    caps: Json = Field(default_factory=dict)
    """The `EXECUTOR_CAPS` from here on, by which a replay notices that one has changed."""
    answers: dict[str, str] = Field(default_factory=dict)
    """Those given while nobody drove the run."""
    retries: dict[str, str] = Field(default_factory=dict)
    """Failed tasks that the user gives fresh attempts, each with a note that may be empty."""
    branch: str | None = None
    head: str | None = None
    notices: list[str] = Field(default_factory=list)
    roles: dict[str, RoleSignature] = Field(default_factory=dict)
    contract: Contract | None = None
    origin: ForkOrigin | None = None


class Receipt(_Stamped):
    """A turn has finished."""

    kind: Literal["receipt"] = "receipt"
    lease_id: str
    task_id: str
    role: str
    stage: str = "work"
    returned: Annotated[Return | Starved, Field(discriminator="kind")]
    messages: list[Message] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    """What the agent was refused within the turn, such as a second transfer."""
    notices: list[str] = Field(default_factory=list)
    change: Change | None = None
    check: CheckRun | None = None
    glimpse: SharedRead | None = None
    needed: dict[str, float] = Field(default_factory=dict)
    """The lowest of each budget cap under which the turn would have got this far."""


class Landing(_Stamped):
    """Approved work was tried on the head of the branch."""

    kind: Literal["landing"] = "landing"
    lease_id: str
    task_id: str
    base: str
    head: str
    """The new commit, or `base` if the work was refused or changes nothing."""
    refusal: str | None = None
    is_conflict: bool = False
    """Whether it was refused only because another task got there first."""
    is_unchanged: bool = False
    """Whether nothing shows that any work was done."""


class Audit(_Stamped):
    """The accepted tasks' checks ran once more, on everything together."""

    kind: Literal["audit"] = "audit"
    lease_id: str
    red: CheckRun | None = None
    broken: str | None = None
    """The task whose check is red."""
    culprit: str | None = None
    """The task whose landing turned it red. The branch is back where it was before that."""


class Halt(_Stamped):
    """The driver can go no further. Open leases stay in the state for a resume."""

    kind: Literal["halt"] = "halt"
    reason: RunReason
    detail: str = ""


class Billed(_Stamped):
    """Nothing has finished for a while, but there are charges or incidents to show."""

    kind: Literal["billed"] = "billed"


class Checking(_Stamped):
    """A turn's agent has returned, and its check is slow, while other work waits for a lane."""

    kind: Literal["checking"] = "checking"
    lease_id: str


class Answered(_Stamped):
    """A person has answered while the run was being driven."""

    kind: Literal["answered"] = "answered"
    answers: dict[str, str]
    """By question id."""


Finished = Receipt | Landing | Audit
RunEvent = Opened | Finished | Checking | Answered | Billed | Halt

_ARRIVAL: TypeAdapter[RunEvent] = TypeAdapter(Annotated[RunEvent, Field(discriminator="kind")])


def read_event(stored: Json) -> RunEvent:
    return _ARRIVAL.validate_python(stored)


def is_turn(stored: Json) -> bool:
    """Whether an arrival begins a step."""
    return stored["kind"] == "receipt" and bool(stored["role"])


def is_by_a_person(stored: Json) -> bool:
    """Whether it brings an answer, a retry or a new limit, which belong to the next step."""
    return any(map(stored.get, ("answers", "retries", "limits")))
