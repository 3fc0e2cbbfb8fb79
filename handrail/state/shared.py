"""The user's own keys.

The state keeps the admitted updates, and a key's value is their fold through its reducer. That is
what lets parallel appends end in task order, and lets an undone task's updates be taken back.
"""

import json
import operator
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from hashlib import blake2b
from itertools import pairwise
from typing import Any, get_origin, get_type_hints

from pydantic import PydanticUserError, ValidationError
from typing_extensions import is_typeddict

from handrail.errors import InputError, unknown
from handrail.models import Json, Record
from handrail.models.base import explain
from handrail.models.values import Codec, NotJson, to_json_value
from handrail.reducers import merging as reducers
from handrail.reducers.hints import annotated, is_channel, without_qualifiers
from handrail.reducers.merging import fold

# These lose nothing and take any value of the right type, so a write needs no closer look.
_ACCUMULATING = (reducers.append, reducers.union, reducers.add, reducers.maximum, operator.add)
_BRIEF = 200


class SharedWrite(Record):
    """One turn's admitted updates."""

    task_id: str
    order: int
    """The task's place in task order."""
    admitted: int
    """The index of the arrival at which it was admitted."""
    values: Json


class SharedKeys:
    """The keys of a `TypedDict`, each with its type and its reducer."""

    def __init__(self, schema: type | None) -> None:
        if schema is not None and not is_typeddict(schema):
            raise InputError(f"shared must be a TypedDict class, not {schema!r}")
        self.schema = schema
        hints = get_type_hints(schema, include_extras=True) if schema else {}
        self._keys = {name: _Key(name, hint) for name, hint in hints.items()}
        self.names = self._keys.keys()

    def read(self, writes: dict[str, Json]) -> dict[str, Any]:
        """Fresh, typed values. An unwritten key is empty if it has a reducer, or else absent."""
        values = {}
        for name, key in self._keys.items():
            if history := key.history(writes):
                values[name] = key.fold(history)
            else:
                values.update(key.empty())
        return values

    def described(self) -> str:
        """Each key with its type, for a model."""
        return "; ".join(f"{name}, {key.schema()}" for name, key in self._keys.items())

    def stored(self, updates: dict[str, Any]) -> Json:
        """Updates as they are recorded. Those that do not fit are left for the gate to refuse."""
        values: Json = to_json_value(updates)
        for name in updates.keys() & self._keys.keys():
            try:
                values[name] = self._keys[name].codec.stored(updates[name])
            except NotJson as error:
                raise NotJson(f"shared key {name!r}: {error}") from None
            except Exception:
                continue
        return values

    def merged(self, name: str, earlier: Any, later: Any) -> Any:
        """Two updates of one key, as one."""
        key = self._keys[name]
        return key.codec.stored(key.joined(key.typed(earlier), key.typed(later)))

    def refusal(self, write: SharedWrite, writes: dict[str, Json], since: int) -> str | None:
        """The fault or else the conflict, for a caller that treats them alike."""
        return self.fault(write, writes) or self.conflict(write, writes, since)

    def fault(self, write: SharedWrite, writes: dict[str, Json]) -> str | None:
        """Why these updates cannot be taken, whoever else is writing."""
        for name, value in write.values.items():
            if name not in self._keys:
                return unknown("shared key", name, self._keys)
            try:
                self._keys[name].try_out(value, write, writes)
            except ValidationError as error:
                return f"shared key {name!r} got a value of the wrong type: {explain(error)}"
            except Exception as error:  # a user's reducer may raise anything
                return f"shared key {name!r} cannot take that value: {error!r}"
        return None

    def conflict(self, write: SharedWrite, writes: dict[str, Json], since: int) -> str | None:
        """What these updates would overwrite that their turn never saw."""
        for other in _admitted_since(writes, since):
            for name in write.values:
                key = self._keys[name]
                if name in other.values and key.overwrites(
                    key.typed(write.values[name]), key.typed(other.values[name])
                ):
                    return (
                        f"task {other.task_id!r} wrote the shared key {name!r} while this turn "
                        "ran; read it again and redo the update"
                    )
        return None


def summarize_shared(values: dict[str, Any]) -> Json:
    """Shared values at a size that does not grow: a long one is its start and its digest."""
    brief = {}
    for name, value in values.items():
        with suppress(NotJson):
            text = _as_json(value)
            digest = blake2b(text.encode(), digest_size=6).hexdigest()
            brief[name] = (
                f"{text[:_BRIEF]}... ({digest})" if text[_BRIEF:] else to_json_value(value)
            )
    return brief


