"""A SQLite database, in memory or in a file that is ours."""

import hashlib
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from handrail.address import make_room_for
from handrail.errors import InputError, StorageError
from handrail.store.connection import (
    FORMAT,
    LOCKED_SECONDS,
    SECONDS_FOR_A_LOOK,
    Connection,
    Sql,
    require_known_format,
)

APPLICATION_ID = int.from_bytes(b"HRal")

_HEADER = (
    "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
    " FROM pragma_application_id, pragma_user_version"
)


class Sqlite(Connection):
    def __init__(
        self, path: Path | None, tables: str, *, create: bool = True, recovers: bool = False
    ) -> None:
        super().__init__(recovers=recovers)
        self.address = path
        self._locks = path and path.with_name(f"{path.name}-locks")
        self._in_memory: dict[str, threading.Lock] = {}
        try:
            needs_tables = path is None or _is_new(path, create=create)
            # SQLite will not wait for its own lock while it switches a file to WAL.
            with FileLock(self._locks / "new") if self._locks and needs_tables else nullcontext():
                self.raw = sqlite3.connect(
                    path or ":memory:", timeout=LOCKED_SECONDS, check_same_thread=False
                )
                if path is None:  # it lasts as long as its team, which nobody closes
                    weakref.finalize(self, self.raw.close).atexit = False
                if needs_tables:
                    self._make(tables.format(number="number INTEGER PRIMARY KEY"))
            # In WAL mode this loses nothing to a kill; a power cut can lose the last commits.
            self.raw.execute("PRAGMA synchronous=NORMAL")
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"cannot use {path} as a database: {error}") from None

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        with self.use():
            return self.raw.execute(statement, values).lastrowid or 0

    @contextmanager
    def holding(self, run_id: str) -> Iterator[bool]:
        lock: threading.Lock | FileLock
        if self._locks is None:
            lock = self._in_memory.setdefault(run_id, threading.Lock())
        else:  # hashed, since some file systems take `Run` and `run` for one name
            name = hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:16]
            lock = FileLock(self._locks / name, thread_local=False)
        try:
            is_ours = bool(lock.acquire(timeout=SECONDS_FOR_A_LOOK))
        except Timeout:
            is_ours = False
        except OSError as error:
            raise StorageError(f"cannot lock run {run_id!r}: {error}") from None
        try:
            yield is_ours
        finally:
            if is_ours:
                lock.release()

    @contextmanager
    def _use(self, alone_in: str | None) -> Iterator[Sql]:
        try:
            with self.raw:
                if alone_in is not None:
                    self.raw.execute("BEGIN IMMEDIATE")
                yield self.raw
        except sqlite3.Error as error:
            raise self._failed(f"{self}: {error}") from error

    def _close(self) -> None:
        self.raw.close()

    def _make(self, tables: str) -> None:
        """The version goes in last, so that a file which a kill left half made is made again."""
        raw = self.raw
        raw.execute("PRAGMA page_size = 8192")  # only two checkpoints would fit in one of 4,096
        raw.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        raw.execute("PRAGMA journal_mode = WAL")
        raw.executescript(f"BEGIN IMMEDIATE; {tables} PRAGMA user_version = {FORMAT}; COMMIT;")


def _is_new(path: Path, *, create: bool) -> bool:
    """Raises `InputError` for a file that is not ours to write to, and leaves it as it is."""
    if not path.exists():
        if not create:
            raise InputError(f"there is no database at {path}")
        make_room_for(path)
        return True
    # A writer would fold another program's log into its file, and a reader would leave a new log.
    has_log = path.with_name(f"{path.name}-wal").exists()
    address = f"{path.as_uri()}?mode={'ro' if has_log else 'rw'}"
    with closing(sqlite3.connect(address, uri=True, timeout=LOCKED_SECONDS)) as connection:
        application, version, tables = connection.execute(_HEADER).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise InputError(f"cannot use {path} as a database: it belongs to another program")
    require_known_format(path, version)
    if version == 0 and not create:
        raise InputError(f"{path} holds no run")
    return bool(version == 0)
