"""A hook around each operation of a LangGraph store.

We rely on every store getting these methods from `BaseStore` or `AsyncBatchedBaseStore`. Their
`batch` would be one place to hook, but the latter calls that from a task of its own, which serves
a queue. We also rely on `BaseStore`'s methods, which use no queue, working for such a store.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from langgraph.store.base import BaseStore
from langgraph.store.base.batch import AsyncBatchedBaseStore

from handrail.patches import once

OPERATIONS = ("get", "search", "put", "delete", "list_namespaces")
_NOT_RUN = object()


@dataclass
class StoreCall:
    operation: str
    arguments: dict[str, Any]
    result: Any = _NOT_RUN
    """If the hook sets this as it is entered, the store is not called."""
    skips_queue: bool = False
    """If the hook sets this, the store works in the caller's task, with its context variables."""


Method = Callable[..., Any]
Hook = Callable[[StoreCall], AbstractContextManager[None]]


@once
def hook_stores(hook: Hook) -> None:
    """Run each operation inside the hook."""
    for operation in OPERATIONS:
        for name in (operation, f"a{operation}"):
            direct = vars(BaseStore)[name]
            for cls in (BaseStore, AsyncBatchedBaseStore):
                setattr(cls, name, _hooked(vars(cls)[name], direct, operation, hook))


def _hooked(method: Method, direct: Method, operation: str, hook: Hook) -> Method:
    signature = inspect.signature(method)

    def call_of(given: tuple[Any, ...], named: dict[str, Any]) -> StoreCall:
        _, *arguments = signature.bind(*given, **named).arguments.items()
        return StoreCall(operation, dict(arguments))

    @wraps(method)
    def run(*given: Any, **named: Any) -> Any:
        with hook(call := call_of(given, named)):
            if call.result is _NOT_RUN:
                call.result = method(*given, **named)
        return call.result

    @wraps(method)
    async def arun(*given: Any, **named: Any) -> Any:
        with hook(call := call_of(given, named)):
            if call.result is _NOT_RUN:
                used = direct if call.skips_queue else method
                call.result = await used(*given, **named)
        return call.result

    return arun if inspect.iscoroutinefunction(method) else run
