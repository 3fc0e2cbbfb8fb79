"""Running a command so that nothing in its process group outlives it."""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from handrail.threads import Leash, OutOfTime, spawn

_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_TO_REPORT = 3

# Inside a git hook these point at the user's repository, and would take a clone's commands there.
_GIT_LOCATIONS = {
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_WORK_TREE",
}


@dataclass(frozen=True)
class Ran:
    exit_code: int | None
    """None if it ran out of time."""
    stdout: str
    stderr: str
    is_cut: bool
    """Whether standard output was longer than could be kept."""
    was_interrupted: bool
    """Whether its watch stopped it."""


@dataclass(frozen=True)
class Watch:
    """For a command whose output is read as it comes. It gets a SIGINT before it is killed."""

    stdout: Path
    must_stop: Callable[[], bool]


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}


def run(
    argv: Sequence[str],
    cwd: Path,
    leash: Leash,
    *,
    stdin: str = "",
    keep: int,
    merged: bool = False,
    env: dict[str, str] | None = None,
    watch: Watch | None = None,
) -> Ran:
    """Run to the end or to the leash's, and keep at most `keep` bytes of each stream."""
    leash.check()
    # Files, not pipes: a child that is left holding a pipe open would block the read.
    with (
        TemporaryFile() as given,
        watch.stdout.open("w+b") if watch else TemporaryFile() as out,
        TemporaryFile() as err,
    ):
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment() | (env or {}) | {"PWD": str(cwd)},
            stdin=given,
            stdout=out,
            stderr=out if merged else err,
            start_new_session=True,
        )
        exited = spawn(process.wait)
        exit_code, was_interrupted = None, False
        try:
            with suppress(OutOfTime):
                was_interrupted = watch is not None and _watched(exited, leash, watch)
                exit_code = 0 if was_interrupted else leash.wait_for(exited)
                if exit_code == -signal.SIGINT:
                    # A Ctrl-C can catch it before it has left our session. Then a stop follows.
                    leash.within(1).wait_for(Future())
        finally:
            if watch and not exited.done():
                _signal(process.pid, signal.SIGINT)
                wait([exited], _SECONDS_TO_REPORT)
            _signal(process.pid, signal.SIGKILL)
            exited.result()
        is_cut = out.seek(0, os.SEEK_END) > keep
        return Ran(exit_code, _ends(out, keep), _ends(err, keep), is_cut, was_interrupted)


def _watched(exited: Future[int], leash: Leash, watch: Watch) -> bool:
    """True if it must be interrupted, and False once it has exited."""
    while not wait([exited], _SECONDS_BETWEEN_LOOKS).done:
        leash.check()
        if leash.seconds_left() <= 0:
            raise OutOfTime
        if watch.must_stop():
            return True
    return False


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _ends(stream: IO[bytes], keep: int) -> str:
    """All of it, or else its start and its end, where a test runner sums up."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if size <= keep:
        return stream.read(size).decode(errors="replace")
    start = stream.read(keep // 4)
    stream.seek(size - (keep - len(start)))
    gap = f"\n[{size - keep:,} bytes left out]\n".encode()
    return (start + gap + stream.read(keep - len(start))).decode(errors="replace")
