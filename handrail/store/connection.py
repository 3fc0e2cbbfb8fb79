"""What the store needs of a database. Its SQL is what SQLite and Postgres have in common."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from json import JSONDecodeError
from typing import Any, Protocol

from pydantic import ValidationError

from handrail.address import Address
from handrail.errors import InputError, StorageError

FORMAT = 2
"""Format 1 has the same tables. Its ledger entries are migrated as they are read."""
LOCKED_SECONDS = 15
"""How long another process may keep the database locked before the run stops."""
SECONDS_FOR_A_LOOK = 0.2
"""Another process may hold a run's lock for this long, just to see whether it is free."""
SECONDS_TO_COME_BACK = 60
"""How long a server that has gone away in mid-run is waited for."""
_LONGEST_KEY = 200


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    def execute(self, statement: str, values: Sequence[Any] = (), /) -> Rows: ...


class Connection(ABC):
    """After one failure all fail, so the database is left just as a kill would leave it.

    Only a worker's `recovers`. It holds no lock, and a failure costs it just the turn that met it.
    """

    address: Address | None
    up_since: object = None
    """When its server was started, if it has one."""

    def __init__(self, *, recovers: bool) -> None:
        self.failure: str | None = None
        self._recovers, self._must_be_durable = recovers, False
        self._lock = threading.RLock()
        self._inside: Sql | None = None

    @contextmanager
    def use(self, *, alone_in: str | None = None) -> Iterator[Sql]:
        """For one write, or for reading. Inside another `use`, it is part of that one.

        With `alone_in`, it is one transaction, and no other such for that run overlaps it.
        """
        with self._lock:
            if self._inside:
                yield self._inside
                return
            if self.failure:
                raise StorageError(self.failure)
            try:
                with self._use(alone_in) as self._inside:
                    yield self._inside
            except (JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
                raise StorageError(f"{self} is damaged: a row cannot be read") from error
            finally:
                self._inside = None

    def close(self) -> None:
        with self._lock:
            self.failure = self.failure or "the database is closed"
            self._close()

    def make_durable(self) -> None:
        """Inside a `use`: have its commit, and all before it, outlast a power cut."""
        self._must_be_durable = True

    def is_held(self, run_id: str) -> bool:
        """Whether anybody has the run's lock."""
        with self.holding(run_id) as is_ours:
            return not is_ours

    def __str__(self) -> str:
        return str(self.address or "in memory")

    def _failed(self, message: str) -> StorageError:
        self.failure = None if self._recovers else message
        return StorageError(message)

    @abstractmethod
    def mark_format(self) -> None:
        """Raise the database's format to ours, so that an older release refuses what we write."""

    @abstractmethod
    def insert(self, statement: str, values: Sequence[Any]) -> int:
        """Gives the new row's `number`."""

    @abstractmethod
    def holding(self, run_id: str) -> AbstractContextManager[bool]:
        """Whether the run's lock could be taken. It dies with this process."""

    @abstractmethod
    def _use(self, alone_in: str | None) -> AbstractContextManager[Sql]: ...

    @abstractmethod
    def _close(self) -> None: ...


def require_known_format(address: Address, version: int) -> None:
    if version > FORMAT:
        raise InputError(
            f"{address} has format {version}, and this handrail reads up to {FORMAT}; "
            "upgrade handrail"
        )


def as_key(name: str) -> str:
    """A turn's id can be too long for a row of a Postgres index, or for an id in Temporal."""
    return name if len(name) <= _LONGEST_KEY else sha256(name.encode()).hexdigest()
