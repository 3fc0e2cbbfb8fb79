"""Calling git, in a way that the user's own configuration cannot change."""

import errno
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import wait
from contextvars import Context
from functools import cache
from pathlib import Path
from typing import TypeVar

from handrail.errors import InputError
from handrail.process import environment, marked
from handrail.runtime.disk import FULL, require_space
from handrail.threads import spawn

A = TypeVar("A")
B = TypeVar("B")

_OLDEST = [2, 31]  # the first with `rev-list --disk-usage`
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.quotePath=false",
    "core.splitIndex=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "apply.whitespace=nowarn",
    "submodule.recurse=false",
    "protocol.file.allow=always",
    "protocol.version=2",  # in which a commit can be fetched that no ref names
)


class WorkspaceError(Exception):
    """The repository or a clone is in a state that no agent's attempt can mend."""


class GitError(WorkspaceError):
    pass


def require_git() -> None:
    needed = f"a workspace needs git {'.'.join(map(str, _OLDEST))} or later"
    if (program := shutil.which("git")) is None:
        raise InputError(f"{needed}, and none is on the PATH")
    said = _version(program)
    if [int(number) for number in re.findall(r"\d+", said)] < _OLDEST:
        raise InputError(f"{needed}, and {program} is {said}")


@cache
def _version(program: str) -> str:
    return line(git(Path(program).parent, "version"))


def git(
    cwd: Path,
    *arguments: str | Path,
    stdin: bytes = b"",
    env: dict[str, str] | None = None,
    is_strict: bool = False,
    is_question: bool = False,
) -> bytes:
    """If it `is_strict`, a warning is an error too. If it `is_question`, exit code 1 is none."""
    settings = [part for setting in _SETTINGS for part in ("-c", setting)]
    # In no turn's context: a team that is nested in one must tidy up once that turn is over.
    ran = Context().run(
        subprocess.run,
        ["git", "--no-optional-locks", *settings, "-C", cwd, *arguments],
        input=stdin,
        capture_output=True,
        env=environment() | marked() | {"LC_ALL": "C"} | (env or {}),
        start_new_session=True,  # a Ctrl-C is for the driver, which lets git finish
    )
    # A Ctrl-C caught it before it had left our session, or a shutdown signalled every process.
    if -ran.returncode in (signal.SIGINT, signal.SIGTERM):
        how = {"is_strict": is_strict, "is_question": is_question}
        return git(cwd, *arguments, stdin=stdin, env=env, **how)
    if ran.returncode not in (0, int(is_question)) or (is_strict and ran.stderr):
        said = ran.stderr.decode(errors="replace").strip()
        for code in FULL:
            if os.strerror(code) in said or (code == errno.ENOSPC and "Out of diskspace" in said):
                raise OSError(code, os.strerror(code), str(cwd))
        require_space(cwd)
        command = next(word for word in arguments[::2] if word != "-c")
        raise GitError(f"git {command}: {said}")
    return ran.stdout


def side_by_side(first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Both have ended before it returns or raises."""
    other = spawn(second)
    try:
        return first(), other.result()
    finally:
        wait([other])


def line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")
