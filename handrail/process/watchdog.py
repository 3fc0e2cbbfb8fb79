"""A small process that waits for this process to die, and then ends every marked process.

Without it, a coding agent would keep spending after a `kill -9`, until somebody resumed the run.
"""

import atexit
import os
import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from contextvars import Context

from handrail.process import trees

# A waiting shell costs almost nothing. Its input closes only when this process ends.
_SCRIPT = 'read -r _; exec "$@"'


def new_mark() -> str:
    return secrets.token_hex(8)


def marked(*marks: str) -> dict[str, str]:
    """Return the variable that marks a command, keeping any marks from an outer driver."""
    inherited = os.environ.get(trees.MARKS, "").split()
    return {trees.MARKS: " ".join([*inherited, _watchdog.mark(), *marks])}


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mark = new_mark()
        self._process: subprocess.Popen[bytes] | None = None

    def mark(self) -> str:
        with self._lock:
            # The empty context keeps the watchdog from being tracked as a turn's process.
            self._process = self._process or Context().run(self._start)
        return self._mark

    def shut_down(self) -> None:
        if process := self._process:
            with suppress(KeyboardInterrupt):  # if interrupted, the watchdog does the rest
                trees.end_marked(self._mark)
                process.kill()
                process.communicate()

    def reset_after_fork(self) -> None:
        # A fork that kept the pipe open would hide its parent's death from the watchdog.
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._lock, self._mark, self._process = threading.Lock(), new_mark(), None

    def _start(self) -> subprocess.Popen[bytes]:
        cleanup = [sys.executable, "-P", trees.__file__, self._mark]
        return subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "handrail", *cleanup],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


_watchdog = _Watchdog()
atexit.register(_watchdog.shut_down)
os.register_at_fork(after_in_child=_watchdog.reset_after_fork)
