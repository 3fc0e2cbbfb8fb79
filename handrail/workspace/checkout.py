"""A clone's files: the runtime's index of them, what git ignores, and what the setup has left.

In a large repository the time goes into looking at every file, listing every folder, and writing
the index. So a checkout does the first two side by side, and each of the three once.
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
    items,
    pathspecs,
    side_by_side,
)
from handrail.workspace.settings import for_storing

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
    checkout: Checkout, setup: "SetupOutput", writes: Sequence[str], seen: Container[bytes] = ()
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
