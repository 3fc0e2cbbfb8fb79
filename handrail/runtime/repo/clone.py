"""One private clone: putting it at a commit, and reading back what was done to it.

Each has two git folders. The `.git` inside is the agent's to use or to wreck, and is made anew for
every turn. The runtime reads the tree through its own, which lies outside.
"""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from handrail.runtime.repo import changes
from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.entries import LISTED, items, pathspecs
from handrail.runtime.repo.git import GitError, line, side_by_side
from handrail.state import Change
from handrail.state.record import Record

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
"""What tools leave behind. Unless it is tracked, it neither lands nor trips the gate."""


class TurnAtWork(Record):
    """Kept in a file while a clone may hold edits that are nowhere else."""

    lease_id: str
    role: str
    base: str
    tree: str
    """What it started from."""


class Clone:
    def __init__(self, path: Path, template: Path) -> None:
        self.path, self._template = path, template
        self._home = path.parents[1]
        self.gitdir = self._home / "git"
        self._checkout = Checkout(path, self.gitdir)
        self._kept: list[bytes] = []
        self._setup_patch = b""

    @classmethod
    def make(cls, home: Path, template: Path, name: str) -> Self:
        clone = cls(home / "work" / name, template)
        clone.path.mkdir(parents=True)
        shutil.copytree(template, clone.gitdir)
        with (clone.gitdir / "info/exclude").open("a") as excludes:
            excludes.writelines(f"\n{pattern}" for pattern in CACHES)
        (home / "left-by-setup").touch()
        return clone

    @classmethod
    def found_in(cls, root: Path) -> list[Self]:
        return [cls(path, root / "template") for path in root.glob("*/work/*") if path.is_dir()]

    def borrow_from(self, gitdir: Path) -> None:
        with (self.gitdir / "objects/info/alternates").open("a") as alternates:
            alternates.write(f"{gitdir / 'objects'}\n")

    def begin_turn(self, lease_id: str, role: str, base: str) -> None:
        turn = TurnAtWork(lease_id=lease_id, role=role, base=base, tree=self._checkout.tree)
        (draft := self._home / "turn.new").write_text(turn.model_dump_json(), encoding="utf-8")
        draft.replace(self._home / "turn")

    def end_turn(self) -> None:
        (self._home / "turn").unlink(missing_ok=True)

    def unsaved_turn(self) -> TurnAtWork | None:
        note = self._home / "turn"
        return TurnAtWork.model_validate_json(note.read_bytes()) if note.exists() else None

    def snapshot(self) -> str | None:
        """The tree as it is, forbidden edits and all. None if its turn has changed nothing."""
        if not ((turn := self.unsaved_turn()) and self.path.is_dir()):
            return None
        stage = self._checkout.stage
        # A repository within it, a huge file or one that cannot be read must not cost the rest.
        new = [path for path in self._new_files() if not path.endswith(b"/")]
        small = [path for path in new if self._checkout.size_of(path) <= changes.MAX_CHANGE_BYTES]
        with suppress(GitError):
            stage("add", "--update", "--ignore-errors")
        with suppress(GitError):
            if small:
                stage("add", "--ignore-errors", *LISTED, stdin=pathspecs(small))
        self._apply_setup_patch("--cached", "--reverse")
        tree = line(stage("write-tree"))
        started_from = line(self._checkout.git("rev-parse", f"{turn.tree}^{{tree}}"))
        return None if tree == started_from else tree

    def remove_stale_locks(self) -> None:
        for lock in self.gitdir.glob("*.lock"):
            lock.unlink()

    def reset(self, commit: str, tree: str | None = None) -> None:
        """Check out `commit`, or `tree` as edits on top of it. Only what setup made survives."""
        self._checkout.move_to(tree or commit, spared=self._kept)
        for path in self._new_files(within=self._kept) if self._kept else ():
            (self.path / os.fsdecode(path)).unlink()
        self._renew_agents_git(commit)
        self._apply_setup_patch()

    def keep_what_setup_left(self) -> None:
        """Its files stay from turn to turn, and are never taken for an agent's work."""
        left = items(self._checkout.git("ls-files", "-z", "--others", "--directory"))
        # Old bytecode would pass for an edit of the same size that is made in the same second.
        self._kept = [path for path in left if not re.search(rb"(__pycache__/|\.py[co])$", path)]
        (self._home / "left-by-setup").write_bytes(b"\0".join(self._new_files()))
        self._setup_patch = self._checkout.git("diff-files", "--patch", "--binary")

    def change(self, base: str, is_forbidden: Callable[[str], bool]) -> Change:
        """What differs from `base` now, whether or not the agent committed it."""
        touched, new = side_by_side(self._checkout.touched, self._new_files)
        reading = changes.Reading(self._checkout, base)
        reading.take_in(touched, new, self._setup_patch)
        # Cleaning spares setup's folders, so it is left to the index to take these away again.
        kept = tuple(self._kept)
        if inside := [path for path in new if path.startswith(kept)]:
            self._checkout.stage("add", *LISTED, stdin=pathspecs(inside))
        return reading.change(is_forbidden)

    def _new_files(self, within: Sequence[bytes] = ()) -> list[bytes]:
        left_by_setup = set((self._home / "left-by-setup").read_bytes().split(b"\0"))
        return [path for path in self._checkout.untracked(within) if path not in left_by_setup]

    def _renew_agents_git(self, commit: str) -> None:
        theirs = self.path / ".git"
        if theirs.is_symlink() or theirs.is_file():
            theirs.unlink()
        shutil.rmtree(theirs, ignore_errors=True)
        shutil.copytree(self._template, theirs)
        config = theirs / "config"
        config.write_text(config.read_text().replace("bare = true", "bare = false"))
        (theirs / "HEAD").write_text(f"{commit}\n")
        (theirs / "objects/info/alternates").write_text(f"{self.gitdir / 'objects'}\n")
        for name in ("index", "info/exclude"):
            shutil.copy2(self.gitdir / name, theirs / name)

    def _apply_setup_patch(self, *how: str) -> None:
        """Setup's edits to tracked files. They give way where a task has edited the same lines."""
        if self._setup_patch:
            with suppress(GitError):
                self._checkout.git("apply", *how, stdin=self._setup_patch)
