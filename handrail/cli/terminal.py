"""Printing to the terminal, with secrets hidden and escape sequences made harmless.

A Python agent shares this process's standard streams. Its writes to `sys.stdout` and `sys.stderr`
are filtered turn by turn. What goes round those, as a child process's output does, meets a pipe in
place of the terminal, and is filtered as it is read from there.
"""

import atexit
import fcntl
import os
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait as ready
from typing import TextIO

from rich.console import Console, ConsoleDimensions

from handrail import live_output
from handrail.address import Address
from handrail.cli.flags import DEFAULT_DB
from handrail.models import Limits, Question, RunReason, TaskReason, TaskResult, TaskStatus
from handrail.secrets import Secrets
from handrail.threads import spawn
from handrail.views.text import inert, safe_so_far

_PASSING = (
    *(RunReason.CANCELLED, RunReason.WORKSPACE, RunReason.STORAGE),
    *(RunReason.EXECUTOR, RunReason.PROVIDER),
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has gone, as `head` does. Rich would exit; a run goes on unseen."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    @property
    def size(self) -> ConsoleDimensions:
        """Rich asks only the standard streams, which are pipes while a run is driven."""
        with suppress(OSError, ValueError):
            if all(real := os.get_terminal_size(self.file.fileno())):
                return ConsoleDimensions(self._width or real.columns, self._height or real.lines)
        return super().size

    @size.setter
    def size(self, size: tuple[int, int]) -> None:
        self._width, self._height = size


def plain_console(file: TextIO | None = None) -> Console:
    return _Console(file=file, highlight=False, markup=False, emoji=False, soft_wrap=True)


def command_for(verb: str, run_id: str, db: Address, executor: str | None = None) -> str:
    flags = ["--db", str(db)] if db != DEFAULT_DB else []
    flags += ["--executor", executor] if executor else []
    return shlex.join(["handrail", verb, run_id, *flags])


def ways_on(
    run_id: str,
    reason: RunReason | None,
    questions: list[Question],
    tasks: Iterable[TaskResult],
    db: Address,
    executor: str | None,
) -> Iterator[str]:
    """The commands that would get further. Of the tasks, only the failed ones count."""
    if questions:
        yield f"To answer: {command_for('answer', run_id, db)} QUESTION ANSWER"
    failed = {task.reason for task in tasks if task.status == TaskStatus.FAILED}
    if failed - {TaskReason.MAX_TASK_USD}:
        yield f"For fresh attempts: {command_for('retry', run_id, db, executor)} --note TEXT"
    reasons = {reason, *(failed & {TaskReason.MAX_TASK_USD})}
    caps = sorted(each for each in reasons if each and each in Limits.model_fields)
    if caps or questions or reason in _PASSING:
        more = (f"--{cap.replace('_', '-')} {'ROLE=' * ('role' in cap)}MORE" for cap in caps)
        yield " ".join(["To go on:", command_for("resume", run_id, db, executor), *more])


@contextmanager
def json_output(wanted: bool) -> Iterator[TextIO | None]:
    """Keep standard output for one document. All else, agents' prints too, goes to stderr."""
    if not wanted:
        yield None
        return
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as document:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        yield document


_PIPE_BYTES = 1 << 20


class OutputFilter:
    """Takes the standard streams for good, as an abandoned turn may print after the run.

    Make it before the user's code is imported, since a log handler keeps the stream that it finds.
    """

    def __init__(self) -> None:
        self._out, self._err = _Stream(1, sys.__stdout__), _Stream(2, sys.__stderr__)
        self.terminal = self._out.real
        """The real standard output, for handrail's own view of the run."""
        self._for_good = ExitStack()
        self._for_good.enter_context(live_output.routing_prints(self._out.write, self._err.write))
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
            with live_output.routing_prints(self._out.write, self._err.write):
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
        self._unsure: dict[live_output.Source, str] = {}
        """The end of a source's text, while it may be the start of a key or of a colour."""
        self._keys = Secrets()
        self._keys_for: object = None
        self._piped, self._decoder = live_output.Source(), live_output.text_decoder()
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
            self._take(live_output.source(), text)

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

    def _take(self, source: live_output.Source, text: str) -> None:
        sure, unsure = safe_so_far(self._unsure.pop(source, "") + text, self._keys_now(source))
        if unsure:
            self._unsure[source] = unsure
        self._show(sure)

    def _keys_now(self, source: live_output.Source) -> Secrets:
        """The user's code may load a key into the environment at any time."""
        if (now := (source, len(self.agents), dict(os.environ))) != self._keys_for:
            self._keys, self._keys_for = Secrets(self.agents), now
        return self._keys

    def _show(self, text: str) -> None:
        with suppress(OSError):  # a reader that has gone must not fail the turn
            (self.above_view or self.real).write(inert(text))
            self.real.flush()
