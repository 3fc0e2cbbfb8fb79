"""Driving a run: take its lock, stream its graph, and report each node that has run."""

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
from handrail.engine.hooks import Hooks, RunHooks
from handrail.engine.resume import (
    ResumeOptions,
    Warn,
    answers_to,
    require_same_roles,
    warn_at_caller,
    warn_of_ignored_limits,
)
from handrail.errors import InputError, RunBusy, StorageError, Unavailable
from handrail.graph.gates import collecting_decisions
from handrail.graph.replay import config_for, wire_for_long_runs
from handrail.graph.wiring import TeamWiring
from handrail.live_output import Screen
from handrail.models import Decision, Goal, Json, Kind, Limits, RunStatus, Update
from handrail.nodes.finish import result_of, unsaved_result
from handrail.patches.runnable_config import current_config
from handrail.remote import Endpoint, RemoteSession
from handrail.runtime.context import Location
from handrail.runtime.session import Session
from handrail.runtime.streams import Listener
from handrail.state import Roster, StateView
from handrail.store import Store, StoreRef
from handrail.store.connection import RECONNECT_SECONDS
from handrail.store.saver import Saver
from handrail.views.snapshot import Result

_log = logging.getLogger("handrail")
_MAX_NODES_IN_A_ROW = 1000  # the default wiring runs `collect` after a handful


class NodeRun(NamedTuple):
    """A node that has run and whose checkpoint is saved."""

    node: str
    """The node's name. It is empty for the state that an invocation of the graph starts from."""
    writes: Update
    decisions: list[Decision]
    view: StateView


NodeListener = Callable[[NodeRun], object]
Loop = asyncio.AbstractEventLoop


@dataclass(eq=False)
class RunDriver:
    """Everything that is needed to drive one run."""

    run_id: str
    wire: TeamWiring
    roster: Roster
    location: Location
    store_ref: StoreRef
    goal: Goal | None = None
    """The goal of a new run. It is None once the run has begun."""
    first: Json = field(default_factory=dict)
    """A new run's first values: of a team's `shared` keys, or a workflow's `input`."""
    spec: Json | None = None
    changes: ResumeOptions = field(default_factory=ResumeOptions)
    has_commits: bool = True
    """False for a workspace run that was loaded from a recording, which has no commits."""
    executor: Endpoint | None = None
    hooks: Hooks = field(default_factory=Hooks)
    screen: Screen | None = None
    listener: Listener | None = None
    session: Session | None = None
    result: Result | None = None
    _stops: int = 0
    _warn: Warn = field(default_factory=warn_at_caller)

    @property
    def identity(self) -> Hashable:
        return self.store_ref, self.run_id

    def go(self, on_node: NodeListener, loop: Loop | None, *, is_stepped: bool = False) -> Result:
        """Drive the run as far as it can go, in one session, or in a new one after each outage."""
        self.require_commits()
        hooks = RunHooks(self.hooks, self.store_ref, self.location, lambda: self._stops)

        def watch(node_run: NodeRun) -> None:
            hooks.watch(node_run.view)
            on_node(node_run)

        try:
            with hooks:
                result, failed = self._run_session(watch, loop, is_stepped)
                with suppress(RunBusy):
                    while failed and self._wait_for_server(failed):
                        result, failed = self._run_session(watch, loop, is_stepped)
                self.result = result
                hooks.conclude(result)
            return result
        finally:
            self._stops = 0

    def _run_session(
        self, on_node: NodeListener, loop: Loop | None, is_stepped: bool
    ) -> tuple[Result, "_GraphRunner | None"]:
        """Return the result of one session, and its runner too if the database failed."""
        with (
            self.store_ref.open(create=self.goal is not None) as store,
            self.new_session(store) as session,
        ):
            saver = Saver(store.checkpoints, batch_turns=not is_stepped)
            runner = _GraphRunner(self.wire, self.roster, session, store, saver, on_node)
            stops, self.session, session.loop = self._stops, session, loop
            session.screen, session.listener = self.screen, self.listener
            session.config = current_config()
            for _ in range(stops):
                session.stop()
            try:
                if self.goal is None:
                    return runner.resume(self.changes, self._warn), None
                return runner.begin(self.goal, self.first, self.spec, self.location), None
            except StorageError as error:
                if runner.latest is None:
                    raise
                return unsaved_result(runner.latest, self.roster, error), runner
            finally:
                self.session = None
                if runner.latest:  # the goal or the changes are stored
                    self.goal, self.changes = None, ResumeOptions(self.changes.limits)

    def _wait_for_server(self, failed: "_GraphRunner") -> bool:
        """Wait for the database to come back, and return whether this driver may continue the run.

        It may not if only its own connection was cut, or if another driver has had the run since.
        """
        assert failed.latest is not None
        up_since, deadline = failed.store.connection.up_since, time.monotonic() + RECONNECT_SECONDS
        was_down = False
        while up_since and time.monotonic() < deadline:
            if self._stops or failed.session.is_stopping:
                break
            with suppress(InputError, StorageError), self.store_ref.open() as store:
                stored = store.checkpoints.view(store.checkpoints.latest(self.run_id))
                was_down = was_down or store.connection.up_since != up_since
                return was_down and _times_opened(stored) == _times_opened(failed.latest)
            if not was_down:
                message = "run %s: cannot reach %s; the run goes on if it is back within %s s"
                _log.warning(message, self.run_id, self.store_ref.where, RECONNECT_SECONDS)
            was_down = True
            time.sleep(0.5)
        return False

    def require_commits(self) -> None:
        if not self.has_commits:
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


