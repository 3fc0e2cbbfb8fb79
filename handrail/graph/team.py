"""The front door."""

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from handrail.errors import InputError
from handrail.graph.replay import replay
from handrail.graph.resuming import Changes, Retry
from handrail.graph.run import Run
from handrail.graph.stored import give_answers, unanswered
from handrail.graph.wiring import TeamGraph, wire
from handrail.keys import Keys
from handrail.runtime import LocalExecutor, Site, new_run_id
from handrail.state import Goal, Json, Limits, Question, Result, Role, Roster, Workspace
from handrail.store import Database, Store

# It names a branch and a file.
_RUN_ID = re.compile(r"(?!.*(\.\.|\.$|\.lock$))\w[\w.-]{0,99}", re.ASCII)


class Team:
    """Roles under limits, ready to work on goals.

    `shared` is a `TypedDict` of the user's own keys and reducers. `folder` is where relative paths
    start, and where commands and checks run if there is no workspace: by default, the current one.
    Without `db`, a run lives in memory for as long as the team does.
    """

    def __init__(
        self,
        roles: Sequence[Role],
        limits: Limits | None = None,
        workspace: Workspace | None = None,
        shared: type | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self.roles = [Role.model_validate(role) for role in roles]
        self.roster = Roster(self.roles, limits, shared)
        self._site = Site(workspace, folder)
        self.limits, self.workspace, self.shared = self.roster.limits, self._site.workspace, shared
        self._memory: Store | None = None
        self._memory_lock = threading.Lock()

    def run(self, goal: Goal, db: Database | None = None, run_id: str | None = None) -> Result:
        return self.start(goal, db, run_id).finish()

    async def arun(
        self, goal: Goal, db: Database | None = None, run_id: str | None = None
    ) -> Result:
        return await self.start(goal, db, run_id).afinish()

    def resume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
    ) -> Result:
        """Go on with a run. The fields that are given in `limits` change, and the rest stay.

        `answers` are by question id. `retry` gives failed tasks fresh attempts, with the `note`.
        """
        return self.open(run_id, db, limits, answers, retry=retry, note=note).finish()

    async def aresume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
    ) -> Result:
        return await self.open(run_id, db, limits, answers, retry=retry, note=note).afinish()

    def start(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        spec: Json | None = None,
    ) -> Run:
        """A new run, not yet driven. `spec` is stored with it, for `handrail resume`."""
        goal = Goal.model_validate(goal)
        self.roster.check_goal(goal)
        if name := Keys().found_in([goal.to_json(), spec]):
            raise InputError(
                f"the goal or its spec holds the value of {name}. Both are stored and keys never "
                "are, so let the agent read it from the environment"
            )
        run_id = new_run_id(goal.id) if run_id is None else _checked(run_id)
        store = partial(self._store, db, create=True)
        return Run(run_id, self.roster, self._site, store, goal=goal, spec=spec)

    def open(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
    ) -> Run:
        """A stored run, not yet driven. The rest is as for `resume`, and counts once it is."""
        with self._store(db, create=False) as opened:
            opened.require_run(run_id)
        store = partial(self._store, db, create=False)
        new_limits = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
        changes = Changes(new_limits, answers or {}, retry, note)
        return Run(run_id, self.roster, self._site, store, changes=changes)

    def questions(self, run_id: str, db: Database | None = None) -> list[Question]:
        """Those that have no answer yet, even while the run is being driven."""
        with self._store(db, create=False) as store:
            return unanswered(store, run_id)

    def answer(self, run_id: str, answers: Mapping[str, Any], db: Database | None = None) -> None:
        """Answer without driving. The run's driver takes them up, or else the next `resume`."""
        with self._store(db, create=False) as store:
            give_answers(store, run_id, answers)

    def replay(self, run_id: str, db: Database | None = None) -> Result:
        """Re-run the decisions on the recorded turns. Raises `Divergence` if one differs."""
        with self._store(db, create=False) as store:
            store.require_run(run_id)
            return replay(partial(wire, self.roster), store.saver, run_id)

    def graph(self, db: Database | None = None) -> TeamGraph:
        """The uncompiled graph: `{"goal": goal}` in, `{"result": Result}` out.

        `db` holds the journal and the lock. The checkpointer is the one that it is compiled with.
        """
        return wire(self.roster, LocalExecutor(self.roster, self.workspace, db, self._site.folder))

    @contextmanager
    def _store(self, db: Database | None, *, create: bool) -> Iterator[Store]:
        if db is None or db == ":memory:":
            with self._memory_lock:
                self._memory = self._memory or Store()
            yield self._memory
        else:
            with closing(Store(db, create=create)) as store:
                yield store


def _checked(run_id: str) -> str:
    if not _RUN_ID.fullmatch(run_id):
        raise InputError(
            f"the run id {run_id!r} cannot name a branch: "
            "use up to 100 letters, digits, '-', '_' and single dots"
        )
    return run_id
