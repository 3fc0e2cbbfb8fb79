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
from handrail.engine.base_branch import outdated_in_base, sync_for, sync_for_retry
from handrail.engine.hooks import Hooks, RunHooks
from handrail.engine.resume import (
    ResumeOptions,
    Warn,
    answers_to,
    edited_caps,
    require_same_roles,
    require_same_settings,
    warn_at_caller,
    warn_of_ignored_limits,
)
from handrail.engine.steering import new_amendment, store_amendment
from handrail.errors import InputError, RunBusy, StorageError, Unavailable
from handrail.graph.gates import collecting_decisions
from handrail.graph.replay import config_for, wire_for_long_runs
from handrail.graph.wiring import TeamWiring
from handrail.live_output import Screen
from handrail.models import Decision, Goal, Json, Kind, Limits, RunStatus, Update
from handrail.models.events import Sync
from handrail.models.steering import Amendment, narrowed
from handrail.nodes.finish import result_of, unsaved_result
from handrail.nodes.intake import unopened
from handrail.patches.runnable_config import current_config
from handrail.reducers import deep_merge
from handrail.remote import Endpoint, RemoteSession
from handrail.runtime.context import Location, as_bad_input
from handrail.runtime.session import Session
from handrail.runtime.streams import Listener
from handrail.state import Roster, StateView
from handrail.state.stored import blank_state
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
    waits: bool = False
    """Whether a run that waits for a person stays up for the answer."""
    reload: Callable[[Json], tuple[Roster, Location, Hooks]] | None = None
    """Builds the team of a stored spec, for an amendment that changes it."""
    session: Session | None = None
    result: Result | None = None
    _stops: int = 0
    _must_reopen: bool = False
    _warn: Warn = field(default_factory=warn_at_caller)

    @property
    def identity(self) -> Hashable:
        return self.store_ref, self.run_id

    @property
    def has_begun(self) -> bool:
        """Whether the run is stored, or is being driven."""
        return self.goal is None or self.session is not None

    def go(self, on_node: NodeListener, loop: Loop | None, *, is_stepped: bool = False) -> Result:
        """Drive the run as far as it can go, in a new session after an outage or new settings."""
        self.require_commits()
        hooks = RunHooks(self.hooks, self.store_ref, self.location, lambda: self._stops)

        def watch(node_run: NodeRun) -> None:
            hooks.watch(node_run.view)
            on_node(node_run)

        try:
            with hooks:
                result, failed = self._run_session(watch, loop, is_stepped)
                with suppress(RunBusy):
                    while self._wait_for_server(failed) if failed else self._must_reopen:
                        result, failed = self._run_session(watch, loop, is_stepped)
                self.result, hooks.hooks = result, self.hooks  # an amendment may change them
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
            self._session_with_amended_team(store) as session,
        ):
            saver = Saver(store.checkpoints, batch_turns=not is_stepped)
            runner = _GraphRunner(self.wire, self.roster, session, store, saver, on_node)
            stops, self.session, session.loop = self._stops, session, loop
            session.screen, session.listener = self.screen, self.listener
            session.config = current_config()
            runner.waits = lambda: self.waits
            for _ in range(stops):
                session.stop()
            try:
                if self.goal is None:
                    return runner.resume(self.changes, self._warn), None
                return runner.begin(
                    self.goal, self.first, self.spec, self.location, self.changes.only
                ), None
            except StorageError as error:
                if runner.latest is None:
                    raise
                return unsaved_result(runner.latest, self.roster, error), runner
            finally:
                self.session, self._must_reopen = None, session.must_reopen
                if runner.latest:  # the goal or the changes are stored
                    self.goal, self.changes = None, ResumeOptions(self.changes.limits)
                if self._must_reopen:
                    self.changes = ResumeOptions()

    def _session_with_amended_team(self, store: Store) -> Session:
        is_amended = self.goal is None and store.steering(self.run_id).has_new_settings
        if is_amended and self.reload and (spec := store.spec_of(self.run_id)):
            functions = self.roster.check_functions
            self.roster, self.location, self.hooks = self.reload(spec)
            self.roster.check_functions = functions
        return self.new_session(store)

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
        self.waits: Callable[[], bool] = bool
        self._roster, self.session, self.store, self._on_node = roster, session, store, on_node
        self._run_id, self._config = session.run_id, config_for(session.run_id)
        self._graph: Pregel[Any, Any, Any, Any] = wire_for_long_runs(wire, roster, session).compile(
            saver
        )

    def begin(
        self, goal: Goal, first: Json, spec: Json | None, location: Location, only: list[str] | None
    ) -> Result:
        store, run_id = self.store, self._run_id
        if store.has_begun(run_id):
            raise InputError(f"run {run_id!r} exists already; resume it, or give another id")
        is_new = store.find_run(run_id) is None
        self.session.changes = first
        store.add_run(run_id, first | goal.to_json(), spec, location.repo)
        if only:
            self.session.steering.stored.add(new_amendment(goal, only))
        try:
            self.session.prepare(
                self._first_goal(goal), self._roster.limits, opened=None, is_new=is_new
            )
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
        retries = changes.retries(view)
        amendment = self._pending_amendment(view, changes.only)
        given = deep_merge(amendment.limits if amendment else {}, changes.limits)
        new_limits = edited_caps(view, self._roster) | given
        edited = [name for name in new_limits if name not in given]
        self.session.changes = {"limits": new_limits, "edited_caps": edited, "retries": retries}
        if sync := self._sync(changes.sync, retries, view, has_ended=saved.has_ended):
            self.session.changes["sync"] = sync
            self.session.changes["retries"] = self._outdated(view, sync) | retries
        if saved.has_ended and view.ledger(-1)[0].kind == Kind.DONE and not (amendment or sync):
            self.session.clean_up_dead_drivers()
            return self._mark_if_done(result_of(view, self._roster))
        require_same_roles(view, self._roster)
        if not isinstance(self.session, RemoteSession):  # a worker has settings of its own
            require_same_settings(view, self._roster)
        warn_of_ignored_limits(view, self._roster.limits, new_limits, warn)
        self._prepare_to_resume(view, view.limits.changed(new_limits), amendment, sync)
        self.session.answer(view, answers)
        return self._run_to_end(view.goal.id, {} if saved.has_ended else None)

    def _pending_amendment(self, view: StateView, only: list[str] | None) -> Amendment | None:
        """Store a new selection of tasks, and return the amendment that the run will take up."""
        if only is not None:
            store_amendment(self.store, self._run_id, self._roster, None, None, only)
        self.session.steering.stored.poll()
        return self.session.steering.stored.amendment(view)

    def _prepare_to_resume(
        self, view: StateView, limits: Limits, amendment: Amendment | None, sync: Sync | None
    ) -> None:
        has_new_guard = amendment and "workspace.guard" in amendment.settings
        new_base = sync.onto if sync and sync.onto != view.start else None
        self.session.prepare(
            self.session.steering.goal_to_prepare(view),
            limits,
            view.opened,
            is_new=False,
            start=new_base or view.start,
            try_guard_on=new_base or (view.head if has_new_guard else None),
        )
        if sync:
            self.store.note_not_done(self._run_id)

    def _sync(
        self, onto: str | None, retries: Iterable[str], view: StateView, *, has_ended: bool
    ) -> Sync | None:
        landed = [name for name in retries if view.progress(name).landing is not None]
        if onto is None and not landed:
            return None
        if not has_ended:  # a landing may be on the branch, and not yet in the state
            raise InputError(f"run {self._run_id!r} was killed; resume it first")
        with as_bad_input():
            repo = self.session.location.repo
            sync = None if onto is None else sync_for(view, repo, onto)
            if landed and not sync:
                return sync_for_retry(view, repo, landed)
        if sync is None:
            _log.warning("run %s is on top of its base already", self._run_id)
        return sync

    def _outdated(self, view: StateView, sync: Sync) -> dict[str, str]:
        repo = self.session.location.repo
        assert repo is not None
        with as_bad_input():
            return outdated_in_base(view, repo, sync)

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
        if changes.only is not None:
            narrowed(goal, changes.only)
            self.session.steering.stored.add(new_amendment(goal, changes.only))
        self.session.prepare(self._first_goal(goal), limits, opened=None, is_new=False)
        return self._run_to_end(goal.id, {"goal": goal.to_json()})

    def _first_goal(self, goal: Goal) -> Goal:
        """Return the goal without the tasks that `only` leaves out, whose checks need not work."""
        self.session.steering.stored.poll()
        if self.session.steering.stored.latest is None:
            return goal
        self._roster.check_functions.remember(self._run_id, goal)
        view = StateView(blank_state() | unopened(goal, self._roster))
        return self.session.steering.goal_to_prepare(view)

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

        It must if it only completed an interrupted `finish`, or if a person has given input.
        """
        session, view = self.session, self.latest
        assert view is not None
        if not session.has_opened:
            return result.status != RunStatus.DONE or session.has_input(view)
        if result.status == RunStatus.WAITING and self.waits():
            session.wait_for_input(view)
        return session.can_go_on and session.has_input(view)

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
