"""Getting together what a run's jobs will work with, or refusing before anything is spent."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from handrail.agents import Agent, agent_for
from handrail.budget import Account, Budget
from handrail.errors import InputError
from handrail.keys import Keys
from handrail.metering import current_meter, install
from handrail.process import Launcher
from handrail.runtime import leftovers, preflight
from handrail.runtime.checks import Shell
from handrail.runtime.git import WorkspaceError
from handrail.runtime.repository import Repository
from handrail.runtime.site import Site
from handrail.runtime.workspace import GitWorkspace
from handrail.state import Goal, Late, Limits, Opened, Roster
from handrail.store import Driver, Store
from handrail.threads import Leash


@dataclass(frozen=True)
class Means:
    run_id: str
    db: Path | None
    roster: Roster
    agents: dict[str, Agent]
    budget: Budget
    folder: Path
    shell: Shell
    workspace: GitWorkspace | None
    keys: Keys
    notices: list[str]
    late: deque[Late] = field(default_factory=deque)


@dataclass(frozen=True)
class Outfitter:
    driver: Driver
    roster: Roster
    site: Site
    store: Store
    leash: Leash

    def means(self, goal: Goal, limits: Limits, opened: Opened | None, *, is_new: bool) -> Means:
        """Raises `InputError` for what cannot work. `opened` is given for a run that has begun."""
        run_id, roster, folder = self.driver.run_id, self.roster, self.site.folder
        notices = leftovers.tidy_after_the_dead(self.store, run_id, but=self.driver)
        outer = _outer_account()
        agents = {name: agent_for(role, limits, folder) for name, role in roster.roles.items()}
        wrapper = preflight.wrapper(self.site)
        shell = Shell(Launcher(self.driver.mark, wrapper), self.leash, limits.check_seconds)
        with _as_bad_input():
            if workspace := self._workspace(shell, opened, is_new=is_new):
                preflight.in_workspace(goal, roster, folder, workspace, has_begun=bool(opened))
                shell = workspace.shell
            else:
                preflight.in_folder(goal, roster, folder, shell)
            if opened is None:
                notices += preflight.notices(goal, roster, limits, workspace)
                if workspace:
                    workspace.repository.create_branch()
        install()
        budget = Budget(self.store.journal(run_id), limits, outer)
        keys = Keys(role.agent for role in roster.roles.values())
        db = self.store.path
        return Means(run_id, db, roster, agents, budget, folder, shell, workspace, keys, notices)

    def _workspace(
        self, shell: Shell, opened: Opened | None, *, is_new: bool
    ) -> GitWorkspace | None:
        settings, driver = self.site.workspace, self.driver
        if opened and (opened.branch is None) != (settings is None):
            began = "in a workspace" if opened.branch else "with no workspace"
            raise InputError(f"run {driver.run_id!r} began {began}, and must go on that way")
        if settings is None:
            return None
        repository = Repository(settings.repo, driver.run_id, driver.mark)
        repository.require_writable()
        if opened is None:
            repository.require_free_name(may_be_ours=not is_new)
        elif repository.tip() is None:
            raise InputError(f"{repository.path} has no branch {repository.branch} to go on with")
        return GitWorkspace(settings, repository, driver.home, shell)


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except (WorkspaceError, OSError) as error:
        raise InputError(str(error)) from None


def _outer_account() -> Account | None:
    """That of the turn which this run is nested in, if it is."""
    if (meter := current_meter()) is None:
        return None
    levels = meter.account.levels
    if len(levels) >= (most := levels[-1].budget.limits.max_depth):
        raise InputError(f"teams are nested in each other's turns past max_depth, {most}")
    return meter.account
