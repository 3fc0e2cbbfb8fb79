"""Many writes at once: how a key that is stored as its writes is read back."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from handrail.reducers.merging import IN_PLACE

if TYPE_CHECKING:
    from langgraph.channels import DeltaChannel

Reducer = Callable[[Any, Any], Any]


def fold(reducer: Reducer, current: Any, writes: Sequence[Any]) -> Any:
    """As if one by one. Where a reducer would copy the value for each write, it is copied once."""
    if len(writes) < 2 or (apply := IN_PLACE.get(reducer)) is None:
        return reduce(reducer, writes, current)
    value = reducer(current, writes[0])
    for write in writes[1:]:
        apply(value, write)
    return value


def delta(reducer: Reducer) -> "DeltaChannel[Any]":
    """For a key that grows with the run: `log: Annotated[list[str], delta(append)]`."""
    from handrail.reducers.pure_delta import PureDelta  # reading a run needs no LangGraph

    return PureDelta.of(reducer)
