"""A run's checkpoints: one row of JSON for each, with the writes that led to it.

A state key that grows, such as the ledger, is never stored whole. Its value is rebuilt by passing
its writes through its reducer. A long run also has one snapshot of the keys that are merged, so
that a reader need not start from the first write. It is only a cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from handrail.errors import StorageError
from handrail.models import Json
from handrail.reducers.merging import fold
from handrail.state import StateView
from handrail.state.stored import GROWING, blank_state
from handrail.store.connection import Connection, compact_json
from handrail.store.workers import Payloads

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_checkpoints (
    {number}, run_id TEXT NOT NULL, id TEXT NOT NULL, step INTEGER NOT NULL,
    ledger TEXT, writes TEXT NOT NULL, body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS handrail_checkpoints_by_run ON handrail_checkpoints (run_id, number);
"""
_ADD = "INSERT INTO handrail_checkpoints (run_id, id, step, ledger, writes, body) VALUES "
_LATEST = (
    "SELECT number, id, step, body FROM handrail_checkpoints"
    " WHERE run_id = ? AND id = coalesce(?, id) AND step <= coalesce(?, step)"
    " ORDER BY number DESC LIMIT 1"
)
_BETWEEN = "FROM handrail_checkpoints WHERE run_id = ? AND number > ? AND number <= ?"
_EDGE_PREFIX = "branch:to:"
_LISTS = ("ledger", "arrivals")
_MERGED_KEYS = GROWING.keys() - _LISTS
# The lists are not in the snapshot. The rows that add to neither need no parsing.
_LIST_WRITES = (
    "SELECT CASE WHEN number >= ? OR ledger LIKE ? THEN ledger END,"
    f" CASE WHEN writes LIKE ? THEN writes END {_BETWEEN} ORDER BY number"
)
_LAST_WITH_ENTRIES = f"SELECT number {_BETWEEN} AND ledger IS NOT NULL ORDER BY number DESC LIMIT 1"
SNAPSHOT_EVERY = 8192
"""The fewest checkpoints between two snapshots."""


class SavedCheckpoint(NamedTuple):
    run_id: str
    number: int
    id: str
    step: int
    checkpoint: Json
    """LangGraph's checkpoint, without the keys that grow."""
    metadata: Json

    @property
    def has_ended(self) -> bool:
        """Whether the graph's invocation reached its end here, and was not interrupted."""
        values = self.checkpoint["channel_values"]
        is_starting_or_sent = "__start__" in values or values.get("__pregel_tasks")
        return next_nodes(values) <= {"human"} and not is_starting_or_sent


def next_nodes(channel_values: Json) -> set[str]:
    """Return the nodes that would run next after a checkpoint."""
    return {
        key.removeprefix(_EDGE_PREFIX) for key in channel_values if key.startswith(_EDGE_PREFIX)
    }


def whole_values(channel_values: Json) -> Json:
    """Return the state's keys that are stored whole, without LangGraph's own and the input."""
    return {
        key: value
        for key, value in channel_values.items()
        if not (key == "goal" or key.startswith("__") or ":" in key)
    }


