"""Printing to the terminal, with secrets hidden and escape sequences made harmless.

A Python agent shares this process's standard streams. What it writes to `sys.stdout` and
`sys.stderr` is filtered separately for each turn. Other output, such as a child process's, goes
straight to file descriptors 1 and 2. Those are replaced by pipes, which are read and filtered too.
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
from handrail.state import StateView
from handrail.state.graph_log import settings_in
from handrail.threads import spawn
from handrail.views.text import escape_controls, split_safe

_TEMPORARY_REASONS = (
    *(RunReason.CANCELLED, RunReason.WORKSPACE, RunReason.STORAGE),
    *(RunReason.EXECUTOR, RunReason.PROVIDER),
)
"""A run that stopped for one of these reasons can be resumed with no new limit."""
_PIPE_BYTES = 1 << 20


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stop printing when a reader such as `head` exits. Rich would end the run instead."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    @property
    def size(self) -> ConsoleDimensions:
        """Measure our own file. Rich measures the standard streams, which may be our pipes."""
        with suppress(OSError, ValueError):
            if all(real := os.get_terminal_size(self.file.fileno())):
                return ConsoleDimensions(self._width or real.columns, self._height or real.lines)
        return super().size

    @size.setter
    def size(self, size: tuple[int, int]) -> None:
        self._width, self._height = size


def plain_console(file: TextIO | None = None) -> Console:
    """Return a console that prints text as it is, with no markup, highlighting or wrapping."""
    return _Console(file=file, highlight=False, markup=False, emoji=False, soft_wrap=True)


def command_for(
    verb: str, run_id: str, db: Address, executor: str | None = None, *arguments: str
) -> str:
    """Return the `handrail` command that applies `verb` to a run, quoted for a shell."""
    flags = ["--db", str(db)] if db != DEFAULT_DB else []
    flags += ["--executor", executor] if executor else []
    return shlex.join(["handrail", verb, run_id, *arguments, *flags])


def answer_command(run_id: str, db: Address) -> str:
    return f"{command_for('answer', run_id, db)} QUESTION ANSWER"


def next_commands(
    run_id: str,
    reason: RunReason | None,
    questions: list[Question],
    tasks: Iterable[TaskResult],
    db: Address,
    executor: str | None,
) -> Iterator[tuple[str, str]]:
    """Yield a label and a command for each way to continue the run. `answer` comes first."""
    if questions:
        yield "To answer", answer_command(run_id, db)
    failed = {task.reason for task in tasks if task.status == TaskStatus.FAILED}
    if failed - {TaskReason.MAX_TASK_USD}:
        yield "For fresh attempts", f"{command_for('retry', run_id, db, executor)} --note TEXT"
    reasons = {reason, *(failed & {TaskReason.MAX_TASK_USD})}
    caps = sorted(each for each in reasons if each and each in Limits.model_fields)
    if caps or questions or reason in _TEMPORARY_REASONS:
        more = (f"--{cap.replace('_', '-')} {'ROLE=' * ('role' in cap)}MORE" for cap in caps)
        yield "To go on", " ".join([command_for("resume", run_id, db, executor), *more])


def python_call(verb: str, run_id: str, db: Address, *arguments: str) -> str:
    """Return the Python call that applies `verb` to a run of a workflow."""
    return f"Workflow(graph).{verb}({', '.join([repr(run_id), f'db={str(db)!r}', *arguments])})"


def next_calls(
    run_id: str,
    view: StateView,
    reason: RunReason | None,
    questions: list[Question],
    db: Address,
    executor: str | None,
) -> Iterator[tuple[str, str]]:
    """Do the same as `next_commands`, for a run of a workflow."""
    if questions:
        yield "To answer", answer_command(run_id, db)
    if questions or reason:
        limits = f"{reason}=MORE" if reason in Limits.model_fields else ""
        yield "To go on, in Python", resume_call(run_id, view, db, executor, limits)


def resume_call(
    run_id: str, view: StateView, db: Address, executor: str | None, limits: str = ""
) -> str:
    """Return the call that resumes a workflow's run. `limits` has the arguments of `Limits`."""
    more = [f"limits=Limits({limits})"] if limits else []
    keys, has_context = settings_in(view.state["arrivals"])
    if executor:  # its workers have the config and the context
        more.append(f"executor={executor!r}")
    else:
        pairs = ", ".join(f"{key!r}: VALUE" for key in keys)
        more += [f"config={{'configurable': {{{pairs}}}}}"] if keys else []
        more += ["context=CONTEXT"] if has_context else []
    return python_call("resume", run_id, db, *more)


@contextmanager
def json_output(wanted: bool) -> Iterator[TextIO | None]:
    """If `wanted`, yield the real stdout for one JSON document, and send all else to stderr."""
    if not wanted:
        yield None
        return
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as document:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        yield document


class OutputFilter:
    """Filters stdout and stderr until the process exits, as a turn's thread can outlive its run.

    Create it before importing the user's code, because a log handler keeps the stream it finds.
    """

    def __init__(self) -> None:
        self._out, self._err = _Stream(1, sys.__stdout__), _Stream(2, sys.__stderr__)
        self.terminal = self._out.real
        """The real standard output, for handrail's own view of the run."""
        self._routing = ExitStack()
        self._routing.enter_context(live_output.routing_prints(self._out.write, self._err.write))
        atexit.register(self.finish)

    @contextmanager
    def above_live_view(self) -> Iterator[None]:
        """Print above Rich's live view. Enter this after the view, which replaces the streams."""
        for stream, proxy in ((self._out, sys.stdout), (self._err, sys.stderr)):
            stream.live_proxy = proxy if hasattr(proxy, "rich_proxied_file") else None
        try:
            with live_output.routing_prints(self._out.write, self._err.write):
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

    def write(self, text: str) -> None:
        if os.getpid() != self._pid:  # in a forked child, the lock may never be released
            os.write(self._fd, text.encode())
            return
        with self._lock:
            if ready([self._pipe], timeout=0):  # earlier output comes first
                self._read_pipe()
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
