"""The keys that `add_gate` and `add_cap` write to in your own state."""

from collections import Counter
from typing import Annotated

from typing_extensions import TypedDict


def _merge_feedback(current: list[str], write: list[str] | None) -> list[str]:
    """Add what the write has beyond the current list, counting equal reasons one by one.

    A subgraph writes its whole list back to its parent, so appending would repeat the old reasons.
    """
    merged, unmatched = list(current), Counter(current)
    for reason in [write] if isinstance(write, str) else write or []:
        unmatched[reason] -= 1
        if unmatched[reason] < 0:
            merged.append(reason)
    return merged


def _latest_reason(current: str | None, write: str | None) -> str | None:
    """Ignore None, so that a subgraph that passed cannot hide one beside it that stopped."""
    return current if write is None else write


class GatedState(TypedDict, total=False):
    """The base class for the state of a graph that uses `add_gate` or `add_cap`.

    Both keys can be shared with subgraphs, and written by gates that run side by side. To empty
    one yourself, write LangGraph's `Overwrite([])` or `Overwrite(None)` to it.

    Example:
        >>> from handrail.state import GatedState
        >>> class State(GatedState):
        ...     draft: str
    """

    feedback: Annotated[list[str], _merge_feedback]
    """Each reason that a gate gave for refusing, oldest first."""
    stop_reason: Annotated[str | None, _latest_reason]
    """Why the graph went to an `otherwise`: `max_attempts`, `repeat` or `max_visits`."""
