"""The driver's side of remote turns: a session that sends each turn to a worker."""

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
from handrail.budget import is_reserved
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
    Stage,
)
from handrail.models.values import to_json_value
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
from handrail.runtime.jobs import complete_record, halt_for
from handrail.runtime.relay import Relay
from handrail.runtime.session import Session
from handrail.runtime.turns import Job
from handrail.state import Roster, StateView
from handrail.state.objects import Objects
from handrail.state.values import read_alone
from handrail.store import Store
from handrail.store.connection import RECONNECT_SECONDS, as_key
from handrail.store.workers import ACTIVE_STAGES, Order, OrderStage
from handrail.threads import Stopped
from handrail.workspace.git import WorkspaceError

if TYPE_CHECKING:
    from handrail.remote.temporal import Temporal


SECONDS_UNSERVED = 3
"""How long a turn waits on a task queue that no worker serves before the user is told."""

MAX_TRIES = 3
"""How often a turn is tried if its workers fail or die. The turn itself may be the cause."""

SECONDS_BETWEEN_OUTAGES = 25
"""Failures further apart than this, which is more than one try takes, are separate outages."""

_ID_SUFFIX_MARK = "~"
"""The prefix of a ticket that is added to its activity's id, because the plain id was taken."""
_SECONDS_BETWEEN_TRIES = 0.25
_SECONDS_TO_CANCEL = 6  # a coding CLI gets 3 to report its cost, and a process 1 to end

notices = logging.getLogger("handrail.notices")
"""The logger for notices that a program must see even if it does not read the ledger."""


