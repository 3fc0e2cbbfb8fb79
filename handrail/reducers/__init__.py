"""Pure merge functions for any LangGraph state: `notes: Annotated[list[str], append]`."""

from handrail.reducers.batching import Reducer, delta, fold
from handrail.reducers.merging import (
    QueueChange,
    add,
    append,
    deep_merge,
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
