"""Driving one run of a team's graph to its result."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from langgraph.graph.state import CompiledStateGraph

from handrail.errors import InputError, RunStopped, StorageError
from handrail.graph.checkpoints import config_for, is_at_rest, load
from handrail.graph.resuming import Changes, answers_to, require_same_roles, warn_of_ignored_limits
from handrail.graph.wiring import wire
from handrail.nodes import result_of
from handrail.nodes.finish import unsaved_result
from handrail.runtime import Session, Site
from handrail.runtime.signals import calling_on_signals
from handrail.state import Goal, Json, Kind, Limits, Result, Roster, RunStatus, StateView
from handrail.store import Store
from handrail.threads import in_thread

Watcher = Callable[[StateView], object]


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
        changes: Changes | None = None,
    ) -> None:
        self.run_id = run_id
        self._roster, self._site, self._open_store = roster, site, open_store
        self._goal, self._spec, self._changes = goal, spec, changes or Changes()
        self._session: Session | None = None
        self._stops = 0

    def finish(self, watch: Watcher | None = None) -> Result:
        """Drive the run as far as it can go. `watch` is called with the state after each node.

        A Ctrl-C or SIGTERM calls `stop`, and has its usual effect once the run has stopped.
        """
        try:
            with calling_on_signals(self.stop) as caught:
                try:
                    result = self._drive(watch, loop=None)
                except RunStopped:
                    if not caught:
                        raise
            for number in caught[:1]:
                signal.raise_signal(number)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"Run {self.run_id!r} can be resumed.")
            raise
        return result

    async def afinish(self, watch: Watcher | None = None) -> Result:
        """The same, with async agents on the caller's event loop. `watch` runs in a thread."""
        loop = asyncio.get_running_loop()
        return await in_thread(lambda: self._drive(watch, loop), self.cancel)

    def stop(self) -> None:
        """Start nothing new, and give running turns `grace_seconds`. A second call ends them.

        Safe from a thread or a signal handler.
        """
        self._stops += 1
        if session := self._session:
            session.stop()

    def cancel(self) -> None:
        """Stop, with no grace."""
        self.stop()
        self.stop()

    def _new_session(self, store: Store) -> Session:
        return Session(self.run_id, self._roster, self._site, store)

    def _drive(self, watch: Watcher | None, loop: asyncio.AbstractEventLoop | None) -> Result:
        with self._open_store() as store, self._new_session(store) as session:
            driving = _Driving(self._roster, session, store, watch)
            stops, self._session, session.loop = self._stops, session, loop
            for _ in range(stops):
                session.stop()
            try:
                if self._goal is None:
                    return driving.resume(self._changes)
                return driving.begin(self._goal, self._spec, self._site)
            except StorageError as error:
                if driving.latest is None:
                    raise
                return unsaved_result(driving.latest, self._roster, error)
            finally:
                self._session, self._stops = None, 0
                if driving.latest:  # it has taken the goal, or the changes
                    self._goal, self._changes = None, Changes(self._changes.limits)


class _Driving:
    """One session's invocations of the graph."""

    def __init__(
        self, roster: Roster, session: Session, store: Store, watch: Watcher | None
    ) -> None:
        self.latest: StateView | None = None
        self._roster, self._session, self._store, self._watch = roster, session, store, watch
        self._run_id, self._config = session.run_id, config_for(session.run_id)
        self._graph: CompiledStateGraph[Any, Any, Any, Any] = wire(roster, session).compile(
            store.saver
        )

    def begin(self, goal: Goal, spec: Json | None, site: Site) -> Result:
        store, run_id = self._store, self._run_id
        if store.has_begun(run_id):
            raise InputError(f"run {run_id!r} exists already; resume it, or give another id")
        is_new = all(run.run_id != run_id for run in store.runs())
        store.add_run(run_id, goal.to_json(), spec, site.repo)
        try:
            self._session.prepare(goal, self._roster.limits, opened=None, is_new=is_new)
        except InputError:
            store.remove_run(run_id)
            raise
        return self._to_the_end({"goal": goal.to_json()})

    def resume(self, changes: Changes) -> Result:
        saved = load(self._graph, self._config)
        if not saved.values.get("arrivals"):
            return self._begin_again(changes)
        view = StateView(saved.values)
        answers = answers_to(view, changes.answers)
        self._session.changes = {"limits": changes.limits, "retries": changes.retries(view)}
        if is_at_rest(saved) and view.ledger(-1)[0].kind == Kind.DONE:
            self._session.tidy_after_the_dead()
            return self._noted(result_of(view, self._roster))
        require_same_roles(view, self._roster)
        limits = Limits.model_validate(view.limits.model_dump() | changes.limits)
        warn_of_ignored_limits(view, self._roster.limits, changes.limits)
        self._session.prepare(view.whole_goal(), limits, view.opened, is_new=False)
        self._session.answer(view, answers)
        return self._to_the_end({} if is_at_rest(saved) else None)

    def _begin_again(self, changes: Changes) -> Result:
        """It was cut short before it had opened, so its checkpoints hold nothing but its goal."""
        if changes.answers or changes.retry:
            raise InputError(f"run {self._run_id!r} has had no turn yet")
        goal = Goal.model_validate(self._store.origin(self._run_id)[0])
        self._store.saver.delete_thread(self._run_id)
        self._session.changes = {"limits": changes.limits}
        limits = Limits.model_validate(self._roster.limits.model_dump() | changes.limits)
        self._session.prepare(goal, limits, opened=None, is_new=False)
        return self._to_the_end({"goal": goal.to_json()})

    def _to_the_end(self, given: Json | None) -> Result:
        result = self._stream(given)
        while self._may_go_on(result):
            result = self._stream({})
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
        states = self._graph.stream(given, self._config, stream_mode="values", durability="sync")
        for state in states:
            if state.get("arrivals"):
                self.latest = StateView(state)
                if self._watch:
                    self._watch(self.latest)
        assert self.latest is not None
        # A resume that only takes up the saved writes of `finish` gets no result from it.
        return self.latest.state.get("result") or result_of(self.latest, self._roster)
