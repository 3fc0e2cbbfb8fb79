"""The user's own keys.

The state keeps the admitted updates, and a key's value is their fold through its reducer. That is
what lets parallel appends end in task order, and lets an undone task's updates be taken back.
"""

import json
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from typing_extensions import is_typeddict

from handrail import reducers
from handrail.errors import InputError, unknown
from handrail.state.record import Json, Record, explain

# These can lose an earlier value, so they fold in the order admitted and are watched for conflicts.
_OVERWRITING = (
    reducers.replace,
    reducers.deep_merge,
    reducers.merge_by_id,
    reducers.merge_by_key,
    reducers.write_once,
)
# These take any value of the right type, so a write needs no trial on the key's whole history.
_TOTAL = (
    reducers.append,
    reducers.union,
    reducers.add,
    reducers.maximum,
    reducers.replace,
    operator.add,
)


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
        hints = get_type_hints(schema, include_extras=True) if schema else {}
        self._keys = {name: _Key(name, hint) for name, hint in hints.items()}

    def read(self, writes: dict[str, Json]) -> dict[str, Any]:
        """Fresh, typed values. An unwritten key is empty if it has a reducer, or else absent."""
        values = {}
        for name, key in self._keys.items():
            if history := key.history(writes):
                values[name] = key.fold(history)
            else:
                values.update(key.empty())
        return values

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
                ours, key = write.values[name], self._keys[name]
                if name in other.values and key.overwrites(ours, other.values[name]):
                    return (
                        f"task {other.task_id!r} wrote the shared key {name!r} while this turn "
                        "ran; read it again and redo the update"
                    )
        return None


def _admitted_since(writes: dict[str, Json], since: int) -> Iterator[SharedWrite]:
    for stored in reversed(writes.values()):
        if stored["admitted"] < since:
            return
        yield SharedWrite.model_validate(stored)


class _Key:
    def __init__(self, name: str, hint: Any) -> None:
        while get_origin(hint) in (Required, NotRequired):
            hint = get_args(hint)[0]
        self._name = name
        self._declared = get_origin(hint) is Annotated and callable(get_args(hint)[-1])
        self._reducer = get_args(hint)[-1] if self._declared else reducers.replace
        self._type = get_args(hint)[0] if get_origin(hint) is Annotated else hint
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
        except PydanticUserError as error:
            raise InputError(f"shared key {name!r} has no JSON form: {error.message}") from None

    def empty(self) -> dict[str, Any]:
        kind = get_origin(self._type) or self._type
        has_empty = self._declared and kind in (list, set, frozenset, tuple, dict, str, int, float)
        return {self._name: kind()} if has_empty else {}

    def history(self, writes: dict[str, Json]) -> list[Any]:
        ours = [write for write in writes.values() if self._name in write["values"]]
        if self._reducer not in _OVERWRITING:
            ours.sort(key=operator.itemgetter("order"))
        return [write["values"][self._name] for write in ours]

    def fold(self, history: list[Any]) -> Any:
        start = [] if self._reducer is reducers.maximum else self.empty().values()
        return reduce(self._reducer, [*start, *map(self._typed, history)])

    def try_out(self, value: Any, write: SharedWrite, writes: dict[str, Json]) -> None:
        typed = self._typed(value)
        if self._reducer in _TOTAL:
            self._reducer(typed, typed)
            return
        folded = self.fold(self.history({**writes, "trial": write.to_json()}))
        if self._reducer is reducers.write_once and folded != typed:
            raise ValueError(f"it is written once, and already holds {folded!r}")

    def overwrites(self, ours: Any, theirs: Any) -> bool:
        match self._reducer:
            case reducers.replace:
                return True
            case reducers.merge_by_id:
                return not {*map(reducers.record_id, ours)}.isdisjoint(
                    map(reducers.record_id, theirs)
                )
            case reducers.merge_by_key:
                return not ours.keys().isdisjoint(theirs)
            case reducers.deep_merge:
                return _share_a_leaf(ours, theirs)
        return False

    def _typed(self, value: Any) -> Any:
        return self._adapter.validate_json(json.dumps(value), strict=True)


def _share_a_leaf(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return any(_share_a_leaf(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    return True
