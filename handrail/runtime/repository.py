"""The user's repository. All that handrail writes there is objects and the run's own branch."""

import shutil
from pathlib import Path

from handrail.errors import InputError
from handrail.runtime.git import GitError, WorkspaceError, git, line


class Repository:
    def __init__(self, path: Path, run_id: str) -> None:
        self.path = path
        self.branch = f"handrail/{run_id}"
        if shutil.which("git") is None:
            raise InputError("a workspace needs git, which is not on the PATH")
        try:
            top = Path(self._ask("rev-parse", "--show-toplevel"))
        except GitError as error:
            raise InputError(f"the workspace {path} is not a git repository ({error})") from None
        if not top.samefile(path):
            raise InputError(f"the workspace {path} is not a git repository, but is inside {top}")
        if (start := self._commit("HEAD")) is None:
            raise InputError(f"the repository {path} has no commit to start from")
        self.start = start
        """Where the user's checkout is."""

    def tip(self) -> str | None:
        return self._commit(f"refs/heads/{self.branch}")

    def files(self) -> list[str]:
        return self._ask("ls-tree", "-rz", "--name-only", self.start).split("\0")[:-1]

    def diff(self, old: str, new: str) -> str:
        return git(self.path, "diff-tree", "-r", "--patch", "--text", old, new).decode(
            errors="replace"
        )

    def is_dirty(self) -> bool:
        return bool(self._ask("status", "--porcelain", "--untracked-files=normal"))

    def require_free_name(self) -> None:
        if self.tip():
            raise InputError(f"the branch {self.branch} exists; give another run id")
        if self._commit("refs/heads/handrail"):
            raise InputError(
                f"git cannot make {self.branch} beside the branch handrail; rename that"
            )

    def create_branch(self) -> str:
        """At the user's `HEAD`, unless a driver that died at once has made it already."""
        if tip := self.tip():
            return tip
        self._ask("branch", "--no-track", self.branch, self.start)
        return self.start

    def landed(self, head: str, trailer: str) -> str | None:
        """The commit of a landing that was made but never recorded, if there is one."""
        tip = self.tip()
        if tip is not None and tip != head:
            header, _, message = self._ask("cat-file", "commit", tip).partition("\n\n")
            if f"parent {head}" in header.splitlines() and trailer in message.splitlines():
                return tip
        self.require_at(head)
        return None

    def require_at(self, *commits: str) -> None:
        if self.tip() not in commits:
            raise WorkspaceError(
                f"the branch {self.branch} was moved or deleted. Keep your own commits on another "
                f"branch, run `git branch -f {self.branch} {commits[0]}`, and resume"
            )

    def advance(self, source: Path, ref: str) -> None:
        """Fast-forward the branch. Git refuses if the user has it checked out."""
        quiet = ("--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
        self._ask("fetch", *quiet, "--no-prune", source, f"{ref}:refs/heads/{self.branch}")

    def rewind(self, head: str, to: str) -> None:
        self.require_at(head, to)
        self._ask("branch", "--force", "--no-track", self.branch, to)

    def make_template(self, gitdir: Path) -> None:
        """An empty git folder that reads this repository's objects, and has no way back to it.

        A worktree would share its refs and its stash with the user's checkout.
        """
        hashing = self._ask("rev-parse", "--show-object-format")
        init = ("init", "--bare", "--template=", f"--object-format={hashing}", gitdir)
        git(gitdir.parent, *init, env={"GIT_DEFAULT_REF_FORMAT": "files"})
        (gitdir / "objects/info/alternates").write_text(f"{self._own('objects')}\n")
        # Build tools take a project's version from its tags.
        tags = git(self.path, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
        (gitdir / "packed-refs").write_bytes(tags)
        (gitdir / "info").mkdir()
        for name in ("shallow", "info/exclude"):
            if self._own(name).exists():
                shutil.copyfile(self._own(name), gitdir / name)

    def _own(self, name: str) -> Path:
        return self.path / self._ask("rev-parse", "--git-path", name)

    def _commit(self, name: str) -> str | None:
        try:
            return self._ask("rev-parse", "--verify", f"{name}^{{commit}}")
        except GitError:
            return None

    def _ask(self, *arguments: str | Path) -> str:
        return line(git(self.path, *arguments))
