"""`Store`, one database that holds any number of runs, with helpers to name and to read runs."""

import json
import os
import re
import secrets
import time
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from handrail.address import Address, Database, PostgresUrl, address_of
from handrail.errors import InputError, requiring_extra, unknown
from handrail.models import CheckRun, Finished, Json, Question
from handrail.state import StateView
from handrail.state.view import Recording
from handrail.store import calls, checkpoints, drivers, journal, workers
from handrail.store.checkpoints import SavedCheckpoint
from handrail.store.connection import Connection
from handrail.store.sqlite import ReadOnlySqlite, Sqlite
from handrail.store.steering import StoredSteering, mark_not_done
from handrail.store.workers import Orders, Payloads

if TYPE_CHECKING:
    from handrail.store.saver import Saver

RUN_ID = re.compile(r"(?!.*(\.\.|\.$|\.lock$))\w[\w.-]{0,99}", re.ASCII)

_RUNS = """
CREATE TABLE IF NOT EXISTS handrail_runs (
    {number}, run_id TEXT NOT NULL UNIQUE, repo TEXT, done_at DOUBLE PRECISION, executor TEXT,
    goal TEXT NOT NULL, spec TEXT NOT NULL
);
"""
_PER_RUN_TABLES = _RUNS + checkpoints.TABLES + journal.TABLES + calls.TABLES + workers.TABLES
TABLES = _PER_RUN_TABLES + drivers.TABLES
_READ = "SELECT run_id, repo, done_at, executor FROM handrail_runs"


class StoredRun(NamedTuple):
    run_id: str
    repo: str | None
    done_at: float | None
    """When the run was done, in seconds since 1970. None if it is not done."""
    executor: str | None
    """The URL of the executor that last ran its turns. None if the driver ran them itself."""


class Store:
    """An open database of runs, which is in memory if `db` is None.

    With `read_only`, it needs no write access to a SQLite file or its folder. With `recovers`, the
    connection can be used again after a failure, as a worker needs. For `brief`, see `Checkpoints`.
    """

    def __init__(
        self,
        db: Database | None = None,
        *,
        create: bool = True,
        recovers: bool = False,
        read_only: bool = False,
        brief: bool = False,
    ) -> None:
        self.address = None if db is None else address_of(db)
        self.on_record: dict[str, Callable[[Finished], None]] = {}
        """By run id, a function that is called with each result that the journal records."""
        if read_only and isinstance(self.address, Path):
            self.connection: Connection = ReadOnlySqlite(self.address)
        else:
            self.connection = self._connect(create=create and not read_only, recovers=recovers)
        self.checkpoints = checkpoints.Checkpoints(self.connection, brief=brief)
        self.drivers = drivers.Drivers(self.connection)

    def _connect(self, **options: bool) -> Connection:
        if not isinstance(self.address, PostgresUrl):
            return Sqlite(self.address, TABLES, **options)
        with requiring_extra("postgres"):
            from handrail.store.postgres import Postgres
        return Postgres(self.address, TABLES, **options)

    @cached_property
    def saver(self) -> "Saver":
        from handrail.store.saver import Saver  # here, so that reading a run needs no LangGraph

        return Saver(self.checkpoints)

    def close(self) -> None:
        self.connection.close()

    def journal(self, run_id: str) -> journal.Journal:
        return journal.Journal(self.connection, run_id, self.on_record.get(run_id))

    def calls(self, run_id: str) -> calls.CallLog:
        return calls.CallLog(self.connection, run_id)

    def upgrade(self) -> None:
        """Bring a database of format 1 to the current format. Call this before a run writes."""
        db = self.connection
        if db.has_current_tables():
            return
        with db.use(lock_run="") as sql:
            if not db.has_current_tables():  # another process may have been quicker
                new_tables = calls.TABLES.format(number=db.number_column).split(";")
                for statement in filter(str.strip, [*journal.UPGRADE, *new_tables]):
                    sql.execute(statement)
                db.mark_format()

    def orders(self, run_id: str) -> Orders:
        return Orders(self.connection, run_id)

    def payloads(self, run_id: str) -> Payloads:
        return Payloads(self.connection, run_id)

    def steering(self, run_id: str) -> StoredSteering:
        """Return the notes and amendments that are stored for the run by now."""
        (steering := StoredSteering(self.connection, run_id)).poll()
        return steering

    def runs(self) -> list[StoredRun]:
        """Return all the runs, newest first."""
        return [StoredRun(*row) for row in self.connection.read(f"{_READ} ORDER BY number DESC")]

    def find_run(self, run_id: str) -> StoredRun | None:
        rows = self.connection.read(f"{_READ} WHERE run_id = ?", run_id)
        return StoredRun(*rows[0]) if rows else None

    def require_run(self, run_id: str) -> StoredRun:
        if (run := self.find_run(run_id)) is None:
            known = (each.run_id for each in self.runs())
            raise InputError(f"{self.connection}: {unknown('run', run_id, known)}")
        return run

    def has_begun(self, run_id: str) -> bool:
        return self.checkpoints.latest(run_id) is not None

    def add_run(self, run_id: str, goal: Json, spec: Json | None, repo: Path | None) -> None:
        """Store a run's goal, with any first values under `shared` or `input`.

        This comes before the preflight, so a kill there can be resumed.
        """
        with self.connection.use() as sql:
            sql.execute(
                "INSERT INTO handrail_runs (run_id, repo, goal, spec) VALUES (?,?,?,?)"
                " ON CONFLICT (run_id) DO UPDATE"
                " SET repo = excluded.repo, goal = excluded.goal, spec = excluded.spec",
                (run_id, repo and str(repo), json.dumps(goal), json.dumps(spec)),
            )

    def note_executor(self, run_id: str, executor: str | None) -> None:
        statement = "UPDATE handrail_runs SET executor = ? WHERE run_id = ?"
        self.connection.write(statement, executor, run_id)

    def note_not_done(self, run_id: str) -> None:
        mark_not_done(self.connection, run_id)

    def note_done(self, run_id: str) -> None:
        with self.connection.use(lock_run=run_id) as sql:
            statement = "UPDATE handrail_runs SET done_at = coalesce(done_at, ?) WHERE run_id = ?"
            sql.execute(statement, (time.time(), run_id))
            self.payloads(run_id).remove_all("commits")

    def goal_of(self, run_id: str) -> Json:
        return dict(self._json_column("goal", run_id))

    def is_workflow(self, run_id: str) -> bool:
        return "input" in self.goal_of(run_id)

    def spec_of(self, run_id: str) -> Json | None:
        """Return the run's stored spec, or None if it was not started from a spec file."""
        spec: Json | None = self._json_column("spec", run_id)
        return spec

    def _json_column(self, column: Literal["goal", "spec"], run_id: str) -> Any:
        self.require_run(run_id)
        with self.connection.use() as sql:
            query = f"SELECT {column} FROM handrail_runs WHERE run_id = ?"
            [(text,)] = sql.execute(query, (run_id,)).fetchall()
            return json.loads(text)

    def remove_run(self, run_id: str) -> None:
        self.upgrade()
        with self.connection.use(lock_run=run_id) as sql:
            for table in re.findall(r"TABLE IF NOT EXISTS (\w+)", _PER_RUN_TABLES):
                sql.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))

    def shrink(self) -> None:
        """Return the space of removed runs to the disk. Postgres does this by itself."""
        if isinstance(self.address, Path):
            self.connection.write("VACUUM")  # it locks the file while it works


