"""Getting together what a run's jobs will work with, or refusing before anything is spent."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from handrail.agents import Agent, agent_for
from handrail.budget import Account, Budget
from handrail.errors import InputError
from handrail.keys import Keys
from handrail.metering import current_meter, install
from handrail.process import Launcher
from handrail.runtime import leftovers, preflight
from handrail.runtime.checks import Shell
from handrail.runtime.news import take_news
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.repository import Repository
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.runtime.site import Site
from handrail.state import Goal, Incident, Limits, Opened, Roster
from handrail.store import Address, Driver, Store
from handrail.threads import Leash


@dataclass(frozen=True)
class Means:
    run_id: str
    db: Address | None
    roster: Roster
    agents: dict[str, Agent]
    budget: Budget
    folder: Path
    shell: Shell
    workspace: GitWorkspace | None
    keys: Keys
    notices: list[str]
    incidents: deque[Incident] = field(default_factory=deque)


@dataclass(frozen=True)
class Outfitter:
    driver: Driver
    roster: Roster
    site: Site
    store: Store
    leash: Leash

    def means(
        self,
        goal: Goal,
        limits: Limits,
        opened: Opened | None,
        *,
        is_new: bool,
        roles: Iterable[str],
    ) -> Means:
        """Raises `InputError` for what cannot work. `roles` are those whose agents run here."""
        run_id, roster, folder = self.driver.run_id, self.roster, self.site.folder
        self.site.remember_keys()
        notices = leftovers.tidy_after_the_dead(self.store, run_id, but=self.driver)
        outer = _outer_account()
        agents = {name: agent_for(roster.roles[name], limits, folder) for name in roles}
        here = [roster.roles[name] for name in agents]
        wrapper = preflight.wrapper(self.site)
        shell = Shell(Launcher(self.driver.mark, wrapper), self.leash, limits.check_seconds)
        with as_bad_input():
            if workspace := self._workspace(shell, goal, opened, is_new=is_new):
                preflight.in_workspace(goal, here, folder, workspace, has_begun=bool(opened))
                shell = workspace.shell
            else:
                preflight.in_folder(goal, here, folder, shell)
            if opened is None:
                notices += preflight.notices(goal, roster, limits, workspace)
                if workspace:
                    workspace.repository.create_branch()
        install()
        budget = Budget(self.store.journal(run_id), limits, outer)
        keys = Keys(role.agent for role in roster.roles.values())
        db = self.store.address
        means = Means(run_id, db, roster, agents, budget, folder, shell, workspace, keys, notices)
        if opened:  # a recorded turn may have left content that its landing needs
            means.incidents.extend(take_news(self.store.parcels(run_id), workspace))
        return means

    def _workspace(
        self, shell: Shell, goal: Goal, opened: Opened | None, *, is_new: bool
    ) -> GitWorkspace | None:
        settings, driver = self.site.workspace, self.driver
        if opened and (opened.branch is None) != (settings is None):
            began = "in a workspace" if opened.branch else "with no workspace"
            raise InputError(f"run {driver.run_id!r} began {began}, and must go on that way")
        if settings is None:
            return None
        require_lock = partial(self.store.drivers.stops, driver)  # any query shows it
        repository = Repository(settings.repo, driver.run_id, driver.mark, require_lock)
        repository.require_writable()
        if opened is None:
            repository.require_free_name(may_be_ours=not is_new)
        elif repository.tip() is None:
            raise InputError(f"{repository.path} has no branch {repository.branch} to go on with")
        return GitWorkspace(settings, repository, driver.home, shell, goal, self.store.address)


@contextmanager
def as_bad_input() -> Iterator[None]:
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
