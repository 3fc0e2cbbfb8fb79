"""The lock of each run, and the table of the processes that drive runs.

A lock ends with its process. A row stays until someone has cleaned up after that process.
"""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from handrail.errors import RunBusy
from handrail.store.connection import Connection

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_drivers (
    {number}, mark TEXT NOT NULL, run_id TEXT NOT NULL, pid INTEGER NOT NULL, host TEXT NOT NULL,
    since TEXT NOT NULL, temp TEXT NOT NULL, db TEXT NOT NULL, stops INTEGER NOT NULL
);
"""


class Driver(NamedTuple):
    """A process that drives a run, or that did so and has not been cleaned up after."""

    mark: str
    """A unique id, which the processes that this driver starts have in their environment."""
    run_id: str
    pid: int
    host: str
    since: str
    temp: str
    db: str
    """The SQLite file's path, so that a live driver does not look dead in a copy of the file."""

    @property
    def home(self) -> Path:
        """The folder that holds the driver's clones."""
        return Path(self.temp, f"handrail-{Path(self.mark).name}")

    @property
    def is_elsewhere(self) -> bool:
        """Whether the driver is another user's or on another machine, so we cannot clean it up."""
        try:
            return self.home.lstat().st_uid != os.geteuid()
        except OSError:
            return not self.db and self.host != socket.gethostname()

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, since {self.since}"


_COLUMNS = ", ".join(Driver._fields)
_READ = f"SELECT {_COLUMNS} FROM handrail_drivers"


class Drivers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._db = str(connection.address) if isinstance(connection.address, Path) else ""

    @contextmanager
    def lock(self, run_id: str) -> Iterator[None]:
        """Hold the run's lock, or raise `RunBusy`. LangGraph has no such lock of its own."""
        with self._connection.run_lock(run_id) as is_acquired:
            if not is_acquired:
                holder = "".join(f", by {driver}" for driver in self.of(run_id)[-1:])
                raise RunBusy(f"run {run_id!r} is already being driven{holder}; stop that first")
            yield

    def is_driven(self, run_id: str) -> bool:
        return self._connection.is_run_locked(run_id)

    def add(self, run_id: str, mark: str) -> Driver:
        since = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
        temp = str(Path(tempfile.gettempdir()).resolve())
        driver = Driver(mark, run_id, os.getpid(), socket.gethostname(), since, temp, self._db)
        statement = f"INSERT INTO handrail_drivers ({_COLUMNS}, stops) VALUES (?,?,?,?,?,?,?,0)"
        self._connection.write(statement, *driver)
        return driver

    def remove(self, driver: Driver) -> None:
        self._connection.write("DELETE FROM handrail_drivers WHERE mark = ?", driver.mark)

    def of(self, run_id: str | None = None) -> list[Driver]:
        """Return the drivers of one run, or of all runs, oldest first."""
        query = f"{_READ} WHERE db = ? AND run_id = coalesce(?, run_id) ORDER BY number"
        return [Driver(*row) for row in self._connection.read(query, self._db, run_id)]

    def ask_to_stop(self, run_id: str, times: int = 1) -> None:
        statement = "UPDATE handrail_drivers SET stops = stops + ? WHERE run_id = ?"
        self._connection.write(statement, times, run_id)

    def stops(self, driver: Driver) -> int:
        """Return how many times the driver has been asked to stop."""
        query = "SELECT stops FROM handrail_drivers WHERE mark = ?"
        return sum(stops for (stops,) in self._connection.read(query, driver.mark))
