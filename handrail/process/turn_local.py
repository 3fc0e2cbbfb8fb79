"""Values that belong to a turn, and that follow it into the threads which it starts."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import cache, wraps
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from handrail.threads import THREAD_NAME


class OfATurn(Protocol):
    is_over: bool


P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=OfATurn)

_values: ContextVar[dict[object, Any] | None] = ContextVar("handrail_turn_local", default=None)
_is_carried = ContextVar("handrail_is_carried", default=False)


class TurnLocal(Generic[T]):
    def set(self, value: T) -> None:
        _wrap_threads()
        _values.set({**(_values.get() or {}), self: value})
        _is_carried.set(False)

    def get(self) -> T | None:
        """A thread that outlives its turn may be doing the user's own work by then."""
        value: T | None = (_values.get() or {}).get(self)
        return None if value and value.is_over and _is_carried.get() else value


def _carrying(work: Callable[P, R]) -> Callable[P, R]:
    values = _values.get()

    def carry(*arguments: P.args, **named: P.kwargs) -> R:
        _values.set(values)
        _is_carried.set(True)
        return work(*arguments, **named)

    return lambda *arguments, **named: copy_context().run(carry, *arguments, **named)


@cache
def _wrap_threads() -> None:
    """Outside a turn, both are unchanged."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_carrying(thread: threading.Thread) -> None:
        if _values.get() and thread.name != THREAD_NAME:
            thread.run = _carrying(thread.run)  # type: ignore[method-assign]
        start(thread)

    @wraps(submit)
    def submit_carrying(pool: Any, work: Any, /, *arguments: Any, **named: Any) -> Any:
        if not _values.get():
            return submit(pool, work, *arguments, **named)
        # A pool's threads serve many turns, so the values go with the work alone.
        return Context().run(submit, pool, _carrying(work), *arguments, **named)

    threading.Thread.start = start_carrying  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_carrying  # type: ignore[method-assign]