class Checkpoints:
    """Writes and reads the checkpoints of a database's runs.

    With `brief`, a long run's ledger may lack older entries, except those of gates. That is quicker
    to read, and is enough for a status.
    """

    def __init__(self, connection: Connection, *, brief: bool = False) -> None:
        self._db, self._is_brief = connection, brief
        self.last_added: dict[str, str] = {}
        """The id of the checkpoint that was added last, by run id."""
        self._unsaved: list[tuple[object, ...]] = []
        self._runs_to_snapshot: set[str] = set()
        self._last_read: tuple[SavedCheckpoint, Json] | None = None
        """A cache, so that reading a run again costs only what has been written since."""

    def add(self, run_id: str, checkpoint: Json, metadata: Json, writes: Json) -> None:
        """Queue a checkpoint for the next `save`. `writes` are the writes to the keys that grow."""
        step = checkpoint["channel_values"].get("step", 0)
        ledger = compact_json(writes["ledger"]) if writes.get("ledger") else None
        others = compact_json({key: write for key, write in writes.items() if key != "ledger"})
        row = (run_id, checkpoint["id"], step, ledger, others, compact_json([checkpoint, metadata]))
        self._unsaved.append(row)
        self.last_added[run_id] = checkpoint["id"]
        if _is_snapshot_due(metadata["step"]):
            self._runs_to_snapshot.add(run_id)

    @property
    def are_saved(self) -> bool:
        return not self._unsaved

    def save(self) -> None:
        """Store all the queued checkpoints in one commit."""
        if rows := self._unsaved:
            self._unsaved = []
            placeholders = ",".join(["(?,?,?,?,?,?)"] * len(rows))
            self._db.write(_ADD + placeholders, *(value for row in rows for value in row))
        while self._runs_to_snapshot:
            self._take_snapshot(self._runs_to_snapshot.pop())

    def latest(
        self, run_id: str, *, checkpoint_id: str | None = None, step: int | None = None
    ) -> SavedCheckpoint | None:
        """Return the run's last checkpoint, or the one with this id, or the last of this step."""
        with or_damaged(run_id):
            if rows := self._db.read(_LATEST, run_id, checkpoint_id, step):
                [(number, found_id, found_step, body)] = rows
                checkpoint, metadata = from_json(body)
                _ = checkpoint["channel_values"].items(), metadata["step"]  # raise if damaged
                return SavedCheckpoint(run_id, number, found_id, found_step, checkpoint, metadata)
        return None

    def ids_in_step(self, run_id: str, step: int) -> list[str]:
        """Return the ids of a step's checkpoints, oldest first."""
        query = "SELECT id FROM handrail_checkpoints WHERE run_id = ? AND step = ? ORDER BY number"
        return [each for (each,) in self._db.read(query, run_id, step)]

    def view(self, saved: SavedCheckpoint | None) -> StateView:
        """Return the state at a checkpoint, or a blank state if there is no checkpoint."""
        if saved is None:
            return StateView(blank_state())
        own = whole_values(saved.checkpoint["channel_values"])
        view = StateView(blank_state() | own | self.grown(saved))
        if view.state["arrivals"]:
            with or_damaged(saved.run_id):
                _ = view.goal, view.limits, view.spend, view.leases, view.opened, view.event
        return view

    def grown(self, saved: SavedCheckpoint) -> Json:
        """Return the values, at a checkpoint, of the keys that grow."""
        with or_damaged(saved.run_id):
            values = self._folded(saved, *self._known_before(saved))
        self._last_read = saved, values
        return values

    def ledger(self, run_id: str, after: int = 0) -> tuple[int, list[tuple[datetime, Json]]]:
        """Return the latest checkpoint's number, and the ledger entries since number `after`.

        Each entry comes with the time of its checkpoint. It has none itself, so that it replays.
        """
        if (saved := self.latest(run_id)) is None:
            return after, []
        with or_damaged(run_id):
            query = f"SELECT ledger, body {_BETWEEN} AND ledger IS NOT NULL ORDER BY number"
            rows = self._db.read(query, run_id, after, saved.number)
            times = (datetime.fromisoformat(from_json(body)[0]["ts"]) for _, body in rows)
            written = zip(times, (from_json(text) for text, _ in rows), strict=True)
            return saved.number, [(time, entry) for time, entries in written for entry in entries]

    def last_entry(self, run_id: str) -> Json | None:
        query = "SELECT ledger FROM handrail_checkpoints WHERE run_id = ? AND ledger IS NOT NULL"
        with or_damaged(run_id):
            rows = self._db.read(f"{query} ORDER BY number DESC LIMIT 1", run_id)
            return dict(from_json(rows[0][0])[-1]) if rows else None

    def remove(self, run_id: str) -> None:
        Payloads(self._db, run_id).remove_all("snapshot")
        self._db.write("DELETE FROM handrail_checkpoints WHERE run_id = ?", run_id)

    def _folded(self, saved: SavedCheckpoint, after: int, values: Json) -> Json:
        """Apply the writes since checkpoint number `after` to the keys that `values` has."""
        query = f"SELECT ledger, writes {_BETWEEN} ORDER BY number"
        by_key = _writes_by_key(self._db.read(query, saved.run_id, after, saved.number))
        return {key: fold(GROWING[key], value, by_key[key]) for key, value in values.items()}

    def _known_before(self, saved: SavedCheckpoint) -> tuple[int, Json]:
        """Return an earlier checkpoint's number and values, from a cache or the snapshot."""
        if last_read := self._last_read:
            before, values = last_read
            if before.run_id == saved.run_id and self._leads_to(saved, before.number, before.id):
                return before.number, values
        number, values = self._snapshot_before(saved)
        rows = saved.run_id, 0, number
        last = self._db.read(_LAST_WITH_ENTRIES, *rows) if self._is_brief else []
        # No opening quotes: LIKE would stop to compare at each of the many quotes in a row.
        wanted = last[0][0] if last else 0, '%gate":%', '%arrivals":%'
        by_key = _writes_by_key(self._db.read(_LIST_WRITES, *wanted, *rows))
        return number, values | {key: [*chain.from_iterable(by_key[key])] for key in _LISTS}

    def _leads_to(self, saved: SavedCheckpoint, number: int, checkpoint_id: str) -> bool:
        """Return whether a checkpoint comes before `saved`. The run may have been begun anew."""
        query = "SELECT 1 FROM handrail_checkpoints WHERE number = ? AND id = ?"
        return number <= saved.number and bool(self._db.read(query, number, checkpoint_id))

    def _snapshot_before(self, saved: SavedCheckpoint) -> tuple[int, Json]:
        """Return a checkpoint number and the merged keys at it. With no snapshot, that is 0."""
        payloads = Payloads(self._db, saved.run_id)
        for payload in payloads.listed("snapshot"):
            number = payload.label["number"]
            # It has no content if the driver has just replaced it.
            if self._leads_to(saved, number, payload.label["id"]) and (
                content := payloads.content(payload)
            ):
                return number, from_json(content)
        return 0, {key: empty for key, empty in blank_state().items() if key in _MERGED_KEYS}

    def _take_snapshot(self, run_id: str) -> None:
        saved, payloads = self.latest(run_id), Payloads(self._db, run_id)
        assert saved is not None
        with or_damaged(run_id):
            content = to_json(self._folded(saved, *self._snapshot_before(saved)))
        older = payloads.listed("snapshot")
        # Add it first: SQLite would give it the old one's number, which a reader may have listed.
        payloads.send("snapshot", {"number": saved.number, "id": saved.id}, content)
        payloads.remove(*older)


def _is_snapshot_due(superstep: int) -> bool:
    """Take 8 snapshots each time that a long run doubles, so that their total cost is linear."""
    interval = max(SNAPSHOT_EVERY, 2 ** superstep.bit_length() // 16)
    return superstep > 0 and superstep % interval == 0


def _writes_by_key(rows: list[tuple[str | None, str | None]]) -> dict[str, list[Any]]:
    by_key: dict[str, list[Any]] = {key: [] for key in GROWING}
    by_key["ledger"] = [from_json(ledger) for ledger, _ in rows if ledger]
    for writes in (from_json(writes) for _, writes in rows if writes):
        for key, write in writes.items():
            by_key[key].append(write)
    return by_key


@contextmanager
def or_damaged(run_id: str) -> Iterator[None]:
    """Turn the errors that come from reading a damaged checkpoint into a `StorageError`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StorageError(f"the checkpoints of run {run_id!r} are damaged") from error