class _GraphRunner:
    """Invokes the graph for one session, and keeps the latest saved state in `latest`."""

    def __init__(
        self,
        wire: TeamWiring,
        roster: Roster,
        session: Session,
        store: Store,
        saver: Saver,
        on_node: NodeListener,
    ) -> None:
        self.latest: StateView | None = None
        self._roster, self.session, self.store, self._on_node = roster, session, store, on_node
        self._run_id, self._config = session.run_id, config_for(session.run_id)
        self._graph: Pregel[Any, Any, Any, Any] = wire_for_long_runs(wire, roster, session).compile(
            saver
        )

    def begin(self, goal: Goal, first: Json, spec: Json | None, location: Location) -> Result:
        store, run_id = self.store, self._run_id
        if store.has_begun(run_id):
            raise InputError(f"run {run_id!r} exists already; resume it, or give another id")
        is_new = store.find_run(run_id) is None
        self.session.changes = first
        store.add_run(run_id, first | goal.to_json(), spec, location.repo)
        try:
            self.session.prepare(goal, self._roster.limits, opened=None, is_new=is_new)
        except Unavailable as error:
            raise Unavailable(f"{error}\nRun {run_id!r} is stored, and can be resumed.") from None
        except InputError:
            store.remove_run(run_id)
            raise
        return self._run_to_end(goal.id, {"goal": goal.to_json()})

    def resume(self, changes: ResumeOptions, warn: Warn) -> Result:
        self._roster.check_limits(Limits.model_validate(changes.limits))
        saved = self.store.checkpoints.latest(self._run_id)
        view = self.store.checkpoints.view(saved)
        if saved is None or not view.state["arrivals"]:
            return self._begin_again(changes)
        answers = answers_to(view, changes.answers)
        self.session.changes = {"limits": changes.limits, "retries": changes.retries(view)}
        if saved.has_ended and view.ledger(-1)[0].kind == Kind.DONE:
            self.session.clean_up_dead_drivers()
            return self._mark_if_done(result_of(view, self._roster))
        require_same_roles(view, self._roster)
        limits = view.limits.changed(changes.limits)
        warn_of_ignored_limits(view, self._roster.limits, changes.limits, warn)
        self.session.prepare(view.whole_goal(), limits, view.opened, is_new=False)
        self.session.answer(view, answers)
        return self._run_to_end(view.goal.id, {} if saved.has_ended else None)

    def _begin_again(self, changes: ResumeOptions) -> Result:
        """Start again a run that was interrupted before it opened, and so has only its goal."""
        if changes.answers or changes.retry:
            raise InputError(f"run {self._run_id!r} has had no turn, so nothing to answer or retry")
        stored = self.store.goal_of(self._run_id)
        first: Json = {name: stored.pop(name) for name in ("shared", "input") if name in stored}
        goal = Goal.model_validate(stored)
        limits = self._roster.limits.changed(changes.limits)
        self.store.checkpoints.remove(self._run_id)
        self.session.changes = {"limits": changes.limits, **first}
        self.session.prepare(goal, limits, opened=None, is_new=False)
        return self._run_to_end(goal.id, {"goal": goal.to_json()})

    def _run_to_end(self, goal_id: str, graph_input: Json | None) -> Result:
        attributes: tracing.Attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": goal_id,
            "gen_ai.agent.name": goal_id,
            "gen_ai.conversation.id": self._run_id,
        }
        with tracing.span(f"invoke_workflow {goal_id}", attributes) as set_attributes:
            result = self._stream(graph_input)
            while self._must_continue(result):
                result = self._stream({})
            set_attributes(
                {
                    "handrail.status": result.status.value,
                    "handrail.spend.tokens": result.spend.tokens,
                    "handrail.spend.usd": result.spend.usd,
                    "error.type": result.reason and result.reason.value,
                }
            )
        return self._mark_if_done(result)

    def _must_continue(self, result: Result) -> bool:
        """Return whether the graph must be invoked again.

        It must if it only completed an interrupted `finish`, or if an answer has just arrived.
        """
        if not self.session.has_opened:
            return result.status != RunStatus.DONE
        question_ids = {question.id for question in result.questions}
        is_waiting = result.status == RunStatus.WAITING
        return is_waiting and bool(self.store.journal(self._run_id).answers(question_ids))

    def _mark_if_done(self, result: Result) -> Result:
        if result.status == RunStatus.DONE:
            with suppress(StorageError):
                self.store.note_done(self._run_id)
        return result

    def _stream(self, graph_input: Json | None) -> Result:
        events = self._graph.stream(
            graph_input,
            self._config,
            stream_mode=["updates", "values"],
            durability="sync",
            control=RunControl(),  # so that draining an outer graph does not skip `finish`
        )
        checkpoints, unreported, last = self.store.checkpoints, deque[NodeRun](), ""
        with collecting_decisions() as collected, closing(cast(Generator[Any, None, None], events)):
            for node, writes, view in _nodes_in(events):
                decisions, collected[:], last = collected[:], [], node or last
                unreported.append(NodeRun(node, writes, decisions, view))
                if node == "orchestrator":  # save here too, as it may have written nothing
                    checkpoints.save()
                while unreported and checkpoints.are_saved:  # report only what a kill cannot undo
                    node_run = unreported.popleft()
                    if node_run.view.state.get("arrivals"):
                        self.latest = node_run.view
                    self._on_node(node_run)
        assert self.latest is not None
        if self.latest.state["phase"] != "over":
            raise InputError(
                f"the team's graph ended after the node {last!r}, and never reached 'finish'. Give "
                "that node an edge, add the node that its edge leads to, or take out its interrupt"
            )
        # A resume that only applies the saved writes of `finish` has no result in its state.
        result = self.latest.state.get("result")
        return result if isinstance(result, Result) else result_of(self.latest, self._roster)


def _nodes_in(events: Iterable[Any]) -> Iterator[tuple[str, Update, StateView]]:
    """Yield each node, its writes and the state. LangGraph sends a state only after a write."""
    node, view = "", StateView({})
    writes: Update = {}
    in_a_row = 0
    for mode, event in events:
        if mode == "values":
            view = StateView(event)
        elif names := [name for name in event if not name.startswith("__")]:
            node, writes = names[0], event[names[0]] or {}
            in_a_row = 0 if node == "collect" else in_a_row + 1
            if in_a_row > _MAX_NODES_IN_A_ROW:
                raise InputError(
                    f"the team's graph ran {_MAX_NODES_IN_A_ROW:,} nodes and never came back to "
                    f"'collect', so no cap could end it. Give the cycle through {node!r} a way out"
                )
        if mode == "values" or (node and not writes):
            yield node, writes, view
            node, writes = "", {}


def _times_opened(view: StateView) -> int:
    return sum(event["kind"] == "opened" for event in view.state["arrivals"])
