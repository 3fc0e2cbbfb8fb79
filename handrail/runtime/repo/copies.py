"""Files of the checkout that are in no commit, but that each clone needs, such as `.env`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from handrail.errors import InputError
from handrail.keys import remember_files
from handrail.runtime.repo.entries import items
from handrail.runtime.repo.git import git
from handrail.state.scopes import covers

_MOST_READ_FOR_KEYS = 100


def files_to_copy(checkout: Path, globs: Sequence[str]) -> dict[str, Path]:
    """By their paths in a clone. The keys that they hold are hidden from now on."""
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
        if len(found) > _MOST_READ_FOR_KEYS:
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
