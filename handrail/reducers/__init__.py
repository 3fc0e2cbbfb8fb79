"""Pure merge functions for any LangGraph state.

Each reducer takes `current`, the key's value so far, and `write`, what a node returned for the key.
It returns the next value, and changes neither argument.

Example:
    >>> from typing import Annotated, TypedDict
    >>> from handrail.reducers import append
    >>> class State(TypedDict):
    ...     notes: Annotated[list[str], append]
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from handrail.reducers.channels import delta
    from handrail.reducers.merging import (
        QueueChange,
        Reducer,
        add,
        append,
        deep_merge,
        fold,
        maximum,
        merge_by_id,
        merge_by_key,
        replace,
        sorted_queue,
        union,
        write_once,
    )

__all__ = [
    "QueueChange",
    "Reducer",
    "add",
    "append",
    "deep_merge",
    "delta",
    "fold",
    "maximum",
    "merge_by_id",
    "merge_by_key",
    "replace",
    "sorted_queue",
    "union",
    "write_once",
]


def __getattr__(name: str) -> object:
    """Taking a name from here imports LangGraph, and gives it the channels for these reducers.

    Code that only reads a run imports the same functions from `merging`, which is a second faster.
    """
    if name in __all__:
        for module in ("channels", "merging"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
