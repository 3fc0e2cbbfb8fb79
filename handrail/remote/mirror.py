"""A worker's copy of a run's commits. Its clones are made from that, and nothing lands there."""

import os
from pathlib import Path
from typing import Self

from handrail.errors import InputError
from handrail.remote.errand import Seed
from handrail.runtime.repo import lfs, settings
from handrail.runtime.repo.git import GitError, git
from handrail.runtime.repo.packs import MAX_PACK_BYTES, pack, unpack
from handrail.runtime.repo.repository import Repository
from handrail.state import Incident, Kind
from handrail.store.parcels import Parcels


class Mirror(Repository):
    def __init__(self, path: Path, run_id: str, parcels: Parcels, received: int = 0) -> None:
        super().__init__(path, run_id)
        self._parcels, self._received = parcels, received

    @classmethod
    def make(cls, home: Path, run_id: str, parcels: Parcels, seed: Seed, checkout: Path) -> Self:
        """The worker's own `checkout`, if there is one, has what never goes through the store."""
        (path := home / Path(seed.name).name).mkdir(parents=True)
        init = ("init", "--template=", f"--object-format={seed.hashing}")
        git(path, *init, env={"GIT_DEFAULT_REF_FORMAT": "files"})
        if "lfs" in seed.filters:
            settings.configure(path / ".git", lfs.FILTER)
        if seed.remote:
            _fetch(path, seed.remote, seed.start, has_lfs="lfs" in seed.filters)
        received = _receive(path, parcels, after=0)
        settings.inherit(
            path / ".git", {name: os.fsencode(seed.files[name]) for name in seed.files}
        )
        git(path, "update-ref", "--no-deref", "HEAD", seed.start)
        mirror = cls(path, run_id, parcels, received)
        mirror.checkout = checkout if (checkout / ".git").exists() else path
        known = {"lfs", *settings.filter_names(settings.config_of(mirror.checkout))}
        if lacking := sorted({*seed.filters} - known):
            raise InputError(
                f"the repository uses the git filter {lacking[0]!r}, so a worker needs a checkout "
                f"at {checkout} in which that is set up"
            )
        return mirror

    def catch_up(self) -> None:
        self._received = _receive(self.path, self._parcels, after=self._received)

    def send_content(self, patch: bytes) -> None:
        """What the patch's new pointers stand for, which is nowhere but here."""
        if store := self.lfs:
            for oid in store.held(lfs.added_in(patch)):
                self._parcels.send("news", {"lfs": oid}, store.file(oid).read_bytes())

    def keep(self, source: Path, commit: str, lease_id: str, tree: str) -> None:
        """The driver puts it under a ref."""
        content = pack(source, commit, lacking=[f"{commit}^"])
        if len(content) <= MAX_PACK_BYTES:
            self.send_content(git(source, "diff-tree", "-p", commit, env={"GIT_DIR": str(source)}))
            label = {"commit": commit, "lease_id": lease_id, "tree": tree}
            self._parcels.send("news", {"edits": label}, content)
        else:
            said = (
                f"the edits that turn {lease_id} left have {len(content):,} bytes: too many to keep"
            )
            self._parcels.tell(Incident(kind=Kind.NOTICE, reason=said))


def _receive(path: Path, parcels: Parcels, after: int) -> int:
    for parcel in parcels.listed("commits", after):
        if "lfs" in parcel.label:
            lfs.LfsStore(path / ".git/lfs").add(parcels.content(parcel))
        else:
            unpack(path, parcels.content(parcel))
        after = parcel.number
    return after


def _fetch(path: Path, remote: str, start: str, *, has_lfs: bool) -> None:
    how = ("--quiet", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
    unasked = {"GIT_TERMINAL_PROMPT": "0"}
    try:
        wanted = (start, "+refs/tags/*:refs/tags/*")
        git(path, "fetch", *how, "--", remote, *wanted, env=unasked)
        if has_lfs:
            settings.configure(path / ".git", {"remote.origin.url": remote})
            git(path, "lfs", "fetch", "origin", start, env=unasked)
    except GitError as error:
        raise InputError(
            f"it cannot fetch {start[:12]}, where the run starts, from {remote}. Is that pushed, "
            f"and may the worker read it? {error}"
        ) from None
