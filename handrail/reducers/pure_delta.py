"""LangGraph's delta channel, for reducers that never mutate."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

from langgraph.channels import DeltaChannel
from langgraph.pregel import _messages

from handrail.reducers.batching import Reducer
from handrail.reducers.hints import without_none
from handrail.reducers.recycling import RecyclingFold

# A snapshot stores the whole value again. LangGraph still takes one every 5,000 supersteps.
_WRITES_BETWEEN_SNAPSHOTS = 1_000_000


class PureDelta(DeltaChannel[Any]):
    """A conditional edge copies every channel, and applies its node's writes ahead of time.

    So a copy shares the value, and what it has worked out is not worked out again.
    """

    __slots__ = ("_rehearsal",)
    reducer: RecyclingFold

    def __init__(self, reducer: RecyclingFold, typ: Any = None, **named: Any) -> None:
        super().__init__(reducer, without_none(typ), **named)  # it calls the type for a start
        self._rehearsal: list[Any] = []
        """The value before, the one write, and the value after. Its copies share the list."""

    @classmethod
    def of(cls, reducer: Reducer) -> Self:
        return cls(_batched(reducer), snapshot_frequency=_WRITES_BETWEEN_SNAPSHOTS)

    @property
    def reducer_of_one_write(self) -> Reducer:
        return self.reducer.reducer

    def from_checkpoint(self, checkpoint: Any) -> Self:
        live = super().from_checkpoint(checkpoint)
        live.reducer = RecyclingFold(self.reducer.reducer)  # its spares end with the invocation
        return live

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        for slot in _SLOTS:
            setattr(twin, slot, getattr(self, slot))
        return twin

    def update(self, values: Sequence[Any]) -> bool:
        if len(values) != 1:
            return bool(values) and super().update(values)
        match self._rehearsal:
            case [before, write, after] if before is self.value and write is values[0]:
                self.value = after
                self._rehearsal.clear()
            case _:
                before = self.value
                super().update(values)
                self._rehearsal[:] = before, values[0], self.value
        return True


_SLOTS = [slot for base in PureDelta.__mro__ for slot in vars(base).get("__slots__", ())]


@cache  # LangGraph takes two channels for the same only if they hold the same function.
def _batched(reducer: Reducer) -> RecyclingFold:
    return RecyclingFold(reducer)


def _keep_writes_from_being_read_as_messages() -> None:
    """LangGraph takes a dict in any delta channel for a chat message if its `role` is "developer",
    "user" or the like, and converts it or raises. It has no setting for that.
    """
    stamp = _messages._channel_value_with_message_ids

    def unless_ours(spec: object, value: object, *more: Any, **named: Any) -> object:
        return value if isinstance(spec, PureDelta) else stamp(spec, value, *more, **named)

    _messages._channel_value_with_message_ids = unless_ours


_keep_writes_from_being_read_as_messages()
