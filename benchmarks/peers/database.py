"""Look into a peer's SQLite file from outside, whatever its tables are."""

import sqlite3
from contextlib import closing
from pathlib import Path


def holds(db: Path, text: str) -> bool:
    """Whether the text is committed: a connection of our own sees nothing else."""
    if not db.exists():
        return False
    with closing(sqlite3.connect(db)) as connection:
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return any(
            text in repr(row)
            for (table,) in tables.fetchall()
            for row in connection.execute(f'SELECT * FROM "{table}"')
        )


def size_of(db: Path) -> int:
    with closing(sqlite3.connect(db)) as connection:
        busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if busy:
        raise RuntimeError("The peer still holds its store, so the log could not be folded in.")
    return db.stat().st_size
