"""Git LFS. A commit holds only pointers, and the content is in a store beside the repository."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Self

from handrail.workspace.git import git, line
from handrail.workspace.settings import Config, filter_names

FILTER = {
    "filter.lfs.clean": "git-lfs clean -- %f",
    "filter.lfs.smudge": "git-lfs smudge -- %f",
    "filter.lfs.process": "git-lfs filter-process",
    "filter.lfs.required": "true",
    "lfs.skipdownloaderrors": "true",  # what the user never fetched is a pointer for them too
}
_ADDED_POINTER = re.compile(rb"^\+oid sha256:([0-9a-f]{64})$", re.MULTILINE)


@dataclass(frozen=True)
class LfsStore:
    folder: Path

    @classmethod
    def of(cls, checkout: Path, config: Config) -> Self | None:
        if "lfs" not in filter_names(config):
            return None
        common = checkout / line(git(checkout, "rev-parse", "--git-common-dir"))
        return cls(common / config.get("lfs.storage", "lfs"))

    def file(self, oid: str) -> Path:
        return self.folder / "objects" / oid[:2] / oid[2:4] / oid

    def held(self, oids: Iterable[str]) -> list[str]:
        return [oid for oid in dict.fromkeys(oids) if self.file(oid).is_file()]

    def add(self, content: bytes) -> None:
        (file := self.file(sha256(content).hexdigest())).parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=self.folder, delete=False) as draft:
            draft.write(content)
        Path(draft.name).replace(file)


def pointed_to(repo: Path, commit: str) -> list[str]:
    """The ids of the content of all that commit's files."""
    listed = git(repo, "lfs", "ls-files", "--long", commit).splitlines()
    return [entry.partition(b" ")[0].decode() for entry in listed]


def added_in(patch: bytes) -> list[str]:
    """The ids of the content that the patch's new pointers stand for."""
    return [oid.decode() for oid in _ADDED_POINTER.findall(patch)]
