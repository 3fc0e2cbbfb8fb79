"""A small process that waits for this one to die, and then ends all that it had marked.

Without it, a coding agent would go on spending from a `kill -9` until somebody resumed the run.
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

# A shell costs next to nothing while it waits. Its input ends only when this process does.
_SCRIPT = 'read -r _; exec "$@"'


def new_mark() -> str:
    return secrets.token_hex(8)


def marked(*marks: str) -> dict[str, str]:
    """What to add to a command's environment. The marks of a driver around this one stay."""
    inherited = os.environ.get(trees.MARKS, "").split()
    return {trees.MARKS: " ".join([*inherited, _warden.mark(), *marks])}


class _Warden:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mark = new_mark()
        self._process: subprocess.Popen[bytes] | None = None

    def mark(self) -> str:
        with self._lock:
            # In an empty context, so that no turn adopts it.
            self._process = self._process or Context().run(self._start)
        return self._mark

    def dismiss(self) -> None:
        if process := self._process:
            with suppress(KeyboardInterrupt):  # then it is left to the warden
                trees.end_marked(self._mark)
                process.kill()
                process.communicate()

    def leave_to_parent(self) -> None:
        """A fork that kept the pipe open would hide its parent's death."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._lock, self._mark, self._process = threading.Lock(), new_mark(), None

    def _start(self) -> subprocess.Popen[bytes]:
        ending = [sys.executable, "-P", trees.__file__, self._mark]
        return subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "handrail", *ending],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


_warden = _Warden()
atexit.register(_warden.dismiss)
os.register_at_fork(after_in_child=_warden.leave_to_parent)
