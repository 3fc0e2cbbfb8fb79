"""The reducers. Each takes the current value and one write, and returns the next value.

None of them mutates an argument, because a conditional edge applies its node's writes a second
time. None of them raises over a conflict, because LangGraph saves a write before it reduces it, so
the thread could never be loaded again.
"""

import dataclasses
import operator
from bisect import bisect_left
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence, Set
from functools import reduce, wraps
from typing import Any, NamedTuple, TypeVar, cast, overload

from pydantic import BaseModel
from typing_extensions import TypedDict


def hashable(item: Any) -> Hashable:
    """Give a dict key for any item, so that `union` needs no search. Equal items get equal keys."""
    try:
        hash(item)
    except TypeError:
        return _ByValue(item)
    key: Hashable = item
    return key


class _ByValue:
    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        theirs = other.item if isinstance(other, _ByValue) else other
        return self.item is theirs or bool(self.item == theirs)

    def __hash__(self) -> int:
        try:
            return _hash(self.item)
        except RecursionError:  # it contains itself
            return 0


def _hash(item: Any) -> int:
    """Give equal items the same hash. All items whose class defines its own equality get 0."""
    if isinstance(item, Mapping):
        return hash(frozenset((key, _hash(value)) for key, value in item.items()))
    if isinstance(item, list | tuple):
        return hash(tuple(map(_hash, item)))
    if isinstance(item, Set):
        return hash(frozenset(item))
    if isinstance(item, Hashable):
        return hash(item)
    equals: Any = type(item).__eq__
    if equals is BaseModel.__eq__:
        return _hash([getattr(item, name, None) for name in type(item).model_fields])
    is_generated = hasattr(equals, "__code__") and equals.__code__.co_filename == "<string>"
    if dataclasses.is_dataclass(item) and is_generated:
        return _hash([getattr(item, f.name) for f in dataclasses.fields(item) if f.compare])
    return 0


T = TypeVar("T")
K = TypeVar("K")
Number = TypeVar("Number", int, float)
Reducer = Callable[[Any, Any], Any]
R = TypeVar("R", bound=Reducer)
Places = MutableMapping[Hashable, int]
"""Where each item of a list is, by what makes it distinct."""

_LEAVES = {str, int, float, bool, list, type(None)}  # asking `Mapping` about them is slow


def _starts(empty_for: Callable[[Any], Any] | None) -> Callable[[R], R]:
    """Say what a first write is merged into. With nothing to merge it into, it is the value.

    `None` stands for no value yet, and writing it changes nothing.
    """

    def decorate(merge: R) -> R:
        @wraps(merge)
        def reducer(current: Any, write: Any) -> Any:
            if write is None:
                return current
            if current is None:
                return merge(empty_for(write), write) if empty_for else write
            return merge(current, write)

        return cast(R, reducer)

    return decorate


def _no_items(items: object) -> Any:
    return type(items)() if type(items) in (tuple, set, frozenset) else []


@_starts(_no_items)
def append(current: list[T], write: list[T]) -> list[T]:
    """Add the written items at the end.

    Example:
        >>> append(["owl"], ["lark"])
        ['owl', 'lark']
    """
    # `+` refuses a bare string, which unpacking would split into letters.
    return current + write


def _append_into(items: list[T], writes: Sequence[list[T]]) -> None:
    for write in writes:
        items.extend(append([], write))


@overload
def union(current: set[T], write: set[T]) -> set[T]: ...
@overload
def union(current: list[T], write: list[T]) -> list[T]: ...
@_starts(_no_items)
def union(current: Any, write: Any) -> Any:
    """Add the items that are not there yet. A list keeps them in the order first seen.

    Example:
        >>> union(["owl"], ["owl", "lark"])
        ['owl', 'lark']
    """
    if not isinstance(current, list | tuple):
        return current | write
    return _placed(_place_distinct, current, write)


def _place_distinct(items: list[T], places: Places, new: Iterable[T]) -> None:
    for item in new:
        if places.setdefault(hashable(item), len(items)) == len(items):
            items.append(item)


