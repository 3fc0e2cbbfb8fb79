"""Where errands come in to a worker: each is checked, claimed, and watched for its recall."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from handrail.errors import InputError, StorageError
from handrail.keys import Keys
from handrail.remote.errand import VERSION, Errand, Reply
from handrail.remote.shift import Kit, Shift
from handrail.runtime.repo.git import WorkspaceError
from handrail.state import Halt, Incident, Json, Kind, RunReason
from handrail.store.orders import Order
from handrail.threads import Leash

IDLE_SECONDS = 600
"""A run that has sent no turn for this long has its clones removed, though it is still driven."""

_SECONDS_TO_DROP = 2
_MOST_SAID = 2_000

log = logging.getLogger("handrail.worker")


class _Taken(NamedTuple):
    shift: Shift
    leash: Leash


class Desk:
    def __init__(self, kit: Kit, concurrency: int) -> None:
        self.name = f"{os.getpid()}@{socket.gethostname()}"
        self._kit, self._slots = kit, threading.Semaphore(concurrency)
        self._shifts: dict[str, Shift] = {}
        """By their driver's mark."""
        self._taken: dict[str, _Taken] = {}
        """By ticket."""
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._taken

    def take(self, turn_id: str, given: Json, leash: Leash) -> Reply:
        """In a thread of its own. It raises nothing that it expects."""
        try:
            self._require_fit(given)
            with self._slots:  # Temporal counts them for each task queue apart
                log.info("%s: taken", turn_id)
                said = self._take(Errand.model_validate(given), leash)
        except InputError as error:
            said = _halted(RunReason.EXECUTOR, f"it cannot take this run's turns: {error}")
        except (StorageError, WorkspaceError, OSError) as error:
            said = {"ending": "trouble", "detail": str(error)}
        if detail := said.get("detail"):
            keys = Keys(role.agent for role in self._kit.roster.roles.values())
            said["detail"] = keys.hidden_in(detail)[:_MOST_SAID]
        reply = Reply(worker=self.name, **said)
        log.log(
            logging.WARNING if detail else logging.INFO, "%s: %s", turn_id, reply.detail or "done"
        )
        return reply

    def pass_on(self, stops: int) -> None:
        """The worker's own, to its turns. The first may have reached their processes too."""
        for each in self._taken.copy().values() if stops else ():
            (each.leash.pull if stops > 1 else each.leash.warn)()

    def look(self) -> None:
        """End the turns that the driver has recalled, and let go of runs that have moved on."""
        taken = self._taken.copy()
        with suppress(StorageError):
            for run_id in {each.shift.run_id for each in taken.values()}:
                in_force = self._kit.store.orders(run_id).in_force_with(self.name)
                for ticket, each in taken.items():
                    if each.shift.run_id == run_id and ticket not in in_force:
                        each.leash.pull()
            for mark, shift in self._shifts.copy().items():
                if self._is_over(mark, shift):
                    self._drop(mark)

    def close(self) -> None:
        for mark in list(self._shifts):
            self._drop(mark)

    def _take(self, errand: Errand, leash: Leash) -> dict[str, Any]:
        orders = self._kit.store.orders(errand.run_id)
        if (order := orders.claim(errand.ticket, self.name)) is None:
            if self._kit.store.find_run(errand.run_id) and self._knows(errand):
                return {"ending": "cut", "detail": "the turn had been taken or recalled"}
            raise InputError(
                f"it keeps its runs in {self._kit.store.address}, and this one is in {errand.db}; "
                "give both the same db"
            )
        outcome = None
        try:
            with self._at_work(errand, leash) as shift:
                outcome = shift.take(errand, order, leash)
        finally:
            if outcome is None or isinstance(outcome, Halt):
                self._own_up_if_late(errand, order)
        match outcome:
            case None:
                return {"ending": "cut", "detail": "the turn was cut short, by a stop or a recall"}
            case Halt(reason=RunReason.STORAGE):
                return {"ending": "trouble", "detail": outcome.detail}
            case Halt():
                return _halted(outcome.reason, outcome.detail)
        return {"ending": "recorded"}

    def _knows(self, errand: Errand) -> bool:
        """Another database may have a run of that name."""
        checkpoints = self._kit.store.checkpoints
        return bool(checkpoints.latest(errand.run_id, checkpoint_id=errand.checkpoint))

    def _require_fit(self, given: Json) -> None:
        if (theirs := given.get("version")) != VERSION:
            raise InputError(f"it has handrail version {VERSION}, and the driver has {theirs}")
        host, here = given.get("sqlite_host"), socket.gethostname()
        if host and host != here:
            raise InputError(
                f"the run is kept in SQLite on {host}, which works on one host only, and this is "
                f"{here}. Keep it in Postgres"
            )

    def _own_up_if_late(self, errand: Errand, order: Order) -> None:
        store, run_id = self._kit.store, errand.run_id
        if store.orders(run_id).find(order.ticket) is None and store.find_run(run_id):
            said = f"the work of worker {self.name} came after its turn had been given up"
            task_id = order.lease_id.rpartition("/")[0]
            late = Incident(kind=Kind.REFUSED, reason=said, task_id=task_id, role=order.role)
            store.parcels(run_id).tell(late)

    @contextmanager
    def _at_work(self, errand: Errand, leash: Leash) -> Iterator[Shift]:
        with self._lock:
            if errand.driver not in self._shifts:
                self._shifts[errand.driver] = Shift(self._kit, errand.run_id)
            self._taken[errand.ticket] = _Taken(shift := self._shifts[errand.driver], leash)
        try:
            yield shift
        finally:
            shift.idle_since = time.monotonic()
            del self._taken[errand.ticket]

    def _is_over(self, mark: str, shift: Shift) -> bool:
        if (idle := time.monotonic() - shift.idle_since) < _SECONDS_TO_DROP:
            return False
        drivers = self._kit.store.drivers.of(shift.run_id)
        return idle > IDLE_SECONDS or mark not in [driver.mark for driver in drivers[-1:]]

    def _drop(self, mark: str) -> None:
        with self._lock:
            if any(each.shift is self._shifts[mark] for each in self._taken.copy().values()):
                return
            shift = self._shifts.pop(mark)
        try:
            shift.close()
        except (StorageError, InputError, WorkspaceError, OSError) as error:
            log.warning("run %s: its clones stay until a worker starts: %s", shift.run_id, error)


def _halted(reason: RunReason, detail: str) -> dict[str, Any]:
    return {"ending": "halted", "reason": reason, "detail": detail}
