"""Marking the processes that a Python agent starts itself, as a shell tool does.

An environment belongs to the whole process, so `subprocess.Popen` is the one place where a mark can
be given for one turn. Outside a turn it is unchanged.
"""

import os
import subprocess
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from handrail.process.trees import MARKS
from handrail.process.warden import marked

_marks: ContextVar[tuple[str, ...]] = ContextVar("handrail_marks", default=())
_ARGUMENTS_BEFORE_ENV = 10


def adopt_into(*marks: str) -> None:
    """For this thread or task, and those that inherit its context."""
    _wrap_popen()
    _marks.set(marks)


@cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_marked(process: Any, /, *arguments: Any, **settings: Any) -> None:
        if (marks := _marks.get()) and len(arguments) <= _ARGUMENTS_BEFORE_ENV:
            given = os.environ if settings.get("env") is None else settings["env"]
            settings["env"] = {**given, **marked(*marks, *given.get(MARKS, "").split())}
        start(process, *arguments, **settings)

    subprocess.Popen.__init__ = start_marked  # type: ignore[method-assign, assignment]
