"""The driver's part in one turn on a worker: giving it out, until there is a receipt."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from handrail.errors import plural
from handrail.remote.endpoint import Endpoint
from handrail.remote.errand import Errand, Reply, Unreachable, WorkerDied
from handrail.runtime.jobs import whole_record
from handrail.runtime.turns import Job
from handrail.state import Failed, Finished, Halt, Kind, RunReason
from handrail.store import Store
from handrail.store.connection import SECONDS_TO_COME_BACK, as_key
from handrail.store.orders import IN_FORCE, Order, OrderStage
from handrail.threads import Stopped

if TYPE_CHECKING:
    from handrail.remote.temporal import Temporal

MOST_TRIES = 3
"""Of a turn whose workers die, which it may be the cause of, or meet trouble."""

SECONDS_BETWEEN_OUTAGES = 25
"""Failures that are further apart than a try can take belong to two."""

_SECONDS_BETWEEN_TRIES = 0.25
_SECONDS_TO_WIND_UP = 6  # a coding CLI gets 3 to report its cost, and a process 1 to end


class Dispatch:
    def __init__(
        self,
        job: Job,
        store: Store,
        temporal: "Temporal",
        endpoint: Endpoint,
        errand: Errand,
        order: Order | None,
        on_outage: Callable[[str], None],
    ) -> None:
        """`order` is that of an earlier driver, if it stands."""
        self._job, self._store, self._orders = job, store, store.orders(job.means.run_id)
        self._temporal, self._endpoint = temporal, endpoint
        self._errand, self._order, self._on_outage = errand, order, on_outage
        self._turn_id = f"{job.means.run_id}/{as_key(job.lease.id)}"
        self._deaths = self._troubles = 0
        self._out_since = self._out_at = -math.inf

    def outcome(self) -> Finished | Halt | None:
        """None if it was cut short."""
        outcome: Finished | Halt | None
        while not (outcome := whole_record(self._job)) and not self._job.leash.is_stopping:
            if outcome := self._give_out():
                break
        self._end_order()
        return outcome or whole_record(self._job)

    def _give_out(self) -> Finished | Halt | None:
        job, lease = self._job, self._job.lease
        self._order = order = self._order or self._orders.give(lease.id, lease.role)
        task_queue = self._endpoint.queue_of(job.means.roster.roles[lease.role])
        errand = self._errand.model_copy(update={"ticket": order.ticket})
        carried = self._temporal.carry(self._turn_id, task_queue, errand)
        try:
            reply = self._wait_for(carried, order)
        except Stopped:
            self._call_off(carried, order)
            return None
        except Unreachable as error:
            return self._ride_out(str(error))
        except WorkerDied:
            return self._after_death(order)
        is_ours = reply.ticket == order.ticket  # or else an activity was left over under this id
        if is_ours and reply.ending == "recorded":
            self._order = None
        self._end_order()
        return self._after(reply) if is_ours else None

    def _wait_for(self, carried: Future[Reply], order: Order) -> Reply:
        leash = self._job.leash
        if leash.is_done_before_a_stop(carried):
            return carried.result()
        if self._orders.move(order.ticket, OrderStage.CALLED_OFF, OrderStage.WAITING):
            raise Stopped  # a stop's grace is for turns that have begun
        return leash.wait_for(carried)

    def _after(self, reply: Reply) -> Halt | None:
        worker = f"worker {reply.worker}" if reply.worker else "its activity"
        match reply.ending:
            case "halted":
                return reply.halt
            case "unknown":
                return _halt(
                    f"{worker} keeps its runs in {reply.detail}, and this one is in "
                    f"{self._store.connection}; give both the same db"
                )
            case "trouble" | "cut" if not (self._job.leash.is_stopping or whole_record(self._job)):
                self._troubles += reply.ending == "trouble"
                if self._troubles >= MOST_TRIES:
                    return _halt(f"{worker}: {reply.detail}")
                self._job.note(Kind.NOTICE, f"{worker}: {reply.detail}; it is given out again")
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
            return _halt(f"cannot reach {self._endpoint}: {cause}")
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
                self._temporal.withdraw(self._turn_id)
        finally:
            carried.cancel()

    def _end_order(self) -> None:
        if self._order:
            self._orders.end(self._order.ticket)
        self._order = None


def _halt(detail: str) -> Halt:
    return Halt(reason=RunReason.EXECUTOR, detail=detail)
