"""The store's connections to SQLite: a writable one, in a file or memory, and a read-only one."""

import hashlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from handrail.address import OWN_FOLDER
from handrail.errors import InputError, StorageError
from handrail.store import files
from handrail.store.connection import (
    FORMAT,
    LOCK_PROBE_SECONDS,
    LOCKED_SECONDS,
    Connection,
    Sql,
    require_known_format,
)

APPLICATION_ID = int.from_bytes(b"HRal")

_HEADER = (
    "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
    " FROM pragma_application_id, pragma_user_version"
)
_COUNT_TABLES = "SELECT count(*) FROM sqlite_master WHERE name = ?"
_WRITER_IS_BUSY = ("SQLITE_READONLY_RECOVERY", "SQLITE_READONLY_CANTINIT")
"""The errors that a read-only reader gets while a writer updates the log's index."""


class Sqlite(Connection):
    address: Path | None
    number_column = "number INTEGER PRIMARY KEY"
    _count_tables = _COUNT_TABLES

    def __init__(
        self, path: Path | None, tables: str, *, create: bool = True, recovers: bool = False
    ) -> None:
        super().__init__(recovers=recovers)
        self.address = path
        self._memory_locks: dict[str, threading.Lock] = {}
        with _or_unusable(path), ExitStack() as creation_lock:
            needs_tables = path is None or _is_new(path, create=create)
            if path and needs_tables:
                files.make_private_folder(_locks_of(path))
                # SQLite will not wait for its own lock while it switches a file to WAL.
                creation_lock.enter_context(files.locking(_locks_of(path) / "new", seconds=-1))
                with suppress(FileExistsError):  # SQLite gives its -wal and -shm the same mode
                    path.touch(files.PRIVATE_FILE, exist_ok=False)
            if path:
                _make_all_private(path)
            self.raw = _connect(path or ":memory:")
            if path is None:  # a database in memory lives as long as its team, and is never closed
                weakref.finalize(self, self.raw.close).atexit = False
            if needs_tables:
                self._create_tables(tables.format(number=self.number_column))
            # In WAL mode a kill loses nothing. `make_durable` protects against a power cut.
            self.raw.execute("PRAGMA synchronous=NORMAL")

    def mark_format(self) -> None:
        [(version,)] = self.read("PRAGMA user_version")
        if version < FORMAT:
            self.write(f"PRAGMA user_version = {FORMAT}")

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        with self.use():
            return self.raw.execute(statement, values).lastrowid or 0

    @contextmanager
    def run_lock(self, run_id: str) -> Iterator[bool]:
        with ExitStack() as held:
            if self.address is None:
                lock = self._memory_locks.setdefault(run_id, threading.Lock())
                if is_acquired := lock.acquire(timeout=LOCK_PROBE_SECONDS):
                    held.callback(lock.release)
            else:
                try:
                    files.make_private_folder((file := _lock_of(self.address, run_id)).parent)
                    is_acquired = held.enter_context(files.locking(file, LOCK_PROBE_SECONDS))
                except OSError as error:
                    raise StorageError(f"cannot lock run {run_id!r}: {error}") from None
            yield is_acquired

    def is_run_locked(self, run_id: str) -> bool:
        if self.address is None:
            return super().is_run_locked(run_id)
        return files.is_locked(_lock_of(self.address, run_id))

    @contextmanager
    def _use(self, lock_run: str | None) -> Iterator[Sql]:
        try:
            with self.raw:
                if lock_run is not None:
                    self.raw.execute("BEGIN IMMEDIATE")
                yield self.raw
        except sqlite3.Error as error:
            raise self._failed(f"{self}: {error}") from error

    def _close(self) -> None:
        self.raw.close()

    def _sync(self) -> None:
        if self.address is None:
            return
        try:
            # SQLite holds no lock on its log, so closing the file here drops none.
            with suppress(FileNotFoundError), _beside(self.address, "-wal").open("rb") as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise self._failed(f"{self}: {error.strerror}") from error

    def _create_tables(self, tables: str) -> None:
        """Create the tables. The version is set last, so a file half made by a kill is redone."""
        raw = self.raw
        raw.execute("PRAGMA page_size = 8192")  # only two checkpoints would fit in one of 4,096
        raw.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        raw.execute("PRAGMA journal_mode = WAL")
        raw.executescript(f"BEGIN IMMEDIATE; {tables} PRAGMA user_version = {FORMAT}; COMMIT;")


class ReadOnlySqlite(Connection):
    """A connection that needs no write access, and still sees each commit of a live driver."""

    address: Path
    _count_tables = _COUNT_TABLES

    def __init__(self, path: Path) -> None:
        super().__init__(recovers=False)
        self.address = path
        with _or_unusable(path):
            _is_new(path, create=False)
        # The last connection to close merges the log into the file, and that may be this one.
        self._reader = _Reader(path, may_merge_log=True)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StorageError(f"{self} is open only for reading")

    mark_format = insert = run_lock = _refuse

    def is_run_locked(self, run_id: str) -> bool:
        return files.is_locked(_lock_of(self.address, run_id))

    @contextmanager
    def _use(self, lock_run: str | None) -> Iterator[Sql]:
        try:
            yield self._reader
        except (sqlite3.Error, OSError) as error:
            raise self._failed(f"{self}: {error}") from error

    def _close(self) -> None:
        self._reader.close()


