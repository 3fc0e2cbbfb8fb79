"""What the setup has left in a clone. It stays from turn to turn, and is not an agent's work."""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.entries import edits_in, items
from handrail.runtime.repo.git import GitError

Stamps = dict[bytes, tuple[int, ...]]
"""By path, what changes with a file. A folder has an empty one."""


class SetupOutput:
    """Its two lists are in files too, for whoever tidies up after a kill."""

    def __init__(self, checkout: Checkout, home: Path) -> None:
        self._checkout, self._home = checkout, home
        self.paths = self._read("left-by-setup")
        self.copied = self._read("copied")
        """Those from the user's checkout, which never land and are never kept."""
        self.tops: list[bytes] = []
        """The untracked files and folders that hold all the paths."""
        self.loose: list[bytes] = []
        """Those of them that are files and are not ignored, such as a new lock file."""
        self.stamps = Stamps()
        self.patches: dict[bytes, bytes] = {}
        """By path, its edits to tracked files."""
        self._patched = Stamps()

    def note_copied(self, paths: Iterable[str]) -> None:
        self.copied = self._write("copied", map(os.fsencode, paths))

    def take_stock(self, submodules: list[bytes]) -> None:
        """`submodules` are those that were left for it to fetch."""
        git = self._checkout.git
        left = items(git("ls-files", "-z", "--others", "--directory"))
        # Old bytecode would pass for an edit of the same size that is made in the same second.
        self.tops = [path for path in left if not re.search(rb"(__pycache__/|\.py[co])$", path)]
        self.tops += submodules
        self.stamps, untracked = stamps(self._checkout.path, self.tops), self._checkout.untracked()
        self.loose = [*{*untracked}.intersection(self.tops)]
        self.paths = self._write("left-by-setup", [*self.stamps, *untracked])
        git("update-index", "-q", "--refresh")
        for edit in edits_in(git("diff-files", "-z", "--ignore-submodules=all")):
            named = f":(literal){os.fsdecode(edit.path)}"
            if patch := git("diff-files", "--patch", "--binary", "--", named):
                self.patches[edit.path] = patch

    def new_files(self, within: Sequence[bytes] = ()) -> list[bytes]:
        """Those that are untracked, not ignored, and not the setup's."""
        return [path for path in self._checkout.untracked(within) if path not in self.paths]

    def apply_patches(self, *how: str) -> None:
        """Each gives way where a task has edited the same lines."""
        for patch in self.patches.values():
            with suppress(GitError):
                self._checkout.git("apply", *how, stdin=patch)
        self._patched = stamps(self._checkout.path, self.patches)

    def patches_to_undo(self, writes: Sequence[str]) -> list[bytes]:
        """Not of a file that `writes` names and the turn has written: that lands as it stands."""
        named = stamps(self._checkout.path, {*map(os.fsencode, writes)} & self._patched.keys())
        written = {path for path in named if named[path] != self._patched[path]}
        return [patch for path, patch in self.patches.items() if path not in written]

    def put_back(self, is_thorough: bool) -> bool:
        """Remove what was added to it. False if something else has changed.

        Only if it `is_thorough` does it look inside folders.
        """
        tops = [path for path in self.tops if is_thorough or not path.endswith(b"/")]
        now = stamps(self._checkout.path, tops)
        before = self.stamps if is_thorough else {path: self.stamps.get(path, ()) for path in tops}
        if any(now.get(path) != stamp for path, stamp in before.items()):
            return False
        for path in sorted(now.keys() - before.keys(), reverse=True):
            added = self._checkout.path / os.fsdecode(path)
            if now[path]:
                added.unlink()
            else:
                shutil.rmtree(added)
        return True

    def _read(self, name: str) -> set[bytes]:
        file = self._home / name
        return {*file.read_bytes().split(b"\0")} if file.exists() else set()

    def _write(self, name: str, paths: Iterable[bytes]) -> set[bytes]:
        (self._home / name).write_bytes(b"\0".join(listed := {*paths}))
        return listed


def stamps(root: Path, paths: Iterable[bytes]) -> Stamps:
    """Of these and all that is below them, but for bytecode."""
    found, pending, top = Stamps(), [path.removesuffix(b"/") for path in paths], bytes(root) + b"/"
    while pending:
        with suppress(OSError):
            about = os.lstat(top + (path := pending.pop()))
            if stat.S_ISDIR(about.st_mode):
                found[path] = ()
                names = os.listdir(top + path)  # noqa: PTH208
                pending += [path + b"/" + name for name in names if name != b"__pycache__"]
            else:
                found[path] = about.st_mode, about.st_size, about.st_mtime_ns
    return found
