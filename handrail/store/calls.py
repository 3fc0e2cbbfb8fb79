"""Store the calls of a run's turns.

Each request of a conversation repeats the one before it. So a call is stored as its difference from
the most similar earlier call, and each message of a conversation is stored once.
"""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import takewhile
from operator import eq
from typing import Any

from handrail.errors import StorageError
from handrail.models import CallRecord, Json
from handrail.store.connection import Connection, as_key

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_calls (
    {number}, run_id TEXT NOT NULL, lease_id TEXT NOT NULL, base BIGINT, body BYTEA NOT NULL
);
CREATE INDEX IF NOT EXISTS handrail_calls_by_lease ON handrail_calls (run_id, lease_id);
"""
_READ = "SELECT number, base, body FROM handrail_calls WHERE run_id = ?"
_MAX_BASES = 8  # about as many conversations as one turn has going at once


class CallLog:
    """The stored calls of one run."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._db, self._run_id = connection, run_id

    def add(
        self, call: CallRecord, bases: "Bases", redact: Callable[[Any], Any] = lambda value: value
    ) -> None:
        base, change = bases.difference(call)
        body = zlib.compress(json.dumps(redact(change), separators=(",", ":")).encode())
        statement = "INSERT INTO handrail_calls (run_id, lease_id, base, body) VALUES (?,?,?,?)"
        number = self._db.insert(statement, (self._run_id, as_key(call.lease_id), base, body))
        bases.add(number, call)

    def add_all(self, calls: Iterable[CallRecord]) -> None:
        bases = Bases()
        for call in calls:
            self.add(call, bases)

    def of_turns(self, lease_ids: Collection[str]) -> list[CallRecord]:
        """Return the calls of these turns, in the order in which they ended."""
        if not (lease_ids and self._db.has_current_tables()):
            return []
        query = f"{_READ} AND lease_id IN ({','.join('?' * len(lease_ids))}) ORDER BY number"
        return list(self._decoded(self._db.read(query, self._run_id, *map(as_key, lease_ids))))

    def latest(self, count: int) -> list[CallRecord]:
        """Return the run's last calls, the latest first."""
        query = f"{_READ} ORDER BY number DESC LIMIT ?"
        return list(self._decoded(self._db.read(query, self._run_id, count)))

    def all(self) -> list[CallRecord]:
        if not self._db.has_current_tables():
            return []
        return list(self._decoded(self._db.read(f"{_READ} ORDER BY number", self._run_id)))

    def _decoded(self, rows: list[Any]) -> Iterator[CallRecord]:
        known: dict[int | None, Json] = {None: {}}
        try:
            for row in rows:
                chain = [row]
                while (base := chain[-1][1]) not in known:  # it is a call of another turn
                    chain.append(self._db.read(f"{_READ} AND number = ?", self._run_id, base)[0])
                for number, base, body in reversed(chain):
                    known[number] = patched(known[base], json.loads(zlib.decompress(body)))
                yield CallRecord.model_validate(known[row[0]])
        except (zlib.error, LookupError, ValueError, TypeError) as error:
            raise StorageError(f"{self._db} is damaged: a call cannot be read") from error


class Bases:
    """The earlier calls that a new call may be stored as a difference from."""

    def __init__(self, first: "Bases | None" = None) -> None:
        """`first` keeps a run's first call of each role, which has its instructions and tools."""
        self._first = first
        self._calls: dict[tuple[object, ...], list[tuple[int, Json]]] = {}

    def difference(self, call: CallRecord) -> tuple[int | None, Json]:
        """Return the number of the most similar call, and what `patched` needs to make this one."""
        key, fields = (call.kind, call.role, call.model), dict(call)
        bases = self._calls.get(key) or (self._first._calls.get(key) if self._first else None)
        if not bases:
            return None, _difference({}, fields)
        number, base = max(bases, key=lambda each: _overlap(each[1]["request"], call.request))
        return number, _difference(base, fields)

    def add(self, number: int, call: CallRecord) -> None:
        key, latest = (call.kind, call.role, call.model), (number, dict(call))
        self._calls[key] = [latest, *self._calls.get(key, ())][:_MAX_BASES]
        if self._first:
            self._first._calls.setdefault(key, [latest])


def _difference(old: Any, new: Any) -> Json:
    """Describe `new` by a dict's changed and removed keys, by a list's new tail, or as a whole."""
    if isinstance(old, dict) and isinstance(new, dict):
        changed = {
            key: _difference(old.get(key), value)
            for key, value in new.items()
            if key not in old or not _is_same(old[key], value)
        }
        removed = [key for key in old if key not in new]
        change: Json = {"keys": changed, "removed": removed} if removed else {"keys": changed}
        is_in_order = [key for key in old | new if key in new] == list(new)
        return change if is_in_order else change | {"order": list(new)}
    are_lists = isinstance(old, list) and isinstance(new, list)
    if are_lists and (kept := sum(takewhile(bool, map(_is_same, old, new)))):
        return {"keep": kept, "add": new[kept:]}
    return {"value": new}


def _is_same(old: Any, new: Any) -> bool:
    """`==` alone would take 1 for True, and would overlook the order of keys."""
    return old is new or (old == new and _is_written_alike(old, new))


def _is_written_alike(old: Any, new: Any) -> bool:
    """Compare equal values by their `repr`, but without making that of a long text."""
    if isinstance(old, dict):
        return [*old] == [*new] and all(map(_is_written_alike, old.values(), new.values()))
    if isinstance(old, list):
        return all(map(_is_written_alike, old, new))
    return isinstance(old, str) or repr(old) == repr(new)


def patched(old: Any, change: Json) -> Any:
    """Apply the result of `Bases.difference` to its base."""
    if "keys" in change:
        kept = {key: value for key, value in old.items() if key not in change.get("removed", ())}
        new = kept | {key: patched(old.get(key), each) for key, each in change["keys"].items()}
        return {key: new[key] for key in change["order"]} if "order" in change else new
    return old[: change["keep"]] + change["add"] if "keep" in change else change["value"]


def _overlap(old: Any, new: Any) -> int:
    """Count the equal values of two dicts, and the equal items at the start of two lists."""
    if isinstance(old, dict) and isinstance(new, dict):
        return sum(_overlap(old[key], value) for key, value in new.items() if key in old)
    if isinstance(old, list) and isinstance(new, list):
        return sum(takewhile(bool, map(eq, old, new)))
    return int(old == new)
