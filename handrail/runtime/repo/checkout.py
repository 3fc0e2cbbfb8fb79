"""A clone's files, and the runtime's index of them, which lies outside the clone.

In a large repository the time goes into looking at every file, listing every folder, and writing
the index. So a checkout does the first two side by side, and each of the three once.
"""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from handrail.runtime.repo.entries import (
    ABSENT,
    LISTED,
    Edit,
    TreeEntry,
    edits_in,
    items,
    pathspecs,
)
from handrail.runtime.repo.git import GitError, git, side_by_side
from handrail.runtime.repo.settings import for_storing

MAX_NAMED_PATHS = 100
"""Git tries each path that it is given on every file. Past this many, it is quicker given none."""


class Sparse(NamedTuple):
    patterns: bytes
    start: str
    """What differs from this commit is checked out too, wherever it is."""


class Checkout:
    def __init__(self, path: Path, gitdir: Path, sparse: Sparse | None = None) -> None:
        self.path, self.gitdir, self._sparse = path, gitdir, sparse
        self.tree = ""
        """What was last checked out."""
        self.written_at = 0
        """No file that was checked out has a later `st_ctime_ns`."""
        self.hidden: set[str] = set()
        """The files of the tree that a sparse checkout leaves out."""
        self._is_index_of_tree = False

    def move_to(self, tree: str, spared: Sequence[bytes]) -> None:
        """Leave exactly the files of `tree`, and the untracked paths that are `spared`."""
        is_mended = False
        if self._sparse:
            changed = (_pattern(edit.path) for edit in self.between(self._sparse.start, tree))
            patterns = [self._sparse.patterns, *map(os.fsencode, changed), b""]
            (self.gitdir / "info/sparse-checkout").write_bytes(b"\n".join(patterns))
        elif self._is_index_of_tree:
            with suppress(GitError):
                is_mended = self._mend(tree, spared)
        if not is_mended:
            is_new = not self.tree
            self.git("read-tree", "--reset", "-u", tree)
            if not is_new:
                self._clean(spared)
        if self._sparse:
            listed = items(self.git("ls-files", "-z", "-t"))
            self.hidden = {os.fsdecode(item[2:]) for item in listed if item.startswith(b"S")}
        self.tree, self._is_index_of_tree = tree, True
        self.written_at = (self.gitdir / "index").stat().st_mtime_ns

    def touched(self, *, is_strict: bool = False) -> list[Edit]:
        """The tracked files that may differ from the index. Their new blobs are not yet known."""
        arguments = ("diff-files", "-z", "--no-renames", "--ignore-submodules=dirty")
        return edits_in(git(self.path, *arguments, env=self._env, is_strict=is_strict))

    def untracked(
        self, within: Sequence[bytes] = (), but: Sequence[str] | None = None
    ) -> list[bytes]:
        """`but` those that are ignored, or that these patterns match. It may look further."""
        named = [f":(literal){os.fsdecode(path)}" for path in within]
        named = named if len(named) <= MAX_NAMED_PATHS else []
        excluded = ["--exclude-standard"] if but is None else [f"--exclude={each}" for each in but]
        return items(self.git("ls-files", "-z", "--others", *excluded, "--", *named))

    def ignored(self, paths: Sequence[bytes]) -> list[bytes]:
        return ignored(self.path, paths, self._env)

    def files(self, *within: str) -> list[TreeEntry]:
        """Those that were checked out."""
        staged = items(self.git("ls-files", "-z", "--stage", "--", *within))
        listed = (item.split(b"\t", 1) for item in staged)
        return [TreeEntry(about.split()[0], about.split()[1], path) for about, path in listed]

    def between(self, old: str, new: str) -> list[Edit]:
        if old == new:
            return []
        # It would read the index, and has no use for it.
        arguments = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new)
        return edits_in(self.bare_git(*arguments, index=self.gitdir / "no-index"))

    def stage(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """A git command that puts something in the index other than what was checked out."""
        self._is_index_of_tree = False
        return self.git(*arguments, stdin=stdin)

    def add(self, paths: Sequence[bytes], *how: str) -> None:
        if paths:
            adding = (*for_storing(self.gitdir), "add", "--force", *how, *LISTED)
            self.stage(*adding, stdin=pathspecs(paths))

    def git(self, *arguments: str, stdin: bytes = b"", index: Path | None = None) -> bytes:
        env = self._env | ({"GIT_INDEX_FILE": str(index)} if index else {})
        return git(self.path, *arguments, stdin=stdin, env=env)

    def bare_git(self, *arguments: str, index: Path, stdin: bytes = b"") -> bytes:
        """With no work tree, and so with none of its `.gitattributes`."""
        env = {"GIT_DIR": str(self.gitdir), "GIT_INDEX_FILE": str(index)}
        return git(self.gitdir, *arguments, stdin=stdin, env=env)

    def size_of(self, path: bytes) -> int:
        with suppress(OSError):
            return (self.path / os.fsdecode(path)).lstat().st_size
        return 0

    def _mend(self, tree: str, spared: Sequence[bytes]) -> bool:
        """Write only the files that are not right. False if it takes a whole checkout."""
        # `diff-files` only warns of a file that it cannot look at.
        touched, moved = side_by_side(
            lambda: self.touched(is_strict=True), lambda: self._clean_and_compare(tree, spared)
        )
        wrong = {edit.path for edit in [*touched, *moved]}
        if len(wrong) > MAX_NAMED_PATHS or not all(map(self._can_be_restored, wrong)):
            return False
        # Where two names are one file, `restore` may write the new name and then remove the old.
        if len({normalize("NFC", os.fsdecode(path)).casefold() for path in wrong}) < len(wrong):
            return False
        if wrong:
            both = (f"--source={tree}", "--staged", "--worktree")
            self.git("restore", *both, *LISTED, stdin=pathspecs(wrong))
        if any(edit.new.mode == ABSENT for edit in moved):  # its folder may be untracked now
            self._clean(spared)
        return True

    def _clean_and_compare(self, tree: str, spared: Sequence[bytes]) -> list[Edit]:
        self._clean(spared)
        return self.between(self.tree, tree)

    def _can_be_restored(self, path: bytes) -> bool:
        """`restore` takes attributes from the files it finds, and is not meant for folders."""
        file = self.path / os.fsdecode(path)
        if file.name == ".gitattributes":
            return False
        try:
            return not stat.S_ISDIR(file.lstat().st_mode)
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def _clean(self, spared: Sequence[bytes]) -> None:
        self.git("clean", "-ffdxq", *(f"--exclude={_pattern(path)}" for path in spared))

    @property
    def _env(self) -> dict[str, str]:
        return {"GIT_DIR": str(self.gitdir), "GIT_WORK_TREE": str(self.path)}


def ignored(folder: Path, paths: Sequence[bytes], env: dict[str, str] | None = None) -> list[bytes]:
    """Those of the paths that a pattern ignores, be they tracked or not."""
    if not paths:
        return []
    listed = b"".join(b"./%s\0" % path for path in paths)  # or a colon would begin a pathspec
    arguments = ("check-ignore", "--no-index", "-z", "--stdin")
    found = git(folder, *arguments, stdin=listed, env=env, is_question=True)
    return [path.removeprefix(b"./") for path in items(found)]


def _pattern(path: bytes) -> str:
    return "/" + re.sub(r"([\\*?\[ ])", r"\\\1", os.fsdecode(path))
