"""Many writes at once, without a pass over the whole value for each."""

from collections import ChainMap
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from handrail.reducers.merging import BY_PLACE, IN_PLACE, Reducer, append

_MOST_RECENT_PLACES = 200


class Folded(NamedTuple):
    value: Any
    places: ChainMap[Hashable, int] | None = None
    """Where its items are, if its reducer looks them up: the recent ones, then all the others."""


def fold(reducer: Reducer, current: Any, writes: Sequence[Any]) -> Any:
    """Apply `writes` to `current` as if one by one, but copy the value only once."""
    return fold_on(reducer, Folded(current), writes).value


def fold_on(reducer: Reducer, before: Folded, writes: Sequence[Any]) -> Folded:
    """`fold`, for a caller that keeps the places until the next writes. `before` is not changed."""
    if reducer not in IN_PLACE and reducer not in BY_PLACE:
        return Folded(reduce(reducer, writes, before.value))
    value, writes = before.value, [write for write in writes if write is not None]
    if not writes:
        return before
    if reducer in BY_PLACE and isinstance(writes[0] if value is None else value, list):
        new = [item for write in writes for item in append([], write)]
        return _placed(reducer, before, new)
    value, later = reducer(value, writes[0]), writes[1:]
    if reducer not in IN_PLACE or not isinstance(value, list | dict | set):
        return Folded(reduce(reducer, later, value))
    IN_PLACE[reducer](value, later)
    return Folded(value)


def _placed(reducer: Reducer, before: Folded, new: list[Any]) -> Folded:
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
