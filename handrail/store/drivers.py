"""Who drives a run. The lock dies with its process; the row stays until it is tidied up after."""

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
    mark: str
    """What the processes that it starts carry."""
    run_id: str
    pid: int
    host: str
    since: str
    temp: str
    db: str
    """Where a SQLite file was, so that a copy of it does not pass a live driver off as dead."""

    @property
    def home(self) -> Path:
        """Where its clones are."""
        return Path(self.temp, f"handrail-{Path(self.mark).name}")

    @property
    def is_elsewhere(self) -> bool:
        """Whether only a process of another user or on another machine could tidy up after it."""
        try:
            return self.home.lstat().st_uid != os.geteuid()
        except OSError:
            return not self.db and self.host != socket.gethostname()

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, since {self.since}"


_COLUMNS = ", ".join(Driver._fields)


class Drivers:
    def __init__(self, connection: Connection) -> None:
        self._use, self._holding = connection.use, connection.holding
        self._is_held = connection.is_held
        self._db = str(connection.address) if isinstance(connection.address, Path) else ""

    @contextmanager
    def lock(self, run_id: str) -> Iterator[None]:
        """Raises `RunBusy`. LangGraph locks no thread itself."""
        with self._holding(run_id) as is_ours:
            if not is_ours:
                holder = "".join(f", by {driver}" for driver in self.of(run_id)[-1:])
                raise RunBusy(f"run {run_id!r} is already being driven{holder}")
            yield

    def is_driven(self, run_id: str) -> bool:
        return self._is_held(run_id)

    def add(self, run_id: str, mark: str) -> Driver:
        since = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
        temp = str(Path(tempfile.gettempdir()).resolve())
        driver = Driver(mark, run_id, os.getpid(), socket.gethostname(), since, temp, self._db)
        with self._use() as sql:
            sql.execute(
                f"INSERT INTO handrail_drivers ({_COLUMNS}, stops) VALUES (?,?,?,?,?,?,?,0)", driver
            )
        return driver

    def remove(self, driver: Driver) -> None:
        with self._use() as sql:
            sql.execute("DELETE FROM handrail_drivers WHERE mark = ?", (driver.mark,))

    def of(self, run_id: str | None = None) -> list[Driver]:
        """Oldest first: those of one run, or of all."""
        with self._use() as sql:
            rows = sql.execute(
                f"SELECT {_COLUMNS} FROM handrail_drivers"
                " WHERE db = ? AND run_id = coalesce(?, run_id) ORDER BY number",
                (self._db, run_id),
            )
            return [Driver(*row) for row in rows]

    def ask_to_stop(self, run_id: str, times: int = 1) -> None:
        with self._use() as sql:
            sql.execute(
                "UPDATE handrail_drivers SET stops = stops + ? WHERE run_id = ?", (times, run_id)
            )

    def stops(self, driver: Driver) -> int:
        """How often it has been asked to stop."""
        with self._use() as sql:
            rows = sql.execute("SELECT stops FROM handrail_drivers WHERE mark = ?", (driver.mark,))
            return sum(stops for (stops,) in rows)
