"""Making trees and commits in a git folder that has no files checked out."""

import zlib
from base64 import b64decode
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryDirectory

from handrail.runtime.repo.git import GitError, git, line
from handrail.state import Change


def patch_of(change: Change | None) -> bytes:
    return zlib.decompress(b64decode(change.patch)) if change else b""


class Trees:
    """It writes no ref and shares no index, so any number of threads may use it with no lock."""

    def __init__(self, gitdir: Path) -> None:
        self.gitdir = gitdir
        self._made: dict[tuple[str, bytes], str] = {}

    def tree(self, commit: str, change: Change | None) -> str | None:
        """The tree of `commit` with the change applied. None if it no longer applies."""
        if not (patch := patch_of(change)):
            return commit
        # A check, its reviews and often the landing all ask for the same one.
        key = commit, blake2b(patch).digest()
        if key not in self._made and (tree := self._patched(commit, patch)):
            self._made[key] = tree
        return self._made.get(key)

    def commit(self, tree: str, parent: str, message: str, author: str) -> str:
        who = {"NAME": "handrail", "EMAIL": "handrail@localhost"}
        env = {f"GIT_{part}_{key}": who[key] for part in ("AUTHOR", "COMMITTER") for key in who}
        env |= {"GIT_DIR": str(self.gitdir), "GIT_AUTHOR_NAME": f"{author} (handrail)"}
        arguments = ("commit-tree", "--no-gpg-sign", "-p", parent, tree)
        return line(git(self.gitdir, *arguments, stdin=message.encode(), env=env))

    def _patched(self, commit: str, patch: bytes) -> str | None:
        with TemporaryDirectory(dir=self.gitdir) as folder:
            env = {"GIT_DIR": str(self.gitdir), "GIT_INDEX_FILE": str(Path(folder, "index"))}
            git(self.gitdir, "read-tree", commit, env=env)
            try:
                git(self.gitdir, "apply", "--cached", stdin=patch, env=env)
            except GitError:
                return None
            return line(git(self.gitdir, "write-tree", "--missing-ok", env=env))
