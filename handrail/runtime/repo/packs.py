"""Commits as bytes, for the way between a driver and its workers."""

from collections.abc import Sequence
from pathlib import Path

from handrail.runtime.repo.git import git

MAX_PACK_BYTES = 100_000_000
_LOOSE_BYTES = 1_000_000  # a pack for each landing would slow every later command


def pack(repo: Path, commit: str, lacking: Sequence[str]) -> bytes:
    """The commit, its history and their tags, `lacking` what these commits have."""
    wanted = "".join(f"{name}\n" for name in [commit, *(f"^{each}" for each in lacking)])
    how = ("--quiet", "--revs", "--stdout", "--include-tag", "--delta-base-offset")
    return git(repo, "pack-objects", *how, stdin=wanted.encode(), env=_naming(repo))


def unpack(repo: Path, content: bytes) -> None:
    how = ("unpack-objects", "-q") if len(content) < _LOOSE_BYTES else ("index-pack", "--stdin")
    git(repo, *how, stdin=content, env=_naming(repo))


def _naming(repo: Path) -> dict[str, str]:
    """With `safe.bareRepository`, git will not take a bare one for granted."""
    return {} if (repo / ".git").exists() else {"GIT_DIR": str(repo)}
