"""The driver's part in one turn on a worker: giving it out, until there is a receipt."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from handrail.errors import plural
from handrail.remote.endpoint import Endpoint
from handrail.remote.errand import Errand, IdTaken, Reply, Unreachable, WorkerDied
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
        errand: Errand,
        order: Order | None,
        on_outage: Callable[[str], None],
    ) -> None:
        """`order` is that of an earlier driver, if it stands."""
        self._job, self._orders = job, store.orders(job.means.run_id)
        self._temporal, self._endpoint = temporal, endpoint
        self._errand, self._order, self._on_outage = errand, order, on_outage
        self._prefix = ""
        self._deaths = self._troubles = 0
        self._out_since = self._out_at = -math.inf

    def outcome(self, *, is_new: bool) -> Finished | Halt | None:
        """None if it was cut short. A lease that `is_new` to this session has no receipt yet."""
        outcome: Finished | Halt | None = None if is_new else whole_record(self._job)
        while not (outcome or self._job.leash.is_stopping):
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
        task_queue = self._endpoint.queue_of(job.means.roster.roles[lease.role])
        errand = self._errand.model_copy(update={"ticket": order.ticket})
        carried = self._temporal.carry(
            self._activity_id(order), task_queue, errand, has_begun=bool(order.worker)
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
        turn_id = f"{self._job.means.run_id}/{as_key(self._job.lease.id)}"
        return turn_id + order.ticket if order.ticket.startswith(_IN_THE_ID) else turn_id

    def _wait_for(self, carried: Future[Reply], order: Order) -> Reply:
        leash = self._job.leash
        if leash.is_done_before_a_stop(carried):
            return carried.result()
        if self._orders.move(order.ticket, OrderStage.CALLED_OFF, OrderStage.WAITING):
            raise Stopped  # a stop's grace is for turns that have begun
        return leash.wait_for(carried)

    def _after(self, reply: Reply) -> Halt | None:
        said = f"{f'worker {reply.worker}' if reply.worker else 'Temporal'}: {reply.detail}"
        self._troubles += reply.ending == "trouble"
        if reply.ending == "halted" or self._troubles >= MOST_TRIES:
            return Halt(reason=reply.reason, detail=said)
        if not (
            reply.ending == "recorded" or self._job.leash.is_stopping or whole_record(self._job)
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
