"""A hook around each operation of a LangGraph store.

We rely on every store getting these methods from `BaseStore` or `AsyncBatchedBaseStore`. Their
`batch` would be one place to hook, but the latter calls that from a task of its own, which serves
a queue. We also rely on `BaseStore`'s methods, which use no queue, working for such a store.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from langgraph.store.base import BaseStore
from langgraph.store.base.batch import AsyncBatchedBaseStore

from handrail.patches import HookedCall, Method, inside_hook, once

OPERATIONS = ("get", "search", "put", "delete", "list_namespaces")
_signature_of = cache(inspect.signature)


@dataclass
class StoreCall(HookedCall):
    operation: str
    _without_queue: Method
    _given: tuple[Any, ...]
    _named: dict[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        bound = _signature_of(self.method).bind(*self._given, **self._named)
        _, *arguments = bound.arguments.items()
        return dict(arguments)

    def skip_queue(self) -> None:
        """Have an async store work in the caller's task, with its context variables."""
        if inspect.iscoroutinefunction(self.method):
            self.method = self._without_queue


@once
def hook_stores(hook: Callable[[StoreCall], AbstractContextManager[None]]) -> None:
    """Run each operation inside the hook."""
    for operation in OPERATIONS:
        for name in (operation, f"a{operation}"):
            call_of = partial(_call_of, operation, vars(BaseStore)[name])
            for cls in (BaseStore, AsyncBatchedBaseStore):
                setattr(cls, name, inside_hook(vars(cls)[name], hook, call_of))


def _call_of(
    operation: str, without_queue: Method, method: Method, /, *given: Any, **named: Any
) -> StoreCall:
    return StoreCall(method, operation, without_queue, given, named)
