"""Keeping keys and escape sequences that the user's code prints away from the terminal.

A Python agent shares this process's standard streams. Its writes to `sys.stdout` and `sys.stderr`
are filtered turn by turn. What goes round those, as a child process's output does, meets a pipe in
place of the terminal, and is filtered as it is read from there.
"""

import atexit
import fcntl
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait as ready
from typing import TextIO

from handrail import echo
from handrail.keys import Keys
from handrail.threads import spawn
from handrail.views.text import inert, safe_so_far

_PIPE_BYTES = 1 << 20


class Guard:
    """Takes the standard streams for good, as an abandoned turn may print after the run.

    Make it before the user's code is imported, since a log handler keeps the stream that it finds.
    """

    def __init__(self) -> None:
        self._out, self._err = _Stream(1, sys.__stdout__), _Stream(2, sys.__stderr__)
        self.terminal = self._out.real
        """The real standard output, for handrail's own view of the run."""
        self._for_good = ExitStack()
        self._for_good.enter_context(echo.routing_prints(self._out.write, self._err.write))
        atexit.register(self.finish)

    def hide_keys_of(self, agents: Iterable[object]) -> None:
        """As well as those in the environment."""
        self._out.agents = self._err.agents = list(agents)

    @contextmanager
    def under_view(self) -> Iterator[None]:
        """Enter it after a live view, which takes the streams so as to print lines above itself."""
        for stream, taken in ((self._out, sys.stdout), (self._err, sys.stderr)):
            stream.above_view = taken if hasattr(taken, "rich_proxied_file") else None
        try:
            with echo.routing_prints(self._out.write, self._err.write):
                yield
        finally:
            self.finish()

    def finish(self) -> None:
        """Show all that has been printed so far."""
        self._out.finish()
        self._err.finish()

    def go_on_unseen(self, *_: object) -> None:
        """From now on print to nowhere. Safe in a signal handler."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (self._out, self._err):
            os.dup2(nowhere, stream.real.fileno(), inheritable=False)


class _Stream:
    def __init__(self, number: int, original: TextIO | None) -> None:
        self._number, self._original, self._pid = number, original, os.getpid()
        self._flush_original()
        encoding = original.encoding if original else "utf-8"
        self.real = os.fdopen(os.dup(number), "w", encoding=encoding, errors="backslashreplace")
        self.above_view: TextIO | None = None
        self.agents: list[object] = []
        self._lock = threading.RLock()
        self._unsure: dict[echo.Source, str] = {}
        """The end of a source's text, while it may be the start of a key or of a colour."""
        self._keys = Keys()
        self._keys_for: object = None
        self._piped, self._decoder = echo.Source(), echo.text_decoder()
        self._pipe, inlet = os.pipe()
        with suppress(AttributeError, OSError):  # a C library may write while it holds the GIL
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self._pipe, False)
        os.dup2(inlet, number)
        os.close(inlet)
        spawn(self._follow_pipe)

    def write(self, text: str) -> None:
        if os.getpid() != self._pid:  # a forked child, in which the lock may be held for good
            os.write(self._number, text.encode())
            return
        with self._lock:
            if ready([self._pipe], timeout=0):  # so that the order is kept
                self._read_pipe()
            self._take(echo.source(), text)

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        self._flush_original()
        with self._lock:
            self._read_pipe()
            for source in list(self._unsure):
                self._show(self._unsure.pop(source))
            if self.above_view:
                self.above_view.flush()
            self.above_view = None

    def _flush_original(self) -> None:
        with suppress(OSError, ValueError):
            if self._original:
                self._original.flush()

    def _follow_pipe(self) -> None:
        is_open = True
        while is_open:
            ready([self._pipe])
            with self._lock:
                is_open = self._read_pipe()

    def _read_pipe(self) -> bool:
        """Gives whether more can come."""
        try:
            more = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return True
        self._keys_for = None  # any turn may have written it
        self._take(self._piped, self._decoder.decode(more))
        return bool(more)

    def _take(self, source: echo.Source, text: str) -> None:
        sure, unsure = safe_so_far(self._unsure.pop(source, "") + text, self._keys_now(source))
        if unsure:
            self._unsure[source] = unsure
        self._show(sure)

    def _keys_now(self, source: echo.Source) -> Keys:
        """The user's code may load a key into the environment at any time."""
        if (now := (source, len(self.agents), dict(os.environ))) != self._keys_for:
            self._keys, self._keys_for = Keys(self.agents), now
        return self._keys

    def _show(self, text: str) -> None:
        with suppress(OSError):  # a reader that has gone must not fail the turn
            (self.above_view or self.real).write(inert(text))
            self.real.flush()
