"""Marking and confining the processes that a Python agent starts itself, as a shell tool does.

An environment belongs to the whole process, so `subprocess.Popen` is the one place where a mark can
be given for one turn. Outside a turn it is unchanged.
"""

import os
import subprocess
from functools import cache, cached_property, wraps
from pathlib import Path
from typing import Any

from handrail.process.sandbox import Sandbox, temp_settings
from handrail.process.trees import MARKS, end_marked
from handrail.process.turn_local import TurnLocal
from handrail.process.watchdog import marked, new_mark

_ARGUMENTS_BEFORE_ENV = 10


class ProcessTracker:
    """Of the processes that one turn starts."""

    def __init__(self, drivers_mark: str, sandbox: Sandbox | None, workdir: Path) -> None:
        self.marks, self.is_ended = (drivers_mark, new_mark()), False
        self.is_over = False
        self._sandbox, self.workdir = sandbox, workdir

    def sandbox_for(self, cwd: Any) -> Sandbox | None:
        """For what starts in the clone or, as `cwd` was forgotten, in the user's checkout."""
        folder = Path(os.fsdecode(cwd or ".")).resolve()
        is_confined = self._sandbox and any(map(folder.is_relative_to, self._sandbox.spared))
        return self._sandbox if is_confined else None

    @cached_property
    def temp(self) -> Path:
        """It stays as long as the clones do, since a tool's server may outlive the turn."""
        assert self._sandbox is not None
        return self._sandbox.new_temp()

    def switch_on(self) -> None:
        """For this thread or task, those that inherit its context, and threads that they start."""
        _wrap_popen()
        _tracker.set(self)

    def end(self) -> None:
        """End them, and let an abandoned thread start no more."""
        self.is_ended = self.is_over = True
        end_marked(self.marks[-1])


_tracker = TurnLocal[ProcessTracker]()


@cache
def _wrap_popen() -> None:
    start, system = subprocess.Popen.__init__, os.system

    @wraps(start)
    def start_marked(process: Any, /, *arguments: Any, **settings: Any) -> None:
        if (tracker := _tracker.get()) and len(arguments) <= _ARGUMENTS_BEFORE_ENV:
            if tracker.is_ended:
                raise ChildProcessError("the turn is over, and can start no process")
            given = os.environ if settings.get("env") is None else settings["env"]
            settings["env"] = {**given, **marked(*tracker.marks, *given.get(MARKS, "").split())}
            # Or a terminal's Ctrl-C would kill it, and the turn would hand in half its work.
            if settings.get("process_group") is None and not settings.get("preexec_fn"):
                settings["start_new_session"] = True
            if sandbox := tracker.sandbox_for(settings.get("cwd")):
                settings["env"] |= temp_settings(tracker.temp)
                command, *others = arguments or [settings.pop("args")]

                def start_behind(around: list[str]) -> None:
                    start(process, _behind(around, command, settings), *others, **settings)

                return sandbox.start(start_behind, tracker.workdir, tracker.temp)
        return start(process, *arguments, **settings)

    @wraps(system)
    def system_marked(command: Any) -> int:
        if not _tracker.get():
            return system(command)
        code = subprocess.call(command, shell=True)
        return -code if code < 0 else code << 8

    os.system = system_marked
    subprocess.Popen.__init__ = start_marked  # type: ignore[method-assign, assignment]


def _behind(around: list[str], command: Any, settings: dict[str, Any]) -> Any:
    """The command with these words in front, and `settings` changed to suit."""
    if not around:
        return command
    words = [command] if isinstance(command, str | bytes | os.PathLike) else list(command)
    if settings.pop("shell", False):
        words = ["/bin/sh", "-c", *words]
    return [*around, settings.pop("executable", None) or words[0], *words[1:]]
