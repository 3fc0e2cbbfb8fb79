"""Who drives a run. The lock dies with its process; the row stays until it is tidied up after."""

import hashlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from handrail.errors import RunBusy, StorageError
from handrail.store.connection import Connection

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_drivers (
    mark TEXT PRIMARY KEY, run_id TEXT NOT NULL, pid INTEGER NOT NULL, host TEXT NOT NULL,
    since TEXT NOT NULL, temp TEXT NOT NULL, db TEXT NOT NULL, stops INTEGER NOT NULL
);
"""
_SECONDS_FOR_A_LOOK = 0.2  # another process may hold a lock just to see whether it is free


class Driver(NamedTuple):
    mark: str
    """What the processes that it starts carry."""
    run_id: str
    pid: int
    host: str
    since: str
    temp: str
    db: str
    """Where the database was, so that a copy of it does not pass a live driver off as dead."""

    @property
    def home(self) -> Path:
        """Where its clones are."""
        return Path(self.temp, f"handrail-{Path(self.mark).name}")

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, since {self.since}"


class Drivers:
    def __init__(self, connection: Connection, locks: Path | None) -> None:
        self._transaction, self._db = connection.transaction, str(connection.path)
        self._locks = locks
        self._in_memory: dict[str, threading.Lock] = {}

    @contextmanager
    def lock(self, run_id: str) -> Iterator[None]:
        """Raises `RunBusy`. LangGraph locks no thread itself."""
        lock: threading.Lock | FileLock
        if self._locks is None:
            lock = self._in_memory.setdefault(run_id, threading.Lock())
        else:  # hashed, since some file systems take `Run` and `run` for one name
            name = hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:16]
            lock = FileLock(self._locks / name, thread_local=False)
        try:
            is_ours = bool(lock.acquire(timeout=_SECONDS_FOR_A_LOOK))
        except Timeout:
            is_ours = False
        except OSError as error:
            raise StorageError(f"cannot lock run {run_id!r}: {error}") from None
        if not is_ours:
            holder = "".join(f", by {driver}" for driver in self.of(run_id)[-1:])
            raise RunBusy(f"run {run_id!r} is already being driven{holder}")
        try:
            yield
        finally:
            lock.release()

    def is_driven(self, run_id: str) -> bool:
        with suppress(RunBusy), self.lock(run_id):
            return False
        return True

    def add(self, run_id: str, mark: str) -> Driver:
        since = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
        temp = str(Path(tempfile.gettempdir()).resolve())
        driver = Driver(mark, run_id, os.getpid(), socket.gethostname(), since, temp, self._db)
        with self._transaction() as sql:
            sql.execute("INSERT INTO handrail_drivers VALUES (?,?,?,?,?,?,?,0)", driver)
        return driver

    def remove(self, driver: Driver) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM handrail_drivers WHERE mark = ?", (driver.mark,))

    def of(self, run_id: str | None = None) -> list[Driver]:
        """Oldest first: those of one run, or of all."""
        with self._transaction() as sql:
            rows = sql.execute(
                f"SELECT {', '.join(Driver._fields)} FROM handrail_drivers"
                " WHERE db = ? AND run_id = coalesce(?, run_id) ORDER BY rowid",
                (self._db, run_id),
            )
            return [Driver(*row) for row in rows]

    def ask_to_stop(self, run_id: str, times: int = 1) -> None:
        with self._transaction() as sql:
            sql.execute(
                "UPDATE handrail_drivers SET stops = stops + ? WHERE run_id = ?", (times, run_id)
            )

    def stops(self, driver: Driver) -> int:
        """How often it has been asked to stop."""
        with self._transaction() as sql:
            rows = sql.execute("SELECT stops FROM handrail_drivers WHERE mark = ?", (driver.mark,))
            return sum(stops for (stops,) in rows)
