"""Build the context that a run's jobs share, or refuse a run that cannot work."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from handrail.address import Address
from handrail.agents import Agent, agent_for
from handrail.budget import Budget, is_reserved
from handrail.calls import Meter, RunMeter, TurnFacts, current_meter, run_meter
from handrail.errors import InputError
from handrail.models import GOAL, CheckRun, Goal, Incident, Kind, Limits, Opened, Starved, Workspace
from handrail.models.checks import CheckFunction
from handrail.process import Launcher
from handrail.runtime import cleanup, preflight
from handrail.runtime.start_checks import require_working_hooks, set_up_guard
from handrail.secrets import Secrets, remember_files
from handrail.state import Roster
from handrail.state.check_functions import notices_of_unnamed_checks
from handrail.store import Driver, Payer, Store
from handrail.store.recordings import Paths
from handrail.store.workers import Payloads
from handrail.threads import CancelScope, Threads, TurnEnded
from handrail.workspace.checks import Checks, describe_flake
from handrail.workspace.git import GitError, WorkspaceError, git, items, unpack
from handrail.workspace.repository import Repository
from handrail.workspace.shell import Shell
from handrail.workspace.workspace import GitWorkspace


class Location:
    """A team's folder and workspace, as absolute paths, so that a later `chdir` has no effect."""

    def __init__(
        self, workspace: Workspace | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        self.folder = Path(folder or ".").resolve()
        self.workspace = self.repo = None
        if workspace is not None:
            given = Workspace.model_validate(workspace)
            self.repo = (self.folder / given.repo.expanduser()).resolve()
            writable = [(self.folder / path.expanduser()).resolve() for path in given.writable]
            self.workspace = given.model_copy(update={"repo": self.repo, "writable": writable})
        self.remember_keys()  # a goal is searched for keys before its session starts

    def remember_keys(self) -> None:
        """Read the `.env` files afresh for keys to hide, since a check may print them."""
        if self.repo:
            remember_files(_env_files(self.repo))
        if any(self.folder.glob(".env*")) and self.folder != self.repo:
            remember_files(_env_files(self.folder))

    def paths(self) -> Paths:
        return Paths(self.folder, self.repo)

    def shell(self, mark: str, cancel_scope: CancelScope, limits: Limits) -> Shell:
        """Return the shell for a run's commands. Their processes can be found by the `mark`."""
        wrapper = preflight.wrapper(self.workspace, self.folder)
        launcher = Launcher(mark, wrapper, current_meter=current_meter)
        return Shell(launcher, cancel_scope, limits.check_seconds)


def _env_files(folder: Path) -> list[Path]:
    """Return the `.env` files, except samples and committed files, which hold no real secret."""
    try:
        untracked = items(git(folder, "ls-files", "-z", "--others", "--directory"))
        files = [folder / os.fsdecode(path) for path in untracked]
    except (GitError, OSError):  # it is in no repository
        files = [folder]
    files += [inner for each in files if each.is_dir() for inner in each.glob(".env*")]
    samples = (".example", ".sample", ".template", ".dist")
    return [f for f in files if f.name.startswith(".env") and not f.name.endswith(samples)]


@dataclass(frozen=True)
class RunContext:
    """Everything that the jobs of one run share."""

    run_id: str
    db: Address | None
    roster: Roster
    agents: dict[str, Agent]
    meter: RunMeter
    folder: Path
    shell: Shell
    workspace: GitWorkspace | None
    notices: list[str]
    check_functions: dict[str, CheckFunction] = field(default_factory=dict)
    """The functions of the Python checks, by the id of the user's task."""
    checks: Checks = field(default_factory=Checks)
    incidents: deque[Incident] = field(default_factory=deque)

    @property
    def budget(self) -> Budget:
        return self.meter.budget

    @property
    def secrets(self) -> Secrets:
        return self.meter.secrets

    def under(self, cancel_scope: CancelScope) -> "RunContext":
        """Return a context whose checks and setups end when this scope is cancelled."""
        shell = replace(self.shell, cancel_scope=cancel_scope)
        workspace = self.workspace and self.workspace.under(cancel_scope)
        return replace(self, shell=shell, workspace=workspace)

    def find_checks(self, goal: Goal) -> dict[str, CheckFunction]:
        """Return the functions of a goal's Python checks. Raise `InputError` if one is missing."""
        return self.roster.check_functions.find(self.run_id, goal)

    def for_goal(self, goal: Goal) -> "RunContext":
        """Return the context for an amended goal. Raise `InputError` if its checks cannot run."""
        functions = self.find_checks(goal)
        with as_bad_input(), metering_preflight(self.meter):
            if self.workspace:
                preflight.in_workspace(goal, [], self.folder, self.workspace)
            else:
                preflight.in_folder(goal, [], self.folder, self.shell)
        shell = self.workspace.shell if self.workspace else self.shell
        return replace(self, shell=shell, check_functions=self.check_functions | functions)


@dataclass(frozen=True)
class ContextBuilder:
    """Builds the `RunContext` of one session."""

    driver: Driver
    roster: Roster
    location: Location
    store: Store
    cancel_scope: CancelScope
    threads: Threads
    start: str | None = None
    """The commit that the run's work is on top of, if the run has begun."""
    try_guard_on: str | None = None
    """For a run that has begun, a commit on which its present guard has never run."""

    def context(
        self,
        goal: Goal,
        limits: Limits,
        opened: Opened | None,
        *,
        is_new: bool,
        roles: Iterable[str],
    ) -> RunContext:
        """Return the context for the `roles` that run here, or raise `InputError`."""
        run_id, roster, folder = self.driver.run_id, self.roster, self.location.folder
        self.location.remember_keys()
        functions = roster.check_functions.find(run_id, goal)
        notices = cleanup.clean_up_dead_drivers(self.store, run_id, but=self.driver)
        outer = _outer_meter()
        budget = Budget(self.store.journal(run_id), limits, outer.account if outer else None)
        secrets = Secrets(role.agent for role in roster.roles.values())
        agents = {name: agent_for(roster.roles[name], limits, folder) for name in roles}
        here = [roster.roles[name] for name in agents]
        shell = self.location.shell(self.driver.mark, self.cancel_scope, limits)
        meter = run_meter(budget, self.store.calls(run_id), secrets, outer)
        flakes: list[CheckRun] = []
        with as_bad_input(), metering_preflight(meter):
            if workspace := self._workspace(shell, goal, opened, is_new=is_new):
                preflight.in_workspace(goal, here, folder, workspace)
                start = self.start or (opened and opened.head) or workspace.repository.start
                try_on = self.try_guard_on if opened else start
                said, flakes = set_up_guard(workspace, self.store.payloads(run_id), start, try_on)
                notices += said
                if opened is None:
                    require_working_hooks(workspace, goal)
                shell = workspace.shell
            else:
                preflight.in_folder(goal, here, folder, shell)
            if opened is None:
                notices += preflight.notices(goal, roster, limits, workspace)
                notices += notices_of_unnamed_checks(goal) if self.store.address else ()
                if workspace:
                    workspace.repository.create_branch()
        meter.secrets = Secrets()  # with the keys of the files that the workspace copies
        db, checks = self.store.address, Checks(limits.checks_at_once, self.threads)
        context = RunContext(
            run_id, db, roster, agents, meter, folder, shell, workspace, notices, functions, checks
        )
        for flake in flakes:
            context.checks.flaky.add(flake.command)
            reason = meter.secrets.redact(describe_flake(flake))
            context.incidents.append(Incident(kind=Kind.FLAKY, reason=reason))
        if opened:  # a recorded turn may have left content that its landing needs
            context.incidents.extend(take_worker_reports(self.store.payloads(run_id), workspace))
        return context

    def _workspace(
        self, shell: Shell, goal: Goal, opened: Opened | None, *, is_new: bool
    ) -> GitWorkspace | None:
        settings, driver = self.location.workspace, self.driver
        if opened and (opened.branch is None) != (settings is None):
            began = "in a workspace" if opened.branch else "with no workspace"
            raise InputError(f"run {driver.run_id!r} began {began}, and must go on that way")
        if settings is None:
            return None
        require_lock = partial(self.store.drivers.stops, driver)  # raises if the lock is lost
        repository = Repository(settings.repo, driver.run_id, driver.mark, require_lock)
        repository.require_writable()
        if opened is None:
            repository.require_free_name(may_be_ours=not is_new)
        elif repository.tip() is None:
            raise InputError(
                f"{repository.path} has no branch {repository.branch} to go on with. If you have "
                "deleted it, `handrail status` names its commit: make the branch there again"
            )
        return GitWorkspace(settings, repository, driver.home, shell, goal, self.store.address)


@contextmanager
def as_bad_input() -> Iterator[None]:
    """Raise an error from git or the file system as an `InputError`."""
    try:
        yield
    except (WorkspaceError, OSError) as error:
        raise InputError(str(error)) from None


@contextmanager
def metering_preflight(run: RunMeter, ticket: str = "") -> Iterator[None]:
    """Meter the model calls of the setup and the guard, which run before any turn."""
    meter = Meter(run, Payer("preflight", GOAL, "", ticket), TurnFacts())
    try:
        with meter.in_use():
            yield
    except TurnEnded as error:
        if isinstance(ending := meter.account.ending, Starved):
            cause = f"it needs {ending.needs}. Raise {ending.cap}"
        else:
            cause = ending.detail if ending else str(error)
        raise InputError(f"a model call of the setup or the guard failed: {cause}") from None


def _outer_meter() -> Meter | None:
    """Return the meter of the turn that this run is nested in, if there is one."""
    if (meter := current_meter()) is None or is_reserved():
        return None
    levels = meter.account.levels
    if len(levels) >= (max_depth := levels[-1].budget.limits.max_depth):
        raise InputError(f"teams are nested in each other's turns past max_depth, {max_depth}")
    return meter


def take_worker_reports(payloads: Payloads, workspace: GitWorkspace | None) -> Iterator[Incident]:
    """Store the edits and LFS content that remote workers have sent, and yield their incidents."""
    for payload in payloads.listed("news"):
        if "incident" in payload.label:
            yield Incident.model_validate(payload.label["incident"])
        elif workspace and "lfs" in payload.label:
            if store := workspace.repository.lfs:
                store.add(payloads.content(payload))
        elif workspace:
            try:
                unpack(workspace.trees.gitdir, payloads.content(payload))
                workspace.repository.keep(workspace.trees.gitdir, **payload.label["edits"])
            except (WorkspaceError, OSError) as error:
                reason = f"a worker's edits could not be put under a ref: {error}"
                yield Incident(kind=Kind.NOTICE, reason=reason)
        payloads.remove(payload)
