"""The store's connection to a Postgres database.

A driver's advisory lock and all its writes use one connection, which is never reopened. So the
server itself ensures that a driver that has lost its lock writes nothing more.
"""

import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from hashlib import blake2b
from multiprocessing.connection import wait as ready
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from handrail import secrets
from handrail.address import PostgresUrl
from handrail.errors import InputError, StorageError
from handrail.store.connection import (
    FORMAT,
    LOCK_PROBE_SECONDS,
    LOCKED_SECONDS,
    RECONNECT_SECONDS,
    Connection,
    Sql,
    require_known_format,
)

_DEFAULT_OPTIONS = {
    "fallback_application_name": "handrail",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
_SECONDS_TO_CONNECT = 3  # for each address, and `localhost` has two
_SETTINGS = f"""
SET lock_timeout = '{LOCKED_SECONDS}s';
-- The lock of a driver whose machine has vanished is free in 25 s, and not in two hours.
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SET tcp_user_timeout = 25000;
-- A reservation must see the reservations that were made while it waited for the lock.
SET default_transaction_isolation = 'read committed';
"""
# A worker that freezes while it reserves must not block the other workers.
_WORKER_SETTINGS = "SET idle_in_transaction_session_timeout = '5s'"
_FORMAT_TABLE = "CREATE TABLE IF NOT EXISTS handrail_format (version INTEGER PRIMARY KEY);"
_MARK_FORMAT = f"INSERT INTO handrail_format VALUES ({FORMAT}) ON CONFLICT DO NOTHING"
_SERVER_INFO = (
    "SELECT current_schema(), current_setting('server_encoding'), pg_postmaster_start_time(),"
    " to_regclass('handrail_format') IS NOT NULL"
)

_log = logging.getLogger("handrail.worker")


class Postgres(Connection):
    address: PostgresUrl
    number_column = "number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    # Inside a transaction, `to_regclass` may miss a table that another process has just created.
    _count_tables = (
        "SELECT count(*) FROM pg_tables"
        " WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"
    )

    def __init__(
        self, url: PostgresUrl, tables: str, *, create: bool = True, recovers: bool = False
    ) -> None:
        super().__init__(recovers=recovers)
        self.address = url
        self._held: set[str] = set()
        self._down_since = math.inf
        secrets.remember("HANDRAIL_DB", url.whole, url.passwords)
        with ExitStack() as on_failure:
            try:
                self._raw = on_failure.enter_context(self._connect())
                self._schema, encoding, self.up_since, has_tables = self._fetch_one(_SERVER_INFO)
                if encoding not in ("UTF8", "SQL_ASCII"):
                    raise InputError(f"{url} has the encoding {encoding}, and must have UTF8")
                if not (has_tables or create):
                    raise InputError(f"{url} holds no run")
                if not has_tables:
                    self._create_tables(tables)
                [version] = self._fetch_one("SELECT max(version) FROM handrail_format")
                require_known_format(url, version)
            except psycopg.Error as error:
                raise InputError(f"cannot use {url}: {self._cause(error)}") from None
            on_failure.pop_all()

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> psycopg.Cursor[Any]:
        if statement not in self._cursors:
            self._cursors[statement] = self._raw.cursor(binary=True), statement.replace("?", "%s")
        cursor, query = self._cursors[statement]
        return cursor.execute(query, values)

    def mark_format(self) -> None:
        self.write(_MARK_FORMAT)

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        with self.use():
            return int(self._fetch_one(f"{statement} RETURNING number", *values)[0])

    @contextmanager
    def run_lock(self, run_id: str) -> Iterator[bool]:
        deadline = time.monotonic() + LOCK_PROBE_SECONDS
        while not (is_acquired := self._try_lock(run_id)) and time.monotonic() < deadline:
            time.sleep(LOCK_PROBE_SECONDS / 10)
        try:
            yield is_acquired
        finally:
            if is_acquired:
                with suppress(StorageError), self.use():
                    self._held.remove(run_id)
                    self._fetch_one("SELECT pg_advisory_unlock(?)", self._lock_id("driver", run_id))

    def _try_lock(self, run_id: str) -> bool:
        with self.use():
            if run_id in self._held:  # Postgres would grant it to this connection again
                return False
            key = self._lock_id("driver", run_id)
            [is_acquired] = self._fetch_one("SELECT pg_try_advisory_lock(?)", key)
            if is_acquired:
                self._held.add(run_id)
            return bool(is_acquired)

    @contextmanager
    def _use(self, lock_run: str | None) -> Iterator[Sql]:
        try:
            if self._recovers:
                self._reconnect()
            with nullcontext() if lock_run is None else self._exclusive("journal", lock_run):
                yield self
        except psycopg.Error as error:
            raise self._failed(f"{self}: {self._cause(error)}") from None

    @contextmanager
    def _exclusive(self, purpose: str, run_id: str) -> Iterator[None]:
        try:
            key = self._lock_id(purpose, run_id)
            self._raw.execute(f"BEGIN; SELECT pg_advisory_xact_lock({key})", prepare=False)
            yield
        except BaseException:
            with suppress(psycopg.Error):
                self._raw.rollback()
            raise
        self._raw.commit()

    def _reconnect(self) -> None:
        """Reconnect if needed, before a statement. Never retry one, as it may have been stored."""
        # An idle connection has nothing to read, unless the server has closed it.
        while self._raw.closed or ready([self._raw.fileno()], timeout=0):
            self._raw.close()
            try:
                self._raw, self._down_since = self._connect(), math.inf
            except psycopg.Error as error:
                if self._down_since == math.inf:
                    _log.warning("waiting for %s: %s", self, self._cause(error))
                self._down_since = min(self._down_since, now := time.monotonic())
                if now - self._down_since > RECONNECT_SECONDS:
                    raise
                time.sleep(0.2)

    def _close(self) -> None:
        self._raw.close()

    def _connect(self) -> psycopg.Connection[Any]:
        timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _SECONDS_TO_CONNECT)}
        options: Any = _DEFAULT_OPTIONS | timeout | conninfo_to_dict(self.address.whole)
        raw = psycopg.connect(autocommit=True, **options | {"client_encoding": "UTF8"})
        self._cursors: dict[str, tuple[psycopg.Cursor[Any], str]] = {}
        """A cursor for each statement. Reusing one takes a third less CPU than making a new one."""
        raw.execute(_SETTINGS + _WORKER_SETTINGS if self._recovers else _SETTINGS)
        return raw

    def _create_tables(self, tables: str) -> None:
        with self._exclusive("tables", ""):  # or two processes could both pass `IF NOT EXISTS`
            self._raw.execute(tables.format(number=self.number_column))
            self._raw.execute(_FORMAT_TABLE + _MARK_FORMAT)

    def _fetch_one(self, statement: str, *values: object) -> Any:
        return self.execute(statement, values).fetchone()

    def _lock_id(self, purpose: str, run_id: str) -> int:
        """Return an advisory lock's key. It includes the schema, as all schemas share the locks."""
        name = f"handrail {self._schema} {purpose} {run_id}".encode(errors="replace")
        return int.from_bytes(blake2b(name, digest_size=8).digest(), signed=True)

    def _cause(self, error: psycopg.Error) -> str:
        message = error.diag.message_primary or str(error).strip().partition("\n")[0]
        if isinstance(error, psycopg.ProgrammingError) and not error.sqlstate:
            # libpq quotes the part of a URL that it cannot read, which may be a password.
            return message.partition('"')[0].rstrip(": ")
        return " ".join(message.split())
