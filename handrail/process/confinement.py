"""Confine a Python agent, which runs inside this process, for the length of its turn.

`ProcessTracker` marks and sandboxes the processes that the agent starts, for example from a shell
tool. `WriteGuard` refuses the agent's own writes to the user's checkout, because no sandbox can go
around a part of a process. Both follow the turn into the threads that it starts.
"""

import errno
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from handrail.patches import stdlib
from handrail.process.launcher import Launcher
from handrail.process.sandbox import Sandbox, temp_settings
from handrail.process.trees import MARKS, end_marked, marked, new_mark
from handrail.threads import locked_property

IsUserFile = Callable[[Path], bool]
"""Returns whether a file belongs to the user, so that an agent may not write to it."""

_active: ContextVar[dict[type, Any] | None] = ContextVar("handrail_confinements", default=None)
_is_child_thread = ContextVar("handrail_is_child_thread", default=False)


class _Confinement:
    """A rule that holds for one turn."""

    is_over = False

    def switch_on(self) -> None:
        """Apply the rule to this thread or task, and to the threads and tasks that it starts."""
        stdlib.hook_threads(_child_thread_setup)
        _active.set({**(_active.get() or {}), type(self): self})
        _is_child_thread.set(False)

    @classmethod
    def current(cls) -> Self | None:
        rule: Self | None = (_active.get() or {}).get(cls)
        # A thread that outlives the turn that started it may be doing the user's own work.
        return None if rule and rule.is_over and _is_child_thread.get() else rule


def _child_thread_setup() -> Callable[[], None] | None:
    if not (active := _active.get()):
        return None

    def setup() -> None:
        _active.set(active)
        _is_child_thread.set(True)

    return setup


class ProcessTracker(_Confinement):
    """Marks the processes that one turn starts, and sandboxes and meters them."""

    def __init__(self, launcher: Launcher, workdir: Path) -> None:
        self._marks, self._workdir = (launcher.mark, new_mark()), workdir
        self._sandbox, self._current_meter = launcher.sandbox, launcher.current_meter
        self._is_abandoned = False

    def switch_on(self) -> None:
        stdlib.hook_processes(ProcessTracker.current)
        super().switch_on()

    def end(self) -> None:
        """End the turn's processes, and stop its abandoned thread from starting more."""
        self._is_abandoned = self.is_over = True
        end_marked(self._marks[-1])

    def on_start(self, options: dict[str, Any], start: Callable[[list[str]], None]) -> None:
        if self._is_abandoned:
            raise ChildProcessError("the turn is over, so it cannot start a process")
        env = os.environ if options.get("env") is None else options["env"]
        options["env"] = {**env, **marked(*self._marks, *env.get(MARKS, "").split())}
        if meter := self._current_meter():
            options["env"] |= meter.variables(options["env"])
        # Otherwise a Ctrl-C would kill the process, and the turn would return unfinished work.
        if options.get("process_group") is None and not options.get("preexec_fn"):
            options["start_new_session"] = True
        if sandbox := self._sandbox_for(options.get("cwd")):
            options["env"] |= temp_settings(self._temp)
            sandbox.start(start, self._workdir, self._temp)
        else:
            start([])

    def _sandbox_for(self, cwd: Any) -> Sandbox | None:
        """Return the sandbox if `cwd` is in a clone or, by mistake, in the user's checkout."""
        folder = Path(os.fsdecode(cwd or ".")).resolve()
        is_confined = self._sandbox and any(map(folder.is_relative_to, self._sandbox.protected))
        return self._sandbox if is_confined else None

    @locked_property
    def _temp(self) -> Path:
        # The folder lasts as long as the clones do, since a tool's server may outlive the turn.
        assert self._sandbox is not None
        return self._sandbox.new_temp()


class WriteGuard(_Confinement):
    """Refuses one turn's writes to the user's files, as when an agent forgets `turn.workdir`."""

    def __init__(self, is_user_file: IsUserFile | None) -> None:
        self._is_user_file = is_user_file

    def switch_on(self) -> None:
        if self._is_user_file:
            stdlib.hook_writes(WriteGuard.current)
            super().switch_on()

    def on_write(self, file: Path) -> None:
        if self._is_user_file and self._is_user_file(file):
            message = "an agent may not write to your checkout; start the path from turn.workdir"
            raise PermissionError(errno.EACCES, message, str(file))
