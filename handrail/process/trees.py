"""Mark, find and end whole process trees.

A process can easily leave its process group. So each tree carries a mark, a random string in its
environment. Even a daemon inherits the mark, and it can still be found after the driver has died.

The watchdog runs this file as a script, so it must not import from handrail.
"""

import atexit
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from contextvars import Context

import psutil

MARKS = "HANDRAIL_STARTED_BY"

_SECONDS_TO_END = 1.0
# SIGTERM lets git remove its locks. SIGKILL repeats, as a process may fork while it is killed.
_SIGNALS = (signal.SIGTERM, *[signal.SIGKILL] * 5)
# A waiting shell costs almost nothing. Its input closes only when this process ends.
_WATCHDOG_SCRIPT = 'read -r _; exec "$@"'


def new_mark() -> str:
    return secrets.token_hex(8)


def marked(*marks: str) -> dict[str, str]:
    """Return the variable that marks a command, keeping any marks from an outer driver."""
    inherited = os.environ.get(MARKS, "").split()
    return {MARKS: " ".join([*inherited, _watchdog.mark(), *marks])}


def end_marked(mark: str, leader: int | None = None, older: Collection[int] = ()) -> None:
    """End each process that has the mark or is in the `leader`'s session, and its descendants.

    The pids in `older` existed before the mark did, so they are skipped.
    """
    found: set[psutil.Process] = set()
    for number in _SIGNALS:
        found = {each for each in found if _is_alive(each)} | _find(mark, leader, older)
        if not found:
            return
        # Parents first: a shell that sees its child die goes on to its next command.
        for process in sorted(found, key=_depth):
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + _SECONDS_TO_END
        while any(map(_is_alive, found)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _find(mark: str, leader: int | None, older: Collection[int]) -> set[psutil.Process]:
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    roots = []
    for pid in set(psutil.pids()).difference(older, [os.getpid()]):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
            children[os.getsid(pid)].append(process)
            if mark in process.environ().get(MARKS, "").split():
                roots.append(process)
    found: set[psutil.Process] = set()
    pending = roots + (children[leader] if leader else [])
    while pending:
        if (process := pending.pop()) not in found:
            found.add(process)
            pending += children[process.pid]
    return set(filter(_is_alive, found))


def _depth(process: psutil.Process) -> int:
    try:
        return len(process.parents())
    except psutil.Error:
        return 0


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _Watchdog:
    """A small process that waits for this process to die, and then ends every marked process.

    Without it, a coding agent would keep spending after a `kill -9`, until the run was resumed.
    """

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
                end_marked(self._mark)
                process.kill()
                process.communicate()

    def reset_after_fork(self) -> None:
        # A fork that kept the pipe open would hide its parent's death from the watchdog.
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._lock, self._mark, self._process = threading.Lock(), new_mark(), None

    def _start(self) -> subprocess.Popen[bytes]:
        cleanup = [sys.executable, "-P", __file__, self._mark]
        return subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "handrail", *cleanup],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


_watchdog = _Watchdog()
atexit.register(_watchdog.shut_down)
os.register_at_fork(after_in_child=_watchdog.reset_after_fork)

if __name__ == "__main__":
    end_marked(sys.argv[1])
