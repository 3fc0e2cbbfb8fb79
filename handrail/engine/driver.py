"""The loop that drives a run, to its end or a step at a time."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from langgraph.pregel import Pregel
from langgraph.runtime import RunControl

from handrail import tracing
from handrail.engine.resume import (
    ResumeOptions,
    answers_to,
    require_same_roles,
    warn_of_ignored_limits,
)
from handrail.errors import InputError, RunBusy, StorageError, Unavailable
from handrail.graph import wire
from handrail.graph.replay import config_for
from handrail.live_output import Screen
from handrail.models import Decision, Goal, Json, Kind, Limits, RunStatus, Update
from handrail.nodes import result_of
from handrail.nodes.finish import unsaved_result
from handrail.remote import Endpoint, RemoteSession
from handrail.rules.gates import listening
from handrail.runtime.context import Location
from handrail.runtime.session import Session
from handrail.state import Roster, StateView
from handrail.store import Store, StoreRef
from handrail.store.connection import SECONDS_TO_COME_BACK
from handrail.store.saver import Saver
from handrail.views.snapshot import Result

_log = logging.getLogger("handrail")


@dataclass(frozen=True)
class Outage:
    place: StoreRef
    run_id: str
    up_since: object
    last: StateView
    is_stopped: Callable[[], bool]

    def is_over(self) -> bool:
        """Waits. Never if only this driver was cut off, or if another has had the run since."""
        deadline, was_away = time.monotonic() + SECONDS_TO_COME_BACK, False
        while self.up_since and time.monotonic() < deadline and not self.is_stopped():
            with suppress(InputError, StorageError), self.place.open() as store:
                stored = store.checkpoints.view(store.checkpoints.latest(self.run_id))
                was_away = was_away or store.connection.up_since != self.up_since
                return was_away and _openings(stored) == _openings(self.last)
            if not was_away:
                patience = f"the run goes on if it is back within {SECONDS_TO_COME_BACK} s"
                _log.warning("run %s: cannot reach %s; %s", self.run_id, self.place.where, patience)
            was_away = True
            time.sleep(0.5)
        return False


def _openings(view: StateView) -> int:
    return sum(event["kind"] == "opened" for event in view.state["arrivals"])


class NodeRun(NamedTuple):
    """A node has run, and its checkpoint is saved. In a stepped run, the next has not begun."""

    node: str
    """Empty for the state that an invocation starts from."""
    writes: Update
    decisions: list[Decision]
    view: StateView


NodeListener = Callable[[NodeRun], object]
Loop = asyncio.AbstractEventLoop


@dataclass(eq=False)
class RunDriver:
    """What it takes to drive one run. Each `go` is one session, but for an outage."""

    run_id: str
    roster: Roster
    location: Location
    place: StoreRef
    goal: Goal | None = None
    """Given until the run has begun."""
    spec: Json | None = None
    changes: ResumeOptions = field(default_factory=ResumeOptions)
    has_edits: bool = True
    """False for a workspace's run that is loaded from a recording, which has only their diffs."""
    executor: Endpoint | None = None
    screen: Screen | None = None
    session: Session | None = None
    _stops: int = 0

    @property
    def identity(self) -> Hashable:
        return self.place, self.run_id

    def go(self, visit: NodeListener, loop: Loop | None, *, is_stepped: bool = False) -> Result:
        self.require_edits()
        try:
            result, outage = self._go_once(visit, loop, is_stepped)
            with suppress(RunBusy):
                while outage and outage.is_over():
                    result, outage = self._go_once(visit, loop, is_stepped)
            return result
        finally:
            self._stops = 0

    def _go_once(
        self, visit: NodeListener, loop: Loop | None, is_stepped: bool
    ) -> tuple[Result, Outage | None]:
        with (
            self.place.open(create=self.goal is not None) as store,
            self.new_session(store) as session,
        ):
            driving = _Invocation(self.roster, session, store, visit, is_stepped)
            stops, self.session, session.loop = self._stops, session, loop
            session.screen = self.screen
            for _ in range(stops):
                session.stop()
            try:
                if self.goal is None:
                    return driving.resume(self.changes), None
                return driving.begin(self.goal, self.spec, self.location), None
            except StorageError as error:
                if driving.latest is None:
                    raise
                return unsaved_result(driving.latest, self.roster, error), Outage(
                    self.place,
                    self.run_id,
                    store.connection.up_since,
                    driving.latest,
                    is_stopped=lambda: self._stops > 0 or session.is_stopping,
                )
            finally:
                self.session = None
                if driving.latest:  # it has taken the goal, or the changes
                    self.goal, self.changes = None, ResumeOptions(self.changes.limits)

    def require_edits(self) -> None:
        if not self.has_edits:
            raise InputError(
                "a recording holds no commits, so a run in a workspace cannot go on from one; "
                "open it from its database"
            )

    def stop(self) -> None:
        self._stops += 1
        if session := self.session:
            session.stop()

    def cancel(self) -> None:
        self.stop()
        self.stop()

    def new_session(self, store: Store) -> Session:
        if self.executor:
            return RemoteSession(self.run_id, self.roster, self.location, store, self.executor)
        return Session(self.run_id, self.roster, self.location, store)


