"""The interface between the store and a database. The store's SQL runs on SQLite and Postgres."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from typing import Any, ClassVar, Protocol

from pydantic import ValidationError

from handrail.address import Address
from handrail.errors import InputError, StorageError

FORMAT = 2
"""The tables of format 1 are upgraded at the first write, and its entries as they are read."""
LOCKED_SECONDS = 15
"""How long another process may keep the database locked before the run stops."""
LOCK_PROBE_SECONDS = 0.2
"""How long to wait for a run's lock, which another process may take just to see if it is free."""
RECONNECT_SECONDS = 60
"""How long to wait for a server that goes down during a run."""
_LONGEST_KEY = 200


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    def execute(self, statement: str, values: Sequence[Any] = (), /) -> Rows: ...


class Connection(ABC):
    """A connection to one database, which threads share.

    After one failure every later use fails, so the database is left as a kill would leave it. The
    exception is a worker's connection, which `recovers`: it holds no lock, and a failure costs only
    the turn that met it.
    """

    address: Address | None
    number_column: ClassVar[str]
    """The definition of a table's key, which grows with each row."""
    _count_tables: ClassVar[str]
    """A query for how many tables have a name."""
    up_since: object = None
    """When the database server was started. None if there is no server."""

    def __init__(self, *, recovers: bool) -> None:
        self.failure: str | None = None
        self._recovers, self._must_be_durable = recovers, False
        self._lock = threading.RLock()
        self._current: Sql | None = None
        self._has_current_tables = False

    @contextmanager
    def use(self, *, lock_run: str | None = None) -> Iterator[Sql]:
        """Hold the connection for one write, or for reading. A nested `use` joins the outer one.

        With a run id as `lock_run`, the block is one transaction, which excludes every other such
        transaction for that run.
        """
        with self._lock:
            if self._current:
                yield self._current
                return
            if self.failure:
                raise StorageError(self.failure)
            try:
                with self._use(lock_run) as self._current:
                    yield self._current
            except (json.JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
                raise StorageError(f"{self} is damaged: a row cannot be read") from error
            finally:
                self._current = None
                must_sync, self._must_be_durable = self._must_be_durable, False
        if must_sync:
            self._sync()  # without the lock, so that other threads need not wait for the disk

    def read(self, query: str, *values: object) -> list[Any]:
        with self.use() as sql:
            return sql.execute(query, values).fetchall()

    def write(self, statement: str, *values: object) -> int:
        """Run a statement, and return how many rows it changed."""
        with self.use() as sql:
            return sql.execute(statement, values).rowcount

    def close(self) -> None:
        with self._lock:
            self.failure = self.failure or "the database is closed"
            self._close()

    def make_durable(self) -> None:
        """Make the commit of the current `use`, and all earlier commits, survive a power cut."""
        self._must_be_durable = True

    def has_current_tables(self) -> bool:
        """Return False for a database of format 1 that nothing has upgraded yet."""
        if not self._has_current_tables:
            self._has_current_tables = bool(self.read(self._count_tables, "handrail_calls")[0][0])
        return self._has_current_tables

    def is_run_locked(self, run_id: str) -> bool:
        """Return whether any process has the run's lock."""
        with self.run_lock(run_id) as is_acquired:
            return not is_acquired

    def __str__(self) -> str:
        return str(self.address or "in memory")

    def _sync(self) -> None:  # noqa: B027
        """Wait until all commits are on the disk. A server does that at each commit."""

    def _failed(self, message: str) -> StorageError:
        self.failure = None if self._recovers else message
        return StorageError(message)

    @abstractmethod
    def mark_format(self) -> None:
        """Update the database's format number, so that an older release refuses what we write."""

    @abstractmethod
    def insert(self, statement: str, values: Sequence[Any]) -> int:
        """Run an INSERT, and return the new row's `number`."""

    @abstractmethod
    def run_lock(self, run_id: str) -> AbstractContextManager[bool]:
        """Try to take the run's lock, and yield whether that worked. It ends with the process."""

    @abstractmethod
    def _use(self, lock_run: str | None) -> AbstractContextManager[Sql]: ...

    @abstractmethod
    def _close(self) -> None: ...


def require_known_format(address: Address, version: int) -> None:
    if version > FORMAT:
        raise InputError(
            f"{address} has format {version}, and this handrail reads up to {FORMAT}; "
            "upgrade handrail"
        )


def storable(text: str) -> str:
    """Drop NULs, which Postgres refuses, and write `?` for a lone surrogate, which UTF-8 lacks."""
    return text.replace("\0", "").encode(errors="replace").decode()


def compact_json(value: object) -> str:
    return storable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def as_key(name: str) -> str:
    """Return the name, or its hash if it is too long for a Postgres index or a Temporal id."""
    return name if len(name) <= _LONGEST_KEY else sha256(name.encode()).hexdigest()
