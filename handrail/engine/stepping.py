"""Stepping through a run. The loop runs in its own thread, which waits between steps.

So the caller only ever waits, and an interrupt there costs nothing: the step goes on to its end,
and the next call returns it.
"""

import asyncio
import atexit
import threading
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Literal

from handrail.engine.driver import Loop, NodeListener, NodeRun, RunDriver
from handrail.errors import InputError
from handrail.graph import caps
from handrail.models import Entry, Handoff, Receipt, RunStatus, is_turn
from handrail.runtime.session import Session
from handrail.state import Roster, StateView
from handrail.state.handoffs import handoff_for
from handrail.threads import spawn
from handrail.views.snapshot import Result, Snapshot, Step

Pace = Literal["turn", "node", "end"]

_steppers: dict[Hashable, "Stepper"] = {}
"""Those that are driving, by their run."""


class _Left(Exception):
    """Leaves the run between two nodes, as it stands."""


class Stepper:
    def __init__(self, driver: RunDriver, pace: Pace, loop: Loop | None) -> None:
        self.is_in_use = True
        self._driver, self._is_async, self._loop = driver, loop is not None, loop
        self._trail = StepBuilder(driver.roster)
        self._steps: deque[Step] = deque()
        self._changed = threading.Condition()
        self._pace: Pace | None = pace
        """How far it has been asked to go. None while it should wait."""
        self._onlooker: NodeListener = lambda visit: None
        self._is_leaving = self._has_told_end = False
        self.outcome: Future[Result] = spawn(partial(copy_context().run, self._go))
        self.outcome.add_done_callback(lambda _: self._set_pace(None))
        _steppers[driver.identity] = self
        self.outcome.add_done_callback(lambda _: self._forget())

    @property
    def has_left(self) -> bool:
        return self._is_leaving

    @property
    def is_spent(self) -> bool:
        """Whether it has told its caller of an error or a wait, after which a new try may work."""
        return self._has_told_end and (
            bool(self.outcome.exception()) or self.outcome.result().status == RunStatus.WAITING
        )

    def ask(self, pace: Pace, loop: Loop | None, onlooker: NodeListener | None = None) -> None:
        """Async agents stay on handrail's own loop, unless the stepping began on the caller's."""
        if loop is None and self._would_block():
            raise InputError(
                "turns may be running on this event loop, which waiting for them would block; "
                "go on with `await run.astep()` or `await run.afinish()`"
            )
        with self._changed:
            self._loop = loop if self._is_async else None
            self._onlooker = onlooker or self._onlooker
            if pace == "end" or not (self._steps or self.outcome.done()):
                self._set_pace(pace)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._steps or self.outcome.done())

    def take(self) -> Step | None:
        if self._steps:
            return self._steps.popleft()
        self._has_told_end = True
        self.outcome.result()
        return None

    def leave(self) -> None:
        """Let go of the run once its running turns are recorded, so that none is paid for twice."""
        self._is_leaving = True

    def close(self) -> None:
        self.leave()
        if self._would_block():
            self._driver.cancel()
        self._set_pace(None)
        wait([self.outcome])

    def _would_block(self) -> bool:
        session = self._driver.session
        is_busy = self._pace is not None or (session is not None and session.has_jobs)
        with suppress(RuntimeError):
            return is_busy and asyncio.get_running_loop() is self._loop
        return False

    def _set_pace(self, pace: Pace | None) -> None:
        with self._changed:
            self._pace = pace
            self._changed.notify_all()

    def _forget(self) -> None:
        if _steppers.get(self._driver.identity) is self:
            del _steppers[self._driver.identity]

    def _go(self) -> Result:
        result = self._driver.go(self._visit, self._loop, is_stepped=True)
        if not self._is_free() and (self._trail.has_turn or self._pace == "node"):
            self._steps.extend(self._trail.cut())
        return result

    def _visit(self, visit: NodeRun) -> None:
        session = self._driver.session
        assert session is not None
        if self._is_free():
            self._onlooker(visit)
        else:
            self._note(visit, session)
        if self._is_leaving:
            raise _Left
        session.holds_turns = self._trail.is_in_turn and not self._is_free()
        session.loop = self._loop

    def _is_free(self) -> bool:
        return self._pace == "end"

    def _note(self, visit: NodeRun, session: Session) -> None:
        trail = self._trail
        if trail.is_overtaken_by(visit):  # as when a stop gathers what has finished
            self._steps.extend(trail.cut())
        trail.add(visit)
        is_node = self._pace == "node" and visit.node not in ("", "finish")
        if is_node or trail.is_whole or self._is_leaving:
            with self._changed:
                self._steps.extend(trail.cut())
                self._set_pace("end" if self._is_free() else None)
            session.pause(self._may_go_on)

    def _may_go_on(self, seconds: float) -> bool:
        session = self._driver.session
        with self._changed:
            if self._pace is None and not self._is_leaving:
                self._changed.wait(seconds)
            if self._is_leaving and session and session.has_jobs:
                self._changed.wait(seconds)
                return False
            return self._is_leaving or self._pace is not None