def _as_json(value: Any) -> str:
    """Each turn that reads a key pays for this, so plain data is not copied first."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=to_json_value)
    except (TypeError, ValueError, RecursionError):  # such as a date for a key
        return json.dumps(to_json_value(value), ensure_ascii=False)


def _admitted_since(writes: dict[str, Json], since: int) -> Iterator[SharedWrite]:
    for stored in reversed(writes.values()):
        if stored["admitted"] < since:
            return
        yield SharedWrite.model_validate(stored)


class _Key:
    def __init__(self, name: str, hint: Any) -> None:
        hint = without_qualifiers(hint)
        self._type, note = annotated(hint)
        declared = getattr(note, "reducer_of_one_write", note)
        if is_channel(declared):
            raise InputError(
                f"shared key {name!r} has a LangGraph channel, where it needs a reducer function"
            )
        if declared is reducers.sorted_queue:
            raise InputError(f"shared key {name!r} takes values, not a sorted_queue's changes")
        self._name = name
        self._declared = declared is not None
        self._reducer: reducers.Reducer = declared or reducers.replace
        try:
            self.codec = Codec(hint, strict=True)
        except PydanticUserError as error:
            raise InputError(f"shared key {name!r} has no JSON form: {error.message}") from None

    def schema(self) -> str:
        return json.dumps(self.codec.adapter.json_schema())

    def empty(self) -> dict[str, Any]:
        kind = get_origin(self._type) or self._type
        has_empty = self._declared and kind in (list, set, frozenset, tuple, dict, str, int, float)
        return {self._name: kind()} if has_empty else {}

    def history(self, writes: dict[str, Json]) -> list[Any]:
        """The key's typed writes: in task order where they pile up, and otherwise as admitted."""
        ours = [write for write in writes.values() if self._name in write["values"]]
        typed = self.codec.read_each([write["values"][self._name] for write in ours])
        if self._piles_up(typed):
            orders = [write["order"] for write in ours]
            return [typed[place] for place in sorted(range(len(ours)), key=orders.__getitem__)]
        return typed

    def fold(self, history: list[Any]) -> Any:
        if self._reducer in reducers.BUILT_IN:
            return fold(self._reducer, None, history)
        start = [each for each in self.empty().values() if self._builds_on(each, history[0])]
        first, *later = *start, *history
        return fold(self._reducer, first, later)

    def _builds_on(self, empty: Any, first: Any) -> bool:
        """Whether a user's reducer needs the empty value, to see the first write as a write.

        One that sorts, trims or counts does. To `min`, a product or an intersection, the empty
        value is a write that nobody made.
        """

        def tried(current: Any, write: Any) -> Any:
            return self._reducer(deepcopy(current), deepcopy(write))

        started = tried(empty, first)
        with suppress(Exception):  # a reducer may refuse an empty write
            if not isinstance(empty, int | float | str):
                return bool(started != empty or tried(first, empty) != empty)
            adds_up, counts = tried(first, empty) == first, tried(empty, empty) == started
            return bool(started != empty and (adds_up or counts))
        return bool(started != empty)

    def joined(self, earlier: Any, later: Any) -> Any:
        if self._reducer is reducers.merge_by_key:  # a removal is still to be made
            return (earlier or {}) | (later or {})
        return self.fold([earlier, later])

    def try_out(self, value: Any, write: SharedWrite, writes: dict[str, Json]) -> None:
        typed = self.typed(value)
        if self._reducer is reducers.write_once:
            if (held := next(self._written(writes), typed)) != typed:
                raise ValueError(f"it is written once, and already holds {held!r}")
        elif self._reducer in (*reducers.BUILT_IN, *_ACCUMULATING):
            # What fits with one earlier value fits with all, so the cost does not grow.
            earlier = (each for each in self._written(writes) if each is not None)
            self.fold([next(earlier, typed), typed])
        else:
            trial = {**writes, "trial": write.to_json()}
            folded, again = (self.fold(self.history(trial)) for _ in range(2))
            if summarize_shared({self._name: folded}) != summarize_shared(
                {self._name: again}
            ):  # as in a replay
                raise ValueError(
                    "its reducer gives a new result each time; give each message an id"
                )

    def _written(self, writes: dict[str, Json]) -> Iterator[Any]:
        """The key's typed writes, the latest first."""
        for write in reversed(writes.values()):
            if self._name in write["values"]:
                yield self.typed(write["values"][self._name])

    def overwrites(self, ours: Any, theirs: Any) -> bool:
        """Found by trying the reducer both ways round, so that it works for a user's own too."""
        if self._reducer in (*_ACCUMULATING, reducers.write_once):
            return False
        if self._reducer is reducers.merge_by_id:
            ids = ({*map(reducers.record_id, records or ())} for records in (ours, theirs))
            return bool(set.intersection(*ids))
        try:
            forwards = self._reducer(deepcopy(theirs), ours)
            backwards = self._reducer(deepcopy(ours), theirs)
        except Exception:  # a reducer that refuses a pair overwrites nothing
            return False
        return _last_wins(ours, theirs, forwards, backwards)

    def typed(self, value: Any) -> Any:
        return self.codec.read(value)

    def _piles_up(self, values: list[Any]) -> bool:
        if self._reducer in _ACCUMULATING:
            return True
        return (
            self._reducer not in reducers.BUILT_IN
            and all(isinstance(value, list | tuple | str) for value in values)
            and not any(self.overwrites(*pair) for pair in pairwise(values))
        )


def _last_wins(ours: Any, theirs: Any, forwards: Any, backwards: Any) -> bool:
    """Whether, at some place that both wrote, the result is simply whichever came last."""
    values = (ours, theirs, forwards, backwards)
    if (ours, theirs) != ([], []) and forwards == ours and backwards == theirs:
        return True
    return all(isinstance(value, dict) for value in values) and any(
        _last_wins(*(value.get(key) for value in values)) for key in ours.keys() & theirs.keys()
    )
