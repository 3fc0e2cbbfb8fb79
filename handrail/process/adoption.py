"""Marking the processes that a Python agent starts itself, as a shell tool does.

An environment belongs to the whole process, so `subprocess.Popen` is the one place where a mark can
be given for one turn. Outside a turn it is unchanged.
"""

import os
import subprocess
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from handrail.process.trees import MARKS, end_marked
from handrail.process.warden import marked, new_mark

_ARGUMENTS_BEFORE_ENV = 10


class Adopter:
    """Of the processes that one turn starts."""

    def __init__(self, drivers_mark: str) -> None:
        self.marks, self.is_ended = (drivers_mark, new_mark()), False

    def switch_on(self) -> None:
        """For this thread or task, and those that inherit its context."""
        _wrap_popen()
        _adopter.set(self)

    def end(self) -> None:
        """End them, and let an abandoned thread start no more."""
        self.is_ended = True
        end_marked(self.marks[-1])


_adopter: ContextVar[Adopter | None] = ContextVar("handrail_adopter", default=None)


@cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_marked(process: Any, /, *arguments: Any, **settings: Any) -> None:
        if (adopter := _adopter.get()) and len(arguments) <= _ARGUMENTS_BEFORE_ENV:
            if adopter.is_ended:
                raise ChildProcessError("the turn is over, and can start no process")
            given = os.environ if settings.get("env") is None else settings["env"]
            settings["env"] = {**given, **marked(*adopter.marks, *given.get(MARKS, "").split())}
            # Or a terminal's Ctrl-C would kill it, and the turn would hand in half its work.
            if settings.get("process_group") is None and not settings.get("preexec_fn"):
                settings["start_new_session"] = True
        start(process, *arguments, **settings)

    subprocess.Popen.__init__ = start_marked  # type: ignore[method-assign, assignment]
