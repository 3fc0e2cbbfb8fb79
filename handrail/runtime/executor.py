"""The executor for a graph that the user compiles and invokes."""

import asyncio
import os
import weakref
from contextlib import ExitStack, closing

from handrail.address import Database
from handrail.models import RunEvent, Workspace
from handrail.patches.runnable_config import current_config
from handrail.runtime.context import Location
from handrail.runtime.session import Session
from handrail.state import Roster, StateView
from handrail.store import Store
from handrail.store.store import new_run_id
from handrail.threads import in_thread


class LocalExecutor:
    """Runs the turns, checks and landings of a graph that you wire yourself, in this process.

    Give it to `nodes.collect`. One executor can serve many invocations at once.

    Args:
        roster: The team's roles.
        workspace: The git repository to work on, if there is one.
        db: The database for each run's lock and its journal of finished turns. Without one, they
            last only as long as this object.
        folder: The folder that relative paths start from, and in which agents work if there is no
            workspace. By default it is the current folder.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> from handrail import Role, nodes
        >>> from handrail.runtime import LocalExecutor
        >>> from handrail.state import Roster, TeamState
        >>> executor = LocalExecutor(Roster([Role(id="writer", agent=lambda turn: "Owls hunt.")]))
        >>> graph = StateGraph(TeamState).add_node("collect", nodes.collect(executor))
    """

    def __init__(
        self,
        roster: Roster,
        workspace: Workspace | None = None,
        db: Database | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self._roster, self._location, self._db = roster, Location(workspace, folder), db
        self._memory = None if db else Store()
        if db:  # made now, so that the user's own checkpointer can share the file
            Store(db).close()
        self._sessions: dict[str, tuple[Session, ExitStack]] = {}
        # An invocation that dies in one of the user's own nodes never reaches `finish`.
        weakref.finalize(self, _close_all, self._sessions)

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """Start a job for each lease that has none, and return the next event of the run.

        With `wind_up`, start nothing, wait for the running jobs, and return a `Halt`. The first
        call for a run raises `InputError` if the team or the workspace cannot work.
        """
        session = self._session(view)
        session.config = current_config()
        try:
            return session.collect(view, wind_up=wind_up)
        except BaseException:
            self._release(session.run_id)
            raise

    async def acollect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """Do what `collect` does, without blocking the event loop."""
        session = self._running(view) or await in_thread(lambda: self._session(view), lambda: None)
        session.config = current_config()
        try:
            return await session.acollect(view, wind_up=wind_up)
        except BaseException:
            await asyncio.to_thread(self._release, session.run_id)
            raise

    def answer(self, view: StateView, answers: dict[str, str]) -> None:
        """Store answers to the run's questions, for a later `collect` to return."""
        session = self._session(view)
        try:
            session.answer(view, answers)
        except BaseException:
            self._release(session.run_id)
            raise

    def close(self, view: StateView) -> None:
        """End the run's jobs, remove its clones, and release its lock."""
        if session := self._running(view):
            session.close(view)
            self._release(session.run_id)

    def _release(self, run_id: str) -> None:
        if run_id in self._sessions:
            self._sessions.pop(run_id)[1].close()

    def _running(self, view: StateView) -> Session | None:
        found = view.opened and self._sessions.get(view.opened.run_id)
        return found[0] if found else None

    def _session(self, view: StateView) -> Session:
        if session := self._running(view):
            return session
        run_id = view.opened.run_id if view.opened else new_run_id(view.goal.id)
        with ExitStack() as held:
            store = self._memory or held.enter_context(closing(Store(self._db)))
            session = held.enter_context(Session(run_id, self._roster, self._location, store))
            goal = view.state.get("given_goal") or view.whole_goal()
            session.prepare(goal, view.limits, view.opened, is_new=True)
            self._sessions[run_id] = (session, held.pop_all())
        return session


def _close_all(sessions: dict[str, tuple[Session, ExitStack]]) -> None:
    while sessions:
        sessions.popitem()[1][1].close()
