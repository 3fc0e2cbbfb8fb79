"""What the commands share in speaking to their user."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, ConsoleDimensions

from handrail.cli.flags import DEFAULT_DB
from handrail.state import Limits, Question, RunReason, TaskReason, TaskResult, TaskStatus
from handrail.store import Address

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
