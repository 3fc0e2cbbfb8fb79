"""A hook around each operation of a LangGraph store.

We rely on every store getting these methods from `BaseStore` or `AsyncBatchedBaseStore`. Their
`batch` would be one place to hook, but an async store calls that from a task of its own.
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


Hook = Callable[[StoreCall], AbstractContextManager[None]]


@once
def hook_stores(hook: Hook) -> None:
    """Run each operation inside the hook."""
    for cls in (BaseStore, AsyncBatchedBaseStore):
        for operation in OPERATIONS:
            for name in (operation, f"a{operation}"):
                setattr(cls, name, _hooked(vars(cls)[name], operation, hook, name != operation))


def _hooked(method: Callable[..., Any], operation: str, hook: Hook, is_async: bool) -> Any:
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
                call.result = await method(*given, **named)
        return call.result

    return arun if is_async else run