def _placed(place: Callable[[list[Any], Places, Any], None], current: Any, write: Any) -> Any:
    items: list[Any] = []
    place(items, {}, current + write)
    return tuple(items) if isinstance(current, tuple) else items


@_starts(lambda _: {})
def deep_merge(current: Mapping[K, Any], write: Mapping[K, Any]) -> dict[K, Any]:
    """Merge nested mappings key by key. Any other value replaces what was there.

    Example:
        >>> deep_merge({"owl": {"legs": 2}}, {"owl": {"wings": 2}})
        {'owl': {'legs': 2, 'wings': 2}}
    """
    _deep_merge_into(merged := dict(current), [write])
    return merged


def _deep_merge_into(merged: dict[K, Any], writes: Sequence[Mapping[K, Any]]) -> None:
    below: dict[K, list[Any]] = {}  # so that a nested mapping is copied once for all its writes
    for write in writes:
        for key, value in write.items():
            if key in merged and _nests(value) and _nests(merged[key]):
                below.setdefault(key, []).append(value)
            else:
                merged[key] = value
                below.pop(key, None)
    for key, nested in below.items():
        merged[key] = dict(merged[key])
        _deep_merge_into(merged[key], nested)


def _nests(value: object) -> bool:
    return type(value) is dict or (type(value) not in _LEAVES and isinstance(value, Mapping))


@_starts(_no_items)
def merge_by_id(current: list[T], write: list[T]) -> list[T]:
    """Replace the records whose `id` is written, in place, and append the new ones.

    Example:
        >>> merge_by_id([{"id": 1, "done": False}], [{"id": 1, "done": True}])
        [{'id': 1, 'done': True}]
    """
    return cast(list[T], _placed(_place_by_id, current, write))


def _place_by_id(records: list[T], places: Places, new: Iterable[T]) -> None:
    for record in new:
        place = places.setdefault(its_id := record_id(record), len(records))
        if place < len(records) and record_id(records[place]) != its_id:  # a node sorted the list
            place = [*map(record_id, records), its_id].index(its_id)
        records[place : place + 1] = [record]


def record_id(record: Any) -> Hashable:
    """Give the `id` of a mapping or an object."""
    found: Hashable = record["id"] if _nests(record) else record.id
    return found


@_starts(lambda _: {})
def merge_by_key(current: Mapping[K, T], write: Mapping[K, T | None]) -> dict[K, T]:
    """Replace the written entries whole. Writing `None` removes an entry.

    Example:
        >>> merge_by_key({"a": 1, "b": 2}, {"a": None, "c": 3})
        {'b': 2, 'c': 3}
    """
    _merge_by_key_into(merged := dict(current), [write])
    return merged


def _merge_by_key_into(merged: dict[K, T], writes: Sequence[Mapping[K, T | None]]) -> None:
    for write in writes:
        for key, value in write.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = value


@_starts(None)
def add(current: Number, write: Number) -> Number:
    """Keep the sum.

    Example:
        >>> add(2, 3)
        5
    """
    return current + write


@_starts(None)
def maximum(current: Number, write: Number) -> Number:
    """Keep the greatest.

    Example:
        >>> maximum(-2, -3)
        -2
    """
    return max(current, write)


@_starts(None)
def write_once(current: T, write: T) -> T:
    """Keep the first value, even if it is `False`, `0` or empty.

    Example:
        >>> write_once(0, 5)
        0
    """
    return current


def replace(current: T, write: T) -> T:
    """Keep the last value.

    Example:
        >>> replace("old", "new")
        'new'
    """
    return write


class QueueChange(TypedDict, total=False):
    """A write to a `sorted_queue`. Items are dropped first, then added.

    Example:
        >>> change = QueueChange(add=[3], drop=[2])
    """

    drop: list[Any]
    add: list[Any]


def sorted_queue(current: list[T], write: QueueChange | list[T] | None) -> list[T]:
    """Keep distinct items in ascending order, so that the next to serve is always first.

    Example:
        >>> sorted_queue([2, 5], {"add": [3], "drop": [2]})
        [3, 5]
    """
    if write is None:
        return current
    if current is None and isinstance(write, list):  # the items that it starts with
        return _sort_into([], {"add": write})
    return _sort_into(list(current or ()), write)


