"""A session whose turns go to workers. Landings and the audit stay with the driver."""

import logging
import math
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from handrail import tracing
from handrail.errors import InputError
from handrail.metering import current_meter
from handrail.remote.dispatch import SECONDS_BETWEEN_OUTAGES, Dispatch
from handrail.remote.endpoint import Endpoint
from handrail.remote.errand import VERSION, Errand, Terms
from handrail.remote.likeness import likeness
from handrail.remote.shipping import Shipper, start_of
from handrail.runtime.jobs import halt_for
from handrail.runtime.outfit import Means, Outfitter, as_bad_input
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.session import Session
from handrail.runtime.site import Site
from handrail.runtime.turns import Job
from handrail.state import Arrival, Goal, Halt, Incident, Kind, Limits, Opened, Roster, StateView
from handrail.store import Store
from handrail.store.connection import SECONDS_TO_COME_BACK
from handrail.store.orders import IN_FORCE, Order, OrderStage

SECONDS_UNSERVED = 3
"""After this long, a task queue that no worker takes from is remarked on."""

notices = logging.getLogger("handrail.notices")
"""Gets those that a program with no view of the ledger must not miss."""


class RemoteSession(Session):
    def __init__(
        self, run_id: str, roster: Roster, site: Site, store: Store, endpoint: Endpoint
    ) -> None:
        super().__init__(run_id, roster, site, store)
        self._endpoint, self._orders = endpoint, store.orders(run_id)
        self._shipper: Shipper | None = None
        self._inherited: dict[str, Order] = {}
        """By lease, those that an earlier driver gave and no job has taken up."""
        self._earlier_leases: set[str] = set()
        self._unserved_since: dict[str, float] = {}
        self._told: set[str] = set()
        self._outage_lock, self._outage_at = threading.Lock(), -math.inf

    def _get_means(
        self, outfitter: Outfitter, goal: Goal, limits: Limits, opened: Opened | None, is_new: bool
    ) -> Means:
        if current_meter():
            raise InputError("a run inside a turn cannot have an executor: it spends that turn's")
        self._store.note_executor(self.run_id, self._endpoint.url)
        self._temporal = self._endpoint.connect()
        for order in self._orders.all():
            if order.stage in IN_FORCE:
                self._inherited[order.lease_id] = order
            else:
                self._orders.end(order.ticket)
        parcels, seed = self._store.parcels(self.run_id), None
        with as_bad_input():
            settings = self._site.workspace
            start = start_of(settings, self.run_id, opened) if settings else ""
            means = outfitter.means(goal, limits, opened, is_new=is_new, roles=())
            if means.workspace:
                self._shipper = Shipper(means.workspace, parcels, start)
                seed = self._shipper.seed(self._site.folder)
        team = likeness(self._roster, self._site.workspace)
        parcels.send("terms", Terms(limits=limits, team=team, seed=seed).to_json())
        return means

    def _work_for(self, job: Job) -> Callable[[], Arrival | None]:
        if self._shipper and self._shipper.lfs:
            self._take_parcels()  # the content that this job's patch points to
        if not job.lease.is_turn:
            return super()._work_for(job)
        is_sqlite = isinstance(self._store.address, Path)
        errand = Errand(
            version=VERSION,
            run_id=self.run_id,
            driver=self._driver.mark,
            db=str(self._store.address),
            sqlite_host=socket.gethostname() if is_sqlite else None,
            ticket="",
            checkpoint=self._store.checkpoints.last_added[self.run_id],
            trace=tracing.carrier(),
        )
        return partial(self._on_a_worker, job, errand)

    def _on_a_worker(self, job: Job, errand: Errand) -> Arrival | None:
        try:
            if self._shipper:
                self._shipper.ship_for(job)
        except (WorkspaceError, OSError) as error:
            return halt_for(job, error)
        order = self._inherited.pop(job.lease.id, None)
        reach = (self._temporal, self._endpoint)
        dispatch = Dispatch(job, self._store, *reach, errand, order, self._note_outage)
        return dispatch.outcome(is_new=job.lease.id not in self._earlier_leases)

    def _open(self, view: StateView) -> Opened:
        self._earlier_leases = set(view.leases)
        return super()._open(view)

    def _next(self, view: StateView, wind_up: bool) -> Arrival:
        arrival = super()._next(view, wind_up)
        # It may be the last, and what workers have told since the last look must reach the ledger.
        if isinstance(arrival, Halt) or not self._pool.jobs:
            self._take_parcels()
        return arrival

    def _end_jobs(self) -> None:
        super()._end_jobs()
        while self._inherited and self.has_opened:
            self._orders.end(self._inherited.popitem()[1].ticket)

    def _look(self) -> None:
        super()._look()
        self._take_parcels()
        orders, now = self._orders.all(), self._pool.now()
        for order in orders:
            if order.stage == OrderStage.CHECKING:
                self._checking_since.setdefault(order.lease_id, now)
        self._tell_of_unserved(orders, now)

    def _tell_of_unserved(self, orders: list[Order], now: float) -> None:
        """Once for each task queue, until it has been served again."""
        queues = {name: self._endpoint.queue_of(role) for name, role in self._roster.roles.items()}
        orders = [order for order in orders if order.role in queues]  # a resume may drop a role
        served = {queues[order.role] for order in orders if order.worker}
        self._told -= served
        waiting = {o.ticket: queues[o.role] for o in orders if queues[o.role] not in served}
        self._unserved_since = {each: self._unserved_since.get(each, now) for each in waiting}
        for ticket, queue in waiting.items():
            if now - self._unserved_since[ticket] >= SECONDS_UNSERVED and queue not in self._told:
                self._told.add(queue)
                self._tell(
                    f"waiting for a worker: none takes turns from the task queue {queue!r} of "
                    f"{self._endpoint}. `handrail worker SPEC` starts one, given this --executor "
                    "and --db"
                )

    def _note_outage(self, cause: str) -> None:
        with self._outage_lock:
            now = self._pool.now()
            is_news, self._outage_at = now - self._outage_at > SECONDS_BETWEEN_OUTAGES, now
        if is_news:
            patience = f"it has {SECONDS_TO_COME_BACK} s to come back"
            self._tell(f"cannot reach {self._endpoint}, and {patience}: {cause}")

    def _tell(self, notice: str) -> None:
        self._means.incidents.append(Incident(kind=Kind.NOTICE, reason=notice))
        notices.warning("run %s: %s", self.run_id, notice)