class _Invocation:
    """One session's invocations of the graph."""

    def __init__(
        self, roster: Roster, session: Session, store: Store, visit: NodeListener, is_stepped: bool
    ) -> None:
        self.latest: StateView | None = None
        self._roster, self._session, self._store, self._visit = roster, session, store, visit
        self._run_id, self._config = session.run_id, config_for(session.run_id)
        saver = Saver(store.checkpoints, batch_turns=not is_stepped)
        self._graph: Pregel[Any, Any, Any, Any] = wire(roster, session).compile(saver)

    def begin(self, goal: Goal, spec: Json | None, location: Location) -> Result:
        store, run_id = self._store, self._run_id
        if store.has_begun(run_id):
            raise InputError(f"run {run_id!r} exists already; resume it, or give another id")
        is_new = store.find_run(run_id) is None
        store.add_run(run_id, goal.to_json(), spec, location.repo)
        try:
            self._session.prepare(goal, self._roster.limits, opened=None, is_new=is_new)
        except Unavailable as error:
            raise Unavailable(f"{error}\nRun {run_id!r} is stored, and can be resumed.") from None
        except InputError:
            store.remove_run(run_id)
            raise
        return self._to_the_end(goal.id, {"goal": goal.to_json()})

    def resume(self, changes: ResumeOptions) -> Result:
        self._roster.check_limits(Limits.model_validate(changes.limits))
        saved = self._store.checkpoints.latest(self._run_id)
        view = self._store.checkpoints.view(saved)
        if saved is None or not view.state["arrivals"]:
            return self._begin_again(changes)
        answers = answers_to(view, changes.answers)
        self._session.changes = {"limits": changes.limits, "retries": changes.retries(view)}
        if saved.has_ended and view.ledger(-1)[0].kind == Kind.DONE:
            self._session.clean_up_dead_drivers()
            return self._noted(result_of(view, self._roster))
        require_same_roles(view, self._roster)
        limits = view.limits.changed(changes.limits)
        warn_of_ignored_limits(view, self._roster.limits, changes.limits)
        self._session.prepare(view.whole_goal(), limits, view.opened, is_new=False)
        self._session.answer(view, answers)
        return self._to_the_end(view.goal.id, {} if saved.has_ended else None)

    def _begin_again(self, changes: ResumeOptions) -> Result:
        """It was cut short before it had opened, so its checkpoints hold nothing but its goal."""
        if changes.answers or changes.retry:
            raise InputError(f"run {self._run_id!r} has had no turn yet")
        goal = Goal.model_validate(self._store.goal_of(self._run_id))
        limits = self._roster.limits.changed(changes.limits)
        self._store.checkpoints.remove(self._run_id)
        self._session.changes = {"limits": changes.limits}
        self._session.prepare(goal, limits, opened=None, is_new=False)
        return self._to_the_end(goal.id, {"goal": goal.to_json()})

    def _to_the_end(self, goal_id: str, given: Json | None) -> Result:
        about: tracing.Attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": goal_id,
            "gen_ai.agent.name": goal_id,
            "gen_ai.conversation.id": self._run_id,
        }
        with tracing.span(f"invoke_workflow {goal_id}", about) as note:
            result = self._stream(given)
            while self._may_go_on(result):
                result = self._stream({})
            note(
                {
                    "handrail.status": result.status.value,
                    "handrail.spend.tokens": result.spend.tokens,
                    "handrail.spend.usd": result.spend.usd,
                    "error.type": result.reason and result.reason.value,
                }
            )
        return self._noted(result)

    def _may_go_on(self, result: Result) -> bool:
        """It had only been finishing when it was cut short, or has been answered just now."""
        if not self._session.has_opened:
            return result.status != RunStatus.DONE
        asked = {question.id for question in result.questions}
        is_waiting = result.status == RunStatus.WAITING
        return is_waiting and bool(self._store.journal(self._run_id).answers(asked))

    def _noted(self, result: Result) -> Result:
        if result.status == RunStatus.DONE:
            with suppress(StorageError):
                self._store.note_done(self._run_id)
        return result

    def _stream(self, given: Json | None) -> Result:
        events = self._graph.stream(
            given,
            self._config,
            stream_mode=["updates", "values"],
            durability="sync",
            control=RunControl(),  # or the drain of a graph around it would skip `finish`
        )
        checkpoints, untold = self._store.checkpoints, deque[NodeRun]()
        with listening() as heard, closing(cast(Generator[Any, None, None], events)):
            for node, writes, view in _nodes_in(events):
                decisions, heard[:] = heard[:], []
                untold.append(NodeRun(node, writes, decisions, view))
                if node == "orchestrator":  # the lap is over, though it may have written nothing
                    checkpoints.save()
                while untold and checkpoints.are_saved:  # nobody sees what a kill could take back
                    self._tell(untold.popleft())
        assert self.latest is not None
        # A resume that only takes up the saved writes of `finish` gets no result from it.
        result = self.latest.state.get("result")
        return result if isinstance(result, Result) else result_of(self.latest, self._roster)

    def _tell(self, visit: NodeRun) -> None:
        if visit.view.state.get("arrivals"):
            self.latest = visit.view
        self._visit(visit)


def _nodes_in(events: Iterable[Any]) -> Iterator[tuple[str, Update, StateView]]:
    """LangGraph gives a node's update and then, only if there was any, the state."""
    node, view = "", StateView({})
    writes: Update = {}
    for mode, event in events:
        if mode == "values":
            view = StateView(event)
        elif names := [name for name in event if not name.startswith("__")]:
            node, writes = names[0], event[names[0]] or {}
        if mode == "values" or (node and not writes):
            yield node, writes, view
            node, writes = "", {}
