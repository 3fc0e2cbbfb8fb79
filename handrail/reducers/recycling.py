"""A channel for the keys of a team's own state that grow with the run. It is not for users' keys.

Copying the ledger and the frontier at each write makes a turn half as dear again at 10,000 tasks.
Nodes only read them, so an earlier value that nobody holds can take the place of the copy.
"""

import sys
from collections import deque
from collections.abc import Sequence
from copy import copy
from threading import Lock
from typing import Any, NamedTuple

from handrail.reducers.channels import WritesChannel
from handrail.reducers.merging import IN_PLACE, Folded, Reducer, fold

_MOST_SPARES = 4
_LOCK = Lock()  # the edges of parallel nodes run in threads


class Recycling(WritesChannel):
    """`delta`, for a reducer in `IN_PLACE` and a key that no node changes in place."""

    def _start(self, stored: Any) -> None:
        super()._start(stored)
        self._recycler = _Recycler(self._reducer)  # its spares end with the invocation

    def _fold(self, before: Folded, writes: Sequence[Any]) -> Folded:
        return Folded(self._recycler.fold(before.value, writes))


class _Spare(NamedTuple):
    value: Any
    missed: list[Any]
    """The writes that have come since."""


class _Recycler:
    """`fold`, which keeps the last few values that it made.

    One that nobody holds any more can change unobserved, so it is brought up to date in place, as
    CPython does with a string that has no other holder.
    """

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer
        self._spares: deque[_Spare] = deque(maxlen=_MOST_SPARES)
        self._latest: Any = None

    def fold(self, current: Any, writes: Sequence[Any]) -> Any:
        if not (writes := [write for write in writes if write is not None]):
            return current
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
                IN_PLACE[self.reducer](spare.value, [*spare.missed, *writes])
                return spare.value
        return fold(self.reducer, self._latest, writes)


def _holders(spare: _Spare) -> int:
    return sys.getrefcount(spare.value)


_NO_OTHER_HOLDER = _holders(_Spare([], []))
