"""A pure reducer's result without its copy, which would make each write dearer than the last."""

import sys
from collections import deque
from collections.abc import Sequence
from copy import copy
from threading import Lock
from typing import Any, NamedTuple

from handrail.reducers.batching import Reducer, fold
from handrail.reducers.merging import IN_PLACE

_MOST_SPARES = 4
_LOCK = Lock()  # the edges of parallel nodes run in threads


class _Spare(NamedTuple):
    value: Any
    missed: list[Any]
    """The writes that have come since."""


class RecyclingFold:
    """`fold`, which keeps the last few values that it made.

    One that nobody holds any more can change unobserved, so it is brought up to date in place, as
    CPython does with a string that has no other holder.
    """

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer
        self.__name__ = getattr(reducer, "__name__", "")  # LangGraph compares channels by it
        self._spares: deque[_Spare] = deque(maxlen=_MOST_SPARES)
        self._latest: Any = None

    def __call__(self, current: Any, writes: Sequence[Any]) -> Any:
        if self.reducer not in IN_PLACE or not writes:
            return fold(self.reducer, current, writes)
        with _LOCK:
            if current is not self._latest:
                self._spares.clear()
                self._latest = fold(self.reducer, current, writes)
                return self._latest
            self._latest = self._next(writes)
            self._spares.append(_Spare(current, []))
            kept = [copy(write) for write in writes]
            for spare in self._spares:
                spare.missed.extend(kept)
            return self._latest

    def _next(self, writes: Sequence[Any]) -> Any:
        for place, spare in enumerate(self._spares):
            if _holders(spare) == _NO_OTHER_HOLDER:
                del self._spares[place]
                for write in (*spare.missed, *writes):
                    IN_PLACE[self.reducer](spare.value, write)
                return spare.value
        return fold(self.reducer, self._latest, writes)


def _holders(spare: _Spare) -> int:
    return sys.getrefcount(spare.value)


_NO_OTHER_HOLDER = _holders(_Spare([], []))
