"""What a worker keeps for one run: the state, the budget and the clones."""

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
from handrail.agents import agent_for
from handrail.budget.shared import SharedBudget
from handrail.calls import run_meter
from handrail.errors import InputError, StorageError
from handrail.models import Finished, Halt, Incident, Lease, Receipt, Stage
from handrail.process import new_mark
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
from handrail.runtime.context import Location, RunContext, as_bad_input, metering_preflight
from handrail.runtime.jobs import check_due, outcome_of
from handrail.runtime.relay import Relay
from handrail.runtime.streams import Listener
from handrail.runtime.turns import F, Job
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.objects import Objects
from handrail.state.values import stored_alone
from handrail.store import Store
from handrail.store.checkpoints import Checkpoints
from handrail.store.workers import Order, OrderStage
from handrail.threads import CancelScope, Stopped, spawn
from handrail.workspace.checks import Checks
from handrail.workspace.clones import Clone
from handrail.workspace.git import WorkspaceError, patch_of
from handrail.workspace.workspace import GitWorkspace, keep_unsaved

_SUFFIX = ".worker"


@dataclass(frozen=True)
class WorkerContext:
    """What a worker uses for every run."""

    store: Store
    roster: Roster
    location: Location
    roles: list[str]
    """The ids of the roles that the worker serves."""


class WorkerRun:
    """A worker's part in one run, for as long as that run has the same driver."""

    def __init__(self, worker: WorkerContext, run_id: str) -> None:
        self.run_id, self.idle_since = run_id, time.monotonic()
        self._worker, self._orders = worker, worker.store.orders(run_id)
        self._checkpoints = Checkpoints(worker.store.connection)
        self._view_number, self._view = 0, StateView({})
        self._context: RunContext | None = None
        self._folders: WorkerFolders | None = None
        self._listener: Listener | None = None
        self._lock = threading.Lock()
        self._turn_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def take(
        self, request: TurnRequest, order: Order, cancel_scope: CancelScope
    ) -> Finished | Halt | None:
        """Take a turn, and return its outcome, or None if it was interrupted.

        Raises `InputError` if this worker cannot serve the run.
        """
        # A worker that was thought dead may be given a turn that it is still running.
        with suppress(Stopped), _acquired(self._turn_locks[order.lease_id], cancel_scope):
            with _acquired(self._lock, cancel_scope):
                view = self._view_for(request)
                context = self._context or self._build_context(view, order.ticket, cancel_scope)
                self._context = context
            if (lease := view.leases.get(order.lease_id)) is None:
                return None
            if lease.role not in context.agents:
                raise InputError(f"its spec or team has role {lease.role!r} on another task queue")
            context = context.under(cancel_scope)
            _find_amended_check(context, view, lease)
            on_check = partial(self._note_check, order.ticket)
            trace = tracing.carried(request.trace)
            try:
                job = _WorkerJob(
                    context, view, lease, cancel_scope, trace, None, on_check, order.ticket
                )
                fence = partial(_under_ticket, context, order.ticket)
                relay = Relay(self._worker.store, self.run_id, fence=fence)
                return outcome_of(replace(job, relay=relay, listener=self._listener))
            finally:
                if self._folders:
                    self._folders.keep_edits(lease.id)
        return None

    def close(self) -> None:
        if self._context:
            self._context.meter.is_over = True
        if self._folders:
            self._folders.clear()

    def _view_for(self, request: TurnRequest) -> StateView:
        """Return the state at the request's checkpoint, or a later one that is already read."""
        saved = self._checkpoints.latest(self.run_id, checkpoint_id=request.checkpoint)
        if saved and saved.number > self._view_number:
            view = self._checkpoints.view(saved)
            if self._context and self._context.workspace:
                cast(Mirror, self._context.workspace.repository).catch_up()
            self._view_number, self._view = saved.number, view
        return self._view

    def _build_context(self, view: StateView, ticket: str, cancel_scope: CancelScope) -> RunContext:
        store, roster, location = self._worker.store, self._worker.roster, self._worker.location
        stored = RunSettings.model_validate(store.payloads(self.run_id).listed("terms")[-1].label)
        require_same_team(team_fingerprint(roster, location.workspace), stored.team)
        location.remember_keys()
        self._listener = Listener(stored.stream, self._send_chunk) if stored.stream else None
        limits, folder, db, mark = stored.limits, location.folder, store.address, new_mark()
        roles = [roster.roles[name] for name in self._worker.roles]
        agents = {role.id: agent_for(role, limits, folder) for role in roles}
        secrets = Secrets(role.agent for role in roster.roles.values())
        meter = run_meter(
            SharedBudget(store, self.run_id, limits), store.calls(self.run_id), secrets
        )
        shell = location.shell(mark, cancel_scope, limits)
        runs_checks, workspace = bool(agents.keys() & {*roster.workers}), None
        goal = view.whole_goal()
        only_reviews = all(role.lane == "reviewer" for role in roles)
        functions = {} if only_reviews else roster.check_functions.find(self.run_id, goal)
        with as_bad_input(), metering_preflight(meter, ticket):
            if stored.seed and location.workspace:
                self.close()
                self._folders = folders = WorkerFolders.new(store, self.run_id, mark)
                mirror = cancel_scope.wait_for(
                    spawn(partial(folders.mirror, stored.seed, location.workspace.repo))
                )
                settings = location.workspace.model_copy(update={"repo": mirror.path})
                workspace = GitWorkspace(settings, mirror, folders.clones, shell, goal, db)
                workspace.put_first_on_path(stored.seed.import_roots)
                if runs_checks:
                    preflight.in_workspace(goal, roles, folder, workspace)
                shell = workspace.shell
            elif runs_checks:
                preflight.in_folder(goal, roles, folder, shell)
        meter.secrets = Secrets()  # with the keys of the files that the workspace copies
        checks = Checks(view.limits.checks_at_once)
        return RunContext(
            self.run_id, db, roster, agents, meter, folder, shell, workspace, [], functions, checks
        )

    def _send_chunk(self, chunk: object) -> None:
        assert self._context is not None
        stored, _ = stored_alone(chunk, Objects(), self._context.secrets)
        with suppress(StorageError):  # the turn will find out by itself
            self._worker.store.payloads(self.run_id).send("stream", stored)

    def _note_check(self, ticket: str) -> None:
        self._orders.move(ticket, OrderStage.CHECKING, OrderStage.WORKING)


