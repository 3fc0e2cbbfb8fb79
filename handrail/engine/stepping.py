"""Stepping through a run: the run is driven in a background thread, which pauses between steps.

The caller's thread only waits. So an interrupt there loses nothing: the step continues to its end,
and the next call returns it.
"""

import asyncio
import atexit
import threading
from collections import deque
from collections.abc import Container, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Literal

from handrail.engine.driver import Loop, NodeListener, NodeRun, RunDriver
from handrail.engine.handoffs import Grants
from handrail.errors import InputError
from handrail.graph import caps
from handrail.models import CallRecord, Entry, Receipt, RunStatus, is_turn
from handrail.runtime.session import Session
from handrail.state import Roster, StateView
from handrail.state.graph_log import is_state_key, latest_updates, updates_in_turn
from handrail.state.handoffs import handoff_for
from handrail.store import StoreRef
from handrail.threads import spawn
from handrail.views.calls import Calls
from handrail.views.snapshot import Result, Snapshot, Step

Distance = Literal["turn", "node", "end"]
"""How far a run goes before it pauses again."""

_FINISHED = ("receipt", "landing", "audit")

_steppers: dict[Hashable, "Stepper"] = {}
"""The steppers that are driving a run in this process, by the run's identity."""


class _Closed(Exception):
    """Raised between two nodes, to stop driving the run and leave it as it is stored."""


class Stepper:
    """Drives one run in a background thread, and queues its steps for a `Run`."""

    def __init__(self, driver: RunDriver, distance: Distance, loop: Loop | None) -> None:
        self.is_in_use = True
        self._driver, self._is_async, self._loop = driver, loop is not None, loop
        self._builder = step_builder(driver.roster, driver.store_ref, driver.run_id)
        self._steps: deque[Step] = deque()
        self._changed = threading.Condition()
        self._distance: Distance | None = distance
        """How far the caller has asked the run to go. None while it should pause."""
        self._listener: NodeListener = lambda _: None
        self.is_closing = self._has_reported_end = False
        self.outcome: Future[Result] = spawn(partial(copy_context().run, self._drive))
        self.outcome.add_done_callback(lambda _: self._set_distance(None))
        _steppers[driver.identity] = self
        self.outcome.add_done_callback(lambda _: self._unregister())

    @property
    def needs_restart(self) -> bool:
        """Whether the caller has seen the run raise or wait for a person, so a retry may work."""
        return self._has_reported_end and (
            bool(self.outcome.exception()) or self.outcome.result().status == RunStatus.WAITING
        )

    def advance(
        self, distance: Distance, loop: Loop | None, listener: NodeListener | None = None
    ) -> None:
        """Let the run continue. Async agents use `loop` only if the stepping began on a loop."""
        if loop is None and self._would_block():
            raise InputError(
                "turns may be running on this event loop, which waiting for them would block; "
                "go on with `await run.astep()` or `await run.afinish()`"
            )
        with self._changed:
            self._loop = loop if self._is_async else None
            self._listener = listener or self._listener
            if distance == "end" or not (self._steps or self.outcome.done()):
                self._set_distance(distance)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._steps or self.outcome.done())

    def take(self) -> Step | None:
        """Return the next queued step. If the run has ended, return None or raise its error."""
        if self._steps:
            return self._steps.popleft()
        self._has_reported_end = True
        self.outcome.result()
        return None

    def close_soon(self) -> None:
        """Ask the driving thread to release the run, and return at once.

        It waits until the running turns are recorded, so that none is paid for twice.
        """
        self.is_closing = True

    def close(self) -> None:
        self.close_soon()
        if self._would_block():
            self._driver.cancel()
        self._set_distance(None)
        wait([self.outcome])

    def _would_block(self) -> bool:
        """Return whether waiting here would block the event loop that running turns need."""
        session = self._driver.session
        is_busy = self._distance is not None or (session is not None and session.has_jobs)
        with suppress(RuntimeError):
            return is_busy and asyncio.get_running_loop() is self._loop
        return False

    def _set_distance(self, distance: Distance | None) -> None:
        with self._changed:
            self._distance = distance
            self._changed.notify_all()

    def _unregister(self) -> None:
        if _steppers.get(self._driver.identity) is self:
            del _steppers[self._driver.identity]

    def _drive(self) -> Result:
        result = self._driver.go(self._on_node, self._loop, is_stepped=True)
        if self._distance == "node" or (self._distance != "end" and self._builder.has_turn):
            self._steps.extend(self._builder.flush())
        return result

    def _on_node(self, node_run: NodeRun) -> None:
        session = self._driver.session
        assert session is not None
        if self._distance == "end":
            self._listener(node_run)
        else:
            self._add_to_step(node_run, session)
        if self.is_closing:
            raise _Closed
        session.holds_turns = self._builder.is_in_turn and self._distance != "end"
        session.loop = self._loop

    def _add_to_step(self, node_run: NodeRun, session: Session) -> None:
        builder = self._builder
        if builder.is_interrupted_by(node_run):  # a stop collects all finished turns
            self._steps.extend(builder.flush())
        builder.add(node_run)
        is_node = self._distance == "node" and node_run.node not in ("", "finish")
        if is_node or builder.is_complete or self.is_closing:
            with self._changed:
                self._steps.extend(builder.flush())
                self._set_distance("end" if self._distance == "end" else None)
            session.pause(self._wait_to_continue)

    def _wait_to_continue(self, seconds: float) -> bool:
        """Wait for up to `seconds`, and return whether the pause is over."""
        session = self._driver.session
        with self._changed:
            if self._distance is None and not self.is_closing:
                self._changed.wait(seconds)
            if self.is_closing and session and session.has_jobs:
                session.wind_down()
                self._changed.wait(seconds / 20)
                return False
            return self.is_closing or self._distance is not None