def _sort_into(queue: list[Any], write: QueueChange | list[Any]) -> list[Any]:
    if write == []:  # the field's default, in a dataclass or a model that is given as input
        return queue
    if not isinstance(write, dict) or write.keys() - QueueChange.__optional_keys__:
        raise TypeError(f'sorted_queue takes {{"add": [...], "drop": [...]}}, not {write!r}')
    for item in write.get("drop", ()):
        place = bisect_left(queue, item)
        if queue[place : place + 1] == [item]:
            del queue[place]
    for item in write.get("add", ()):
        place = bisect_left(queue, item)
        if queue[place : place + 1] != [item]:
            queue.insert(place, item)
    return queue


IN_PLACE: dict[object, Callable[[Any, Sequence[Any]], object]] = {
    append: _append_into,
    union: lambda items, writes: reduce(operator.ior, writes, items),
    deep_merge: _deep_merge_into,
    merge_by_key: _merge_by_key_into,
    sorted_queue: lambda queue, writes: reduce(_sort_into, writes, queue),
}
"""How each of these reducers applies more writes to the copy that it has made."""

BY_PLACE: dict[object, Callable[[list[Any], Places, Any], None]] = {
    union: _place_distinct,
    merge_by_id: _place_by_id,
}
"""How these reducers apply more writes to a list whose items must be looked up."""

NO_EMPTY_VALUE: tuple[Reducer, ...] = (maximum, write_once)
"""To these reducers, `0` or `False` is a value like any other, so a key cannot start from it."""

BUILT_IN: tuple[Reducer, ...] = (
    *(append, union, deep_merge, merge_by_id, merge_by_key, sorted_queue),
    *(add, maximum, write_once, replace),
)


_MOST_RECENT_PLACES = 200


class Folded(NamedTuple):
    value: Any
    places: ChainMap[Hashable, int] | None = None
    """Where its items are, if its reducer looks them up: the recent ones, then all the others."""


def fold(reducer: Reducer, current: Any, writes: Sequence[Any]) -> Any:
    """Apply many writes as if one by one, but copy the value only once.

    Args:
        reducer: Any reducer. Only ours can save the copies.
        current: The value so far, or None if there is none yet.
        writes: The writes, in order.

    Example:
        >>> fold(append, None, [["owl"], ["lark"]])
        ['owl', 'lark']
    """
    return fold_on(reducer, Folded(current), writes).value


def fold_on(reducer: Reducer, before: Folded, writes: Sequence[Any]) -> Folded:
    """Do `fold`, and keep the index of the items for the next writes. `before` is not changed."""
    if reducer not in IN_PLACE and reducer not in BY_PLACE:
        return Folded(reduce(reducer, writes, before.value))
    value, writes = before.value, [write for write in writes if write is not None]
    if not writes:
        return before
    if reducer in BY_PLACE and isinstance(writes[0] if value is None else value, list):
        new = [item for write in writes for item in append([], write)]
        return _fold_by_place(reducer, before, new)
    value, later = reducer(value, writes[0]), writes[1:]
    if reducer not in IN_PLACE or not isinstance(value, list | dict | set):
        return Folded(reduce(reducer, later, value))
    IN_PLACE[reducer](value, later)
    return Folded(value)


def _fold_by_place(reducer: Reducer, before: Folded, new: list[Any]) -> Folded:
    items: list[Any] = []
    if before.places is None or sum(map(len, before.places.maps)) != len(before.value):
        every: dict[Hashable, int] = {}
        BY_PLACE[reducer](items, every, [*(before.value or ()), *new])
        return Folded(items, ChainMap({}, every))
    items, places = list(before.value), before.places.copy()  # which copies only the recent ones
    BY_PLACE[reducer](items, places, new)
    recent, older = places.maps
    if len(recent) > _MOST_RECENT_PLACES:
        places = ChainMap({}, {**older, **recent})
    return Folded(items, places)
