"""One SQLite database, on disk or in memory, holding any number of runs."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from handrail.errors import InputError, RunBusy, unknown
from handrail.state import Json
from handrail.store.journal import TABLES, Journal
from handrail.store.saver import Saver

Database = str | os.PathLike[str]

_RUNS = "CREATE TABLE IF NOT EXISTS handrail_runs (run_id TEXT PRIMARY KEY, spec TEXT);"


class Store:
    def __init__(self, db: Database | None = None, *, create: bool = True) -> None:
        self.path = None if db is None else _file(db, create=create)
        self._driven: dict[str, threading.Lock] = {}
        try:
            self._connection = sqlite3.connect(
                self.path or ":memory:", timeout=30, check_same_thread=False
            )
            self.saver = Saver(self._connection)
            self.saver.setup()
            # In WAL mode this loses nothing to a kill; a power cut can lose the last commits.
            self._connection.execute("PRAGMA synchronous=NORMAL")
            self._connection.executescript(_RUNS + TABLES)
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot use {self.path} as a database: {error}") from None

    def close(self) -> None:
        self._connection.close()

    def journal(self, run_id: str) -> Journal:
        return Journal(self._transaction, run_id)

    def has_run(self, run_id: str) -> bool:
        return self.saver.get_tuple({"configurable": {"thread_id": run_id}}) is not None

    def require_run(self, run_id: str) -> None:
        if not self.has_run(run_id):
            with self._transaction() as sql:
                rows = sql.execute("SELECT run_id FROM handrail_runs ORDER BY rowid DESC")
                fault = unknown("run", run_id, [name for (name,) in rows])
            raise InputError(f"{self.path or 'in memory'}: {fault}")

    def add_run(self, run_id: str, spec: Json | None) -> None:
        with self._transaction() as sql:
            sql.execute("REPLACE INTO handrail_runs VALUES (?, ?)", (run_id, json.dumps(spec)))

    def spec(self, run_id: str) -> Json | None:
        """What the run was started from, if that was a spec file."""
        self.require_run(run_id)
        with self._transaction() as sql:
            row = sql.execute("SELECT spec FROM handrail_runs WHERE run_id = ?", (run_id,))
            stored: Json | None = json.loads(row.fetchone()[0])
        return stored

    @contextmanager
    def driving(self, run_id: str) -> Iterator[None]:
        """Hold the run's lock, which dies with the process. LangGraph locks no thread itself."""
        busy = RunBusy(f"run {run_id!r} is already being driven")
        lock: threading.Lock | FileLock
        if self.path is None:
            lock = self._driven.setdefault(run_id, threading.Lock())
        else:
            folder = self.path.with_name(f"{self.path.name}-locks")
            lock = FileLock(folder / run_id, thread_local=False)
        try:
            if not lock.acquire(blocking=False):
                raise busy
        except Timeout:
            raise busy from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self.saver.lock, self._connection:
            yield self._connection


def _file(db: Database, *, create: bool) -> Path:
    if "://" in os.fspath(db):
        raise InputError("db must be the path of a SQLite file, not a URL")
    path = Path(db).expanduser().resolve()
    if not create and not path.exists():
        raise InputError(f"there is no database at {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent.name == ".handrail":
            path.with_name(".gitignore").write_text("*\n")
    except OSError as error:
        raise InputError(f"cannot use {path} as a database: {error}") from None
    return path
