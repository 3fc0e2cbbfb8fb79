"""A worker's part in one run, under one driver: the state, the budget and the clones."""

import json
import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, cast

from filelock import FileLock, Timeout

from handrail import tracing
from handrail.agents import Agent, agent_for
from handrail.budget.shared import SharedBudget
from handrail.calls import install
from handrail.errors import InputError, StorageError
from handrail.models import Finished, Halt, Incident, Receipt
from handrail.process import Launcher, new_mark
from handrail.remote.commits import Mirror
from handrail.remote.protocol import (
    RunSettings,
    StartCommit,
    TurnRequest,
    require_same_team,
    team_fingerprint,
)
from handrail.runtime import preflight
from handrail.runtime.cleanup import remove_tree
from handrail.runtime.context import Location, RunContext, as_bad_input
from handrail.runtime.jobs import check_due, outcome_of
from handrail.runtime.turns import F, Job
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.view import SharedView
from handrail.store import Store
from handrail.store.checkpoints import Checkpoints
from handrail.store.workers import Order, OrderStage
from handrail.threads import CancelScope, Stopped, spawn
from handrail.workspace.clones import Clone
from handrail.workspace.git import WorkspaceError, patch_of
from handrail.workspace.shell import Shell
from handrail.workspace.workspace import GitWorkspace, keep_unsaved


@dataclass(frozen=True)
class WorkerContext:
    """What a worker has, whatever the run."""

    store: Store
    roster: Roster
    location: Location
    roles: list[str]
    """Those that it serves."""


class WorkerRun:
    def __init__(self, kit: WorkerContext, run_id: str) -> None:
        self.run_id, self.idle_since = run_id, time.monotonic()
        self._kit, self._orders = kit, kit.store.orders(run_id)
        self._checkpoints = Checkpoints(kit.store.connection)
        self._read, self._view = 0, StateView({})
        self._context: RunContext | None = None
        self._folders: WorkerFolders | None = None
        self._lock = threading.Lock()
        self._turn_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def take(
        self, request: TurnRequest, order: Order, cancel_scope: CancelScope
    ) -> Finished | Halt | None:
        """None if it was cut short. Raises `InputError` if this worker cannot serve the run."""
        # A worker that was taken for dead may be given its own turn again.
        with suppress(Stopped), _held(self._turn_locks[order.lease_id], cancel_scope):
            with _held(self._lock, cancel_scope):
                view = self._view_for(request)
                self._context = context = self._context or self._run_cancellably(view, cancel_scope)
            if (lease := view.leases.get(order.lease_id)) is None:
                return None
            if lease.role not in context.agents:
                raise InputError(f"its spec or team has role {lease.role!r} on another task queue")
            context = _under(context, cancel_scope)
            on_check = partial(self._note_check, order.ticket)
            trace = tracing.carried(request.trace)
            try:
                job = _OrderedJob(
                    context, view, lease, cancel_scope, trace, None, on_check, order.ticket
                )
                return outcome_of(job)
            finally:
                if self._folders:
                    self._folders.keep_edits(lease.id)
        return None

    def close(self) -> None:
        if self._folders:
            self._folders.clear()

    def _view_for(self, request: TurnRequest) -> StateView:
        """A later state will do, and costs less to read than an earlier one."""
        saved = self._checkpoints.latest(self.run_id, checkpoint_id=request.checkpoint)
        if saved and saved.number > self._read:
            view = self._checkpoints.view(saved, SharedView)
            if self._context and self._context.workspace:
                cast(Mirror, self._context.workspace.repository).catch_up()
            self._read, self._view = saved.number, view
        return self._view

    def _run_cancellably(self, view: StateView, cancel_scope: CancelScope) -> RunContext:
        store, roster, location = self._kit.store, self._kit.roster, self._kit.location
        terms = RunSettings.model_validate(store.payloads(self.run_id).listed("terms")[-1].label)
        require_same_team(team_fingerprint(roster, location.workspace), terms.team)
        location.remember_keys()
        limits, folder, mark = terms.limits, location.folder, new_mark()
        agents: dict[str, Agent] = {
            name: agent_for(roster.roles[name], limits, folder) for name in self._kit.roles
        }
        shell = Shell(
            Launcher(mark, preflight.wrapper(location.workspace, location.folder)),
            cancel_scope,
            limits.check_seconds,
        )
        here = [roster.roles[name] for name in agents]
        runs_checks, workspace = bool(agents.keys() & {*roster.workers}), None
        with as_bad_input():
            if terms.seed and location.workspace:
                self.close()
                self._folders = folders = WorkerFolders.new(store, self.run_id, mark)
                mirror = cancel_scope.wait_for(
                    spawn(partial(folders.mirror, terms.seed, location.workspace.repo))
                )
                settings = location.workspace.model_copy(update={"repo": mirror.path})
                goal = view.whole_goal()
                workspace = GitWorkspace(
                    settings, mirror, folders.clones, shell, goal, store.address
                )
                workspace.put_first_on_path(terms.seed.import_roots)
                if runs_checks:
                    preflight.in_workspace(goal, here, folder, workspace, has_begun=True)
                shell = workspace.shell
            elif runs_checks:
                preflight.in_folder(view.whole_goal(), here, folder, shell)
        install()
        budget = SharedBudget(store, self.run_id, limits)
        keys = Secrets(role.agent for role in roster.roles.values())
        place = (self.run_id, store.address, roster)
        return RunContext(*place, agents, budget, folder, shell, workspace, keys, notices=[])

    def _note_check(self, ticket: str) -> None:
        self._orders.move(ticket, OrderStage.CHECKING, OrderStage.WORKING)


