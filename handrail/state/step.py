"""What happened in one step."""

from dataclasses import dataclass
from numbers import Integral

from handrail.errors import InputError
from handrail.state.arrivals import Starved
from handrail.state.drawing import draw
from handrail.state.handoff import Handoff
from handrail.state.ledger import Entry
from handrail.state.record import Record
from handrail.state.returns import Return
from handrail.state.snapshot import Snapshot
from handrail.state.spend import Usage


class Decision(Record):
    gate: str
    """An edge of the graph, such as `handoff`; or within that `check`, or a gate of your own."""
    admitted: bool
    reason: str


@dataclass(frozen=True, repr=False)
class Step:
    """One turn through the graph, with the landing that follows from it. Or else one node."""

    number: int
    """How many turns have been collected. `run.at(number)` is the state after the step."""
    task_id: str | None
    role: str | None
    handoff: Handoff | None
    """What the agent was given. These four are None at a node that no turn is passing."""
    returned: Return | Starved | None
    gates: list[Decision]
    nodes: list[str]
    changed: list[str]
    """The keys of the state that were written."""
    entries: list[Entry]
    """What was added to the ledger."""
    state: Snapshot

    @property
    def spend(self) -> Usage:
        """What was charged in this step, in any lane. `state.spend` is the total."""
        return sum((entry.usage for entry in self.entries if entry.usage), Usage())

    def __repr__(self) -> str:
        turn = f"{self.role} on {self.task_id}, {self.returned.kind}; " if self.returned else ""
        return f"<Step {self.number}: {turn}{' → '.join(self.nodes)}>"

    def _repr_html_(self) -> str:
        return draw("step", step=self, state=self.state.view.state)


When = int | Step | Snapshot
"""A step's number, or what has one. -1 is the latest, and -2 the one before."""


def step_number(when: When, first: int, last: int, whose: str) -> int:
    if isinstance(when, Step | Snapshot):
        when = when.number if isinstance(when, Step) else when.step
    if not isinstance(when, Integral):
        raise InputError(f"a step is given by a whole number, not by {when!r}")
    number = when + last + 1 if when < 0 else when
    if not first <= number <= last:
        raise InputError(f"{whose} has steps {first} to {last}, not {when}")
    return int(number)
