"""Each reducer takes the current value and one write, and returns the next value.

None of them mutates an argument, because a conditional edge applies its node's writes a second
time. None of them raises over a conflict, because LangGraph saves a write before it reduces it, so
the thread could never be loaded again.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, overload

from typing_extensions import TypedDict

T = TypeVar("T")
K = TypeVar("K")
Number = TypeVar("Number", int, float)

_LEAVES = {str, int, float, bool, list, type(None)}  # asking `Mapping` about them is slow


def append(current: list[T], write: list[T]) -> list[T]:
    """Add the written items at the end."""
    # `+` refuses a bare string, which unpacking would split into letters.
    return current + write


def _append_into(items: list[T], write: list[T]) -> None:
    items.extend(append([], write))


@overload
def union(current: set[T], write: set[T]) -> set[T]: ...
@overload
def union(current: list[T], write: list[T]) -> list[T]: ...
def union(current: Any, write: Any) -> Any:
    """Add the items that are not there yet. A list keeps them in the order first seen."""
    if not isinstance(current, list):
        return current | write
    merged: list[Any] = []
    hashed: set[Any] = set()
    for item in current + write:
        try:
            new = item not in hashed
            hashed.add(item)
        except TypeError:
            new = item not in merged
        if new:
            merged.append(item)
    return merged


def deep_merge(current: Mapping[K, Any], write: Mapping[K, Any]) -> dict[K, Any]:
    """Merge nested mappings key by key. Any other value replaces what was there."""
    return _deep_merge_into(dict(current), write)


def _deep_merge_into(merged: dict[K, Any], write: Mapping[K, Any]) -> dict[K, Any]:
    for key, value in write.items():
        both_nest = key in merged and _nests(value) and _nests(merged[key])
        merged[key] = deep_merge(merged[key], value) if both_nest else value
    return merged


def _nests(value: object) -> bool:
    return type(value) is dict or (type(value) not in _LEAVES and isinstance(value, Mapping))


def merge_by_id(current: list[T], write: list[T]) -> list[T]:
    """Replace the records whose `id` is written, in place, and append the new ones."""
    return list({record_id(record): record for record in current + write}.values())


def record_id(record: Any) -> Hashable:
    """The `id` of a record, be it a mapping or an object."""
    found: Hashable = record["id"] if isinstance(record, Mapping) else record.id
    return found


def merge_by_key(current: Mapping[K, T], write: Mapping[K, T | None]) -> dict[K, T]:
    """Replace the written entries whole. Writing `None` removes an entry."""
    return _merge_by_key_into(dict(current), write)


def _merge_by_key_into(merged: dict[K, T], write: Mapping[K, T | None]) -> dict[K, T]:
    for key, value in write.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def add(current: Number, write: Number) -> Number:
    """Keep the sum."""
    return current + write


def maximum(current: Number, write: Number) -> Number:
    """Keep the greatest."""
    return max(current, write)


def write_once(current: T, write: T) -> T:
    """Keep the first value that is not empty.

    LangGraph starts a key at its type's empty value (`""`, `0`, `[]`), so empty means unwritten.
    """
    return current or write


def replace(current: T, write: T) -> T:
    """Keep the last value."""
    return write


class QueueChange(TypedDict, total=False):
    """A write to a `sorted_queue`. Items are dropped first, then added."""

    drop: list[Any]
    add: list[Any]


def sorted_queue(current: list[T], write: QueueChange) -> list[T]:
    """Keep distinct items in ascending order, so that the next to serve is always first."""
    return _sort_into(list(current), write)


def _sort_into(queue: list[Any], write: QueueChange) -> list[Any]:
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


IN_PLACE: dict[object, Callable[[Any, Any], object]] = {
    append: _append_into,
    deep_merge: _deep_merge_into,
    merge_by_key: _merge_by_key_into,
    sorted_queue: _sort_into,
}
"""What each of these reducers does to the copy that it has made."""