def remove_free_locks(path: Path) -> None:
    """Remove the lock files that killed processes have left beside a database."""
    for file in _locks_of(path).glob("*"):
        with suppress(OSError), files.locking(file, seconds=0):
            pass


@dataclass
class _FetchedRows:
    rows: list[Any]
    rowcount = -1

    def fetchall(self) -> list[Any]:
        return self.rows


class _Reader:
    """Reads a database in WAL mode without creating its -wal or -shm file.

    SQLite keeps its locks in the -shm file. If there is none, nobody is writing, so the database is
    read with no lock. If a writer turns out to have started meanwhile, the query is run again.
    """

    def __init__(self, path: Path, *, may_merge_log: bool) -> None:
        self._path, self._mode = path, "rw" if may_merge_log else "ro"
        self._raw: sqlite3.Connection | None = None
        self._unlocked_stamps: object = None
        """The files' stamps when they were opened, if they were opened with no lock."""

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> _FetchedRows:
        deadline = time.monotonic() + LOCKED_SECONDS
        while True:
            before = self._stamps()
            try:
                rows = (self._raw or self._open()).execute(statement, values).fetchall()
                if not self._is_stale():
                    return _FetchedRows(rows)
            except sqlite3.Error as error:
                is_busy = getattr(error, "sqlite_errorname", "") in _WRITER_IS_BUSY
                is_transient = is_busy or self._is_stale() or self._stamps() != before
                if not is_transient or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
            self.close()

    def close(self) -> None:
        if self._raw:
            self._raw.close()
        self._raw = self._unlocked_stamps = None

    def _open(self) -> sqlite3.Connection:
        uri, (_, log, index) = self._path.as_uri(), (stamps := self._stamps())
        if log is None:
            self._raw, self._unlocked_stamps = _connect(f"{uri}?immutable=1"), stamps
            return self._raw
        self._raw = _connect(f"{uri}?mode={self._mode}")
        try:
            self._raw.execute("PRAGMA query_only = ON")
            self._raw.execute("PRAGMA schema_version")  # the first read opens the log
        except sqlite3.OperationalError as error:
            if index or error.sqlite_errorname != "SQLITE_CANTOPEN" or self._stamps() != stamps:
                raise
            # The log was copied without its -shm file, to a place where none can be created.
            # In exclusive mode SQLite keeps that index in memory.
            self.close()
            self._raw, self._unlocked_stamps = _connect(f"{uri}?mode=ro&vfs=unix-none"), stamps
            self._raw.execute("PRAGMA locking_mode = EXCLUSIVE")
        return self._raw

    def _is_stale(self) -> bool:
        return self._unlocked_stamps is not None and self._stamps() != self._unlocked_stamps

    def _stamps(self) -> list[tuple[int, ...] | None]:
        return [_stamp(_beside(self._path, suffix)) for suffix in files.SQLITE_SUFFIXES]


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _connect(address: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(address, timeout=LOCKED_SECONDS, check_same_thread=False, uri=True)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}{suffix}")


def _locks_of(path: Path) -> Path:
    return _beside(path, "-locks")


def _lock_of(path: Path, run_id: str) -> Path:
    """Return a run's lock file. The id is hashed, because some file systems ignore case."""
    return _locks_of(path) / hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:16]


def _make_all_private(path: Path) -> None:
    """Make the files private. Each open does so, as a copied file may have a wider mode."""
    for suffix in (*files.SQLITE_SUFFIXES, "-locks", "-lanes"):
        files.make_private(_beside(path, suffix))
    if path.parent.name == OWN_FOLDER:
        files.make_private(path.parent)


@contextmanager
def _or_unusable(path: Path | None) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise InputError(f"cannot use {path} as a database: {error}") from None


def _is_new(path: Path, *, create: bool) -> bool:
    """Return whether the tables must be created. Raise `InputError` for a file we cannot use."""
    if not path.exists():
        if not create:
            raise InputError(
                f"there is no database at {path}; go to the folder where the run began, or name "
                "its database"
            )
        return True
    with closing(_Reader(path, may_merge_log=False)) as reader:  # it may be another program's
        [(application, version, tables)] = reader.execute(_HEADER).fetchall()
    if application != APPLICATION_ID and (application or version or tables):
        raise InputError(f"cannot use {path} as a database: it belongs to another program")
    require_known_format(path, version)
    if version == 0 and not create:
        raise InputError(f"{path} holds no run")
    return bool(version == 0)
