"""Opening a SQLite file: only one of ours, and written no further once a write has failed."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from json import JSONDecodeError
from pathlib import Path

from pydantic import ValidationError

from handrail.errors import InputError, StorageError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"HRal")
LOCKED_SECONDS = 15
"""How long another process may keep the database locked before the run stops."""

_HEADER = (
    "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
    " FROM pragma_application_id, pragma_user_version"
)


class Connection:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.failure: str | None = None
        self._lock = threading.Lock()
        self.raw = sqlite3.connect(
            path or ":memory:", timeout=LOCKED_SECONDS, check_same_thread=False
        )

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """After one failure all fail, so a full disk leaves the file just as a kill would."""
        with self._lock:
            if self.failure:
                raise StorageError(self.failure)
            try:
                with self.raw:
                    yield self.raw
            except sqlite3.Error as error:
                self.failure = f"{self.path or 'in memory'}: {error}"
                raise StorageError(self.failure) from error
            except (JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
                raise StorageError(f"{self.path} is damaged: a row cannot be read") from error

    def close(self) -> None:
        with self._lock:
            self.failure = self.failure or "the database is closed"
            self.raw.close()


def is_new(path: Path) -> bool:
    """Raises `InputError` for a file that is not ours to write to, and leaves it as it is."""
    if not path.exists():
        return True
    # A writer would fold another program's log into its file, and a reader would leave a new log.
    has_log = path.with_name(f"{path.name}-wal").exists()
    address = f"{path.as_uri()}?mode={'ro' if has_log else 'rw'}"
    with closing(sqlite3.connect(address, uri=True, timeout=LOCKED_SECONDS)) as connection:
        application, version, tables = connection.execute(_HEADER).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise InputError(f"cannot use {path} as a database: it belongs to another program")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this handrail reads up to {FORMAT}; upgrade handrail"
        )
    return bool(version == 0)
