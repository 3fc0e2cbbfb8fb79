"""What `Team` and `Workflow` share: where their runs are kept, and how those are reached."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from langgraph.types import Command

from handrail.address import Database, address_of
from handrail.engine.driver import RunDriver
from handrail.engine.hooks import Hooks
from handrail.engine.resume import ResumeOptions, Retry, store_answers
from handrail.errors import InputError
from handrail.graph.wiring import TeamWiring
from handrail.models import Goal, Json, Limits, Question
from handrail.remote import Endpoint, Worker
from handrail.runtime.context import Location
from handrail.state import Roster
from handrail.state.view import Recording
from handrail.store import Store, StoreRef
from handrail.store.recordings import read_recording
from handrail.store.store import checked_run_id, names_a_file, new_run_id, recording_of, unanswered

R = TypeVar("R", bound="Runner")


class Runner:
    """The base of `Team` and `Workflow`."""

    def __init__(self, roster: Roster, wire: TeamWiring, location: Location, hooks: Hooks) -> None:
        self._hooks = hooks
        self.roster, self.wire, self._location = roster, wire, location
        self.limits, self.folder = roster.limits, location.folder
        self._reload: Callable[[Json], tuple[Roster, Location, Hooks]] | None = None
        """For a team that was loaded from a spec, builds the team of an amended spec."""
        self._memory: Store | None = None
        self._memory_lock = threading.Lock()

    def worker(
        self, db: Database, executor: str, *, concurrency: int = 1, task_queues: Sequence[str] = ()
    ) -> Worker:
        """Return a `Worker` that does the work of runs that are driven elsewhere.

        Args:
            db: The database that those runs are stored in.
            executor: The `temporal://` URL that those runs were given.
            concurrency: The most turns that the worker takes at once. A workflow's run is one.
            task_queues: The task queues to serve. By default, the queues of all the roles.
        """
        if (endpoint := _endpoint(executor, db)) is None:
            raise InputError("a worker needs an executor, such as temporal://HOST:PORT/NAMESPACE")
        address = address_of(db)
        return Worker(self.roster, self._location, address, endpoint, concurrency, task_queues)

    def recording(self, path: str | os.PathLike[str]) -> Recording:
        """Read a recording file, and restore its paths for this folder and repository."""
        recording = read_recording(Path(path).expanduser(), self._location.paths())
        self._require_own_kind(f"the recording {path}", is_workflow=bool(recording.opened.input))
        return recording

    def questions(self, run_id: str, db: Database | None = None) -> list[Question]:
        """Return a run's questions that have no answer yet, even while the run is being driven."""
        with self._place(db).open(read_only=True) as store:
            return unanswered(store, run_id)

    def answer(self, run_id: str, answers: Mapping[str, Any], db: Database | None = None) -> None:
        """Store answers, by question id, without continuing the run.

        A run that is being driven uses them at once. Otherwise the next `resume` does.
        """
        with self._place(db).open() as store:
            store_answers(store, run_id, answers)

    def _new_driver(
        self, goal: Goal, run_id: str | None, db: Database | None, executor: str | None
    ) -> RunDriver:
        run_id = new_run_id(goal.id) if run_id is None else checked_run_id(run_id)
        driver = self._driver(run_id, db, executor)
        driver.goal = goal
        return driver

    def _stored_driver(
        self,
        run_id: str,
        db: Database | None,
        executor: str | None,
        limits: Limits | None,
        answers: Mapping[str, Any] | None,
        retry: Retry = False,
        note: str = "",
    ) -> RunDriver:
        driver = self._driver(run_id, db, executor)
        with driver.store_ref.open(read_only=True) as store:
            self._require_own_run(store, run_id)
        new_limits = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
        driver.changes = ResumeOptions(new_limits, answers or {}, retry, note)
        return driver

    def _recording_of(
        self, run_id: str | os.PathLike[str], db: Database | None, *, with_calls: bool = False
    ) -> Recording:
        with self._place(db).open(read_only=True) as store:
            if names_a_file(run_id, [run.run_id for run in store.runs()]):
                return self.recording(run_id)
            self._require_own_run(store, os.fspath(run_id))
            return recording_of(store, os.fspath(run_id), with_calls=with_calls)

    def _require_own_run(self, store: Store, run_id: str) -> None:
        self._require_own_kind(f"run {run_id!r}", is_workflow=store.is_workflow(run_id))

    def _require_own_kind(self, subject: str, *, is_workflow: bool) -> None:
        if is_workflow != (self.roster.graph is not None):
            kind = "Workflow" if is_workflow else "Team"
            raise InputError(f"{subject} was made by a {kind}, and only a {kind} can use it")

    def _driver(self, run_id: str, db: Database | None, executor: str | None) -> RunDriver:
        place, endpoint = self._place(db), _endpoint(executor, db)
        return RunDriver(
            run_id,
            self.wire,
            self.roster,
            self._location,
            place,
            executor=endpoint,
            hooks=self._hooks,
            reload=self._reload,
        )

    def _place(self, db: Database | None) -> StoreRef:
        if isinstance(db, Mapping | Command):
            raise InputError(
                f"`db` must be a path or a URL, not a {type(db).__name__}. Give LangGraph's config "
                "as `config=`, and the value for an interrupt as `answers=`"
            )
        if db is not None and db != ":memory:":
            return StoreRef(address_of(db))
        with self._memory_lock:
            self._memory = self._memory or Store()
        return StoreRef(self._memory)


def without_runs(runner: R) -> R:
    """Return a copy for a test: it has none of the runs in memory, and none of the hooks."""
    fresh = copy(runner)
    fresh._memory, fresh._hooks, fresh._reload = None, Hooks(), None
    return fresh


def _endpoint(executor: str | None, db: Database | None) -> Endpoint | None:
    if executor is not None and db in (None, ":memory:"):
        raise InputError("an executor needs a db, which its workers share with the driver")
    return None if executor is None else Endpoint.parse(executor)
