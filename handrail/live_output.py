"""An agent's output as it comes, for whoever is watching its lane."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO
from weakref import WeakKeyDictionary

Show = Callable[[str], object]
Screen = Callable[[str, str], object]
"""Gets the id of a turn's lease, and more of its output."""

_CHARACTERS_A_CALL = 200


@dataclass(frozen=True, eq=False)
class Source:
    """Where printed text comes from. Each turn is one, so its pieces can be put together."""

    show: Show | None = None


_NO_TURN = Source()
_source: ContextVar[Source] = ContextVar("handrail_source", default=_NO_TURN)


def switch_on(show: Show | None) -> None:
    """For this thread or task, and those that inherit its context."""
    _source.set(Source(show))


def source() -> Source:
    return _source.get()


def current() -> Show | None:
    return source().show


def tool_use(name: object, arguments: object) -> str:
    return f"> {f'{name} {arguments}'[:_CHARACTERS_A_CALL]}\n"


def text_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


@contextmanager
def routing_prints(out: Show | None = None, err: Show | None = None) -> Iterator[None]:
    """Send what a Python agent prints, as text or as bytes, to its lane if that is watched.

    All else goes to `out` and `err`, which by default are the streams as they were.
    """
    with (
        redirect_stdout(_routed(1, out or sys.stdout.write)),
        redirect_stderr(_routed(2, err or sys.stderr.write)),
    ):
        yield


def _routed(number: int, elsewhere: Show) -> TextIO:
    return io.TextIOWrapper(
        _Routed(number, elsewhere), "utf-8", "backslashreplace", write_through=True
    )


class _Routed(io.BufferedIOBase):
    def __init__(self, number: int, elsewhere: Show) -> None:
        self.name = "<stdout>" if number == 1 else "<stderr>"
        self._number, self._elsewhere = number, elsewhere
        self._decoders: WeakKeyDictionary[Source, codecs.IncrementalDecoder] = WeakKeyDictionary()

    def write(self, data: Any) -> int:
        given = memoryview(data).tobytes()
        decoder = self._decoders.setdefault(source(), text_decoder())
        (current() or self._elsewhere)(decoder.decode(given))
        return len(given)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def close(self) -> None:
        """It stays open: other turns print to it, and log handlers keep it."""
