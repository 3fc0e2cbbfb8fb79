"""A run's git workspace while it is being driven."""

import shutil
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

from handrail.runtime.checks import Shell
from handrail.runtime.repo.clones import Clones
from handrail.runtime.repo.keeping import keep_unlanded
from handrail.runtime.repo.repository import Repository
from handrail.runtime.repo.trees import Trees
from handrail.state import Change, CheckRun, StateView, Workspace

ORIGIN = "origin"
"""In a driver's home: a file that holds the path of the repository."""


class GitWorkspace:
    """Its clones are disposable: the store and the branch hold all that a resume needs."""

    def __init__(
        self, settings: Workspace, repository: Repository, home: Path, shell: Shell
    ) -> None:
        self.settings, self.repository, self.shell = settings, repository, shell
        home.mkdir(mode=0o700)
        (home / ORIGIN).write_bytes(bytes(repository.path))
        # If an agent removes its `.git`, git must not go on to a repository around the temp folder.
        (home / ".git").write_text("This is no repository.\n")
        repository.make_template(template := home / "template")
        self.trees = Trees(shutil.copytree(template, home / "trees"))
        setup = self._set_up if settings.setup else None
        self.for_agents = Clones(template, self.trees, settings.repo.name, setup)
        # No agent ever sees these, so nothing that one leaves behind can make a check pass.
        self.for_checks = Clones(template, self.trees, settings.repo.name, setup)

    def check(self, command: str, commit: str, change: Change | None = None) -> CheckRun:
        with self.for_checks.at(commit, change) as clone:
            return self.shell.run(command, clone.path)

    def put_first_on_path(self, roots: Sequence[str]) -> None:
        """These folders of a clone, for Python."""
        launcher = self.shell.launcher
        both = sorted({*launcher.import_roots, *roots})
        self.shell = replace(self.shell, launcher=replace(launcher, import_roots=both))

    def under(self, shell: Shell) -> Self:
        """The same clones, with their setup and checks run by this shell."""
        twin = copy(self)
        twin.shell = shell
        twin.for_agents = self.for_agents.set_up_by(twin._set_up)
        twin.for_checks = self.for_checks.set_up_by(twin._set_up)
        return twin

    def keep_unlanded(self, view: StateView) -> None:
        keep_unlanded(view, self.trees, self.repository)

    def _set_up(self, folder: Path) -> CheckRun:
        return self.shell.run(self.settings.setup or "", folder)
