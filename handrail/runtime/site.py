"""Where a team works."""

import os
from pathlib import Path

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
            self.workspace = given.model_copy(update={"repo": repo})

    @property
    def repo(self) -> Path | None:
        return self.workspace.repo if self.workspace else None

    def paths(self) -> Paths:
        return Paths(self.folder, self.repo)