def take_over(driver: RunDriver) -> None:
    """Close this process's paused stepper for the same run, if there is one.

    A notebook keeps old `Run` objects alive in its outputs, and they must not lock a new one out.
    """
    if (other := _steppers.get(driver.identity)) and not other.is_in_use:
        other.close()


@atexit.register
def _close_all() -> None:
    for stepper in list(_steppers.values()):
        stepper.close_soon()
        stepper._driver.cancel()
        stepper.close()


class StepBuilder:
    """Groups the nodes that have run into `Step` objects."""

    def __init__(self, roster: Roster, store_ref: StoreRef, run_id: str) -> None:
        self.is_complete = False
        """Whether the latest node ended a step, as only another turn can move the run on."""
        self._roster, self._store_ref, self._run_id = roster, store_ref, run_id
        self._node_runs: list[NodeRun] = []
        self._turn: tuple[Receipt, StateView] | None = None
        """The step's turn, and the state from which it started."""
        self._grants = Grants()

    @property
    def has_turn(self) -> bool:
        return self._turn is not None

    @property
    def is_in_turn(self) -> bool:
        return self.has_turn and not self.is_complete

    def is_interrupted_by(self, node_run: NodeRun) -> bool:
        """Return whether this node brings a second turn before the current step is complete."""
        return self.is_in_turn and _brings_turn(node_run)

    def add(self, node_run: NodeRun) -> None:
        view = node_run.view
        if self.is_complete:
            self._turn = None
        if _brings_turn(node_run):
            receipt = view.receipt()
            self._turn = receipt, self._grants.views.get(receipt.lease_id, view)
        self._grants.add(node_run.writes, view)
        if node_run.node:
            self._node_runs.append(node_run)
        self.is_complete = (
            self.has_turn
            and node_run.node == "orchestrator"
            and caps(view.state) == "collect"
            and all(lease.is_turn for lease in view.leases.values())
        )

    def flush(self, wanted: Container[int] | None = None) -> list[Step]:
        """Return the nodes since the last call as a list of one step.

        The list is empty if no node ran, or if the step's number is not among those `wanted`.
        """
        node_runs, self._node_runs = self._node_runs, []
        if not node_runs or (wanted is not None and node_runs[-1].view.state["step"] not in wanted):
            return []
        receipt = handoff = None
        if self._turn:
            receipt, at_grant = self._turn
            handoff = handoff_for(at_grant, self._roster, at_grant.lease(receipt.lease_id))
        events = (event for each in node_runs for event in each.writes.get("arrivals", ()))
        lease_ids = [event["lease_id"] for event in events if event["kind"] in _FINISHED]
        written = (key for each in node_runs for key, write in each.writes.items() if write)
        entries = (entry for each in node_runs for entry in each.writes.get("ledger", ()))
        read_calls = partial(_read_calls, self._store_ref, self._run_id, lease_ids)
        step = Step(
            number=node_runs[-1].view.state["step"],
            task_id=receipt.task_id if receipt else None,
            role=receipt.role if receipt else None,
            handoff=handoff,
            returned=receipt.returned.model_copy(deep=True) if receipt else None,
            gates=[decision for each in node_runs for decision in each.decisions],
            nodes=[each.node for each in node_runs],
            changed=sorted(set(written)),
            entries=list(map(Entry.model_validate, entries)),
            state=Snapshot(node_runs[-1].view, self._roster),
            calls=Calls(read_calls),
            read_updates=lambda: updates_in_turn(read_calls()),
        )
        return [step]


class _SuperstepBuilder(StepBuilder):
    """Makes a `Step` of each superstep of a workflow's graph."""

    def add(self, node_run: NodeRun) -> None:
        self._node_runs.append(node_run)
        self.is_complete = _brings_turn(node_run)

    def flush(self, wanted: Container[int] | None = None) -> list[Step]:
        if not self.is_complete:
            return []
        node_runs, self._node_runs, self.is_complete = self._node_runs, [], False
        view = node_runs[-1].view
        if wanted is not None and view.state["step"] not in wanted:
            return []
        events, graph = view.state["arrivals"], self._roster.graph
        entries = (entry for each in node_runs for entry in each.writes.get("ledger", ()))
        step = Step(
            number=view.state["step"],
            task_id=None,
            role=None,
            handoff=None,
            returned=None,
            gates=[],
            nodes=list(events[-1]["nodes"]),
            changed=list(filter(is_state_key, events[-1]["entries"][-1]["updated"])),
            entries=list(map(Entry.model_validate, entries)),
            state=Snapshot(view, self._roster),
            calls=Calls(partial(_read_calls, self._store_ref, self._run_id, events[-1]["callers"])),
            read_updates=partial(latest_updates, events, graph),
        )
        return [step]


def step_builder(roster: Roster, store_ref: StoreRef, run_id: str) -> StepBuilder:
    return (_SuperstepBuilder if roster.graph else StepBuilder)(roster, store_ref, run_id)


def _read_calls(store_ref: StoreRef, run_id: str, lease_ids: list[str]) -> list[CallRecord]:
    with store_ref.open(read_only=True) as store:
        return store.calls(run_id).of_turns(lease_ids)


def _brings_turn(node_run: NodeRun) -> bool:
    return any(map(is_turn, node_run.writes.get("arrivals", ())))
