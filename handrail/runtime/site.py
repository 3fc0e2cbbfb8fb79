"""Where a team works."""

import os
from pathlib import Path

from handrail.keys import env_files, remember_files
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
        for folder in filter(None, [self.folder, self.repo]):
            remember_files(env_files(folder))

    @property
    def repo(self) -> Path | None:
        return self.workspace.repo if self.workspace else None

    def paths(self) -> Paths:
        return Paths(self.folder, self.repo)
