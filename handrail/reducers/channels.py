"""The LangGraph channels that hold a key with one of our reducers.

LangGraph's own channel starts a key at its type's empty value, such as 0, which is wrong for a
maximum. For a type with no such value it stores the first write without calling the reducer.
Importing this module makes LangGraph use these channels, for our reducers only.

Before its first write, a `maximum` or `write_once` key reads as a placeholder. That equals the
type's empty value, but can be told from it. A subgraph, or a node that returns the whole state,
writes back what it has read, and that must not count as the first write.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

from langgraph._internal._typing import MISSING
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.channels.binop import _get_overwrite
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.errors import EmptyChannelError, InvalidUpdateError
from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from handrail.patches.langgraph import copy_only_what_edges_read, patch_channels
from handrail.reducers.hints import annotated, without_none, without_qualifiers
from handrail.reducers.merging import (
    BUILT_IN,
    NO_EMPTY_VALUE,
    Folded,
    Reducer,
    fold,
    fold_on,
    replace,
)

T = TypeVar("T")


class _Int(int): ...


class _Str(str): ...


class _List(list[Any]): ...


class _Dict(dict[Any, Any]): ...


class _False(int):  # `bool` has no subclasses
    def __repr__(self) -> str:
        return "False"


_FLOAT = float("0")  # known by its identity, as checkpointers cannot store a subclass of `float`
_MAKERS: dict[type, Callable[[], Any]] = {
    bool: _False,
    int: _Int,
    float: lambda: _FLOAT,
    str: _Str,
    list: _List,
    dict: _Dict,
}


def placeholder(empty: object) -> Any:
    """Give the placeholder that equals this empty value, or `None` if its type has none."""
    make = _MAKERS.get(type(empty))
    return make() if make else None


def is_placeholder(value: object) -> bool:
    return value is _FLOAT or (
        isinstance(value, _False | _Int | _Str | _List | _Dict) and not value
    )


def keeping_placeholders(make: Callable[[dict[str, Any]], T], values: dict[str, Any]) -> T:
    """Make a state object. Validation would turn a placeholder into a real value."""
    state = make({name: _as_bool(value) for name, value in values.items()})
    for name, value in values.items():
        if is_placeholder(value) and getattr(state, name, None) == value:
            object.__setattr__(state, name, value)
    return state


def field_schema(source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
    """Give a pydantic field its usual schema, but able to dump the placeholder for `False`."""
    schema = handler(source)
    if schema["type"] == "bool":
        dumping = core_schema.plain_serializer_function_ser_schema(_as_bool, return_schema=schema)
        return {"serialization": dumping, **schema}
    return schema


def _as_bool(value: object) -> object:
    return False if isinstance(value, _False) else value


# A snapshot stores the whole value again. LangGraph still takes one every 5,000 supersteps.
_WRITES_BETWEEN_SNAPSHOTS = 1_000_000
_FOR_PYDANTIC = {"__get_pydantic_core_schema__": field_schema}


def delta(reducer: Reducer) -> DeltaChannel[Any]:
    """Store a key's writes at each checkpoint, and not its whole value.

    Use it for a key that grows with the run. The key is rebuilt from its history, so do not delete
    a thread's old checkpoints.

    Args:
        reducer: The key's reducer, ours or your own.

    Example:
        >>> from typing import Annotated, TypedDict
        >>> from handrail.reducers import append, delta
        >>> class State(TypedDict):
        ...     log: Annotated[list[str], delta(append)]
    """
    return WritesChannel(reducer)


class _Reducing:
    """What the two channels have in common."""

    # These hide the slots of LangGraph's channels, so that `copy` has only one dict to copy.
    key: Any = None
    typ: Any = None
    operator: Any = None
    reducer: Any = None
    snapshot_frequency: Any = None

    def _set_up(self, reducer: Reducer, value_type: Any) -> None:
        self._reducer, self._value_type = reducer, value_type
        self._start(MISSING)

    def _start(self, stored: Any) -> None:
        self._empty = BinaryOperatorAggregate(self._value_type, replace).value
        self._now = Folded(stored.value if isinstance(stored, _DeltaSnapshot) else stored)
        self._last_update: list[Any] = []
        """The value before, the one write, and the value after. Its copies share the list."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _is_same(self._reducer, other._reducer)

    def __hash__(self) -> int:  # `typing` asks, for a channel in a union
        return hash(type(self))

    def copy(self) -> Self:
        """A conditional edge copies the channels, and applies its node's writes ahead of time.

        So a copy shares the value, and its result is reused when the write is really applied.
        """
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__.copy()
        return other

    def from_checkpoint(self, checkpoint: Any) -> Self:
        live = self.copy()
        live._start(checkpoint)
        return live

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        match self._last_update, values:
            case [before, applied, after], [write] if before is self._now and applied is write:
                self._now = after
                self._last_update.clear()
            case _:
                before, self._now = self._now, self._after(values)
                self._last_update[:] = [] if values[1:] else [before, values[0], self._now]
        return True

    def _after(self, writes: Sequence[Any]) -> Folded:
        if whole := [value for is_whole, value in map(_get_overwrite, writes) if is_whole]:
            if whole[1:]:
                raise InvalidUpdateError("Can receive only one Overwrite value per super-step.")
            return Folded(self._overwritten(whole[0]))
        if self._reducer in NO_EMPTY_VALUE:
            writes = [None if is_placeholder(write) else write for write in writes]
        if self._now.value is not MISSING:
            return fold_on(self._reducer, self._now, writes)
        first, *later = *self._start_values(), *writes
        return fold_on(self._reducer, Folded(first), later)

    def _start_values(self) -> list[Any]:
        """Give what the first write is merged into. A user's own reducer starts as in LangGraph."""
        empty = [] if self._empty is MISSING else [self._empty]
        if self._reducer not in BUILT_IN:
            return empty
        is_neutral = empty and not self._empty and self._reducer not in NO_EMPTY_VALUE
        return empty if is_neutral else [None]

    def _overwritten(self, value: Any) -> Any:
        return None if is_placeholder(value) else value


