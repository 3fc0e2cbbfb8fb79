"""Support for Git LFS, where a commit holds pointers and a separate store holds the content."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from handrail.store.files import PRIVATE_FILE, write_atomically
from handrail.workspace.git import git

FILTER = {
    "filter.lfs.clean": "git-lfs clean -- %f",
    "filter.lfs.smudge": "git-lfs smudge -- %f",
    "filter.lfs.process": "git-lfs filter-process",
    "filter.lfs.required": "true",
    "lfs.skipdownloaderrors": "true",  # unfetched files stay pointers, as in the checkout
}
_ADDED_POINTER = re.compile(rb"^\+oid sha256:([0-9a-f]{64})$", re.MULTILINE)


@dataclass(frozen=True)
class LfsStore:
    """The folder in which Git LFS keeps content, by object id."""

    folder: Path

    def file(self, oid: str) -> Path:
        return self.folder / "objects" / oid[:2] / oid[2:4] / oid

    def held(self, oids: Iterable[str]) -> list[str]:
        """Return the ids whose content is in the store."""
        return [oid for oid in dict.fromkeys(oids) if self.file(oid).is_file()]

    def add(self, content: bytes) -> None:
        if not (file := self.file(sha256(content).hexdigest())).is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content, PRIVATE_FILE)


def pointed_to(repo: Path, commit: str) -> list[str]:
    """Return the object ids of all the LFS files in the commit."""
    listed = git(repo, "lfs", "ls-files", "--long", commit).splitlines()
    return [entry.partition(b" ")[0].decode() for entry in listed]


def added_in(patch: bytes) -> list[str]:
    """Return the object ids of the pointers that the patch adds."""
    return [oid.decode() for oid in _ADDED_POINTER.findall(patch)]
