"""Printing to the terminal, with secrets hidden and escape sequences made harmless.

A Python agent shares this process's standard streams. What it writes to `sys.stdout` and
`sys.stderr` is filtered separately for each turn. Other output, such as a child process's, goes
straight to file descriptors 1 and 2. Those are replaced by pipes, which are read and filtered too.
"""

import atexit
import fcntl
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait as ready
from typing import TextIO

from handrail import live_output
from handrail.secrets import Secrets
from handrail.threads import spawn
from handrail.views.text import escape_controls, split_safe

_PIPE_BYTES = 1 << 20


class OutputFilter:
    """Filters stdout and stderr until the process exits, as a turn's thread can outlive its run.

    Create it before importing the user's code, because a log handler keeps the stream it finds.
    """

    def __init__(self) -> None:
        self._out, self._err = _Stream(1, sys.__stdout__), _Stream(2, sys.__stderr__)
        self.terminal = self._out.real
        """The real standard output, for handrail's own view of the run."""
        self._writers = partial(self._write, self._out), partial(self._write, self._err)
        self._routing = ExitStack()
        self._routing.enter_context(live_output.routing_prints(*self._writers))
        atexit.register(self.finish)

    @contextmanager
    def above_live_view(self) -> Iterator[None]:
        """Print above Rich's live view. Enter this after the view, which replaces the streams."""
        for stream, proxy in ((self._out, sys.stdout), (self._err, sys.stderr)):
            stream.live_proxy = proxy if hasattr(proxy, "rich_proxied_file") else None
        try:
            with live_output.routing_prints(*self._writers):
                yield
        finally:
            self.finish()

    def finish(self) -> None:
        """Show all the output so far, including any that was held back."""
        self._out.finish()
        self._err.finish()

    def discard(self, *_: object) -> None:
        """Discard all further output. This is safe to use as a signal handler."""
        devnull = os.open(os.devnull, os.O_WRONLY)
        for stream in (self._out, self._err):
            os.dup2(devnull, stream.real.fileno(), inheritable=False)

    def _write(self, stream: "_Stream", text: str) -> None:
        for each in (self._out, self._err):  # they often share a screen, so keep their order
            each.catch_up()
        stream.write(text)


class _Stream:
    """One standard stream. Its file descriptor becomes a pipe, and `real` is the original."""

    def __init__(self, fd: int, original: TextIO | None) -> None:
        self._fd, self._original, self._pid = fd, original, os.getpid()
        self._flush_original()
        encoding = original.encoding if original else "utf-8"
        self.real = os.fdopen(os.dup(fd), "w", encoding=encoding, errors="backslashreplace")
        self.live_proxy: TextIO | None = None
        self._lock = threading.RLock()
        self._pending: dict[live_output.Source, str] = {}
        """For each source, text that is held back because it may begin a key or a colour code."""
        self._piped, self._decoder = live_output.Source(), live_output.text_decoder()
        self._pipe, write_end = os.pipe()
        # A C library may write while it holds the GIL, and would hang if the pipe filled up.
        with suppress(AttributeError, OSError):
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self._pipe, False)
        os.dup2(write_end, fd)
        os.close(write_end)
        spawn(self._follow_pipe)

    def catch_up(self) -> None:
        """Show what has been written straight to the file descriptor."""
        if os.getpid() == self._pid:
            with self._lock:
                self._read_pipe()

    def write(self, text: str) -> None:
        if os.getpid() != self._pid:  # in a forked child, the lock may never be released
            os.write(self._fd, text.encode())
            return
        with self._lock:
            self._filter(live_output.source(), text)

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        self._flush_original()
        with self._lock:
            self._read_pipe()
            for source in list(self._pending):
                self._show(self._pending.pop(source))
            if self.live_proxy:
                self.live_proxy.flush()
            self.live_proxy = None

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
        """Filter what is in the pipe, and return whether the pipe is still open."""
        try:
            more = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return True
        self._filter(self._piped, self._decoder.decode(more))
        return bool(more)

    def _filter(self, source: live_output.Source, text: str) -> None:
        # Find the secrets each time, because the user's code may load a key at any moment.
        safe, pending = split_safe(self._pending.pop(source, "") + text, Secrets())
        if pending:
            self._pending[source] = pending
        self._show(safe)

    def _show(self, text: str) -> None:
        with suppress(OSError):  # a closed output must not fail the turn
            (self.live_proxy or self.real).write(escape_controls(text))
            self.real.flush()
