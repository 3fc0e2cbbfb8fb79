"""One SQLite database, on disk or in memory, holding any number of runs."""

import json
import os
import sqlite3
import time
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from filelock import FileLock

from handrail.errors import InputError, unknown
from handrail.state import Json
from handrail.store import checkpoints, drivers, journal
from handrail.store.connection import APPLICATION_ID, FORMAT, Connection, is_new

if TYPE_CHECKING:
    from handrail.store.saver import Saver

Database = str | os.PathLike[str]

_RUNS = """
CREATE TABLE IF NOT EXISTS handrail_runs (
    run_id TEXT PRIMARY KEY, repo TEXT, done_at REAL, goal TEXT NOT NULL, spec TEXT NOT NULL
);
"""


class StoredRun(NamedTuple):
    run_id: str
    repo: str | None
    done_at: float | None
    """In seconds since 1970. None unless it is done."""


class Store:
    def __init__(self, db: Database | None = None, *, create: bool = True) -> None:
        self.path = path = None if db is None else _file(db, create=create)
        locks = path and path.with_name(f"{path.name}-locks")
        try:
            needs_tables = path is None or is_new(path)
            if needs_tables and path and not create:
                raise InputError(f"{path} holds no run")
            # SQLite will not wait for its own lock while it switches a file to WAL.
            with FileLock(locks / "new") if locks and needs_tables else nullcontext():
                self._connect(Connection(path), locks)
                if needs_tables:
                    self._make_tables()
            # In WAL mode this loses nothing to a kill; a power cut can lose the last commits.
            self._connection.raw.execute("PRAGMA synchronous=NORMAL")
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"cannot use {path} as a database: {error}") from None

    def _connect(self, connection: Connection, locks: Path | None) -> None:
        self._connection, self._transaction = connection, connection.transaction
        self.checkpoints = checkpoints.Checkpoints(connection.transaction)
        self.drivers = drivers.Drivers(connection, locks)

    def _make_tables(self) -> None:
        """The version goes in last, so that a file which a kill left half made is made again."""
        raw = self._connection.raw
        raw.execute("PRAGMA page_size = 8192")  # only two checkpoints would fit in one of 4,096
        raw.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        raw.execute("PRAGMA journal_mode = WAL")
        tables = _RUNS + checkpoints.TABLES + journal.TABLES + drivers.TABLES
        raw.executescript(f"BEGIN IMMEDIATE; {tables} PRAGMA user_version = {FORMAT}; COMMIT;")

    @cached_property
    def saver(self) -> "Saver":
        from handrail.store.saver import Saver  # reading a run needs no LangGraph

        return Saver(self.checkpoints)

    def close(self) -> None:
        self._connection.close()

    def journal(self, run_id: str) -> journal.Journal:
        return journal.Journal(self._transaction, run_id)

    def runs(self) -> list[StoredRun]:
        """Newest first."""
        with self._transaction() as sql:
            rows = sql.execute(
                "SELECT run_id, repo, done_at FROM handrail_runs ORDER BY rowid DESC"
            )
            return [StoredRun(*row) for row in rows]

    def require_run(self, run_id: str) -> StoredRun:
        runs = {run.run_id: run for run in self.runs()}
        if run_id not in runs:
            raise InputError(f"{self.path or 'in memory'}: {unknown('run', run_id, runs)}")
        return runs[run_id]

    def has_begun(self, run_id: str) -> bool:
        return self.checkpoints.latest(run_id) is not None

    def add_run(self, run_id: str, goal: Json, spec: Json | None, repo: Path | None) -> None:
        """Before its preflight, so that a run which is killed there can be resumed too."""
        row = (run_id, repo and str(repo), json.dumps(goal), json.dumps(spec))
        with self._transaction() as sql:
            sql.execute("REPLACE INTO handrail_runs VALUES (?,?,NULL,?,?)", row)

    def note_done(self, run_id: str) -> None:
        with self._transaction() as sql:
            sql.execute(
                "UPDATE handrail_runs SET done_at = coalesce(done_at, ?) WHERE run_id = ?",
                (time.time(), run_id),
            )

    def goal_of(self, run_id: str) -> Json:
        return dict(self._given("goal", run_id))

    def spec_of(self, run_id: str) -> Json | None:
        """None unless the run was started from a file."""
        spec: Json | None = self._given("spec", run_id)
        return spec

    def _given(self, column: Literal["goal", "spec"], run_id: str) -> Any:
        self.require_run(run_id)
        with self._transaction() as sql:
            [(text,)] = sql.execute(
                f"SELECT {column} FROM handrail_runs WHERE run_id = ?", (run_id,)
            )
            return json.loads(text)

    def remove_run(self, run_id: str) -> None:
        with self._transaction() as sql:
            for table in ("handrail_runs", "handrail_checkpoints", *journal.TABLE_NAMES):
                sql.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))

    def shrink(self) -> None:
        """Give the room of removed runs back to the disk. It locks the file while it works."""
        with self._transaction() as sql:
            sql.execute("VACUUM")


def path_of(db: Database) -> Path:
    if "://" in os.fspath(db):
        raise InputError("db must be the path of a SQLite file, not a URL")
    return Path(db).expanduser().resolve()


def lanes_of(db: Path, run_id: str) -> Path:
    """The folder that has the output of a run's lanes, if it was watched."""
    return db.with_name(f"{db.name}-lanes") / run_id


def _file(db: Database, *, create: bool) -> Path:
    path = path_of(db)
    if not create and not path.exists():
        raise InputError(f"there is no database at {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent.name == ".handrail" and not path.exists():
            path.with_name(".gitignore").write_text("*\n")
    except OSError as error:
        raise InputError(f"cannot use {path} as a database: {error}") from None
    return path
