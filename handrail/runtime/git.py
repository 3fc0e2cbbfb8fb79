"""Calling git, in a way that the user's own configuration cannot change."""

import errno
import os
import signal
import subprocess
from pathlib import Path

from handrail.process import environment, marked
from handrail.runtime.disk import FULL, require_space

MADE = "refs/made"
"""Where a clone leaves its latest commit, for the repository to fetch."""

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
)


class WorkspaceError(Exception):
    """The repository or a clone is in a state that no agent's attempt can mend."""


class GitError(WorkspaceError):
    pass


def git(
    cwd: Path, *arguments: str | Path, stdin: bytes = b"", env: dict[str, str] | None = None
) -> bytes:
    settings = [part for setting in _SETTINGS for part in ("-c", setting)]
    ran = subprocess.run(
        ["git", "--no-optional-locks", *settings, "-C", cwd, *arguments],
        input=stdin,
        capture_output=True,
        env=environment() | marked() | {"LC_ALL": "C"} | (env or {}),
        start_new_session=True,  # a Ctrl-C is for the driver, which lets git finish
    )
    # A Ctrl-C caught it before it had left our session, or a shutdown signalled every process.
    if -ran.returncode in (signal.SIGINT, signal.SIGTERM):
        return git(cwd, *arguments, stdin=stdin, env=env)
    if ran.returncode:
        said = ran.stderr.decode(errors="replace").strip()
        for code in FULL:
            if os.strerror(code) in said or (code == errno.ENOSPC and "Out of diskspace" in said):
                raise OSError(code, os.strerror(code), str(cwd))
        require_space(cwd)
        raise GitError(f"git {arguments[0]}: {said}")
    return ran.stdout


def line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")