class _WorkerJob(Job):
    """A job that can record its result only while its order exists."""

    def record(self, finished: F) -> F:
        with suppress(StorageError):  # try twice, so one broken connection does not lose the turn
            return self._record_under_ticket(finished)
        return self._record_under_ticket(finished)

    def _record_under_ticket(self, finished: F) -> F:
        with _under_ticket(self.context, self.ticket) as budget:
            if isinstance(finished, Receipt) and self.context.workspace and not finished.check:
                mirror = cast(Mirror, self.context.workspace.repository)
                mirror.send_lfs(patch_of(finished.change))
            finished = super().record(finished)
            if not (isinstance(finished, Receipt) and check_due(self, finished)):
                budget.orders.end(self.ticket)
            return finished

    def report(self, incident: Incident) -> None:
        with suppress(StorageError):
            cast(SharedBudget, self.context.budget).payloads.report(incident)


@contextmanager
def _under_ticket(context: RunContext, ticket: str) -> Iterator[SharedBudget]:
    """Begin a transaction, and raise `StorageError` unless the order still exists."""
    budget = cast(SharedBudget, context.budget)
    with budget.journal.transaction():
        budget.require_order(ticket, *OrderStage)
        yield budget


def _find_amended_check(context: RunContext, view: StateView, lease: Lease) -> None:
    """Look up the task's Python check again, since an amendment may have changed it."""
    if lease.stage == Stage.WORK and not view.is_workflow:
        top = view.ancestry(lease.task_id)[-1]
        goal = view.goal.model_copy(update={"tasks": [top.task] * top.is_listed})
        context.check_functions.update(context.find_checks(goal))


@contextmanager
def _acquired(lock: threading.Lock, cancel_scope: CancelScope) -> Iterator[None]:
    while not lock.acquire(timeout=0.2):
        cancel_scope.check()
    try:
        yield
    finally:
        lock.release()


class WorkerFolders:
    """The temporary folders of a `WorkerRun`, with its mirror and its clones."""

    def __init__(self, store: Store, run_id: str, home: Path) -> None:
        """Lock the folders. Raise `Timeout` if another worker has them."""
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
        return Mirror.create(self._home / "mirror", self._run_id, payloads, seed, checkout)

    def keep_edits(self, lease_id: str | None = None) -> None:
        """Send the driver the unrecorded edits of one interrupted turn, or of all turns."""
        store, run_id = self._store, self._run_id
        for clone in Clone.found_in(self.clones):
            with suppress(FileNotFoundError):  # its turn has ended just now
                turn = clone.unsaved_turn()
                if turn and lease_id in (None, turn.lease_id) and store.find_run(run_id):
                    [path] = (self._home / "mirror").iterdir()
                    clone.remove_stale_locks()
                    keep_unsaved(clone, Mirror(path, run_id, store.payloads(run_id)))

    def clear(self) -> None:
        self.keep_edits()
        remove_tree(self.clones)
        remove_tree(self._home)
        self._lock.release()


def clean_up_dead_workers(store: Store) -> None:
    """Save the edits and remove the folders that this database's killed workers left here."""
    for about in Path(tempfile.gettempdir()).glob(f"handrail-*{_SUFFIX}/about"):
        with suppress(Timeout, OSError, ValueError, InputError, WorkspaceError):
            db, run_id = json.loads(about.read_text())
            if db == str(store.address) and about.stat().st_uid == os.getuid():
                WorkerFolders(store, run_id, about.parent).clear()
