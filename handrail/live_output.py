"""Send an agent's output, as it is printed, to whoever is watching its lane."""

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
"""Receives the id of a turn's lease, and the next piece of the turn's output."""

_MAX_TOOL_CALL_CHARACTERS = 200


@dataclass(frozen=True, eq=False)
class Source:
    """The origin of printed text. Each turn has its own, so that its pieces can be joined."""

    show: Show | None = None


_NO_TURN = Source()
_source: ContextVar[Source] = ContextVar("handrail_source", default=_NO_TURN)


def switch_on(show: Show | None) -> None:
    """Send to `show` the output of this thread or task, and of all that inherit its context."""
    _source.set(Source(show))


def source() -> Source:
    return _source.get()


def current() -> Show | None:
    return source().show


def tool_use(name: object, arguments: object) -> str:
    return f"> {f'{name} {arguments}'[:_MAX_TOOL_CALL_CHARACTERS]}\n"


def text_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


@contextmanager
def routing_prints(out: Show | None = None, err: Show | None = None) -> Iterator[None]:
    """Send what a Python agent prints, as text or as bytes, to its lane if that is watched.

    Other output goes to `out` and `err`, or by default to the original streams.
    """
    with (
        redirect_stdout(_routed(1, out or sys.stdout.write)),
        redirect_stderr(_routed(2, err or sys.stderr.write)),
    ):
        yield


def _routed(fd: int, fallback: Show) -> TextIO:
    return io.TextIOWrapper(
        _RoutedStream(fd, fallback), "utf-8", "backslashreplace", write_through=True
    )


class _RoutedStream(io.BufferedIOBase):
    def __init__(self, fd: int, fallback: Show) -> None:
        self.name = "<stdout>" if fd == 1 else "<stderr>"
        self._fd, self._fallback = fd, fallback
        self._decoders: WeakKeyDictionary[Source, codecs.IncrementalDecoder] = WeakKeyDictionary()

    def write(self, data: Any) -> int:
        raw = memoryview(data).tobytes()
        decoder = self._decoders.setdefault(source(), text_decoder())
        (current() or self._fallback)(decoder.decode(raw))
        return len(raw)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        """Stay open, because other turns print to this stream and log handlers keep it."""
