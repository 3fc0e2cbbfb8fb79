"""Watch a simulated run, note what really happens, and check the promises against that."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import wraps

from handrail.agents import Turn
from handrail.models import (
    Entry,
    Failed,
    Gate,
    Handoff,
    Kind,
    Lease,
    Split,
    Stage,
    Usage,
    Verdict,
    Work,
)
from handrail.state import StateView
from handrail.state.view import amendments_in
from handrail.store.steering import StoredSteering
from handrail.testing.simulation import promises
from handrail.testing.simulation.fakes import Files
from handrail.testing.simulation.promises import Facts, ObservedTurn
from handrail.views.snapshot import Result

_MAX_NODES_PER_TURN = 100  # far more than a turn, its landing and the heartbeats between them take


class BrokenPromise(AssertionError):
    """`simulate` found a run that breaks one of handrail's guarantees.

    Its attribute `seed` is the seed that makes the run happen again.

    Args:
        promise: The guarantee's number in docs/guarantees.md, from "P1" to "P10".
        what: What went wrong.

    Example:
        >>> from handrail.testing import BrokenPromise
        >>> print(BrokenPromise("P3", "5 turns run at once"))
        P3 is broken: 5 turns run at once
    """

    def __init__(self, promise: str, what: str) -> None:
        super().__init__(promise, what)
        self.promise, self.what = promise, what
        self.seed: int | None = None

    def __str__(self) -> str:
        return f"{self.promise} is broken: {self.what}"


class Monitor:
    """Collects the `Facts`, and runs the checks in `promises`.

    A violation in a job's thread is only noted there. It is raised after the next node.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._view = StateView({"leases": {}})
        self._nodes_run = self._entries_seen = self._checks_running = 0
        self._flaked: set[tuple[str, str]] = set()
        self._broken: list[tuple[str, str]] = []

    def raise_if_broken(self, more: Iterable[tuple[str, str]] = ()) -> None:
        for promise, what in (*self._broken, *more):
            raise BrokenPromise(promise, what)

    @contextmanager
    def observe(self, turn: Turn) -> Iterator[ObservedTurn]:
        facts, lease = self.facts, turn.lease
        seen = ObservedTurn(
            lease.id,
            lease.task_id,
            lease.role,
            lease.stage,
            turn.handoff,
            turn.view.task(lease.task_id).writes,
        )
        self._broken += promises.check_turn(facts, seen, turn)
        facts.turns[lease.id] = facts.running[lease.id] = seen
        try:
            yield seen
        except Exception:
            seen.returned = Failed()
            raise
        finally:
            del facts.running[lease.id]

    def spent(self, lease: Lease, usage: Usage) -> None:
        self.facts.spent[lease.task_id] += usage
        self.facts.spent_by[lease.role] += usage
        self._broken += promises.check_spend(self.facts, lease.task_id, lease.role)

    def recorded(self, lease_id: str) -> None:
        facts = self.facts
        seen = None if lease_id in facts.recorded else facts.turns.get(lease_id)
        facts.recorded.add(lease_id)
        if seen and seen.stage == Stage.WORK:
            facts.last_turn[seen.task_id] = seen
            facts.escalated_to.pop(seen.task_id, None)
            facts.failures[seen.task_id] += isinstance(seen.returned, Failed)
            # An empty split hands in the outputs of the parts, if the task has been split before.
            if isinstance(seen.returned, Work) or seen.returned == Split([]):
                facts.work[seen.task_id] = seen
        elif seen and isinstance(seen.returned, Verdict) and seen.returned.approved:
            self.approved(seen.task_id, seen.role)

    def approved(self, task_id: str, by: object) -> None:
        if work := self.facts.work.get(task_id):
            work.approvals.add(by)

    def wrap_gate(self, gate: Gate) -> Gate:
        """Wrap a user's gate, to note the work that it accepts."""

        @wraps(gate)
        def wrapped(handoff: Handoff) -> str | None:
            if (refusal := gate(handoff)) is None:
                self.approved(handoff.task_id, gate)
            return refusal

        return wrapped

    @contextmanager
    def checking(self, command: str) -> Iterator[None]:
        if command not in (*self.facts.checks, *self.facts.former_checks):
            self._broken.append(("P5", f"{command!r} was run, but is not one of the user's checks"))
        self._checks_running += 1
        if self._checks_running > self.facts.limits.checks_at_once:
            self._broken.append(("P3", f"{self._checks_running} checks run at once"))
        try:
            yield
        finally:
            self._checks_running -= 1

    def fails_by_chance(self, command: str, files: Files, is_unlucky: bool) -> bool:
        """Return whether a check flakes. It does so only once on the same files."""
        key = command, json.dumps(files, sort_keys=True)
        if is_flake := is_unlucky and key not in self._flaked:
            self._flaked.add(key)
        return is_flake

    def idle(self, jobs: int) -> None:
        """Check for an unused lane, just before the clock moves on."""
        self._broken += promises.check_idle(self.facts, self._view, jobs)

    def after_node(self, view: StateView) -> None:
        self._view, self._nodes_run = view, self._nodes_run + 1
        if self._nodes_run > _MAX_NODES_PER_TURN * (len(self.facts.turns) + 10):
            self._broken.append(("P1", "the graph keeps running nodes but starts no turn"))
        if len(view.state["ledger"]) < self._entries_seen:
            self._broken.append(("P9", "the ledger has lost entries"))
        for entry in view.ledger(self._entries_seen):
            self._entries_seen += 1
            self._check_entry(entry, view)
        self.raise_if_broken()

    def after_session(self, result: Result, seconds: float) -> None:
        self.raise_if_broken(promises.check_ending(self.facts, self._view, result, seconds))

    def after_steering(self, result: Result, stored: StoredSteering) -> None:
        is_pending = stored.notes(self._view) or stored.amendment(self._view)
        if is_pending and result.status == "done" and not self.facts.stop_requested:
            raise BrokenPromise("P9", "the run is done without a person's note or amendment")

    def _check_entry(self, entry: Entry, view: StateView) -> None:
        facts, task_id = self.facts, entry.task_id or ""
        match entry.kind:
            case Kind.ACCEPTED | Kind.UNCHANGED:
                facts.accepted.add(task_id)
                self._broken += promises.check_acceptance(facts, view, task_id)
            case Kind.AMENDED if not task_id:
                facts.amend(amendments_in(view.state["arrivals"])[-1].selected_goal(), view)
            case Kind.AMENDED:
                facts.restart(task_id)
            case Kind.TOLD:
                facts.notes[task_id].append(entry.reason)
            case Kind.NOTICE if entry.code == "called_off":
                facts.called_off.add(lease_id := entry.data["lease"])
                if lease_id in facts.running:
                    self._broken.append(("P3", f"{lease_id} was called off, and still runs"))
            case Kind.UNDONE:
                facts.accepted.discard(task_id)
            case Kind.REFUSED if entry.code in ("check_failed", "landing_failed", "broke_check"):
                self._broken += promises.check_blame(facts, view, task_id)
            case Kind.LANDED:
                self._broken += promises.check_landing(facts, view, task_id)
            case Kind.FAILED | Kind.BLOCKED:
                facts.have_stopped.add(task_id)
            case Kind.ESCALATED:
                facts.failures[task_id] = 0
                facts.escalated_to[task_id] = facts.roster.escalations[entry.role or ""]
            case Kind.REOPENED:
                facts.failures[task_id] = facts.handoffs[task_id] = 0
            case Kind.HANDED_OFF if entry.code == "to_worker":
                facts.handoffs[task_id] += 1
