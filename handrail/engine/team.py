"""The front door."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from handrail.address import Database, address_of
from handrail.engine.driver import RunDriver
from handrail.engine.history import When, load_recording
from handrail.engine.resume import ResumeOptions, Retry, give_answers, require_no_key
from handrail.engine.run import Run
from handrail.errors import InputError
from handrail.graph import wire
from handrail.graph.replay import replay_recording
from handrail.graph.wiring import TeamGraph
from handrail.models import Goal, Json, Limits, Orchestration, Question, Role, Workspace
from handrail.models.base import too_large
from handrail.remote import Endpoint, Worker
from handrail.runtime import LocalExecutor
from handrail.runtime.context import Location
from handrail.state import Roster
from handrail.state.view import Recording
from handrail.store import Store, StoreRef
from handrail.store.recordings import read_recording
from handrail.store.store import checked_run_id, names_a_file, new_run_id, recording_of, unanswered
from handrail.views.snapshot import Result, draw


class Team:
    """Roles under limits, ready to work on goals.

    `shared` is a `TypedDict` of the user's own keys and reducers. `folder` is where relative paths
    start, and where commands and checks run if there is no workspace: by default, the current one.
    Without `db`, a run lives in memory for as long as the team does. `orchestration` puts the
    roles under a contract.
    """

    def __init__(
        self,
        roles: Sequence[Role],
        limits: Limits | None = None,
        workspace: Workspace | None = None,
        shared: type | None = None,
        folder: str | os.PathLike[str] | None = None,
        orchestration: Orchestration | None = None,
    ) -> None:
        self.roles = [Role.model_validate(role) for role in roles]
        if orchestration is not None:
            orchestration = Orchestration.model_validate(orchestration)
            limits = orchestration.applied_to(Limits.model_validate(limits or {}))
        self.roster = Roster(self.roles, limits, shared, orchestration)
        self._location = Location(workspace, folder)
        self.limits, self.workspace, self.shared = (
            self.roster.limits,
            self._location.workspace,
            shared,
        )
        self.folder = self._location.folder
        self._memory: Store | None = None
        self._memory_lock = threading.Lock()

    def run(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        executor: str | None = None,
    ) -> Result:
        """With `executor`, a `temporal://` URL, the turns are taken by this team's workers."""
        return self.start(goal, db, run_id, executor=executor).finish()

    async def arun(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        executor: str | None = None,
    ) -> Result:
        return await self.start(goal, db, run_id, executor=executor).afinish()

    def resume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
        executor: str | None = None,
    ) -> Result:
        """Go on with a run. The fields that are given in `limits` change, and the rest stay.

        `answers` are by question id. `retry` gives failed tasks fresh attempts, with the `note`.
        """
        return self.open(
            run_id, db, limits, answers, retry=retry, note=note, executor=executor
        ).finish()

    async def aresume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
        executor: str | None = None,
    ) -> Result:
        run = self.open(run_id, db, limits, answers, retry=retry, note=note, executor=executor)
        return await run.afinish()

    def start(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        executor: str | None = None,
        spec: Json | None = None,
    ) -> Run:
        """A new run, not yet driven. `spec` is stored with it, for `handrail resume`."""
        goal = Goal.model_validate(goal)
        if fault := too_large(vars(goal)):  # a dict or a copy has not been measured yet
            raise InputError(fault)
        self.roster.check_goal(goal)
        require_no_key(goal, spec)
        run_id = new_run_id(goal.id) if run_id is None else checked_run_id(run_id)
        place, endpoint = self._place(db), _endpoint(executor, db)
        return Run(
            RunDriver(run_id, self.roster, self._location, place, goal, spec, executor=endpoint)
        )

    def open(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
        executor: str | None = None,
    ) -> Run:
        """A stored run, not yet driven. The rest is as for `resume`, and counts once it is."""
        place, endpoint = self._place(db), _endpoint(executor, db)
        with place.open(read_only=True) as store:
            store.require_run(run_id)
        new_limits = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
        changes = ResumeOptions(new_limits, answers or {}, retry, note)
        return Run(
            RunDriver(
                run_id, self.roster, self._location, place, changes=changes, executor=endpoint
            )
        )

    def worker(
        self, db: Database, executor: str, *, concurrency: int = 1, task_queues: Sequence[str] = ()
    ) -> Worker:
        """One that takes the turns of runs with this `db` and `executor`, and an equal team.

        By default it serves the task queues of all the roles.
        """
        if (endpoint := _endpoint(executor, db)) is None:
            raise InputError("a worker needs an executor")
        return Worker(
            self.roster, self._location, address_of(db), endpoint, concurrency, task_queues
        )

    def load(
        self, path: str | os.PathLike[str], step: When | None = None, *, goal: Goal | None = None
    ) -> Run:
        """Replay a recording, or its first `step` steps, into a run that lives in memory."""
        return Run(load_recording(self.recording(path), self.roster, self._location, goal, step))

    def recording(self, path: str | os.PathLike[str]) -> Recording:
        """What a file holds, with its paths as they are for this team."""
        return read_recording(Path(path).expanduser(), self._location.paths())

    def questions(self, run_id: str, db: Database | None = None) -> list[Question]:
        """Those that have no answer yet, even while the run is being driven."""
        with self._place(db).open(read_only=True) as store:
            return unanswered(store, run_id)

    def answer(self, run_id: str, answers: Mapping[str, Any], db: Database | None = None) -> None:
        """Answer without driving. The run's driver takes them up, or else the next `resume`."""
        with self._place(db).open() as store:
            give_answers(store, run_id, answers)

    def replay(
        self,
        run_id: str | os.PathLike[str],
        db: Database | None = None,
        *,
        goal: Goal | None = None,
    ) -> Result:
        """Re-run the decisions of a stored run, or of a recording at this path.

        Raises `Divergence` if one differs, or if a turn would have been another question: the
        roles' instructions, models and versions are compared, and so is the `goal` if it is given.
        """
        with self._place(db).open(read_only=True) as store:
            if names_a_file(run_id, [run.run_id for run in store.runs()]):
                recording = self.recording(run_id)
            else:
                recording = recording_of(store, os.fspath(run_id))
        return replay_recording(recording, self.roster, goal)

    def graph(self, db: Database | None = None) -> TeamGraph:
        """The uncompiled graph: `{"goal": goal}` in, `{"result": Result}` out.

        `db` holds the journal and the lock. The checkpointer is the one that it is compiled with.
        """
        return wire(
            self.roster, LocalExecutor(self.roster, self.workspace, db, self._location.folder)
        )

    def __repr__(self) -> str:
        return f"<Team of {', '.join(self.roster.roles)}>"

    def _repr_html_(self) -> str:
        return draw("team", roster=self.roster, location=self._location)

    def _place(self, db: Database | None) -> StoreRef:
        if db is not None and db != ":memory:":
            return StoreRef(address_of(db))
        with self._memory_lock:
            self._memory = self._memory or Store()
        return StoreRef(self._memory)


def _endpoint(executor: str | None, db: Database | None) -> Endpoint | None:
    if executor is not None and db in (None, ":memory:"):
        raise InputError("an executor needs a db, which its workers share with the driver")
    return None if executor is None else Endpoint.parse(executor)
