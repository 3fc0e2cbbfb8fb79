"""Calling git, in a way that the user's own configuration cannot change."""

import os
import signal
import subprocess
from pathlib import Path

from handrail.process import environment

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
        env=environment() | (env or {}),
        start_new_session=True,  # a Ctrl-C is for the driver, which lets git finish
    )
    if ran.returncode == -signal.SIGINT:  # a Ctrl-C caught it before it had left our session
        return git(cwd, *arguments, stdin=stdin, env=env)
    if ran.returncode:
        raise GitError(f"git {arguments[0]}: {ran.stderr.decode(errors='replace').strip()}")
    return ran.stdout


def line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")