@dataclass(frozen=True)
class StoreRef:
    """A reference to a store: a database that is opened for each use, or a store in memory."""

    where: Address | Store

    @contextmanager
    def open(self, *, create: bool = False, read_only: bool = False) -> Iterator[Store]:
        if isinstance(self.where, Store):
            yield self.where
        else:
            with closing(Store(self.where, create=create, read_only=read_only)) as store:
                yield store


def new_run_id(goal_id: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", goal_id.lower())[:40].strip("-") or "run"
    return f"{name}-{datetime.now():%m%d-%H%M}-{secrets.token_hex(3)}"


def checked_run_id(run_id: str) -> str:
    if not RUN_ID.fullmatch(run_id):
        raise InputError(
            f"the run id {run_id!r} cannot name a branch: "
            "use up to 100 letters, digits, '-', '_' and single dots"
        )
    return run_id


def names_a_file(given: str | os.PathLike[str], run_ids: Container[str]) -> bool:
    """Return whether an argument that may be a run id or a recording's path is a path."""
    if not isinstance(given, str) or not RUN_ID.fullmatch(given):
        return True
    return given not in run_ids and (given.endswith(".jsonl") or Path(given).is_file())


def saved_state(store: Store, run_id: str) -> StateView:
    """Return the state at the run's last checkpoint, even while the run is being driven."""
    store.require_run(run_id)
    return store.checkpoints.view(store.checkpoints.latest(run_id))


def recording_of(store: Store, run_id: str, *, with_calls: bool = False) -> Recording:
    store.require_run(run_id)
    saved = store.checkpoints.latest(run_id)
    view = opened_state(store, run_id, saved)
    recording = Recording.of(view, has_ended=bool(saved and saved.has_ended))
    return replace(recording, calls=store.calls(run_id).all()) if with_calls else recording


def unanswered(store: Store, run_id: str) -> list[Question]:
    view = saved_state(store, run_id)
    answered = store.journal(run_id).answers(view.state["questions"])
    return [question for question in view.questions() if question.id not in answered]


def last_on_finish(store: Store, view: StateView) -> CheckRun | None:
    """Return how `on_finish` ended, if it has run since this state's last event."""
    assert view.opened is not None
    for _, label in store.payloads(view.opened.run_id).listed("on_finish")[-1:]:
        if label["event"] == view.now:
            return CheckRun.model_validate(label["ran"])
    return None


def opened_state(store: Store, run_id: str, saved: SavedCheckpoint | None) -> StateView:
    """Return the state at a checkpoint. Raise `InputError` if the run had not opened by then."""
    if not (view := store.checkpoints.view(saved)).state["arrivals"]:
        raise InputError(f"run {run_id!r} has recorded nothing yet")
    return view
