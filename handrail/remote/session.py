"""A session whose turns go to workers. Landings and the audit stay with the driver."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from handrail import tracing
from handrail.calls import current_meter
from handrail.errors import InputError, plural, requiring_extra
from handrail.models import (
    Failed,
    Finished,
    Goal,
    Halt,
    Incident,
    Kind,
    Limits,
    Opened,
    RunEvent,
    RunReason,
)
from handrail.remote.commits import CommitSender, start_of
from handrail.remote.protocol import (
    VERSION,
    Endpoint,
    IdTaken,
    Reply,
    RunSettings,
    TurnRequest,
    Unreachable,
    WorkerDied,
    team_fingerprint,
)
from handrail.runtime.context import ContextBuilder, Location, RunContext, as_bad_input
from handrail.runtime.jobs import halt_for, whole_record
from handrail.runtime.session import Session
from handrail.runtime.turns import Job
from handrail.state import Roster, StateView
from handrail.store import Store
from handrail.store.connection import SECONDS_TO_COME_BACK, as_key
from handrail.store.workers import IN_FORCE, Order, OrderStage
from handrail.threads import Stopped
from handrail.workspace.git import WorkspaceError

if TYPE_CHECKING:
    from handrail.remote.temporal import Temporal


SECONDS_UNSERVED = 3
"""After this long, a task queue that no worker takes from is remarked on."""

notices = logging.getLogger("handrail.notices")
"""Gets those that a program with no view of the ledger must not miss."""


class RemoteSession(Session):
    def __init__(
        self, run_id: str, roster: Roster, location: Location, store: Store, endpoint: Endpoint
    ) -> None:
        super().__init__(run_id, roster, location, store)
        self._endpoint, self._orders = endpoint, store.orders(run_id)
        self._sender: CommitSender | None = None
        self._inherited: dict[str, Order] = {}
        """By lease, those that an earlier driver gave and no job has taken up."""
        self._earlier_leases: set[str] = set()
        self._unserved_since: dict[str, float] = {}
        self._told: set[str] = set()
        self._outage_lock, self._outage_at = threading.Lock(), -math.inf

    def _build_context(
        self,
        builder: ContextBuilder,
        goal: Goal,
        limits: Limits,
        opened: Opened | None,
        is_new: bool,
    ) -> RunContext:
        if current_meter():
            raise InputError("a run inside a turn cannot have an executor: it spends that turn's")
        self._store.note_executor(self.run_id, self._endpoint.url)
        self._temporal = connect(self._endpoint)
        for order in self._orders.all():
            if order.stage in IN_FORCE:
                self._inherited[order.lease_id] = order
            else:
                self._orders.end(order.ticket)
        payloads, seed = self._store.payloads(self.run_id), None
        with as_bad_input():
            settings = self._location.workspace
            start = start_of(settings, self.run_id, opened) if settings else ""
            context = builder.context(goal, limits, opened, is_new=is_new, roles=())
            if context.workspace:
                self._sender = CommitSender(context.workspace, payloads, start)
                seed = self._sender.seed(self._location.folder)
        team = team_fingerprint(self._roster, self._location.workspace)
        payloads.send("terms", RunSettings(limits=limits, team=team, seed=seed).to_json())
        return context

    def _work_for(self, job: Job) -> Callable[[], RunEvent | None]:
        if self._sender and self._sender.lfs:
            self._take_payloads()  # the content that this job's patch points to
        if not job.lease.is_turn:
            return super()._work_for(job)
        is_sqlite = isinstance(self._store.address, Path)
        request = TurnRequest(
            version=VERSION,
            run_id=self.run_id,
            driver=self._driver.mark,
            db=str(self._store.address),
            sqlite_host=socket.gethostname() if is_sqlite else None,
            ticket="",
            checkpoint=self._store.checkpoints.last_added[self.run_id],
            trace=tracing.carrier(),
        )
        return partial(self._on_a_worker, job, request)

    def _on_a_worker(self, job: Job, request: TurnRequest) -> RunEvent | None:
        try:
            if self._sender:
                self._sender.ship_for(job)
        except (WorkspaceError, OSError) as error:
            return halt_for(job, error)
        order = self._inherited.pop(job.lease.id, None)
        reach = (self._temporal, self._endpoint)
        dispatch = Dispatch(job, self._store, *reach, request, order, self._note_outage)
        return dispatch.outcome(is_new=job.lease.id not in self._earlier_leases)

    def _open(self, view: StateView) -> Opened:
        self._earlier_leases = set(view.leases)
        return super()._open(view)

    def _next(self, view: StateView, wind_up: bool) -> RunEvent:
        event = super()._next(view, wind_up)
        # It may be the last, and what workers have told since the last look must reach the ledger.
        if isinstance(event, Halt) or not self._pool.jobs:
            self._take_payloads()
        return event

    def _end_jobs(self) -> None:
        super()._end_jobs()
        while self._inherited and self.has_opened:
            self._orders.end(self._inherited.popitem()[1].ticket)

    def _look(self) -> None:
        super()._look()
        self._take_payloads()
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
        self._context.incidents.append(Incident(kind=Kind.NOTICE, reason=notice))
        notices.warning("run %s: %s", self.run_id, notice)


MOST_TRIES = 3
"""Of a turn whose workers die, which it may be the cause of, or meet trouble."""

SECONDS_BETWEEN_OUTAGES = 25
"""Failures that are further apart than a try can take belong to two."""

_IN_THE_ID = "~"
"""Begins a ticket that is part of its activity's id, because the turn's own was taken."""
_SECONDS_BETWEEN_TRIES = 0.25
_SECONDS_TO_WIND_UP = 6  # a coding CLI gets 3 to report its cost, and a process 1 to end


class Dispatch:
    def __init__(
        self,
        job: Job,
        store: Store,
        temporal: "Temporal",
        endpoint: Endpoint,
        request: TurnRequest,
        order: Order | None,
        on_outage: Callable[[str], None],
    ) -> None:
        """`order` is that of an earlier driver, if it stands."""
        self._job, self._orders = job, store.orders(job.context.run_id)
        self._temporal, self._endpoint = temporal, endpoint
        self._errand, self._order, self._on_outage = request, order, on_outage
        self._prefix = ""
        self._deaths = self._troubles = 0
        self._out_since = self._out_at = -math.inf

    def outcome(self, *, is_new: bool) -> Finished | Halt | None:
        """None if it was cut short. A lease that `is_new` to this session has no receipt yet."""
        outcome: Finished | Halt | None = None if is_new else whole_record(self._job)
        while not (outcome or self._job.cancel_scope.is_stopping):
            outcome = self._give_out() or whole_record(self._job)
        self._end_order()
        return outcome or whole_record(self._job)

    def _give_out(self) -> Finished | Halt | None:
        job, lease = self._job, self._job.lease
        if self._order is None:
            self._order = self._orders.give(lease.id, lease.role, self._prefix)
        else:  # a worker may have claimed it since, or finished it
            self._order = self._orders.find(self._order.ticket)
        if (order := self._order) is None:
            return None
        task_queue = self._endpoint.queue_of(job.context.roster.roles[lease.role])
        request = self._errand.model_copy(update={"ticket": order.ticket})
        carried = self._temporal.carry(
            self._activity_id(order), task_queue, request, has_begun=bool(order.worker)
        )
        try:
            reply = self._wait_for(carried, order)
        except Stopped:
            self._call_off(carried, order)
            return None
        except Unreachable as error:
            return self._ride_out(str(error))
        except WorkerDied:
            return self._after_death(order)
        except IdTaken:
            self._prefix = _IN_THE_ID
            self._end_order()
            return None
        if reply.ending == "recorded":
            self._order = None
        self._end_order()
        return self._after(reply)

    def _activity_id(self, order: Order) -> str:
        turn_id = f"{self._job.context.run_id}/{as_key(self._job.lease.id)}"
        return turn_id + order.ticket if order.ticket.startswith(_IN_THE_ID) else turn_id

    def _wait_for(self, carried: Future[Reply], order: Order) -> Reply:
        cancel_scope = self._job.cancel_scope
        if cancel_scope.is_done_before_a_stop(carried):
            return carried.result()
        if self._orders.move(order.ticket, OrderStage.CALLED_OFF, OrderStage.WAITING):
            raise Stopped  # a stop's grace is for turns that have begun
        return cancel_scope.wait_for(carried)

    def _after(self, reply: Reply) -> Halt | None:
        said = f"{f'worker {reply.worker}' if reply.worker else 'Temporal'}: {reply.detail}"
        self._troubles += reply.ending == "trouble"
        if reply.ending == "halted" or self._troubles >= MOST_TRIES:
            return Halt(reason=reply.reason, detail=said)
        if not (
            reply.ending == "recorded"
            or self._job.cancel_scope.is_stopping
            or whole_record(self._job)
        ):
            self._job.note(Kind.NOTICE, f"{said}; it is given out again")
        return None

    def _after_death(self, order: Order) -> Finished | None:
        worker = (self._orders.find(order.ticket) or order).worker
        self._end_order()
        if not worker or whole_record(self._job):
            return None
        self._deaths += 1
        said = f"worker {worker} has sent no heartbeat"
        if self._deaths < MOST_TRIES:
            self._job.note(Kind.NOTICE, f"{said}; its turn is given out again")
            return None
        failed = Failed(f"{said}, and {plural(MOST_TRIES, 'worker')} have now died in this turn")
        return self._job.record(self._job.receipt(failed))

    def _ride_out(self, cause: str) -> Halt | None:
        """The order stands, as its worker needs only the store."""
        now = time.monotonic()
        if now - self._out_at > SECONDS_BETWEEN_OUTAGES:
            self._out_since = now
        self._out_at = now
        if now - self._out_since > SECONDS_TO_COME_BACK:
            return Halt(reason=RunReason.EXECUTOR, detail=f"cannot reach {self._endpoint}: {cause}")
        self._on_outage(cause)
        time.sleep(_SECONDS_BETWEEN_TRIES)
        return None

    def _call_off(self, carried: Future[Reply], order: Order) -> None:
        """A driver that has lost its lock fails at the first write, and leaves the turn be."""
        try:
            self._orders.move(order.ticket, OrderStage.CALLED_OFF, *IN_FORCE)
            if (self._orders.find(order.ticket) or order).worker:
                wait([carried], _SECONDS_TO_WIND_UP)
            if not carried.done():
                self._temporal.withdraw(self._activity_id(order), order.ticket)
        finally:
            carried.cancel()

    def _end_order(self) -> None:
        if self._order:
            self._orders.end(self._order.ticket)
        self._order = None


def connect(endpoint: Endpoint) -> "Temporal":
    """Raises `Unavailable` if the server cannot be used."""
    with requiring_extra("temporal"):
        from handrail.remote.temporal import Temporal
    return Temporal(endpoint)
