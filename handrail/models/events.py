"""The events of a run: how the outcome of everything slow or uncertain enters the state.

The `collect` node appends each event to the state key `arrivals`. A run's decisions are a pure
function of the goal, the team and these events, so a replay needs nothing else.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from handrail.errors import first_few
from handrail.models.base import DEFERRED, Json, Record, Tagged
from handrail.models.graphs import GRAPH, GraphEntry, GraphOutline, Row
from handrail.models.handoff import Message
from handrail.models.ledger import Kind
from handrail.models.limits import RunReason
from handrail.models.returns import Return
from handrail.models.role import Contract, RoleSignature
from handrail.models.spend import BudgetCap, Charge, Usage
from handrail.models.steering import Amendment, Note


class CheckRun(Record):
    """The result of running a check or a guard once."""

    command: str
    """The shell command, or the name of the function."""
    exit_code: int | None
    """None if the command ran out of time."""
    output: str
    is_python: bool = False
    """Whether it was a function. Its `exit_code` is then 1 for a failure."""
    failed_tests: list[str] = Field(default_factory=list)
    """The tests that made a guard fail, if it writes a report."""

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def ending(self) -> str:
        if self.exit_code is None:
            return "ran out of time"
        if self.is_python:
            return "passed" if self.passed else "failed"
        return f"exited {self.exit_code}"

    def __str__(self) -> str:
        tests = f", and {first_few(self.failed_tests)} failed" if self.failed_tests else ""
        return f"`{self.command}` {self.ending}{tests}:\n{self.output}".rstrip(":\n")


class Change(Record):
    """The edits that a turn made to its clone, read from git and not from the agent's reply."""

    base: str
    """The commit that the turn started from."""
    files: list[str]
    """Every path that the turn changed."""
    forbidden: list[str]
    """The changed paths that the task may not change."""
    digest: str
    """A hash that is equal for equal edits, whatever commit they were made on."""
    diff: str
    """The permitted edits, for reading."""
    patch: str
    """The permitted edits, byte for byte: a binary patch, deflated, in base 64."""
    conflicts: list[str] = Field(default_factory=list)
    """The paths whose earlier edits the turn began without, as they had a conflict with `base`."""

    @property
    def trailer(self) -> str:
        """The line by which a commit with these edits is known after a squash or a rebase."""
        return f"Handrail-Change: {self.digest[:16]}"


class Starved(Tagged):
    """The budget ended a turn. The agent is not at fault, so no attempt is used."""

    kind: Literal["starved"] = "starved"
    cap: BudgetCap
    needs: Usage
    """The budget that must be free for the turn to get further next time."""


class Incident(Record):
    """A note for the ledger that affects no decision, such as a late result or a dead worker."""

    kind: Kind
    reason: str
    task_id: str | None = None
    role: str | None = None

    @property
    def code(self) -> str:
        return "late_result" if self.kind == Kind.REFUSED else self.kind.value


class ForkOrigin(Record):
    """The point at which a fork left its parent run."""

    run_id: str
    step: int
    arrivals: int
    entries: int
    """`arrivals` and `entries` count the events and the ledger entries taken from the parent."""
    limits: Json = Field(default_factory=dict)
    """The limits that differ from the team's."""
    start: Json
    """The rest of the fork's first state, from which a replay of the fork starts."""


class SharedRead(Record):
    """The shared keys as a turn read them. A replay compares them to notice a changed reducer."""

    at: int
    """The index of the latest event at the time of the read."""
    shared: Json


class _Event(Tagged):
    seconds: float = 0.0
    """How long the run had been running, not counting the time between a stop and a resume."""
    began: float = 0.0
    """The value of `seconds` when the finished job started."""
    charges: list[Charge] = Field(default_factory=list)
    """The charges since the previous event, from all turns."""
    incidents: list[Incident] = Field(default_factory=list)
    is_stopping: bool = False
    """Whether the run has been told to stop, so that nothing new may start."""


class FromPeople(_Event):
    """An event that brings in what people have stored for the run."""

    answers: dict[str, str] = Field(default_factory=dict)
    """The answers, by question id."""
    notes: list[Note] = Field(default_factory=list)
    amendment: Amendment | None = None


class Sync(Record):
    """The user has asked for the run's commits to be made again, on a new base or for a retry."""

    name: str
    """The base branch, or whatever else the user has named."""
    onto: str
    tip: str
    """Where the run's branch is, and stays until all is green."""
    merged: list[str] = Field(default_factory=list)
    """The tasks whose work `onto` has got."""
    kept: list[str] = Field(default_factory=list)
    """For a retry, the tasks that landed before the retried one. Their commits stay."""


class Opened(FromPeople):
    """A driver has started or resumed the run."""

    kind: Literal["opened"] = "opened"
    run_id: str
    opened_at: int = 0
    """The seconds since 1970, by which a rerun knows which dates have moved with the clock."""
    utc_offset: int = 0
    """The seconds by which the machine's clock was ahead of UTC."""
    limits: Json = Field(default_factory=dict)
    """The limits that the user changed on resuming."""
    edited_caps: list[str] = Field(default_factory=list)
    """Those of the `limits` that changed because the `Workflow` has another value for them."""
    caps: Json = Field(default_factory=dict)
    """The values of the `EXECUTOR_CAPS` from here on. A replay compares them to notice a change."""
    retries: dict[str, str] = Field(default_factory=dict)
    """The tasks that the user gives fresh attempts, each with a note that may be empty."""
    shared: Json = Field(default_factory=dict)
    """The first values of the shared keys. Only a run's first event has them."""
    input: Json = Field(default_factory=dict)
    """The input of a workflow's graph, as `stored_alone` gives it. Only the first event has it."""
    graph: GraphOutline | None = None
    """A workflow's graph, from here on."""
    shares: list[str] = Field(default_factory=list)
    """The workspace's `shares`, from here on."""
    exempt_tests: list[str] = Field(default_factory=list)
    """The tests that the guard allows to fail, from here on."""
    branch: str | None = None
    base: str | None = None
    """The branch that was checked out. Only the first event has it."""
    sync: Sync | None = None
    head: str | None = None
    notices: list[str] = Field(default_factory=list)
    roles: dict[str, RoleSignature] = Field(default_factory=dict)
    contract: Contract | None = None
    origin: ForkOrigin | None = None


