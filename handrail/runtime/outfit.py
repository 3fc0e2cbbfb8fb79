"""Getting together what a run's jobs will work with, or refusing before anything is spent."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from handrail.agents import Agent, agent_for
from handrail.budget import Account, Budget
from handrail.errors import InputError
from handrail.metering import current_meter, install
from handrail.runtime import preflight
from handrail.runtime.checks import run_check
from handrail.runtime.git import WorkspaceError
from handrail.runtime.site import Site
from handrail.runtime.workspace import GitWorkspace
from handrail.state import CheckRun, Goal, Limits, Opened, Roster
from handrail.store import Store
from handrail.threads import Leash


@dataclass(frozen=True)
class Means:
    run_id: str
    roster: Roster
    agents: dict[str, Agent]
    budget: Budget
    folder: Path
    workspace: GitWorkspace | None
    notices: list[str]


@dataclass(frozen=True)
class Outfitter:
    run_id: str
    roster: Roster
    site: Site
    store: Store
    leash: Leash
    held: ExitStack
    """Takes what must be let go of when the driving ends."""

    def means(self, goal: Goal, limits: Limits, opened: Opened | None) -> Means:
        """Raises `InputError` for what cannot work. `opened` is given for a run that has begun."""
        roster, folder, outer = self.roster, self.site.folder, _outer_account()
        agents = {name: agent_for(role, limits, folder) for name, role in roster.roles.items()}
        try:
            workspace = self._workspace(limits, opened)

            def run(command: str) -> CheckRun:
                if workspace is None:
                    return run_check(command, folder, self.leash, limits.check_seconds)
                return workspace.check(command, workspace.repository.start)

            preflight.require_check_commands(goal, run)
            preflight.require_scripts(roster, folder, run)
            notices = [] if opened else [*preflight.notices(goal, roster, limits, workspace)]
        except WorkspaceError as error:
            raise InputError(str(error)) from None
        install()
        budget = Budget(self.store.journal(self.run_id), limits, outer)
        return Means(self.run_id, roster, agents, budget, folder, workspace, notices)

    def _workspace(self, limits: Limits, opened: Opened | None) -> GitWorkspace | None:
        settings = self.site.workspace
        if opened and (opened.branch is None) != (settings is None):
            began = "in a workspace" if opened.branch else "with no workspace"
            raise InputError(f"run {self.run_id!r} began {began}, and must go on that way")
        if settings is None:
            return None
        workspace = GitWorkspace(settings, self.run_id, self.leash, limits.check_seconds)
        self.held.callback(workspace.close)
        repository = workspace.repository
        if opened is None:
            if not self.store.has_run(self.run_id):
                repository.require_free_name()
            preflight.require_fresh_start(workspace)
        elif repository.tip() is None:
            raise InputError(f"{repository.path} has no branch {repository.branch} to go on with")
        return workspace


def _outer_account() -> Account | None:
    """That of the turn which this run is nested in, if it is."""
    if (meter := current_meter()) is None:
        return None
    levels = meter.account.levels
    if len(levels) >= (most := levels[-1].budget.limits.max_depth):
        raise InputError(f"teams are nested in each other's turns past max_depth, {most}")
    return meter.account
