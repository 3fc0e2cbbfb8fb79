"""Prepare a clone: copy files into it, and find out which files the setup command reads."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from handrail.errors import InputError
from handrail.models.globs import covers
from handrail.secrets import remember_files
from handrail.workspace.checkout import Checkout
from handrail.workspace.git import ABSENT, FILES, Edit, git, items

_MAX_FILES_SEARCHED_FOR_KEYS = 100


def files_to_copy(checkout: Path, globs: Sequence[str]) -> dict[str, Path]:
    """Return the files to copy, by their paths in a clone, and register the secrets in them."""
    if not globs:
        return {}
    untracked = [os.fsdecode(path) for path in items(git(checkout, "ls-files", "-z", "--others"))]
    files = dict[str, Path]()
    for glob in globs:
        if not (found := [path for path in untracked if covers([glob], path.removesuffix("/"))]):
            raise InputError(
                f"the workspace's copy names {glob!r}, but {checkout} has no such file that is "
                "ignored or untracked. A clone has what is committed already"
            )
        files |= {path: checkout / path for path in found}
        # A large folder holds code or packages, whose `token = ...` is no key.
        if len(found) > _MAX_FILES_SEARCHED_FOR_KEYS:
            found = [path for path in found if Path(path).name.startswith(".env")]
        remember_files(checkout / path for path in found)
    return files


def copy_into(clone: Path, files: Mapping[str, Path]) -> None:
    for path, source in files.items():
        # A task may have committed a file of that name, or a link on the way to it.
        if os.path.lexists(target := clone / path) or not target.resolve().is_relative_to(clone):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if not source.is_symlink():
            (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)
        elif (target.parent / source.readlink()).resolve().is_relative_to(clone):
            target.symlink_to(source.readlink())
        else:  # `.env` is often a link to a file elsewhere, which a relative path would now miss
            target.symlink_to(source.resolve())


# Tools look for these by name, which leaves no trace when the file is missing.
_CONFIG_FILE = re.compile(r"\..*|.*\.(toml|cfg|ini|json|ya?ml|lock|mod|work)|setup\.py|build\.rs")
_MAX_SCRIPT_BYTES = 100_000


@dataclass(frozen=True)
class SetupInputs:
    """What a setup depended on, which tells whether it must run again after some edits."""

    tree: str
    """The tree that the setup ran on."""
    files: frozenset[PurePosixPath] | None
    """The files that the setup read, or None if the file system does not record reads."""
    is_listed: dict[PurePosixPath, bool]
    """For each folder of the tree, whether the setup listed it."""
    words: frozenset[str]
    """The words in the command and in those files. Any may name a file that it looks for."""

    def are_changed_by(self, edits: list[Edit]) -> bool:
        if self.files is None:
            return bool(edits)
        folders = {PurePosixPath(), *(file.parent for file in self.files)}
        for edit in edits:
            path = PurePosixPath(os.fsdecode(edit.path))
            if path in self.files or not {edit.old.mode, edit.new.mode} <= {*FILES, ABSENT}:
                return True
            new_paths = (each for each in (path, *path.parents) if each not in self.is_listed)
            if edit.old.mode != edit.new.mode and (
                any(each.name in self.words for each in new_paths)
                or (path.parent in folders and _CONFIG_FILE.fullmatch(path.name))
                or next(self.is_listed[each] for each in path.parents if each in self.is_listed)
            ):
                return True
        return False


class SetupWatch:
    """Finds what a setup reads, from the access times of files and folders."""

    def __init__(self, checkout: Checkout, command: str) -> None:
        self._root, self._tree, self._command = checkout.path, checkout.tree, command
        tracked = (entry for entry in checkout.files() if entry.mode in FILES)
        self._files = [PurePosixPath(os.fsdecode(entry.path)) for entry in tracked]
        self._folders = {PurePosixPath(), *(each for file in self._files for each in file.parents)}
        for path in [*self._files, *self._folders]:
            _mark_unread(self._root / path)
        # Make the index newer, or `git describe --dirty` would read every file of the same age.
        later = (index := self._root / ".git/index").stat().st_mtime + 2
        os.utime(index, (later, later))
        self._has_access_times = _are_access_times_kept(checkout.gitdir / "info/exclude")

    def inputs(self) -> SetupInputs:
        """Return what the setup read. Call this before anything else reads the clone."""
        read = [file for file in self._files if _was_read(self._root / file)]
        is_listed = {folder: _was_read(self._root / folder) for folder in self._folders}
        texts = [self._command]
        for file in read:
            with suppress(OSError), (self._root / file).open("rb") as opened:
                texts.append(opened.read(_MAX_SCRIPT_BYTES).decode(errors="replace"))
        words = frozenset(word for text in texts for word in re.findall(r"[\w.+-]+", text))
        # A file may be linked to, or found to be empty, with no read.
        for file in self._files:
            is_seen = is_listed[file.parent] or file.name in words
            with suppress(OSError):
                info = (self._root / file).stat()
                if info.st_nlink > 1 or (is_seen and not info.st_size):
                    read.append(file)
        files = frozenset(read) if self._has_access_times else None
        return SetupInputs(self._tree, files, is_listed, words)


def _mark_unread(path: Path) -> None:
    with suppress(FileNotFoundError):  # it is outside a sparse checkout
        os.utime(path, ns=(0, path.stat().st_mtime_ns))


def _was_read(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_atime_ns != 0
    return False


def _are_access_times_kept(file: Path) -> bool:
    """Return False on a disk that is mounted with `noatime` or `nodiratime`."""
    _mark_unread(file)
    _mark_unread(file.parent)
    file.read_bytes()
    list(file.parent.iterdir())
    return _was_read(file) and _was_read(file.parent)
