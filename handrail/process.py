"""Running a command so that nothing in its process group outlives it."""

import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from handrail.threads import Leash, OutOfTime, spawn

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
) -> Ran:
    """Run to the end or to the leash's, and keep at most `keep` bytes of each stream."""
    leash.check()
    # Files, not pipes: a child that is left holding a pipe open would block the read.
    with TemporaryFile() as given, TemporaryFile() as out, TemporaryFile() as err:
        given.write(stdin.encode())
        given.seek(0)
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment() | {"PWD": str(cwd)},
            stdin=given,
            stdout=out,
            stderr=out if merged else err,
            start_new_session=True,
        )
        exited = spawn(process.wait)
        exit_code = None
        try:
            with suppress(OutOfTime):
                exit_code = leash.wait_for(exited)
                if exit_code == -signal.SIGINT:
                    # A Ctrl-C can catch it before it has left our session. Then a stop follows.
                    leash.within(1).wait_for(Future())
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            exited.result()
        return Ran(exit_code, _ends(out, keep), _ends(err, keep), out.seek(0, os.SEEK_END) > keep)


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
