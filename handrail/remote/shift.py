"""A worker's part in one run, under one driver: the state, the budget and the clones."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from handrail import tracing
from handrail.agents import Agent, agent_for
from handrail.budget.shared import SharedBudget
from handrail.errors import InputError, StorageError
from handrail.keys import Keys
from handrail.metering import install
from handrail.process import Launcher, new_mark
from handrail.remote.bench import Bench
from handrail.remote.errand import Errand, Terms
from handrail.remote.likeness import likeness, require_alike
from handrail.remote.mirror import Mirror
from handrail.runtime import preflight
from handrail.runtime.checks import Shell
from handrail.runtime.jobs import check_due, outcome_of
from handrail.runtime.outfit import Means, as_bad_input
from handrail.runtime.repo.trees import patch_of
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.runtime.site import Site
from handrail.runtime.turns import F, Job
from handrail.state import Finished, Halt, Incident, Receipt, Roster, StateView
from handrail.state.view import SharedView
from handrail.store import Store
from handrail.store.checkpoints import Checkpoints
from handrail.store.orders import Order, OrderStage
from handrail.threads import Leash, Stopped, spawn


@dataclass(frozen=True)
class Kit:
    """What a worker has, whatever the run."""

    store: Store
    roster: Roster
    site: Site
    roles: list[str]
    """Those that it serves."""


class Shift:
    def __init__(self, kit: Kit, run_id: str) -> None:
        self.run_id, self.idle_since = run_id, time.monotonic()
        self._kit, self._orders = kit, kit.store.orders(run_id)
        self._checkpoints = Checkpoints(kit.store.connection)
        self._read, self._view = 0, StateView({})
        self._means: Means | None = None
        self._bench: Bench | None = None
        self._lock = threading.Lock()
        self._turn_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def take(self, errand: Errand, order: Order, leash: Leash) -> Finished | Halt | None:
        """None if it was cut short. Raises `InputError` if this worker cannot serve the run."""
        # A worker that was taken for dead may be given its own turn again.
        with suppress(Stopped), _held(self._turn_locks[order.lease_id], leash):
            with _held(self._lock, leash):
                view = self._view_for(errand)
                self._means = means = self._means or self._outfit(view, leash)
            if (lease := view.leases.get(order.lease_id)) is None:
                return None
            if lease.role not in means.agents:
                raise InputError(f"its spec or team has role {lease.role!r} on another task queue")
            means = _under(means, leash)
            on_check = partial(self._note_check, order.ticket)
            context = tracing.carried(errand.trace)
            try:
                job = _OrderedJob(means, view, lease, leash, context, None, on_check, order.ticket)
                return outcome_of(job)
            finally:
                if self._bench:
                    self._bench.keep_edits(lease.id)
        return None

    def close(self) -> None:
        if self._bench:
            self._bench.clear()

    def _view_for(self, errand: Errand) -> StateView:
        """A later state will do, and costs less to read than an earlier one."""
        saved = self._checkpoints.latest(self.run_id, checkpoint_id=errand.checkpoint)
        if saved and saved.number > self._read:
            view = self._checkpoints.view(saved, SharedView)
            if self._means and self._means.workspace:
                cast(Mirror, self._means.workspace.repository).catch_up()
            self._read, self._view = saved.number, view
        return self._view

    def _outfit(self, view: StateView, leash: Leash) -> Means:
        store, roster, site = self._kit.store, self._kit.roster, self._kit.site
        terms = Terms.model_validate(store.parcels(self.run_id).listed("terms")[-1].label)
        require_alike(likeness(roster, site.workspace), terms.team)
        site.remember_keys()
        limits, folder, mark = terms.limits, site.folder, new_mark()
        agents: dict[str, Agent] = {
            name: agent_for(roster.roles[name], limits, folder) for name in self._kit.roles
        }
        shell = Shell(Launcher(mark, preflight.wrapper(site)), leash, limits.check_seconds)
        here = [roster.roles[name] for name in agents]
        runs_checks, workspace = bool(agents.keys() & {*roster.workers}), None
        with as_bad_input():
            if terms.seed and site.workspace:
                self.close()
                self._bench = bench = Bench.new(store, self.run_id, mark)
                mirror = leash.wait_for(
                    spawn(partial(bench.mirror, terms.seed, site.workspace.repo))
                )
                settings = site.workspace.model_copy(update={"repo": mirror.path})
                goal = view.whole_goal()
                workspace = GitWorkspace(settings, mirror, bench.clones, shell, goal, store.address)
                workspace.put_first_on_path(terms.seed.import_roots)
                if runs_checks:
                    preflight.in_workspace(goal, here, folder, workspace, has_begun=True)
                shell = workspace.shell
            elif runs_checks:
                preflight.in_folder(view.whole_goal(), here, folder, shell)
        install()
        budget = SharedBudget(store, self.run_id, limits)
        keys = Keys(role.agent for role in roster.roles.values())
        place = (self.run_id, store.address, roster)
        return Means(*place, agents, budget, folder, shell, workspace, keys, notices=[])

    def _note_check(self, ticket: str) -> None:
        self._orders.move(ticket, OrderStage.CHECKING, OrderStage.WORKING)


class _OrderedJob(Job):
    def record(self, finished: F) -> F:
        with suppress(StorageError):  # a connection that breaks just now must not cost the turn
            return self._record_under_ticket(finished)
        return self._record_under_ticket(finished)

    def _record_under_ticket(self, finished: F) -> F:
        budget = cast(SharedBudget, self.means.budget)
        with budget.journal.alone():
            budget.require_order(self.ticket, *OrderStage)
            if isinstance(finished, Receipt) and self.means.workspace and not finished.check:
                mirror = cast(Mirror, self.means.workspace.repository)
                mirror.send_content(patch_of(finished.change))
            finished = super().record(finished)
            if not (isinstance(finished, Receipt) and check_due(self, finished)):
                budget.orders.end(self.ticket)
            return finished

    def _tell(self, incident: Incident) -> None:
        with suppress(StorageError):
            cast(SharedBudget, self.means.budget).parcels.tell(incident)


def _under(means: Means, leash: Leash) -> Means:
    shell = replace(means.shell, leash=leash)
    return replace(means, shell=shell, workspace=means.workspace and means.workspace.under(shell))


@contextmanager
def _held(lock: threading.Lock, leash: Leash) -> Iterator[None]:
    while not lock.acquire(timeout=0.2):
        leash.check()
    try:
        yield
    finally:
        lock.release()