class Receipt(_Event):
    """A turn has finished."""

    kind: Literal["receipt"] = "receipt"
    lease_id: str
    task_id: str
    role: str
    stage: str = "work"
    returned: Annotated[Return | Starved, Field(discriminator="kind")]
    messages: list[Message] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    """The agent's requests that were refused during the turn, such as a second transfer."""
    notices: list[str] = Field(default_factory=list)
    change: Change | None = None
    check: CheckRun | None = None
    glimpse: SharedRead | None = None
    interrupt: Json = Field(default_factory=dict)
    """If the `Ask` comes from a graph's `interrupt`, what that was given, under `value`."""
    edited: Json = Field(default_factory=dict)
    """The fields of `returned` that the user replaced at a fork."""
    needed: dict[str, float] = Field(default_factory=dict)
    """For each budget cap, the lowest value under which the turn would have got this far."""
    last_note: int = 0
    """The index of the event with the latest note from a person that the turn was given."""


class Landing(_Event):
    """Approved work was applied to the head of the branch, and has landed or been refused."""

    kind: Literal["landing"] = "landing"
    lease_id: str
    task_id: str
    base: str
    head: str
    """The new commit, or `base` if the work was refused or changes nothing."""
    refusal: str | None = None
    is_conflict: bool = False
    """Whether the work was refused only because another task landed first."""
    conflicts: list[str] = Field(default_factory=list)
    """The files that could not be merged."""
    is_unchanged: bool = False
    """Whether nothing shows that any work was done."""
    is_as_rejected: bool = False
    """Whether it did not land because its edits are those that a person sent back."""
    dropped: list[str] = Field(default_factory=list)
    """The files whose edits were lost in a conflict, if the rest needs a person's approval."""

    @property
    def needs_approval(self) -> bool:
        """Whether the work passed its checks, but may land only if a person approves."""
        return bool(self.dropped) or self.is_as_rejected


class Audit(_Event):
    """The checks of all accepted tasks have run once more, on the combined work."""

    kind: Literal["audit"] = "audit"
    lease_id: str
    red: CheckRun | None = None
    broken: str | None = None
    """The task whose check failed. `red` is that run of the check."""
    culprit: str | None = None
    """The task whose landing broke the check. The branch was reset to before that landing."""
    ends_sync: bool = False
    """Whether the branch has moved to the commits that a sync made."""


class Halt(_Event):
    """The driver cannot continue. Open leases stay in the state for a resume."""

    kind: Literal["halt"] = "halt"
    reason: RunReason
    detail: str = ""


class Billed(_Event):
    """No job has finished for a while, but there are charges or incidents to record."""

    kind: Literal["billed"] = "billed"


class Checking(_Event):
    """A turn's agent has returned and its check is slow, so its lane can go to waiting work."""

    kind: Literal["checking"] = "checking"
    lease_id: str


class Answered(FromPeople):
    """A person has given answers, notes or an amendment while the run was running."""

    kind: Literal["answered"] = "answered"


class GraphProgress(_Event):
    """A workflow's graph has got further. This is a step if it has `nodes`."""

    kind: Literal["progress"] = "progress"
    number: int
    """How many payloads the graph's jobs had sent, up to the last one in this event."""
    rows: list[Row] = Field(default_factory=list)
    """The new rows of the run's table of values."""
    entries: list[GraphEntry]
    nodes: list[str] = Field(default_factory=list)
    """The names of the nodes whose superstep the last entry ends."""
    callers: list[str] = Field(default_factory=list)
    """The ids of the nodes whose model calls belong to the step."""


Finished = Receipt | Landing | Audit
RunEvent = Opened | Finished | GraphProgress | Checking | Answered | Billed | Halt

_ADAPTER: TypeAdapter[RunEvent] = TypeAdapter(
    Annotated[RunEvent, Field(discriminator="kind")], config=DEFERRED
)


def read_event(stored: Mapping[str, Any]) -> RunEvent:
    return _ADAPTER.validate_python(stored)


def is_turn(stored: Mapping[str, Any]) -> bool:
    """Return whether a stored event begins a step: the end of a turn, or of a graph's superstep."""
    if stored["kind"] == "receipt":
        return bool(stored["role"]) and stored.get("stage") != GRAPH
    return "nodes" in stored


def callers_in(events: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the ids under which the calls of these events are stored: of leases, and of nodes."""
    for event in events:
        yield from filter(None, [event.get("lease_id")])
        for entry in event.get("entries", ()):
            if entry["kind"] == "node":
                yield from (entry["id"], *entry.get("inner", ()))
            elif entry["kind"] == "invocation":
                yield entry["parent"]


def has_user_input(stored: Mapping[str, Any]) -> bool:
    """Return whether an event has a person's changes. They belong to the next step."""
    return any(map(stored.get, ("answers", "notes", "amendment", "retries", "limits", "sync")))
