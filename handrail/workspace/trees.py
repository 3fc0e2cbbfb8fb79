"""Make trees and commits from the edits of tasks, in a git folder of the run's own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from handrail.models import Change
from handrail.workspace.git import GitError, git, line, patch_of
from handrail.workspace.merging import Drivers, Git, Merge


class Merged(NamedTuple):
    tree: str
    """It has all of the change but the files with a conflict."""
    conflicts: list[str]


class Trees:
    """Makes trees and commits. It writes no ref and shares no index, so threads need no lock."""

    def __init__(self, gitdir: Path, drivers: Drivers | None = None) -> None:
        self.gitdir, self._drivers = gitdir, drivers or Drivers()
        self._git = partial(git, gitdir, env={"GIT_DIR": str(gitdir)})
        self._merged: dict[tuple[str, str, bytes], Merged] = {}
        self._tree_of: dict[str, str] = {}

    def tree(self, commit: str, change: Change | None) -> str | None:
        """Return the tree of `commit` with the change in it, or None if there is a conflict."""
        merged = self.merge(commit, change)
        return None if merged.conflicts else merged.tree

    def merge(self, commit: str, change: Change | None) -> Merged:
        """Merge the change into a commit. With no edits, the result's `tree` is the commit."""
        if not (change and (patch := patch_of(change))):
            return Merged(commit, [])
        # A check, its reviews and often the landing all ask for the same tree.
        key = self.tree_of(commit), change.base, blake2b(patch).digest()
        if key not in self._merged:
            self._merged[key] = merged = self._merge(commit, change, patch)
            self._tree_of[merged.tree] = merged.tree
        return self._merged[key]

    def tree_of(self, name: str) -> str:
        """Return the id of a commit's tree, or of a tree."""
        if name not in self._tree_of:
            self._tree_of[name] = line(self._git("rev-parse", "--verify", f"{name}^{{tree}}"))
        return self._tree_of[name]

    def commit(
        self, tree: str, parent: str, message: str, role: str, user: Mapping[str, str] | None = None
    ) -> str:
        """Make a commit in the name of `user`, which has git's variables, or else of the role."""
        who = {"NAME": "handrail", "EMAIL": "handrail@localhost"}
        env = {f"GIT_{part}_{key}": who[key] for part in ("AUTHOR", "COMMITTER") for key in who}
        env |= {
            "GIT_DIR": str(self.gitdir),
            "GIT_AUTHOR_NAME": f"{role} (handrail)",
            **(user or {}),
        }
        arguments = ("commit-tree", "--no-gpg-sign", "-p", parent, tree)
        commit = line(git(self.gitdir, *arguments, stdin=message.encode(), env=env))
        self._tree_of[commit] = tree
        return commit

    def _merge(self, commit: str, change: Change, patch: bytes) -> Merged:
        if self._has_moved(change.base, commit) and (own := self.tree(change.base, change)):
            with self._own_index() as (folder, on_index):
                return Merged(*Merge(on_index, folder, self._drivers)(change.base, commit, own))
        with self._own_index() as (_, on_index):
            on_index("read-tree", commit)
            try:
                on_index("apply", "--cached", stdin=patch)
            except GitError:
                return Merged(self.tree_of(commit), change.files)
            return Merged(line(on_index("write-tree", "--missing-ok")), [])

    def _has_moved(self, base: str, commit: str) -> bool:
        try:
            return self.tree_of(base) != self.tree_of(commit)
        except GitError:  # a rerun may not have the commits of the recorded run
            return False

    @contextmanager
    def _own_index(self) -> Iterator[tuple[Path, Git]]:
        with TemporaryDirectory(dir=self.gitdir) as folder:
            env = {"GIT_DIR": str(self.gitdir), "GIT_INDEX_FILE": str(Path(folder, "index"))}
            yield Path(folder), partial(git, self.gitdir, env=env)
