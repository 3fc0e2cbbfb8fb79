"""It sees all that happens in a night, notes the facts, and holds the promises against them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import wraps

from handrail.agents import Turn
from handrail.models import Entry, Failed, Gate, Handoff, Kind, Lease, Stage, Usage, Verdict, Work
from handrail.state import StateView
from handrail.testing.simulation import promises
from handrail.testing.simulation.promises import Facts, ObservedTurn
from handrail.views.snapshot import Result

_NODES_A_TURN = 100  # far more than a turn, its landing and the heartbeats between them take


class BrokenPromise(AssertionError):
    def __init__(self, promise: str, what: str) -> None:
        super().__init__(promise, what)
        self.promise, self.what = promise, what
        self.seed: int | None = None

    def __str__(self) -> str:
        return f"{self.promise} is broken: {self.what}"


class Monitor:
    """What goes wrong in a job's thread is only noted. The next look at the state raises it."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._view = StateView({"leases": {}})
        self._looks = self._entries = 0
        self._broken: list[tuple[str, str]] = []

    def raise_if_broken(self, more: Iterable[tuple[str, str]] = ()) -> None:
        for promise, what in (*self._broken, *more):
            raise BrokenPromise(promise, what)

    @contextmanager
    def watching(self, turn: Turn) -> Iterator[ObservedTurn]:
        facts, lease = self.facts, turn.lease
        deed = ObservedTurn(lease.id, lease.task_id, lease.role, lease.stage, turn.handoff)
        self._broken += promises.at_a_turn(facts, deed, turn)
        facts.turns[lease.id] = facts.running[lease.id] = deed
        try:
            yield deed
        except Exception:
            deed.returned = Failed()
            raise
        finally:
            del facts.running[lease.id]

    def spent(self, lease: Lease, usage: Usage) -> None:
        self.facts.spent[lease.task_id] += usage
        self.facts.spent_by[lease.role] += usage
        self._broken += promises.at_a_call(self.facts, lease.task_id, lease.role)

    def recorded(self, lease_id: str) -> None:
        facts = self.facts
        deed = None if lease_id in facts.recorded else facts.turns.get(lease_id)
        facts.recorded.add(lease_id)
        if deed and deed.stage == Stage.WORK:
            facts.last_turn[deed.task_id] = deed
            facts.failures[deed.task_id] += isinstance(deed.returned, Failed)
            if isinstance(deed.returned, Work):
                facts.work[deed.task_id] = deed
        elif deed and isinstance(deed.returned, Verdict) and deed.returned.approved:
            self.approved(deed.task_id, deed.role)

    def approved(self, task_id: str, by: object) -> None:
        if work := self.facts.work.get(task_id):
            work.approvals.add(by)

    def overheard(self, gate: Gate) -> Gate:
        @wraps(gate)
        def judge(handoff: Handoff) -> str | None:
            if (said := gate(handoff)) is None:
                self.approved(handoff.task_id, gate)
            return said

        return judge

    def check_ran(self, command: str) -> None:
        if command not in self.facts.checks:
            self._broken.append(("P5", f"{command!r} was run, and is not the user's"))

    def idle(self, jobs: int) -> None:
        """Time is about to pass."""
        self._broken += promises.at_a_wait(self.facts, self._view, jobs)

    def look(self, view: StateView) -> None:
        """After each node."""
        self._view, self._looks = view, self._looks + 1
        if self._looks > _NODES_A_TURN * (len(self.facts.turns) + 10):
            self._broken.append(("P1", "the graph goes round with no turn to show for it"))
        if len(view.state["ledger"]) < self._entries:
            self._broken.append(("P9", "the ledger has lost entries"))
        for entry in view.ledger(self._entries):
            self._entries += 1
            self._read(entry, view)
        self.raise_if_broken()

    def concluded(self, result: Result, seconds: float) -> None:
        self.raise_if_broken(promises.at_an_ending(self.facts, self._view, result, seconds))

    def _read(self, entry: Entry, view: StateView) -> None:
        facts, task_id = self.facts, entry.task_id or ""
        match entry.kind:
            case Kind.ACCEPTED | Kind.UNCHANGED:
                facts.accepted.add(task_id)
                self._broken += promises.at_an_acceptance(facts, view, task_id)
            case Kind.UNDONE:
                facts.accepted.discard(task_id)
            case Kind.LANDED:
                self._broken += promises.at_a_landing(facts, view, task_id)
            case Kind.REOPENED:
                facts.failures[task_id] = facts.moves[task_id] = 0
            case Kind.HANDED_OFF if entry.code == "to_worker":
                facts.moves[task_id] += 1
