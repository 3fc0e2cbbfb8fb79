"""Every change that handrail makes to another library, with one module for each library.

A module here only hooks its library, and its caller supplies the behaviour. Each has a test in
`tests/patches/` that fails when the library changes something that the patch relies on.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, TypeVar

Hook = TypeVar("Hook")
Method = Callable[..., Any]

_NOT_RUN = object()


@dataclass
class HookedCall:
    """One call of a library's method, as a hook around it sees it."""

    method: Method
    result: Any = field(default=_NOT_RUN, kw_only=True)
    """If the hook sets this as it is entered, the method is not called."""


Call = TypeVar("Call", bound=HookedCall)


def inside_hook(
    method: Method,
    hook: Callable[[Call], AbstractContextManager[None]],
    call_of: Callable[..., Call],
) -> Method:
    """Wrap a sync or async method. `call_of` gets the method, and then the call's arguments."""

    @wraps(method)
    def run(*given: Any, **named: Any) -> Any:
        with hook(call := call_of(method, *given, **named)):
            if call.result is _NOT_RUN:
                call.result = call.method(*given, **named)
        return call.result

    @wraps(method)
    async def arun(*given: Any, **named: Any) -> Any:
        with hook(call := call_of(method, *given, **named)):
            if call.result is _NOT_RUN:
                call.result = await call.method(*given, **named)
        return call.result

    return arun if inspect.iscoroutinefunction(method) else run


def once(patch: Callable[[Hook], None]) -> Callable[[Hook], None]:
    """Make `patch` run only once for each hook, even if several turns call it at the same time."""
    cached, lock = cache(patch), threading.Lock()

    @wraps(patch)
    def apply(hook: Hook) -> None:
        with lock:
            cached(hook)

    return apply
