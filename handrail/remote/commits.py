"""Sending a run's commits from the driver to the workers, and each worker's mirror of them."""

import os
import threading
from pathlib import Path
from typing import Self

from handrail.errors import InputError
from handrail.models import Incident, Kind, Opened, Workspace
from handrail.remote.protocol import StartCommit
from handrail.runtime.turns import Job
from handrail.secrets import without_login
from handrail.store.workers import Payloads
from handrail.workspace import lfs, settings
from handrail.workspace.git import MAX_PACK_BYTES, GitError, git, line, pack, patch_of, unpack
from handrail.workspace.repository import Repository
from handrail.workspace.workspace import GitWorkspace


class CommitSender:
    """Sends commits and Git LFS files to workers through the store. It never pushes to a remote."""

    def __init__(self, workspace: GitWorkspace, payloads: Payloads, start: str) -> None:
        self._workspace, self._payloads, self._start = workspace, payloads, start
        self._repo = workspace.repository.path
        labels = [payload.label for payload in payloads.listed("commits")]
        self._sent = [label["commit"] for label in labels if "commit" in label]
        self._sent_lfs = {label["lfs"] for label in labels if "lfs" in label}
        self._filters = workspace.repository.filters_in_use()
        self.lfs = workspace.repository.lfs if "lfs" in self._filters else None
        self._lock = threading.Lock()

    def start_commit(self, folder: Path) -> StartCommit:
        """Describe the run's first commit for workers, and send it too if there is no remote."""
        workspace, remote = self._workspace, self._workspace.settings.remote
        files = workspace.repository.inherited_files(merged_in=self._start)
        if remote:
            remote = line(git(self._repo, "ls-remote", "--get-url", "--", remote))
            is_path = ":" not in remote.partition("/")[0]
            remote = str(folder / Path(remote).expanduser()) if is_path else without_login(remote)
            files = {name: files[name] for name in files.keys() - {"packed-refs", "shallow"}}
            self._sent_lfs.update(lfs.pointed_to(self._repo, self._start) if self.lfs else ())
        elif self._start not in self._sent:
            self._send(self._start, pack(self._repo, self._start, lacking=[]))
        return StartCommit(
            name=self._repo.name,
            start=self._start,
            remote=remote,
            hashing=workspace.repository.hashing(),
            files={name: os.fsdecode(content) for name, content in files.items()},
            filters=sorted(self._filters),
            import_roots=list(workspace.shell.launcher.import_roots),
        )

    def send_for(self, job: Job) -> None:
        """Send what a worker needs for a job: its commits, unless sent already, and LFS files."""
        change = job.view.change(job.lease.task_id)
        for commit in filter(None, [job.view.head, change.base if change else None]):
            with self._lock:
                if commit != self._start and commit not in self._sent:
                    known = [self._start, *self._sent[-1:]]
                    self._send(commit, pack(self._repo, commit, lacking=known))
        if self.lfs:
            with self._lock:
                self._send_lfs(self.lfs, lfs.added_in(patch_of(change)))

    def _send_lfs(self, store: lfs.LfsStore, oids: list[str]) -> None:
        for oid in store.held(oid for oid in oids if oid not in self._sent_lfs):
            self._payloads.send("commits", {"lfs": oid}, store.file(oid).read_bytes())
            self._sent_lfs.add(oid)

    def _send(self, commit: str, content: bytes) -> None:
        if self.lfs:
            self._send_lfs(self.lfs, lfs.pointed_to(self._repo, commit))
        self._payloads.send("commits", {"commit": commit}, content)
        self._sent.append(commit)


def start_of(workspace: Workspace, run_id: str, opened: Opened | None) -> str:
    """Return the run's first commit. Raise `InputError` if it is too large to send to workers."""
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


class Mirror(Repository):
    """A worker's copy of the run's repository, from which it makes its clones."""

    def __init__(self, path: Path, run_id: str, payloads: Payloads, received: int = 0) -> None:
        super().__init__(path, run_id)
        self._payloads, self._received = payloads, received

    @classmethod
    def create(
        cls, home: Path, run_id: str, payloads: Payloads, seed: StartCommit, checkout: Path
    ) -> Self:
        """Create a mirror. Git filters and other local settings come from `checkout`, if any."""
        (path := home / Path(seed.name).name).mkdir(parents=True)
        init = ("init", "--template=", f"--object-format={seed.hashing}")
        git(path, *init, env={"GIT_DEFAULT_REF_FORMAT": "files"})
        if "lfs" in seed.filters:
            settings.configure(path / ".git", lfs.FILTER)
        if seed.remote:
            _fetch(path, seed.remote, seed.start, has_lfs="lfs" in seed.filters)
        received = _receive(path, payloads, after=0)
        files = {name: os.fsencode(content) for name, content in seed.files.items()}
        settings.inherit(path / ".git", files)
        git(path, "update-ref", "--no-deref", "HEAD", seed.start)
        mirror = cls(path, run_id, payloads, received)
        mirror.checkout = checkout if (checkout / ".git").exists() else path
        known = {"lfs", *settings.filter_names(settings.config_of(mirror.checkout))}
        if lacking := sorted({*seed.filters} - known):
            raise InputError(
                f"the repository uses the git filter {lacking[0]!r}, so a worker needs a checkout "
                f"at {checkout} in which that is set up"
            )
        return mirror

    def catch_up(self) -> None:
        self._received = _receive(self.path, self._payloads, after=self._received)

    def send_lfs(self, patch: bytes) -> None:
        """Send the driver the Git LFS files that the patch adds, which exist only here."""
        if store := self.lfs:
            for oid in store.held(lfs.added_in(patch)):
                self._payloads.send("news", {"lfs": oid}, store.file(oid).read_bytes())

    def keep(self, source: Path, commit: str, lease_id: str, tree: str) -> None:
        """Send edits that did not land to the driver, which keeps them under a ref."""
        content = pack(source, commit, lacking=[f"{commit}^"])
        if len(content) <= MAX_PACK_BYTES:
            self.send_lfs(git(source, "diff-tree", "-p", commit, env={"GIT_DIR": str(source)}))
            label = {"commit": commit, "lease_id": lease_id, "tree": tree}
            self._payloads.send("news", {"edits": label}, content)
        else:
            reason = f"the edits of turn {lease_id} are too large to keep: {len(content):,} bytes"
            self._payloads.report(Incident(kind=Kind.NOTICE, reason=reason))


def _receive(path: Path, payloads: Payloads, after: int) -> int:
    """Unpack the payloads since number `after`, and return the number of the last one."""
    for payload in payloads.listed("commits", after):
        if "lfs" in payload.label:
            lfs.LfsStore(path / ".git/lfs").add(payloads.content(payload))
        else:
            unpack(path, payloads.content(payload))
        after = payload.number
    return after


def _fetch(path: Path, remote: str, start: str, *, has_lfs: bool) -> None:
    options = ("--quiet", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
    no_prompt = {"GIT_TERMINAL_PROMPT": "0"}
    try:
        refs = (start, "+refs/tags/*:refs/tags/*")
        git(path, "fetch", *options, "--", remote, *refs, env=no_prompt)
        if has_lfs:
            settings.configure(path / ".git", {"remote.origin.url": remote})
            git(path, "lfs", "fetch", "origin", start, env=no_prompt)
    except GitError as error:
        raise InputError(
            f"it cannot fetch {start[:12]}, where the run starts, from {remote}. Is that pushed, "
            f"and may the worker read it? {error}"
        ) from None