class _OrderedJob(Job):
    def record(self, finished: F) -> F:
        with suppress(StorageError):  # a connection that breaks just now must not cost the turn
            return self._record_under_ticket(finished)
        return self._record_under_ticket(finished)

    def _record_under_ticket(self, finished: F) -> F:
        budget = cast(SharedBudget, self.context.budget)
        with budget.journal.alone():
            budget.require_order(self.ticket, *OrderStage)
            if isinstance(finished, Receipt) and self.context.workspace and not finished.check:
                mirror = cast(Mirror, self.context.workspace.repository)
                mirror.send_content(patch_of(finished.change))
            finished = super().record(finished)
            if not (isinstance(finished, Receipt) and check_due(self, finished)):
                budget.orders.end(self.ticket)
            return finished

    def _tell(self, incident: Incident) -> None:
        with suppress(StorageError):
            cast(SharedBudget, self.context.budget).payloads.tell(incident)


def _under(context: RunContext, cancel_scope: CancelScope) -> RunContext:
    shell = replace(context.shell, cancel_scope=cancel_scope)
    return replace(
        context, shell=shell, workspace=context.workspace and context.workspace.under(shell)
    )


@contextmanager
def _held(lock: threading.Lock, cancel_scope: CancelScope) -> Iterator[None]:
    while not lock.acquire(timeout=0.2):
        cancel_scope.check()
    try:
        yield
    finally:
        lock.release()


_SUFFIX = ".worker"


class WorkerFolders:
    def __init__(self, store: Store, run_id: str, home: Path) -> None:
        """Raises `Timeout` while another worker has it."""
        self._store, self._run_id, self._home = store, run_id, home
        self.clones = home.with_suffix("")
        self._lock = FileLock(home / "lock", thread_local=False)
        self._lock.acquire(timeout=0)

    @classmethod
    def new(cls, store: Store, run_id: str, mark: str) -> Self:
        home = Path(tempfile.gettempdir(), f"handrail-{mark}{_SUFFIX}").resolve()
        home.mkdir(mode=0o700)
        folders = cls(store, run_id, home)
        (home / "about").write_text(json.dumps([str(store.address), run_id]))
        return folders

    def mirror(self, seed: StartCommit, checkout: Path) -> Mirror:
        payloads = self._store.payloads(self._run_id)
        return Mirror.make(self._home / "mirror", self._run_id, payloads, seed, checkout)

    def keep_edits(self, lease_id: str | None = None) -> None:
        """Send the driver what is in no receipt: of this turn, which was cut short, or of all."""
        for clone in Clone.found_in(self.clones):
            with suppress(FileNotFoundError):  # its turn has ended just now
                turn = clone.unsaved_turn()
                if (
                    turn
                    and lease_id in (None, turn.lease_id)
                    and self._store.find_run(self._run_id)
                ):
                    [path] = (self._home / "mirror").iterdir()
                    clone.remove_stale_locks()
                    keep_unsaved(
                        clone, Mirror(path, self._run_id, self._store.payloads(self._run_id))
                    )

    def clear(self) -> None:
        self.keep_edits()
        remove_tree(self.clones)
        remove_tree(self._home)
        self._lock.release()


def clean_up_dead_workers(store: Store) -> None:
    """The benches that killed workers of this database have left on this machine."""
    for about in Path(tempfile.gettempdir()).glob(f"handrail-*{_SUFFIX}/about"):
        with suppress(Timeout, OSError, ValueError, InputError, WorkspaceError):
            db, run_id = json.loads(about.read_text())
            if db == str(store.address) and about.stat().st_uid == os.getuid():
                WorkerFolders(store, run_id, about.parent).clear()
