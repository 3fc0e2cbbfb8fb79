"""The user's repository. handrail writes only objects and the run's own refs there."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from handrail.errors import InputError
from handrail.models.globs import covers
from handrail.process import marked
from handrail.workspace import settings
from handrail.workspace.checkout import Sparse, ignored
from handrail.workspace.git import GitError, WorkspaceError, git, line, require_git
from handrail.workspace.lfs import LfsStore


class Repository:
    """The user's repository, as one run uses it."""

    def __init__(
        self,
        path: Path,
        run_id: str,
        mark: str | None = None,
        require_lock: Callable[[], object] = lambda: None,
    ) -> None:
        """`require_lock` is called before the branch moves, and raises if the lock is lost."""
        self.path, self._require_lock = path, require_lock
        self.branch, self.kept_under = f"handrail/{run_id}", f"refs/handrail/{run_id}/"
        self._marks = [mark] if mark else []
        require_git()
        try:
            top = Path(self._git("rev-parse", "--show-toplevel"))
        except GitError as error:
            raise InputError(f"the workspace {path} is not a git repository ({error})") from None
        if not top.samefile(path):
            raise InputError(f"the workspace {path} is not a git repository, but is inside {top}")
        if (start := self.commit("HEAD")) is None:
            raise InputError(f"the repository {path} has no commit to start from")
        self.start = start
        """The commit that the user has checked out."""
        self.checkout = path
        """The folder that has what commits lack: filters, submodules and the files to copy."""

    @cached_property
    def config(self) -> settings.Config:
        return settings.config_of(self.path)

    @cached_property
    def lfs(self) -> LfsStore | None:
        """The store of Git LFS, or None if that is not set up here."""
        if "lfs" not in settings.filter_names(self.config):
            return None
        common = self.path / self._git("rev-parse", "--git-common-dir")
        return LfsStore(common / self.config.get("lfs.storage", "lfs"))

    @cached_property
    def user(self) -> dict[str, str]:
        """The variables that make a commit the user's, or none if git does not know who that is."""
        defaults = {"name": "", "email": os.environ.get("EMAIL", "")}
        found = {
            (variable := f"GIT_{part}_{key}".upper()): os.environ.get(variable)
            or self.config.get(f"{part}.{key}")
            or self.config.get(f"user.{key}", defaults[key])
            for part in ("author", "committer")
            for key in ("name", "email")
        }
        return found if all(found.values()) else {}

    def tip(self) -> str | None:
        return self.commit(f"refs/heads/{self.branch}")

    def has_commit(self, name: str) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]+", name) and self.commit(name))

    def files(self) -> list[str]:
        return self._git("ls-tree", "-rz", "--name-only", self.start).split("\0")[:-1]

    def filters_in_use(self) -> set[str]:
        if not (names := settings.filter_names(self.config)):
            return names
        paths = git(self.path, "ls-files", "-z")
        fields = self._git("check-attr", "-z", "--stdin", "filter", stdin=paths).split("\0")
        # A pattern may be there for files that a task is yet to make.
        search = ("grep", "--no-color", "filter=", "--", "*.gitattributes")
        rules = git(self.path, *search, max_exit_code=1)
        with suppress(FileNotFoundError):
            rules += self.own("info/attributes").read_bytes()
        return names & {*fields[2::3], *re.findall(r"filter=(\S+)", os.fsdecode(rules))}

    def is_user_file(self, file: Path, writes: Sequence[str]) -> bool:
        """Return whether the file is in the checkout, and is tracked or is covered by `writes`."""
        if not file.is_relative_to(self.checkout):
            return False
        if {".git", "__pycache__"} & {*(name := file.relative_to(self.checkout)).parts}:
            return False
        if git(self.checkout, "ls-files", "--recurse-submodules", f":(literal){name}"):
            return True
        return covers(writes, str(name)) and not ignored(self.checkout, [bytes(name)])

    def sparse(self, writes: Sequence[str]) -> Sparse | None:
        """Return the user's sparse checkout patterns, widened by `writes`, if there are any."""
        file = self.own("info/sparse-checkout")
        if not (settings.is_on(self.config, "core.sparsecheckout") and file.exists()):
            return None
        named = sorted({os.path.normpath(glob) for glob in writes if glob[0] not in "*?"} - {"."})
        if named:  # this diff makes a partial clone fetch those files, all at once
            nothing = self._git("hash-object", "-t", "tree", "--stdin")
            self._git("diff-tree", "-r", "--shortstat", nothing, self.start, "--", *named)
        patterns = [file.read_bytes(), *(os.fsencode(f"/{glob}") for glob in named)]
        return Sparse(b"\n".join(patterns), self.start)

    def is_dirty(self) -> bool:
        return bool(self._git("status", "--porcelain", "--untracked-files=normal"))

    def require_writable(self) -> None:
        if not os.access(objects := self.own("objects"), os.W_OK):
            raise InputError(f"nothing could land, as {objects} cannot be written to")

    def require_free_name(self, *, may_be_ours: bool) -> None:
        """Raise `InputError` if the run's branch cannot be made.

        `may_be_ours` allows a branch with no new commit, as a driver that was killed early leaves.
        """
        if (tip := self.tip()) and not (may_be_ours and self.is_ancestor(tip, self.start)):
            raise InputError(f"the branch {self.branch} exists; give another run id")
        if self.commit("refs/heads/handrail"):
            raise InputError(
                f"git cannot make {self.branch} beside the branch handrail; rename that"
            )

    def create_branch(self, at: str | None = None) -> None:
        self._git("branch", "--force", "--no-track", self.branch, at or self.start)

    def drop_branch_if_at(self, commit: str) -> None:
        if self.tip() == commit:
            with suppress(GitError):  # it is checked out, or its commit is not in HEAD
                self._git("branch", "--delete", self.branch)

    def landed(self, head: str, trailer: str) -> str | None:
        """Return the commit of a landing that was made but never recorded, if there is one."""
        if (tip := self.tip()) == head:
            return None
        if tip is not None:
            header, _, message = self._git("cat-file", "commit", tip).partition("\n\n")
            if f"parent {head}" in header.splitlines() and trailer in message.splitlines():
                return tip
        self.require_at(head)
        return None

    def require_at(self, *commits: str, then: str = "resume") -> None:
        """Raise `WorkspaceError` unless the run's branch is at one of these commits."""
        if self.tip() not in commits:
            raise WorkspaceError(
                f"the branch {self.branch} was moved or deleted. Keep your own commits on another "
                f"branch, run `git branch -f {self.branch} {commits[0]}`, and {then}"
            )

    def require_not_checked_out(self, then: str = "resume") -> None:
        # Before 2.35, git itself does not refuse a branch that another worktree has checked out.
        ask = ("for-each-ref", "--format=%(worktreepath)", f"refs/heads/{self.branch}")
        if where := self._git(*ask):
            raise WorkspaceError(
                f"the branch {self.branch} is checked out in {where}; switch to another, and {then}"
            )

    def advance(self, source: Path, commit: str) -> None:
        """Fast-forward the branch, unless the user has it checked out."""
        self.require_not_checked_out()
        self._require_lock()
        self._fetch(source, f"{commit}:refs/heads/{self.branch}")

    def keep_for_sync(self, source: Path, commit: str) -> None:
        """Save a commit that the branch may move to later. A landing that is redone replaces it."""
        self._require_lock()
        self._fetch(source, f"+{commit}:{self.kept_under}sync")

    def end_sync(self, tip: str, head: str) -> None:
        self.require_not_checked_out()
        self.rewind(tip, to=head)
        self._git("update-ref", "-d", f"{self.kept_under}sync")

    def keep(self, source: Path, commit: str, lease_id: str, tree: str) -> None:
        """Save a commit under a ref. The name includes the tree, as a turn may be cut off twice."""
        task_id, _, number = lease_id.rpartition("/")
        name = re.sub(r"[^\w-]+", "-", task_id, flags=re.ASCII).strip("-")[:80] or "task"
        self._fetch(source, f"+{commit}:{self.kept_under}{name}-{number}-{tree[:7]}")

    def kept(self) -> dict[str, str]:
        """Return the refs of the run's edits that did not land, each with its commit's subject."""
        listed = self._git("for-each-ref", "--format=%(refname) %(subject)", self.kept_under)
        return dict(entry.partition(" ")[::2] for entry in listed.splitlines())

    def drop_kept(self, refs: Collection[str]) -> None:
        if refs:
            commands = "".join(f"delete {ref}\n" for ref in refs)
            self._git("update-ref", "--stdin", stdin=commands.encode())

    def remove_stale_locks(self) -> None:
        """Remove the locks on the run's own refs that a killed git has left."""
        branch = self.own(f"refs/heads/{self.branch}.lock")
        for lock in [branch, *self.own(self.kept_under).glob("*.lock")]:
            with suppress(FileNotFoundError, NotADirectoryError):  # reftable has no such folders
                lock.unlink()

    def rewind(self, head: str, to: str) -> None:
        self.require_at(head, to)
        self._require_lock()
        self.create_branch(at=to)

    def hashing(self) -> str:
        return self._git("rev-parse", "--show-object-format")

    def inherited_files(self, merged_in: str | None = None) -> dict[str, bytes]:
        """Return the files that a clone's git folder takes from this repository."""
        # Build tools take a project's version from its tags.
        merged = [f"--merged={merged_in}"] if merged_in else []
        listing = ("--format=%(objectname) %(refname)", *merged, "refs/tags")
        files = {name: self.own(name) for name in settings.COPIED}
        copied = {name: file.read_bytes() for name, file in files.items() if file.exists()}
        copied |= settings.plain_settings(self.path, self.config)
        return copied | {"packed-refs": git(self.path, "for-each-ref", *listing)}

    def own(self, name: str) -> Path:
        """Return the path of a file in the repository's git folder."""
        return self.path / self._git("rev-parse", "--git-path", name)

    def commit(self, name: str) -> str | None:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except GitError:
            return None

    def is_ancestor(self, commit: str, of: str) -> bool:
        return not self._git("rev-list", "--max-count=1", commit, f"^{of}")

    def checked_out(self) -> str | None:
        """Return the name of the branch that the user is on, if any."""
        return self._git("branch", "--show-current") or None

    def _fetch(self, source: Path, refs: str) -> None:
        quiet = ("--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
        # The record of a landing outlasts a power cut, so its commit must too.
        durable = ("-c", "core.fsync=committed,reference")
        self._git(*durable, "fetch", *quiet, "--no-prune", source, refs)

    def _git(self, *arguments: str | Path, stdin: bytes = b"") -> str:
        return line(git(self.path, *arguments, stdin=stdin, env=marked(*self._marks)))
