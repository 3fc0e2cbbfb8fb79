"""What every command prints with, and the commands that it suggests to continue a run."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, ConsoleDimensions

from handrail.address import Address
from handrail.cli.flags import DEFAULT_DB
from handrail.models import Limits, Question, RunReason, TaskReason, TaskResult, TaskStatus
from handrail.state import StateView
from handrail.state.graph_log import settings_in

_TEMPORARY_REASONS = (
    *(RunReason.CANCELLED, RunReason.WORKSPACE, RunReason.STORAGE),
    *(RunReason.EXECUTOR, RunReason.PROVIDER),
)
"""A run that stopped for one of these reasons can be resumed with no new limit."""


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
