"""A worker's copy of a run's commits. Its clones are made from that, and nothing lands there."""

import os
from pathlib import Path
from typing import Self

from handrail.errors import InputError
from handrail.remote.errand import Seed
from handrail.runtime.repo.git import GitError, git
from handrail.runtime.repo.packs import MAX_PACK_BYTES, pack, unpack
from handrail.runtime.repo.repository import INHERITED, Repository
from handrail.state import Incident, Kind
from handrail.store.parcels import Parcels


class Mirror(Repository):
    def __init__(self, path: Path, run_id: str, parcels: Parcels, received: int = 0) -> None:
        super().__init__(path, run_id)
        self._parcels, self._received = parcels, received

    @classmethod
    def make(cls, home: Path, run_id: str, parcels: Parcels, seed: Seed) -> Self:
        (path := home / Path(seed.name).name).mkdir(parents=True)
        init = ("init", "--template=", f"--object-format={seed.hashing}")
        git(path, *init, env={"GIT_DEFAULT_REF_FORMAT": "files"})
        if seed.remote:
            _fetch(path, seed.remote, seed.start)
        received = _receive(path, parcels, after=0)
        (path / ".git/info").mkdir(exist_ok=True)
        for name in seed.files.keys() & INHERITED:
            (path / ".git" / name).write_bytes(os.fsencode(seed.files[name]))
        git(path, "update-ref", "--no-deref", "HEAD", seed.start)
        return cls(path, run_id, parcels, received)

    def catch_up(self) -> None:
        self._received = _receive(self.path, self._parcels, after=self._received)

    def keep(self, source: Path, commit: str, lease_id: str, tree: str) -> None:
        """The driver puts it under a ref."""
        content = pack(source, commit, lacking=[f"{commit}^"])
        if len(content) <= MAX_PACK_BYTES:
            label = {"commit": commit, "lease_id": lease_id, "tree": tree}
            self._parcels.send("news", {"edits": label}, content)
        else:
            said = (
                f"the edits that turn {lease_id} left have {len(content):,} bytes: too many to keep"
            )
            self._parcels.tell(Incident(kind=Kind.NOTICE, reason=said))


def _receive(path: Path, parcels: Parcels, after: int) -> int:
    for parcel in parcels.listed("commits", after):
        unpack(path, parcels.content(parcel))
        after = parcel.number
    return after


def _fetch(path: Path, remote: str, start: str) -> None:
    how = ("--quiet", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
    try:
        wanted = (start, "+refs/tags/*:refs/tags/*")
        git(path, "fetch", *how, "--", remote, *wanted, env={"GIT_TERMINAL_PROMPT": "0"})
    except GitError as error:
        raise InputError(
            f"it cannot fetch {start[:12]}, where the run starts, from {remote}. Is that pushed, "
            f"and may the worker read it? {error}"
        ) from None
