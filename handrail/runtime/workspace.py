"""A run's git workspace while it is being driven."""

from pathlib import Path
from tempfile import TemporaryDirectory

from handrail.runtime.checks import run_check
from handrail.runtime.clones import Clones
from handrail.runtime.repository import Repository
from handrail.state import Change, CheckRun, Workspace
from handrail.threads import Leash


class GitWorkspace:
    """The clones are disposable: the store and the branch hold all that a resume needs."""

    def __init__(self, settings: Workspace, run_id: str, leash: Leash, seconds: float) -> None:
        self.settings = settings
        self.repository = Repository(settings.repo, run_id)
        self._leash, self._seconds = leash, seconds
        self._home = TemporaryDirectory(prefix="handrail-", ignore_cleanup_errors=True)
        root = Path(self._home.name).resolve()
        self.repository.make_template(template := root / "template")
        setup = self._set_up if settings.setup else None
        self.for_agents = Clones(root, template, settings.repo.name, setup)
        # No agent ever sees these, so nothing that one leaves behind can make a check pass.
        self.for_checks = Clones(root, template, settings.repo.name, setup)

    def check(self, command: str, commit: str, change: Change | None = None) -> CheckRun:
        with self.for_checks.at(commit, change) as clone:
            return self.run(command, clone.path)

    def run(self, command: str, folder: Path) -> CheckRun:
        return run_check(command, folder, self._leash, self._seconds)

    def close(self) -> None:
        self._home.cleanup()

    def _set_up(self, folder: Path) -> CheckRun:
        return self.run(self.settings.setup or "", folder)