def take_over(driver: RunDriver) -> None:
    """A notebook's old `Run` lives on in its outputs, and must not lock a new one out."""
    if (other := _steppers.get(driver.identity)) and not other.is_in_use:
        other.close()


@atexit.register
def _end_all() -> None:
    for stepper in list(_steppers.values()):
        stepper.leave()
        stepper._driver.cancel()
        stepper.close()


class StepBuilder:
    def __init__(self, roster: Roster) -> None:
        self.is_whole = False
        """Whether the latest node ended a step: only a further turn could move the run on."""
        self._roster = roster
        self._visits: list[NodeRun] = []
        self._turn: tuple[Receipt, Handoff] | None = None
        self._granted_in: dict[str, StateView] = {}

    @property
    def has_turn(self) -> bool:
        return self._turn is not None

    @property
    def is_in_turn(self) -> bool:
        return self.has_turn and not self.is_whole

    def is_overtaken_by(self, visit: NodeRun) -> bool:
        return self.is_in_turn and _brings_turn(visit)

    def add(self, visit: NodeRun) -> None:
        view = visit.view
        if self.is_whole:
            self._turn = None
        if _brings_turn(visit):
            receipt = view.receipt()
            then = self._granted_in.get(receipt.lease_id, view)
            self._turn = receipt, handoff_for(then, self._roster, view.leases[receipt.lease_id])
        self._granted_in = {key: self._granted_in.get(key, view) for key in view.state["leases"]}
        if visit.node:
            self._visits.append(visit)
        self.is_whole = (
            self.has_turn
            and visit.node == "orchestrator"
            and caps(view.state) == "collect"
            and all(lease.is_turn for lease in view.leases.values())
        )

    def cut(self) -> list[Step]:
        """No step, if no node has run."""
        visits, self._visits = self._visits, []
        if not visits:
            return []
        receipt, handoff = self._turn or (None, None)
        written = (key for visit in visits for key, write in visit.writes.items() if write)
        entries = (entry for visit in visits for entry in visit.writes.get("ledger", ()))
        step = Step(
            number=visits[-1].view.state["step"],
            task_id=receipt.task_id if receipt else None,
            role=receipt.role if receipt else None,
            handoff=handoff,
            returned=receipt.returned.model_copy(deep=True) if receipt else None,
            gates=[decision for visit in visits for decision in visit.decisions],
            nodes=[visit.node for visit in visits],
            changed=sorted(set(written)),
            entries=list(map(Entry.model_validate, entries)),
            state=Snapshot(visits[-1].view, self._roster),
        )
        return [step]


def _brings_turn(visit: NodeRun) -> bool:
    return any(map(is_turn, visit.writes.get("arrivals", ())))
