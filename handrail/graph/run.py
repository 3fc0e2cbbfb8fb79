"""Driving one run of a team's graph to its result."""

import asyncio
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph.state import CompiledStateGraph

from handrail.errors import InputError
from handrail.graph.wiring import wire
from handrail.nodes import result_of
from handrail.runtime import Session, Site
from handrail.state import GOAL, Goal, Json, Kind, Limits, Result, Roster, StateView
from handrail.store import Store
from handrail.threads import in_thread

Compiled = CompiledStateGraph[Any, Any, Any, Any]
Watcher = Callable[[StateView], object]


def config_for(run_id: str) -> RunnableConfig:
    # The caps that end a run are in its state, where a restart cannot reset them.
    return {"configurable": {"thread_id": run_id}, "recursion_limit": sys.maxsize}


class Run:
    """From `Team.start` or `Team.open`. Nothing runs until it is told to finish."""

    def __init__(
        self,
        run_id: str,
        roster: Roster,
        site: Site,
        open_store: Callable[[], AbstractContextManager[Store]],
        *,
        goal: Goal | None = None,
        spec: Json | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.run_id = run_id
        self._roster, self._site, self._open_store = roster, site, open_store
        self._goal, self._spec = goal, spec
        self._changes = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
        self._session: Session | None = None
        self._is_cancelled = False

    def finish(self, watch: Watcher | None = None) -> Result:
        """Drive the run as far as it can go. `watch` is called with the state after each node."""
        return self._drive(watch, loop=None)

    async def afinish(self, watch: Watcher | None = None) -> Result:
        """The same, with async agents on the caller's event loop. `watch` runs in a thread."""
        loop = asyncio.get_running_loop()
        return await in_thread(lambda: self._drive(watch, loop), self.cancel)

    def cancel(self) -> None:
        """End the running turns, and stop as `cancelled`. Safe from a thread or a signal."""
        self._is_cancelled = True
        if session := self._session:
            session.cancel()

    def _drive(self, watch: Watcher | None, loop: asyncio.AbstractEventLoop | None) -> Result:
        with (
            self._open_store() as store,
            Session(self.run_id, self._roster, self._site, store) as session,
        ):
            self._session, session.loop = session, loop
            if self._is_cancelled:
                session.cancel()
            graph = wire(self._roster, session).compile(store.saver)
            try:
                if self._goal is None:
                    return self._resume(graph, session, watch)
                return self._begin(graph, session, store, watch, self._goal)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(f"Run {self.run_id!r} can be resumed.")
                raise
            finally:
                self._session, self._is_cancelled = None, False

    def _begin(
        self, graph: Compiled, session: Session, store: Store, watch: Watcher | None, goal: Goal
    ) -> Result:
        if store.has_run(self.run_id):
            raise InputError(f"run {self.run_id!r} exists already; resume it, or give another id")
        session.prepare(goal, self._roster.limits, opened=None, changes={})
        store.add_run(self.run_id, self._spec)
        self._goal = None
        return self._stream(graph, {"goal": goal.to_json()}, watch)

    def _resume(self, graph: Compiled, session: Session, watch: Watcher | None) -> Result:
        config = config_for(self.run_id)
        saved = graph.get_state(config)
        if not saved.values["surface"]:  # cut short before the goal was taken in
            graph.invoke(None, config, interrupt_after=["orchestrator"], durability="sync")
            saved = graph.get_state(config)
        view = StateView(saved.values)
        if not saved.tasks and view.ledger(-1)[0].kind == Kind.DONE:
            return result_of(view, self._roster)
        goal = view.whole_goal()
        if GOAL in view.state["tasks"] and view.task(GOAL).role != self._roster.coordinator:
            raise InputError(f"run {self.run_id!r} must go on with the coordinator it began with")
        for task in map(view.task, view.task_ids):
            progress = view.progress(task.id)
            reviewers = [*progress.reviewers, *(task.reviewers or ())]
            self._roster.check_roles(task.id, progress.role or task.role, reviewers)
        limits = Limits.model_validate(view.limits.model_dump() | self._changes)
        self._warn_of_ignored_limits(view)
        session.prepare(goal, limits, view.opened, self._changes)
        if saved.tasks:
            result = self._stream(graph, None, watch)
            if session.has_opened:
                return result
        return self._stream(graph, {}, watch)

    def _warn_of_ignored_limits(self, view: StateView) -> None:
        resumes = (arrival.get("limits", {}) for arrival in view.state["arrivals"])
        changed = set(self._changes).union(*resumes)
        for name, value in self._roster.limits.model_dump(exclude_unset=True).items():
            if name not in changed and value != (kept := getattr(view.limits, name)):
                said = f"the run keeps its own {name} of {kept}; give `limits=` to change it"
                warnings.warn(said, stacklevel=6)

    def _stream(self, graph: Compiled, given: Json | None, watch: Watcher | None) -> Result:
        config = config_for(self.run_id)
        for state in graph.stream(given, config, stream_mode="values", durability="sync"):
            if watch and state["arrivals"]:
                watch(StateView(state))
        result: Result = state["result"]
        return result
