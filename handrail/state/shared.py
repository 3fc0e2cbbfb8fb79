"""The shared keys: typed values that the user declares, and that all workers read and update.

The state stores the accepted updates, not the values. A key's value is computed by folding its
updates through its reducer. So parallel appends end in task order, and the updates of a task that
is undone can be taken back.
"""

import json
import operator
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from hashlib import blake2b
from itertools import pairwise
from typing import Any, Self, get_origin, get_type_hints

from pydantic import PydanticUserError, ValidationError
from typing_extensions import is_typeddict

from handrail.errors import InputError, unknown
from handrail.models import Json, Record
from handrail.models.base import explain
from handrail.models.values import Codec, NotJson, to_json_value
from handrail.reducers import merging as reducers
from handrail.reducers.hints import annotated, is_channel, without_qualifiers

# These reducers never overwrite an earlier write, so two writes cannot conflict.
_ACCUMULATING = (reducers.append, reducers.union, reducers.add, reducers.maximum, operator.add)
_PREVIEW = 200


class SharedWrite(Record):
    """The updates that one turn made to the shared keys."""

    task_id: str
    order: int
    """The task's position in task order."""
    admitted: int
    """The index of the event at which the updates were accepted."""
    values: Json

    @classmethod
    def of_user(cls, values: Json, earlier: dict[str, Json], now: int) -> Self:
        """Return updates that the user gives. They are applied after all the `earlier` ones."""
        order = max((write["order"] for write in earlier.values()), default=-1)
        return cls(task_id="", order=order, admitted=now, values=values)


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
        """Return fresh, typed values. An unwritten key is empty if it has a reducer, or absent."""
        values = {}
        for name, key in self._keys.items():
            if history := key.history(writes):
                values[name] = key.fold(history)
            else:
                values.update(key.empty())
        return values

    def described(self) -> str:
        """Return each key's name and JSON Schema, to show to a language model."""
        return "; ".join(f"{name}, {key.schema()}" for name, key in self._keys.items())

    def stored(self, updates: dict[str, Any]) -> Json:
        """Return updates as JSON. An update of the wrong type is kept, for the gate to refuse."""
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
        """Return one update that has the effect of two updates to the same key."""
        key = self._keys[name]
        return key.codec.stored(key.combine(key.codec.read(earlier), key.codec.read(later)))

    def refusal(self, write: SharedWrite, writes: dict[str, Json], since: int) -> str | None:
        """Return the `fault` or else the `conflict`, for a caller that treats them alike."""
        return self.fault(write, writes) or self.conflict(write, writes, since)

    def fault(self, write: SharedWrite, writes: dict[str, Json]) -> str | None:
        """Return feedback if an update has an unknown key, or its type or reducer refuses it."""
        for name, value in write.values.items():
            if name not in self._keys:
                return unknown("shared key", name, self._keys)
            try:
                self._keys[name].check_write(value, write, writes)
            except ValidationError as error:
                return f"shared key {name!r} got a value of the wrong type: {explain(error)}"
            except Exception as error:  # a user's reducer may raise anything
                return f"shared key {name!r} cannot take that value: {error!r}"
        return None

    def conflict(self, write: SharedWrite, writes: dict[str, Json], since: int) -> str | None:
        """Return feedback if an update would overwrite one accepted at event `since` or later."""
        for other in _admitted_since(writes, since):
            for name, value in write.values.items():
                key = self._keys[name]
                if name in other.values and key.overwrites(
                    key.codec.read(value), key.codec.read(other.values[name])
                ):
                    writer = f"task {other.task_id!r}" if other.task_id else "the user"
                    return (
                        f"{writer} wrote the shared key {name!r} while this turn "
                        "ran; read it again and redo the update"
                    )
        return None


def summarize_shared(values: dict[str, Any]) -> Json:
    """Return the values at a bounded size. A long value is replaced by its start and a hash."""
    summary = {}
    for name, value in values.items():
        with suppress(NotJson):
            text = _as_json(value)
            digest = blake2b(text.encode(), digest_size=6).hexdigest()
            is_long = len(text) > _PREVIEW
            summary[name] = f"{text[:_PREVIEW]}... ({digest})" if is_long else to_json_value(value)
    return summary


