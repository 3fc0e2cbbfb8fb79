"""Find and end whole process trees.

A process can easily leave its process group. So each tree carries a mark, a random string in its
environment. Even a daemon inherits the mark, and it can still be found after the driver has died.

The watchdog runs this file as a script, so it must not import from handrail.
"""

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

import psutil

MARKS = "HANDRAIL_STARTED_BY"

_SECONDS_TO_END = 1.0
# SIGTERM lets git remove its locks. SIGKILL repeats, as a process may fork while it is killed.
_SIGNALS = (signal.SIGTERM, *[signal.SIGKILL] * 5)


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


if __name__ == "__main__":
    end_marked(sys.argv[1])
