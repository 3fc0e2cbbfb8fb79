"""Where a team works."""

import os
from pathlib import Path

from handrail.keys import remember_files
from handrail.runtime.repo.entries import items
from handrail.runtime.repo.git import GitError, git
from handrail.state import Workspace
from handrail.store.paths import Paths


class Site:
    """Paths are fixed when it is made, so that a later `chdir` moves nothing."""

    def __init__(
        self, workspace: Workspace | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        self.folder = Path(folder or ".").resolve()
        self.workspace = None
        if workspace is not None:
            given = Workspace.model_validate(workspace)
            repo = (self.folder / given.repo.expanduser()).resolve()
            writable = [(self.folder / path.expanduser()).resolve() for path in given.writable]
            self.workspace = given.model_copy(update={"repo": repo, "writable": writable})
        self.remember_keys()

    def remember_keys(self) -> None:
        """Those in `.env` files, which a check may load and print."""
        if self.repo:
            remember_files(_env_files(self.repo))
        if any(self.folder.glob(".env*")) and self.folder != self.repo:
            remember_files(_env_files(self.folder))

    @property
    def repo(self) -> Path | None:
        return self.workspace.repo if self.workspace else None

    def paths(self) -> Paths:
        return Paths(self.folder, self.repo)


def _env_files(folder: Path) -> list[Path]:
    """Not a sample, and not one that is committed: their values are made up, or known to all."""
    try:
        untracked = items(git(folder, "ls-files", "-z", "--others", "--directory"))
        files = [folder / os.fsdecode(path) for path in untracked]
    except (GitError, OSError):  # it is in no repository
        files = [folder]
    files += [inner for each in files if each.is_dir() for inner in each.glob(".env*")]
    samples = (".example", ".sample", ".template", ".dist")
    return [f for f in files if f.name.startswith(".env") and not f.name.endswith(samples)]