def _as_json(value: Any) -> str:
    """Return JSON text. Plain data is not copied first, as this runs for each turn's read."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=to_json_value)
    except (TypeError, ValueError, RecursionError):  # as when a dict has a date as a key
        return json.dumps(to_json_value(value), ensure_ascii=False)


def _admitted_since(writes: dict[str, Json], since: int) -> Iterator[SharedWrite]:
    for stored in reversed(writes.values()):
        if stored["admitted"] < since:
            return
        yield SharedWrite.model_validate(stored)


class _Key:
    """One shared key, with its type and its reducer."""

    def __init__(self, name: str, hint: Any) -> None:
        hint = without_qualifiers(hint)
        self._type, annotation = annotated(hint)
        declared = getattr(annotation, "reducer_of_one_write", annotation)
        if is_channel(declared):
            raise InputError(
                f"shared key {name!r} has a LangGraph channel, where it needs a reducer function"
            )
        if declared is reducers.sorted_queue:
            raise InputError(f"shared key {name!r} takes values, not a sorted_queue's changes")
        self._name = name
        self._has_reducer = declared is not None
        self._reducer: reducers.Reducer = declared or reducers.replace
        try:
            self.codec = Codec(hint, strict=True)
        except PydanticUserError as error:
            raise InputError(f"shared key {name!r} has no JSON form: {error.message}") from None

    def schema(self) -> str:
        return json.dumps(self.codec.adapter.json_schema())

    def empty(self) -> dict[str, Any]:
        kind = get_origin(self._type) or self._type
        has_empty = self._has_reducer and kind in (
            list,
            set,
            frozenset,
            tuple,
            dict,
            str,
            int,
            float,
        )
        return {self._name: kind()} if has_empty else {}

    def history(self, writes: dict[str, Json]) -> list[Any]:
        """Return the key's typed writes: in task order if they accumulate, or else as accepted."""
        ours = [write for write in writes.values() if self._name in write["values"]]
        typed = self.codec.read_each([write["values"][self._name] for write in ours])
        if self._accumulates(typed):
            orders = [write["order"] for write in ours]
            return [typed[index] for index in sorted(range(len(ours)), key=orders.__getitem__)]
        return typed

    def fold(self, history: list[Any]) -> Any:
        if self._reducer in reducers.BUILT_IN:
            return reducers.fold(self._reducer, None, history)
        start = [
            each for each in self.empty().values() if self._starts_from_empty(each, history[0])
        ]
        first, *later = *start, *history
        return reducers.fold(self._reducer, first, later)

    def _starts_from_empty(self, empty: Any, first: Any) -> bool:
        """Return whether the fold of a user's reducer should start from the type's empty value.

        A reducer that sorts, trims or counts needs that, or it would never process the first write.
        But `min`, a product or an intersection would treat the empty value as a real write.
        """

        def reduce(current: Any, write: Any) -> Any:
            return self._reducer(deepcopy(current), deepcopy(write))

        started = reduce(empty, first)
        with suppress(Exception):  # a reducer may refuse an empty write
            if not isinstance(empty, int | float | str):
                return bool(started != empty or reduce(first, empty) != empty)
            adds_up, counts = reduce(first, empty) == first, reduce(empty, empty) == started
            return bool(started != empty and (adds_up or counts))
        return bool(started != empty)

    def combine(self, earlier: Any, later: Any) -> Any:
        if self._reducer is reducers.merge_by_key:  # keep each None, which removes an entry later
            return (earlier or {}) | (later or {})
        return self.fold([earlier, later])

    def check_write(self, value: Any, write: SharedWrite, writes: dict[str, Json]) -> None:
        """Raise an exception if the key's type or reducer refuses the value."""
        typed = self.codec.read(value)
        if self._reducer is reducers.write_once:
            if (held := next(self._latest_first(writes), typed)) != typed:
                raise ValueError(f"it is written once, and already holds {held!r}")
        elif self._reducer in (*reducers.BUILT_IN, *_ACCUMULATING):
            # A value that combines with one earlier value combines with all, so one is enough.
            earlier = (each for each in self._latest_first(writes) if each is not None)
            self.fold([next(earlier, typed), typed])
        else:
            # A replay folds the writes again, and must get the same value.
            trial = {**writes, "trial": write.to_json()}
            first, second = ({self._name: self.fold(self.history(trial))} for _ in range(2))
            if summarize_shared(first) != summarize_shared(second):
                raise ValueError(
                    "its reducer gives a new result each time; give each message an id"
                )

    def _latest_first(self, writes: dict[str, Json]) -> Iterator[Any]:
        """Yield the key's typed writes, the latest first."""
        for write in reversed(writes.values()):
            if self._name in write["values"]:
                yield self.codec.read(write["values"][self._name])

    def overwrites(self, ours: Any, theirs: Any) -> bool:
        """Return whether one write replaces the other. Trying both orders works for any reducer."""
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

    def _accumulates(self, values: list[Any]) -> bool:
        if self._reducer in _ACCUMULATING:
            return True
        return (
            self._reducer not in reducers.BUILT_IN
            and all(isinstance(value, list | tuple | str) for value in values)
            and not any(self.overwrites(*pair) for pair in pairwise(values))
        )


def _last_wins(ours: Any, theirs: Any, forwards: Any, backwards: Any) -> bool:
    """Return whether the later write simply wins, in the whole value or under some dict key."""
    values = (ours, theirs, forwards, backwards)
    if (ours, theirs) != ([], []) and forwards == ours and backwards == theirs:
        return True
    return all(isinstance(value, dict) for value in values) and any(
        _last_wins(*(value.get(key) for value in values)) for key in ours.keys() & theirs.keys()
    )
