"""Track a clone's files: the runtime's index, the files that git ignores, and the setup's output.

In a large repository most time goes into checking every file, listing every folder and writing the
index. So a checkout does the first two in parallel, and each of the three only once.
"""

import os
import re
import shutil
import stat
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from handrail.models.globs import covers
from handrail.workspace.git import (
    ABSENT,
    LISTED,
    Edit,
    GitError,
    TreeEntry,
    edits_in,
    git,
    in_parallel,
    items,
    pathspecs,
)
from handrail.workspace.settings import for_storing

MAX_NAMED_PATHS = 100
"""Git tries every path argument on every file. Above this many paths, it is quicker with none."""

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
"""Files that tools leave behind. They are no part of a change, unless tracked or in `writes`."""


class Sparse(NamedTuple):
    """The patterns of a sparse checkout."""

    patterns: bytes
    start: str
    """Files that differ from this commit are checked out too, even outside the patterns."""


class Checkout:
    """A clone's work tree, seen through the runtime's own git folder."""

    def __init__(self, path: Path, gitdir: Path, sparse: Sparse | None = None) -> None:
        self.path, self.gitdir, self._sparse = path, gitdir, sparse
        self._env = {"GIT_DIR": str(gitdir), "GIT_WORK_TREE": str(path)}
        self.tree = ""
        """The tree or commit that was last checked out."""
        self.written_at = 0
        """No file that was checked out has a later `st_ctime_ns`."""
        self.hidden: set[str] = set()
        """The files of the tree that a sparse checkout leaves out."""
        self._is_index_of_tree = False

    def move_to(self, tree: str, spared: Sequence[bytes]) -> None:
        """Check out `tree`, and remove every untracked path that is not `spared`."""
        is_updated = False
        if self._sparse:
            changed = (_pattern(edit.path) for edit in self.between(self._sparse.start, tree))
            patterns = [self._sparse.patterns, *map(os.fsencode, changed), b""]
            (self.gitdir / "info/sparse-checkout").write_bytes(b"\n".join(patterns))
        elif self._is_index_of_tree:
            with suppress(GitError):
                is_updated = self._update_in_place(tree, spared)
        if not is_updated:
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
        """Return the tracked files that may differ from the index, without their new blob ids."""
        arguments = ("diff-files", "-z", "--no-renames", "--ignore-submodules=dirty")
        return edits_in(git(self.path, *arguments, env=self._env, is_strict=is_strict))

    def untracked(
        self, within: Sequence[bytes] = (), but: Sequence[str] | None = None
    ) -> list[bytes]:
        """List untracked files, except those that the patterns in `but` match, or else git ignores.

        `within` only saves time: the result may also have files outside those paths.
        """
        named = [f":(literal){os.fsdecode(path)}" for path in within]
        named = named if len(named) <= MAX_NAMED_PATHS else []
        excluded = ["--exclude-standard"] if but is None else [f"--exclude={each}" for each in but]
        return items(self.git("ls-files", "-z", "--others", *excluded, "--", *named))

    def ignored(self, paths: Sequence[bytes]) -> list[bytes]:
        return ignored(self.path, paths, self._env)

    def files(self, *within: str) -> list[TreeEntry]:
        """Return the entries of the index, or only those that match the pathspecs."""
        staged = items(self.git("ls-files", "-z", "--stage", "--", *within))
        listed = (item.split(b"\t", 1) for item in staged)
        return [TreeEntry(info.split()[0], info.split()[1], path) for info, path in listed]

    def between(self, old: str, new: str) -> list[Edit]:
        if old == new:
            return []
        # Name an index that does not exist, or git would waste time reading the real one.
        arguments = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new)
        return edits_in(self.bare_git(*arguments, index=self.gitdir / "no-index"))

    def stage(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run a git command that makes the index differ from the tree that was checked out."""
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
        """Run git with no work tree, and so with none of its `.gitattributes`."""
        env = {"GIT_DIR": str(self.gitdir), "GIT_INDEX_FILE": str(index)}
        return git(self.gitdir, *arguments, stdin=stdin, env=env)

    def size_of(self, path: bytes) -> int:
        with suppress(OSError):
            return (self.path / os.fsdecode(path)).lstat().st_size
        return 0

    def _update_in_place(self, tree: str, spared: Sequence[bytes]) -> bool:
        """Rewrite only the files that differ. Return False if a full checkout is needed."""
        # `diff-files` only warns about a file that it cannot read.
        touched, moved = in_parallel(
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
        """Return False for a folder or a `.gitattributes`, which `git restore` handles wrongly."""
        file = self.path / os.fsdecode(path)
        if file.name == ".gitattributes":
            return False
        try:
            return not stat.S_ISDIR(file.lstat().st_mode)
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def _clean(self, spared: Sequence[bytes]) -> None:
        self.git("clean", "-ffdxq", *(f"--exclude={_pattern(path)}" for path in spared))


def ignored(folder: Path, paths: Sequence[bytes], env: dict[str, str] | None = None) -> list[bytes]:
    """Return the paths that an ignore pattern matches, whether they are tracked or not."""
    if not paths:
        return []
    listed = b"".join(b"./%s\0" % path for path in paths)  # a leading colon would be pathspec magic
    arguments = ("check-ignore", "--no-index", "-z", "--stdin")
    found = git(folder, *arguments, stdin=listed, env=env, max_exit_code=1)
    return [path.removeprefix(b"./") for path in items(found)]


def _pattern(path: bytes) -> str:
    return "/" + re.sub(r"([\\*?\[ ])", r"\\\1", os.fsdecode(path))


class _Named(NamedTuple):
    """A place that a glob in `writes` points to."""

    glob: str
    name: bytes
    """If git ignores this path, the glob is meant to match ignored files."""
    place: bytes
    """The file that the glob names, or the folder that holds its files."""


def named_files(
    checkout: Checkout, setup: "SetupOutput", writes: Sequence[str], seen: Container[bytes] = ()
) -> list[bytes]:
    """Return the changed files that `writes` names, of those that git ignores or the setup made."""
    named = [each for glob in writes for each in _named(checkout.path, glob)]
    names = {each.name for each in named if each.name not in seen}
    hidden = {*checkout.ignored([*names]), *(names & setup.paths)}
    named = [each for each in named if each.name in hidden]
    found = {path for path in setup.loose if covers(writes, os.fsdecode(path))}
    if files := {each.place for each in named if not each.place.endswith(b"/")}:
        found |= files.intersection(checkout.untracked([*files], but=()))
    if folders := [each.place for each in named if each.place.endswith(b"/")]:
        globs = [each.glob for each in named]
        inside = checkout.untracked(folders, but=CACHES)
        found |= {path for path in inside if covers(globs, os.fsdecode(path))}
    now = stamps(checkout.path, found - setup.copied)
    return [path for path in now if now[path] and now[path] != setup.stamps.get(path)]


def _named(root: Path, glob: str) -> Iterator[_Named]:
    """Read the glob as a plain path (`app/[id].js`), a folder (`dist/**`) and a name (`*.js`)."""
    path = os.path.normpath(glob)
    folder = re.sub(r"(^|/)[^/]*[*?\[].*", "", path) or "."
    for start in {path, folder}:
        file = root / start
        if os.path.lexists(file) and os.path.realpath(file.parent) == str(file.parent):
            place = os.fsencode(start) + b"/" * (file.is_dir() and not file.is_symlink())
            if start != ".":
                yield _Named(glob, place, place)
            if start != path and place.endswith(b"/") and not path.endswith("*"):
                yield _Named(glob, os.fsencode(path), place)


Stamps = dict[bytes, tuple[int, ...]]
"""The mode, size and modification time of each path. A folder has an empty tuple."""


class SetupOutput:
    """What the setup left in a clone. `paths` and `copied` are on disk too, to survive a kill."""

    def __init__(self, checkout: Checkout, home: Path) -> None:
        self._checkout, self._home = checkout, home
        self.paths = self._read("left-by-setup")
        self.copied = self._read("copied")
        """The files copied from the user's checkout. They never land and are never saved."""
        self.tops: list[bytes] = []
        """The topmost untracked files and folders, which hold all of `paths`."""
        self.loose: list[bytes] = []
        """The `tops` that are files and are not ignored, such as a new lock file."""
        self.stamps = Stamps()
        self.patches: dict[bytes, bytes] = {}
        """The setup's edits to tracked files, by path."""
        self._patched = Stamps()

    def note_copied(self, paths: Iterable[str]) -> None:
        self.copied = self._write("copied", map(os.fsencode, paths))

    def record(self, submodules: list[bytes]) -> None:
        """Record what the setup left. `submodules` are the folders that it was left to fetch."""
        git = self._checkout.git
        left = items(git("ls-files", "-z", "--others", "--directory"))
        # Keep no bytecode: Python would use it after an edit of equal size in the same second.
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
        """Return the untracked files that are not ignored and do not come from the setup."""
        return [path for path in self._checkout.untracked(within) if path not in self.paths]

    def apply_patches(self, *how: str) -> None:
        """Apply the setup's edits, except where a task has edited the same lines."""
        for patch in self.patches.values():
            with suppress(GitError):
                self._checkout.git("apply", *how, stdin=patch)
        self._patched = stamps(self._checkout.path, self.patches)

    def patches_to_undo(self, writes: Sequence[str]) -> list[bytes]:
        """Return the setup's edits, except to files that `writes` names and the turn wrote."""
        named = stamps(self._checkout.path, {*map(os.fsencode, writes)} & self._patched.keys())
        written = {path for path in named if named[path] != self._patched[path]}
        return [patch for path, patch in self.patches.items() if path not in written]

    def restore(self, is_thorough: bool) -> bool:
        """Undo additions, also in folders if `is_thorough`. Return False after other changes."""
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
    """Return the stamps of these paths and of everything below them, except `__pycache__`."""
    found, pending, top = Stamps(), [path.removesuffix(b"/") for path in paths], bytes(root) + b"/"
    while pending:
        with suppress(OSError):
            info = os.lstat(top + (path := pending.pop()))
            if stat.S_ISDIR(info.st_mode):
                found[path] = ()
                names = os.listdir(top + path)  # noqa: PTH208
                pending += [path + b"/" + name for name in names if name != b"__pycache__"]
            else:
                found[path] = info.st_mode, info.st_size, info.st_mtime_ns
    return found