class RemoteSession(Session):
    """A session whose turns run on workers. Landings and the final audit run in the driver."""

    def __init__(
        self, run_id: str, roster: Roster, location: Location, store: Store, endpoint: Endpoint
    ) -> None:
        super().__init__(run_id, roster, location, store)
        self._endpoint, self._orders = endpoint, store.orders(run_id)
        self._relay = Relay(store, run_id) if roster.graph else None
        self._sender: CommitSender | None = None
        self._inherited: dict[str, Order] = {}
        """The orders of an earlier driver that no job has taken over yet, by lease id."""
        self._earlier_leases: set[str] = set()
        self._unserved_since: dict[str, float] = {}
        self._warned_queues: set[str] = set()
        self._outage_lock, self._outage_at = threading.Lock(), -math.inf

    def _build_context(
        self,
        builder: ContextBuilder,
        goal: Goal,
        limits: Limits,
        opened: Opened | None,
        is_new: bool,
    ) -> RunContext:
        if current_meter() and not is_reserved():
            raise InputError("a run inside a turn cannot have an executor: they share one budget")
        self._store.note_executor(self.run_id, self._endpoint.url)
        self._temporal = connect(self._endpoint)
        for order in self._orders.all():
            # A workflow's job has the limits and the answers of the driver that started it.
            if order.stage in ACTIVE_STAGES and not self._roster.graph:
                self._inherited[order.lease_id] = order
            else:
                self._orders.end(order.ticket)
        payloads, seed = self._store.payloads(self.run_id), None
        with as_bad_input():
            settings = self.location.workspace
            start = start_of(settings, self.run_id, opened) if settings else ""
            context = builder.context(goal, limits, opened, is_new=is_new, roles=())
            if context.workspace:
                self._sender = CommitSender(context.workspace, payloads, start)
                seed = self._sender.start_commit(self.location.folder)
        team = team_fingerprint(self._roster, self.location.workspace)
        payloads.remove_all("stream")  # what a killed driver's reader did not get
        stream = to_json_value(self.listener.options) if self.listener else None
        payloads.send(
            "terms", RunSettings(limits=limits, team=team, seed=seed, stream=stream).to_json()
        )
        return context

    def _work_for(self, job: Job) -> Callable[[], RunEvent | None]:
        if self._sender and self._sender.lfs:
            self._take_payloads()  # the Git LFS files that this job's patch points to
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
        return partial(self._run_on_worker, job, request)

    def _run_on_worker(self, job: Job, request: TurnRequest) -> RunEvent | None:
        try:
            if self._sender:
                self._sender.send_for(job)
        except (WorkspaceError, OSError) as error:
            return halt_for(job, error)
        order = self._inherited.pop(job.lease.id, None)
        dispatch = Dispatch(job, self._store, self._temporal, request, order, self._note_outage)
        return dispatch.outcome(is_new=job.lease.id not in self._earlier_leases)

    def _open(self, view: StateView) -> Opened:
        self._earlier_leases = set(view.leases)
        return super()._open(view)

    def _next(self, view: StateView, wind_up: bool) -> RunEvent:
        for lease_id in self._inherited.keys() - view.state["leases"]:  # an amendment ended it
            self._orders.end(self._inherited.pop(lease_id).ticket)
        event = super()._next(view, wind_up)
        self._pass_on_chunks()
        # This may be the last event, and the workers' latest reports must reach the ledger.
        if isinstance(event, Halt) or not self._pool.jobs:
            self._take_payloads()
        return event

    def _end_jobs(self) -> None:
        super()._end_jobs()
        while self._inherited and self.has_opened:
            self._orders.end(self._inherited.popitem()[1].ticket)

    def _poll_store(self) -> None:
        super()._poll_store()
        self._take_payloads()
        self._pass_on_chunks()
        orders, now = self._orders.all(), self._pool.now()
        for order in orders:
            if order.stage == OrderStage.CHECKING:
                self._checking_since.setdefault(order.lease_id, now)
        self._warn_of_unserved_queues(orders, now)

    def _pass_on_chunks(self) -> None:
        payloads = self._store.payloads(self.run_id)
        if self.listener and (chunks := payloads.listed("stream")):
            objects = self._roster.graph.objects if self._roster.graph else Objects()
            for chunk in chunks:
                self.listener.put(read_alone(chunk.label, objects))
            payloads.remove(*chunks)

    def _warn_of_unserved_queues(self, orders: list[Order], now: float) -> None:
        """Warn about each task queue that has no worker, once until it has been served again."""
        queues = {name: self._endpoint.queue_of(role) for name, role in self._roster.roles.items()}
        orders = [order for order in orders if order.role in queues]  # a resume may drop a role
        served = {queues[order.role] for order in orders if order.worker}
        self._warned_queues -= served
        waiting = {o.ticket: queues[o.role] for o in orders if queues[o.role] not in served}
        self._unserved_since = {each: self._unserved_since.get(each, now) for each in waiting}
        for ticket, queue in waiting.items():
            waited = now - self._unserved_since[ticket]
            if waited >= SECONDS_UNSERVED and queue not in self._warned_queues:
                self._warned_queues.add(queue)
                self._notify(
                    f"waiting for a worker: none takes turns from the task queue {queue!r} of "
                    f"{self._endpoint}. `handrail worker SPEC` starts one, given this --executor "
                    "and --db"
                )

    def _note_outage(self, cause: str) -> None:
        with self._outage_lock:
            now = self._pool.now()
            is_new, self._outage_at = now - self._outage_at > SECONDS_BETWEEN_OUTAGES, now
        if is_new:
            deadline = f"it has {RECONNECT_SECONDS} s to come back"
            self._notify(f"cannot reach {self._endpoint}, and {deadline}: {cause}")

    def _notify(self, notice: str) -> None:
        self._context.incidents.append(Incident(kind=Kind.NOTICE, reason=notice))
        notices.warning("run %s: %s", self.run_id, notice)


