"""LangGraph's SQLite saver, made to suit long runs."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import DeltaChannelHistory
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from handrail.errors import StorageError
from handrail.store.connection import Connection

# LangGraph snapshots a delta channel every 5,000 supersteps, and its query for the writes since
# takes one SQL variable a checkpoint for each channel.
_VARIABLES_A_CHANNEL = 5_010


class Write(NamedTuple):
    number: int
    checkpoint_id: str
    """That of the state which the writing node was given."""
    value: Any


class _PlainData(JsonPlusSerializer):
    """The state is JSON, so loading has no need to unpickle, or to import what a file names."""

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        with suppress(ValueError):
            if data[0] in ("msgpack", "null"):
                return super().loads_typed(data)
        raise StorageError("the database holds a checkpoint that handrail did not write")


class Saver(SqliteSaver):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.raw, serde=_PlainData(allowed_msgpack_modules=None))
        self._connection = connection

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        """The stock one commits after an error, which would keep half of a node's writes."""
        with self._connection.transaction() as sql, closing(sql.cursor()) as cursor:
            yield cursor

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Whole numbers. The stock versions take 50 bytes for each key of each checkpoint."""
        return (current or 0) + 1

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """A few channels at a time: most builds of SQLite allow 32,766 variables in a query."""
        allowed = self.conn.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        at_once = max(allowed // _VARIABLES_A_CHANNEL, 1)
        histories: dict[str, DeltaChannelHistory] = {}
        for start in range(0, len(channels), at_once):
            some = channels[start : start + at_once]
            histories |= super().get_delta_channel_history(config=config, channels=some)
        return histories

    def writes_to(self, run_id: str, channel: str, after: int = 0) -> list[Write]:
        """One key's history, oldest first, at no cost for the others."""
        with self.cursor() as cursor:
            rows = cursor.execute(
                "SELECT rowid, checkpoint_id, type, value FROM writes"
                # Once the past has been read, the plus has SQLite go by rowid and not by thread.
                f" WHERE {'+' * bool(after)}thread_id = ? AND channel = ? AND rowid > ?"
                " ORDER BY rowid",
                (run_id, channel, after),
            ).fetchall()
        return [Write(row[0], row[1], self.serde.loads_typed(row[2:])) for row in rows]
