"""Files that git would pass over: what tools leave behind, and those that are work all the same."""

import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.setup_output import SetupOutput, stamps
from handrail.state.scopes import covers

CACHES = (
    "__pycache__/",
    "*.py[co]",
    "*.egg-info/",
    ".coverage",
    ".coverage.*",
    ".hypothesis/",
    ".ipynb_checkpoints/",
    ".mypy_cache/",
    ".nox/",
    ".pytest_cache/",
    ".ruff_cache/",
    ".tox/",
    ".venv/",
    ".eslintcache",
    "node_modules/",
    ".DS_Store",
)
"""What tools leave behind. Unless it is tracked or named, it neither lands nor trips the gate."""


class _Named(NamedTuple):
    glob: str
    name: bytes
    """If git ignores this, the glob is meant for ignored files."""
    place: bytes
    """The file, or the folder that its files are in."""


def named_files(
    checkout: Checkout, setup: SetupOutput, writes: Sequence[str], seen: Container[bytes] = ()
) -> list[bytes]:
    """The turn's files that are ignored or were the setup's, but that `writes` asks for."""
    named = [each for glob in writes for each in _named(checkout.path, glob)]
    names = {each.name for each in named if each.name not in seen}
    hidden = {*checkout.ignored([*names]), *(names & setup.paths)}
    named = [each for each in named if each.name in hidden]
    found = {path for path in setup.loose if covers(writes, os.fsdecode(path))}
    if files := {each.place for each in named if not each.place.endswith(b"/")}:
        found |= files.intersection(checkout.untracked([*files], but=()))
    if folders := [each.place for each in named if each.place.endswith(b"/")]:
        globs = [each.glob for each in named]
        found |= {
            p for p in checkout.untracked(folders, but=CACHES) if covers(globs, os.fsdecode(p))
        }
    now = stamps(checkout.path, found - setup.copied)
    return [path for path in now if now[path] and now[path] != setup.stamps.get(path)]


def _named(root: Path, glob: str) -> Iterator[_Named]:
    """The glob as a path, as `app/[id].js` is; its folder, as of `dist/**`; and as `*.min.js`."""
    path = os.path.normpath(glob)
    folder = re.sub(r"(^|/)[^/]*[*?\[].*", "", path) or "."
    for start in {path, folder}:
        if os.path.lexists(file := root / start) and os.path.realpath(file.parent) == str(
            file.parent
        ):
            place = os.fsencode(start) + b"/" * (file.is_dir() and not file.is_symlink())
            if start != ".":
                yield _Named(glob, place, place)
            if start != path and place.endswith(b"/") and not path.endswith("*"):
                yield _Named(glob, os.fsencode(path), place)