class ValueChannel(_Reducing, BinaryOperatorAggregate[Any]):
    """A key whose whole value is stored at each checkpoint."""

    def __init__(self, reducer: Reducer, value_type: Any, hint: Any) -> None:
        super().__init__(without_qualifiers(hint), reducer)
        self._set_up(reducer, value_type)

    def _shown(self) -> Any:
        value = self._now.value
        if self._reducer not in NO_EMPTY_VALUE:
            return self._empty if value is MISSING else value
        if value is MISSING or value is None:
            shown = placeholder(self._empty)
            return value if shown is None else shown
        return value

    def get(self) -> Any:
        if (shown := self._shown()) is MISSING:
            raise EmptyChannelError
        return shown

    def is_available(self) -> bool:
        return self._shown() is not MISSING

    def checkpoint(self) -> Any:
        return self._now.value


class WritesChannel(_Reducing, DeltaChannel[Any]):
    """A key that is stored as its writes. A graph makes its own, once it knows the key's type."""

    def __init__(self, reducer: Reducer, value_type: Any = Any) -> None:
        batched = partial(fold, reducer)
        super().__init__(batched, value_type, snapshot_frequency=_WRITES_BETWEEN_SNAPSHOTS)
        self._set_up(reducer, value_type)
        self.reducer_of_one_write = reducer
        vars(self).update(_FOR_PYDANTIC if reducer in NO_EMPTY_VALUE else {})

    def from_checkpoint(self, checkpoint: Any) -> Self:
        live = super().from_checkpoint(checkpoint)
        if live._now.value is None and self._reducer is not replace:
            live._now = Folded(MISSING)
        return live

    def get(self) -> Any:
        """Always give a value, since LangGraph stores what it gets here when a thread is forked."""
        if self._now.value is not MISSING:
            return self._now.value
        return None if self._empty is MISSING else self._empty

    def is_available(self) -> bool:
        return True

    def replay_writes(self, writes: Sequence[tuple[str, str, Any]]) -> None:
        values = [value for _, _, value in writes]
        overwrites = [place for place, value in enumerate(values) if _get_overwrite(value)[0]]
        start = overwrites[-1] + 1 if overwrites else 0
        self.update(values[:start][-1:])
        self.update(values[start:])

    def _overwritten(self, value: Any) -> Any:
        return MISSING if value is None else copy(value)


def _is_same(ours: Reducer, theirs: Reducer) -> bool:
    """Compare as LangGraph does: a lambda is made anew each time that its annotation is read."""
    return ours == theirs or "<lambda>" in (
        getattr(each, "__name__", "") for each in (ours, theirs)
    )


def _channel_for(hint: Any) -> ValueChannel | WritesChannel | None:
    value_type, note = annotated(hint)
    if not isinstance(note, WritesChannel):
        return ValueChannel(note, value_type, hint) if note in BUILT_IN else None
    reducer, value_type = note.reducer_of_one_write, without_none(value_type)
    if reducer in NO_EMPTY_VALUE:  # it does not grow, and a fork would store its placeholder
        return ValueChannel(reducer, value_type, hint)
    return WritesChannel(reducer, value_type)


def _write_to_store(channel: object, write: object) -> object:
    if not isinstance(channel, _Reducing):
        return NotImplemented
    return None if channel._reducer in NO_EMPTY_VALUE and is_placeholder(write) else write


patch_channels(_channel_for, _write_to_store, keeping_placeholders)
copy_only_what_edges_read()
for _reducer in NO_EMPTY_VALUE:
    vars(_reducer).update(_FOR_PYDANTIC)