class Dispatch:
    """Sends one turn to a worker, and sends it again if that worker dies or fails."""

    def __init__(
        self,
        job: Job,
        store: Store,
        temporal: "Temporal",
        request: TurnRequest,
        order: Order | None,
        on_outage: Callable[[str], None],
    ) -> None:
        """Prepare to send the turn, or to continue with `order` if an earlier driver left one."""
        self._job, self._orders = job, store.orders(job.context.run_id)
        self._temporal, self._endpoint = temporal, temporal.endpoint
        self._request, self._order, self._on_outage = request, order, on_outage
        self._prefix = ""
        self._deaths = self._errors = 0
        self._outage_since = self._outage_at = -math.inf

    def outcome(self, *, is_new: bool) -> Finished | Halt | None:
        """Return the turn's outcome, or None if it was interrupted.

        If the lease `is_new` in this session, the journal cannot have its result yet.
        """
        outcome: Finished | Halt | None = None if is_new else complete_record(self._job)
        while not (outcome or self._job.cancel_scope.is_stopping):
            outcome = self._try_once() or complete_record(self._job)
        self._end_order()
        return outcome or complete_record(self._job)

    def _try_once(self) -> Finished | Halt | None:
        job, lease = self._job, self._job.lease
        if self._order is None:
            self._order = self._orders.create(lease.id, lease.role, self._prefix)
        else:  # a worker may have claimed it since, or finished it
            self._order = self._orders.find(self._order.ticket)
        if (order := self._order) is None:
            return None
        task_queue = self._endpoint.queue_of(job.context.roster.roles[lease.role])
        request = self._request.model_copy(update={"ticket": order.ticket})
        activity = self._temporal.execute(
            self._activity_id(order), task_queue, request, has_begun=bool(order.worker)
        )
        try:
            reply = self._wait_for(activity, order)
        except Stopped:
            self._cancel(activity, order)
            return None
        except Unreachable as error:
            return self._handle_outage(str(error))
        except WorkerDied:
            return self._handle_death(order)
        except IdTaken:
            self._prefix = _ID_SUFFIX_MARK
            self._end_order()
            return None
        if reply.ending == "recorded":
            self._order = None
        self._end_order()
        return self._handle_reply(reply)

    def _activity_id(self, order: Order) -> str:
        turn_id = f"{self._job.context.run_id}/{as_key(self._job.lease.id)}"
        return turn_id + order.ticket if order.ticket.startswith(_ID_SUFFIX_MARK) else turn_id

    def _wait_for(self, activity: Future[Reply], order: Order) -> Reply:
        cancel_scope = self._job.cancel_scope
        if cancel_scope.is_done_before_a_stop(activity):
            return activity.result()
        if self._orders.move(order.ticket, OrderStage.CALLED_OFF, OrderStage.WAITING):
            raise Stopped  # only a turn that has begun gets the grace period
        return cancel_scope.wait_for(activity)

    def _handle_reply(self, reply: Reply) -> Halt | None:
        sender = f"worker {reply.worker}" if reply.worker else "Temporal"
        message = f"{sender}: {reply.detail}"
        self._errors += reply.ending == "trouble"
        if reply.ending == "halted" or self._errors >= MAX_TRIES:
            return Halt(reason=reply.reason, detail=message)
        job = self._job
        if not (reply.ending == "recorded" or job.cancel_scope.is_stopping or complete_record(job)):
            job.note(Kind.NOTICE, f"{message}; the turn is given out again")
        return None

    def _handle_death(self, order: Order) -> Finished | Halt | None:
        worker = (self._orders.find(order.ticket) or order).worker
        self._end_order()
        if not worker or complete_record(self._job):
            return None
        self._deaths += 1
        message = f"worker {worker} has sent no heartbeat"
        if self._deaths < MAX_TRIES:
            self._job.note(Kind.NOTICE, f"{message}; its turn is given out again")
            return None
        message += f", and {plural(MAX_TRIES, 'worker')} have now died in this"
        if self._job.lease.stage == Stage.GRAPH:
            return Halt(reason=RunReason.EXECUTOR, detail=f"{message} graph")
        return self._job.record(self._job.receipt(Failed(f"{message} turn")))

    def _handle_outage(self, cause: str) -> Halt | None:
        """Wait briefly for Temporal. The order stays valid, as its worker needs only the store."""
        now = time.monotonic()
        if now - self._outage_at > SECONDS_BETWEEN_OUTAGES:
            self._outage_since = now
        self._outage_at = now
        if now - self._outage_since > RECONNECT_SECONDS:
            return Halt(reason=RunReason.EXECUTOR, detail=f"cannot reach {self._endpoint}: {cause}")
        self._on_outage(cause)
        time.sleep(_SECONDS_BETWEEN_TRIES)
        return None

    def _cancel(self, activity: Future[Reply], order: Order) -> None:
        """Cancel the turn. If the driver has lost its lock, the first write fails instead."""
        try:
            self._orders.move(order.ticket, OrderStage.CALLED_OFF, *ACTIVE_STAGES)
            if (self._orders.find(order.ticket) or order).worker:
                wait([activity], _SECONDS_TO_CANCEL)
            if not activity.done():
                self._temporal.terminate(self._activity_id(order), order.ticket)
        finally:
            activity.cancel()

    def _end_order(self) -> None:
        if self._order:
            self._orders.end(self._order.ticket)
        self._order = None


def connect(endpoint: Endpoint) -> "Temporal":
    """Connect to Temporal. Raise `Unavailable` if the server cannot be used."""
    with requiring_extra("temporal"):
        from handrail.remote.temporal import Temporal
    return Temporal(endpoint)
