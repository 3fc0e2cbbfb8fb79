"""Reducers whose new value shares storage with the old one, so a write copies no long history.

The values are not plain lists and dicts, and LangGraph's checkpointers cannot store them. So these
reducers are used only where handrail supplies the checkpointer.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from handrail.reducers.merging import deep_merge

T = TypeVar("T")

_MOST_RECENT_KEYS = 200


class Log(Sequence[T]):
    """The first items of a list that only grows. A later `Log` shares the same list."""

    def __init__(self, items: list[T]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self._items, self._length)

    def __getitem__(self, index: Any) -> Any:
        at = range(self._length)[index]
        return self._items[at] if isinstance(at, int) else [self._items[each] for each in at]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Log | list) and list(self) == list(other)


def append_to_log(current: Sequence[T], write: list[T]) -> Log[T]:
    """Do what `append` does. The items are copied only if `current` is not the latest `Log`."""
    if isinstance(current, Log) and len(current._items) == len(current):
        items = current._items
    else:
        items = list(current)
    items.extend(write)
    return Log(items)


def merge_into_layers(current: Mapping[str, T], write: Mapping[str, T]) -> ChainMap[str, T]:
    """Do what `deep_merge` does, but copy only a small layer of recent keys on most writes."""
    recent, older = current.maps if isinstance(current, ChainMap) else ({}, dict(current))
    touched = {key: current[key] for key in write if key in current}
    recent = {**recent, **deep_merge(touched, write)}
    if len(recent) > _MOST_RECENT_KEYS:
        recent, older = {}, {**older, **recent}
    return ChainMap(recent, older)
