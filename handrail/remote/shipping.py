"""A repository on its way to the workers: the run's first commit, and then each landing."""

import os
import threading
from pathlib import Path

from handrail.errors import InputError
from handrail.keys import without_login
from handrail.remote.errand import Seed
from handrail.runtime.repo import lfs
from handrail.runtime.repo.git import git, line
from handrail.runtime.repo.packs import MAX_PACK_BYTES, pack
from handrail.runtime.repo.repository import Repository
from handrail.runtime.repo.trees import patch_of
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.runtime.turns import Job
from handrail.state import Opened, Workspace
from handrail.store.parcels import Parcels


class Shipper:
    """It never pushes: what a remote lacks goes through the store."""

    def __init__(self, workspace: GitWorkspace, parcels: Parcels, start: str) -> None:
        self._workspace, self._parcels, self._start = workspace, parcels, start
        self._repo = workspace.repository.path
        labels = [parcel.label for parcel in parcels.listed("commits")]
        self._sent = [label["commit"] for label in labels if "commit" in label]
        self._sent_content = {label["lfs"] for label in labels if "lfs" in label}
        self._filters = workspace.repository.filters_in_use()
        self.lfs = workspace.repository.lfs if "lfs" in self._filters else None
        self._lock = threading.Lock()

    def seed(self, folder: Path) -> Seed:
        """Ships the first commit too, unless there is a remote."""
        workspace, remote = self._workspace, self._workspace.settings.remote
        files = workspace.repository.inheritance(merged_in=self._start)
        if remote:
            remote = line(git(self._repo, "ls-remote", "--get-url", "--", remote))
            is_relative = ":" not in remote.partition("/")[0]
            remote = (
                str(folder / Path(remote).expanduser()) if is_relative else without_login(remote)
            )
            files = {name: files[name] for name in files.keys() - {"packed-refs", "shallow"}}
            self._sent_content.update(lfs.pointed_to(self._repo, self._start) if self.lfs else ())
        elif self._start not in self._sent:
            self._send(self._start, pack(self._repo, self._start, lacking=[]))
        return Seed(
            name=self._repo.name,
            start=self._start,
            remote=remote,
            hashing=workspace.repository.hashing(),
            files={name: os.fsdecode(content) for name, content in files.items()},
            filters=sorted(self._filters),
            import_roots=list(workspace.shell.launcher.import_roots),
        )

    def ship_for(self, job: Job) -> None:
        """The head, and the commit that the task's edits so far were made on."""
        so_far = job.view.change(job.lease.task_id)
        for commit in filter(None, [job.view.head, so_far.base if so_far else None]):
            with self._lock:
                if commit != self._start and commit not in self._sent:
                    had = [self._start, *self._sent[-1:]]
                    self._send(commit, pack(self._repo, commit, lacking=had))
        if self.lfs:
            with self._lock:
                self._send_content(self.lfs, lfs.added_in(patch_of(so_far)))

    def _send_content(self, store: lfs.LfsStore, oids: list[str]) -> None:
        for oid in store.held(oid for oid in oids if oid not in self._sent_content):
            self._parcels.send("commits", {"lfs": oid}, store.file(oid).read_bytes())
            self._sent_content.add(oid)

    def _send(self, commit: str, content: bytes) -> None:
        if self.lfs:
            self._send_content(self.lfs, lfs.pointed_to(self._repo, commit))
        self._parcels.send("commits", {"commit": commit}, content)
        self._sent.append(commit)


def start_of(workspace: Workspace, run_id: str, opened: Opened | None) -> str:
    """The run's first commit. Raises `InputError` if it has no way to the workers."""
    repository = Repository(workspace.repo, run_id)
    start = opened.head if opened and opened.head else repository.start
    if not workspace.remote:
        size = int(git(workspace.repo, "rev-list", "--objects", "--disk-usage", start))
        if (store := repository.lfs) and "lfs" in repository.filters_in_use():
            held = store.held(lfs.pointed_to(workspace.repo, start))
            size += sum(store.file(oid).stat().st_size for oid in held)
        if size > MAX_PACK_BYTES:
            raise InputError(
                f"the history of {workspace.repo} has {size:,} bytes, and the store carries up to "
                f"{MAX_PACK_BYTES:,} to workers; name a `remote` in the workspace"
            )
    return start
