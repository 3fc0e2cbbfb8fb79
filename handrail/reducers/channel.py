"""Any reducer as a delta channel, whose checkpoints hold the writes and not the whole value."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, Self

from langgraph.channels import DeltaChannel

Reducer = Callable[[Any, Any], Any]

# A snapshot stores the whole value again. LangGraph still takes one every 5,000 supersteps.
_WRITES_BETWEEN_SNAPSHOTS = 1_000_000


def delta(reducer: Reducer) -> DeltaChannel[Any]:
    """For a key that grows with the run: `log: Annotated[list[str], delta(append)]`."""
    return _PureDelta(_batched(reducer), snapshot_frequency=_WRITES_BETWEEN_SNAPSHOTS)


@cache  # LangGraph takes two channels for the same only if they hold the same function.
def _batched(reducer: Reducer) -> Callable[[Any, Sequence[Any]], Any]:
    def fold(current: Any, writes: Sequence[Any]) -> Any:
        return reduce(reducer, writes, current)

    return fold


class _PureDelta(DeltaChannel[Any]):
    """Shares its value with its copies: every conditional edge copies every channel."""

    __slots__ = ()

    def copy(self) -> Self:
        twin = type(self)(self.reducer, self.typ, snapshot_frequency=self.snapshot_frequency)
        twin.key, twin.value = self.key, self.value
        return twin
