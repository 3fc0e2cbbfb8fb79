"""Call git with fixed settings, and work with its listings and packs."""

import errno
import os
import re
import shutil
import signal
import subprocess
import zlib
from base64 import b64decode
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextvars import Context
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from handrail.errors import InputError
from handrail.models import Change
from handrail.process import environment, marked
from handrail.threads import spawn
from handrail.workspace.shell import FULL, require_space

A = TypeVar("A")
B = TypeVar("B")

COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")
"""The hooks that decide about a commit. Those that follow one may push or announce it."""

_OTHER_HOOKS = ("post-commit", "post-checkout", "post-index-change", "reference-transaction")
_OLDEST_VERSION = [2, 31]  # the first with `rev-list --disk-usage`
_SETTINGS = (
    "core.hooksPath=/dev/null",
    # A hook that is defined in the config does not depend on that path.
    *(f"hook.{event}.enabled=false" for event in (*COMMIT_HOOKS, *_OTHER_HOOKS)),
    "core.fsmonitor=",  # up to 2.35, git would run `false` as a program
    "core.quotePath=false",
    "core.splitIndex=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "apply.whitespace=nowarn",
    "apply.ignoreWhitespace=no",
    "i18n.commitEncoding=UTF-8",
    "submodule.recurse=false",
    "protocol.file.allow=always",
    "protocol.version=2",  # it can fetch a commit that no ref names
)
_VARIABLES = {
    "LC_ALL": "C",
    # Git hands its own `--literal-pathspecs` and the like on to a hook, which may start a run.
    **{f"GIT_{kind}_PATHSPECS": "0" for kind in ("LITERAL", "GLOB", "NOGLOB", "ICASE")},
}


class WorkspaceError(Exception):
    """Raised when the repository or a clone is in a state that no agent can repair."""


class GitError(WorkspaceError):
    """Raised when a git command fails."""


def require_git() -> None:
    needed = f"a workspace needs git {'.'.join(map(str, _OLDEST_VERSION))} or later"
    if (program := shutil.which("git")) is None:
        raise InputError(f"{needed}, and none is on the PATH")
    if not is_at_least(_OLDEST_VERSION):
        raise InputError(f"{needed}, and {program} is {_version(program)}")


def is_at_least(version: list[int]) -> bool:
    """Return whether the git on the `PATH` has this version or a later one."""
    found = _version(shutil.which("git") or "git")
    return [int(number) for number in re.findall(r"\d+", found)] >= version


@cache
def _version(program: str) -> str:
    return line(git(Path(program).parent, "version"))


def git(
    cwd: Path,
    *arguments: str | Path,
    stdin: bytes = b"",
    env: dict[str, str] | None = None,
    is_strict: bool = False,
    max_exit_code: int = 0,
    settings: Sequence[str] = _SETTINGS,
) -> bytes:
    """Run git and return its output. Raise `GitError` if it fails, or `OSError` for a full disk.

    With `is_strict`, a warning is an error too. No exit code up to `max_exit_code` is one.
    The `settings` override the user's, so pass none to a command that asks about those.
    """
    options = [part for setting in settings for part in ("-c", setting)]
    while True:
        # Use an empty context: a nested team must still clean up after the outer turn has ended.
        ran = Context().run(
            subprocess.run,
            ["git", "--no-optional-locks", *options, "-C", cwd, *arguments],
            input=stdin,
            capture_output=True,
            env=environment() | marked() | _VARIABLES | (env or {}),
            start_new_session=True,  # a Ctrl-C is for the driver, which lets git finish
        )
        # Try again if a Ctrl-C came before git had its own session, or a shutdown signalled it.
        if -ran.returncode not in (signal.SIGINT, signal.SIGTERM):
            break
    if not 0 <= ran.returncode <= max_exit_code or (is_strict and ran.stderr):
        error = ran.stderr.decode(errors="replace").strip()
        for code in FULL:
            if os.strerror(code) in error or (code == errno.ENOSPC and "Out of diskspace" in error):
                raise OSError(code, os.strerror(code), str(cwd))
        require_space(cwd)
        command = next(word for word in arguments[::2] if word != "-c")
        raise GitError(f"git {command}: {error}")
    return ran.stdout


def in_parallel(first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Call two functions in parallel. Both have ended when this returns or raises."""
    other = spawn(second)
    try:
        return first(), other.result()
    finally:
        wait([other])


def line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")


FILES, SYMLINK, SUBMODULE = (b"100644", b"100755"), b"120000", b"160000"
ABSENT = b"000000"

LISTED = ("--pathspec-from-file=-", "--pathspec-file-nul")


class TreeEntry(NamedTuple):
    mode: bytes
    blob: bytes
    path: bytes


class Edit(NamedTuple):
    old: TreeEntry
    new: TreeEntry

    @property
    def path(self) -> bytes:
        return self.new.path


def items(listing: bytes) -> list[bytes]:
    """Split the output of a git command that was given `-z`."""
    return listing.split(b"\0")[:-1]


def pathspecs(paths: Iterable[bytes]) -> bytes:
    """Return the paths as standard input for a command that has the `LISTED` options."""
    return b"".join(b":(literal)%s\0" % path for path in paths)


def edits_in(raw_diff: bytes) -> list[Edit]:
    fields, edits = items(raw_diff), []
    for header, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_blob, new_blob, _ = header.removeprefix(b":").split()
        edits.append(Edit(TreeEntry(old_mode, old_blob, path), TreeEntry(new_mode, new_blob, path)))
    return edits


def index_info(entries: Iterable[TreeEntry]) -> bytes:
    """Return the input for `update-index --index-info`, which removes `ABSENT` entries."""
    return b"".join(b"%s %s\t%s\0" % entry for entry in entries)


def patch_of(change: Change | None) -> bytes:
    return zlib.decompress(b64decode(change.patch)) if change else b""


MAX_PACK_BYTES = 100_000_000
_LOOSE_BYTES = 1_000_000  # a pack for each landing would slow every later command


def pack(repo: Path, commit: str, lacking: Sequence[str]) -> bytes:
    """Pack the commit with its history and tags, without the objects of the `lacking` commits."""
    wanted = "".join(f"{name}\n" for name in [commit, *(f"^{each}" for each in lacking)])
    how = ("--quiet", "--revs", "--stdout", "--include-tag", "--delta-base-offset")
    return git(repo, "pack-objects", *how, stdin=wanted.encode(), env=_git_dir_env(repo))


def unpack(repo: Path, content: bytes) -> None:
    how = ("unpack-objects", "-q") if len(content) < _LOOSE_BYTES else ("index-pack", "--stdin")
    git(repo, *how, stdin=content, env=_git_dir_env(repo))


def _git_dir_env(repo: Path) -> dict[str, str]:
    """Return an environment that names a bare repository, as `safe.bareRepository` requires."""
    return {} if (repo / ".git").exists() else {"GIT_DIR": str(repo)}
