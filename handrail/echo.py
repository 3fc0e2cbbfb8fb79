"""An agent's output as it comes, for whoever is watching its lane."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

Show = Callable[[str], object]
Screen = Callable[[str, str], object]
"""Gets the id of a turn's lease, and more of its output."""

_CHARACTERS_A_CALL = 200

_show: ContextVar[Show | None] = ContextVar("handrail_show", default=None)


def switch_on(show: Show | None) -> None:
    """For this thread or task, and those that inherit its context."""
    _show.set(show)


def current() -> Show | None:
    return _show.get()


def tool_use(name: object, arguments: object) -> str:
    return f"> {f'{name} {arguments}'[:_CHARACTERS_A_CALL]}\n"


@contextmanager
def routing_prints() -> Iterator[None]:
    """What a Python agent prints goes to its lane."""
    with redirect_stdout(_Routed(sys.stdout)), redirect_stderr(_Routed(sys.stderr)):
        yield


class _Routed:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        (current() or self._stream.write)(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
