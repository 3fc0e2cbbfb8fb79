"""A process that takes a team's turns, for runs that are driven elsewhere."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from handrail.address import Address
from handrail.agents import agent_for
from handrail.errors import InputError, StorageError, plural, unknown
from handrail.models import Halt, Incident, Json, Kind, RunReason
from handrail.remote.protocol import VERSION, Endpoint, Reply, TurnRequest
from handrail.remote.session import connect
from handrail.remote.worker_run import WorkerContext, WorkerRun, clean_up_dead_workers
from handrail.runtime.context import Location
from handrail.secrets import Secrets
from handrail.state import Roster
from handrail.store import Store
from handrail.store.workers import Order
from handrail.threads import CancelScope, calling_on_signals, spawn
from handrail.workspace.git import WorkspaceError

IDLE_SECONDS = 600
"""A run that has sent no turn for this long has its clones removed, though it is still driven."""

_SECONDS_TO_DROP = 2
_MOST_SAID = 2_000

log = logging.getLogger("handrail.worker")


class _Taken(NamedTuple):
    shift: WorkerRun
    cancel_scope: CancelScope


class RequestHandler:
    def __init__(self, kit: WorkerContext, concurrency: int) -> None:
        self.name = f"{os.getpid()}@{socket.gethostname()}"
        self._kit, self._slots = kit, threading.Semaphore(concurrency)
        self._runs: dict[str, WorkerRun] = {}
        """By their driver's mark."""
        self._taken: dict[str, _Taken] = {}
        """By ticket."""
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._taken

    def take(self, turn_id: str, given: Json, cancel_scope: CancelScope) -> Reply:
        """In a thread of its own. It raises nothing that it expects."""
        try:
            self._require_fit(given)
            with self._slots:  # Temporal counts them for each task queue apart
                log.info("%s: taken", turn_id)
                said = self._take(TurnRequest.model_validate(given), cancel_scope)
        except InputError as error:
            said = _halted(RunReason.EXECUTOR, f"it cannot take this run's turns: {error}")
        except (StorageError, WorkspaceError, OSError) as error:
            said = {"ending": "trouble", "detail": str(error)}
        if detail := said.get("detail"):
            keys = Secrets(role.agent for role in self._kit.roster.roles.values())
            said["detail"] = keys.hidden_in(detail)[:_MOST_SAID]
        reply = Reply(worker=self.name, **said)
        log.log(
            logging.WARNING if detail else logging.INFO, "%s: %s", turn_id, reply.detail or "done"
        )
        return reply

    def pass_on(self, stops: int) -> None:
        """The worker's own, to its turns. The first may have reached their processes too."""
        for each in self._taken.copy().values() if stops else ():
            (each.cancel_scope.cancel if stops > 1 else each.cancel_scope.begin_stop)()

    def look(self) -> None:
        """End the turns that the driver has recalled, and let go of runs that have moved on."""
        taken = self._taken.copy()
        with suppress(StorageError):
            for run_id in {each.shift.run_id for each in taken.values()}:
                in_force = self._kit.store.orders(run_id).in_force_with(self.name)
                for ticket, each in taken.items():
                    if each.shift.run_id == run_id and ticket not in in_force:
                        each.cancel_scope.cancel()
            for mark, shift in self._runs.copy().items():
                if self._is_over(mark, shift):
                    self._drop(mark)

    def close(self) -> None:
        for mark in list(self._runs):
            self._drop(mark)

    def _take(self, request: TurnRequest, cancel_scope: CancelScope) -> dict[str, Any]:
        orders = self._kit.store.orders(request.run_id)
        if (order := orders.claim(request.ticket, self.name)) is None:
            if self._kit.store.find_run(request.run_id) and self._knows(request):
                return {"ending": "cut", "detail": "the turn had been taken or recalled"}
            raise InputError(
                f"it keeps its runs in {self._kit.store.address}, and this one is in {request.db}; "
                "give both the same db"
            )
        outcome = None
        try:
            with self._at_work(request, cancel_scope) as shift:
                outcome = shift.take(request, order, cancel_scope)
        finally:
            if outcome is None or isinstance(outcome, Halt):
                self._own_up_if_late(request, order)
        match outcome:
            case None:
                return {"ending": "cut", "detail": "the turn was cut short, by a stop or a recall"}
            case Halt(reason=RunReason.STORAGE):
                return {"ending": "trouble", "detail": outcome.detail}
            case Halt():
                return _halted(outcome.reason, outcome.detail)
        return {"ending": "recorded"}

    def _knows(self, request: TurnRequest) -> bool:
        """Another database may have a run of that name."""
        checkpoints = self._kit.store.checkpoints
        return bool(checkpoints.latest(request.run_id, checkpoint_id=request.checkpoint))

    def _require_fit(self, given: Json) -> None:
        if (theirs := given.get("version")) != VERSION:
            raise InputError(f"it has handrail version {VERSION}, and the driver has {theirs}")
        host, here = given.get("sqlite_host"), socket.gethostname()
        if host and host != here:
            raise InputError(
                f"the run is kept in SQLite on {host}, which works on one host only, and this is "
                f"{here}. Keep it in Postgres"
            )

    def _own_up_if_late(self, request: TurnRequest, order: Order) -> None:
        store, run_id = self._kit.store, request.run_id
        if store.orders(run_id).find(order.ticket) is None and store.find_run(run_id):
            said = f"the work of worker {self.name} came after its turn had been given up"
            task_id = order.lease_id.rpartition("/")[0]
            late = Incident(kind=Kind.REFUSED, reason=said, task_id=task_id, role=order.role)
            store.payloads(run_id).tell(late)

    @contextmanager
    def _at_work(self, request: TurnRequest, cancel_scope: CancelScope) -> Iterator[WorkerRun]:
        with self._lock:
            if request.driver not in self._runs:
                self._runs[request.driver] = WorkerRun(self._kit, request.run_id)
            self._taken[request.ticket] = _Taken(shift := self._runs[request.driver], cancel_scope)
        try:
            yield shift
        finally:
            shift.idle_since = time.monotonic()
            del self._taken[request.ticket]

    def _is_over(self, mark: str, shift: WorkerRun) -> bool:
        if (idle := time.monotonic() - shift.idle_since) < _SECONDS_TO_DROP:
            return False
        drivers = self._kit.store.drivers.of(shift.run_id)
        return idle > IDLE_SECONDS or mark not in [driver.mark for driver in drivers[-1:]]

    def _drop(self, mark: str) -> None:
        with self._lock:
            if any(each.shift is self._runs[mark] for each in self._taken.copy().values()):
                return
            shift = self._runs.pop(mark)
        try:
            shift.close()
        except (StorageError, InputError, WorkspaceError, OSError) as error:
            log.warning("run %s: its clones stay until a worker starts: %s", shift.run_id, error)


def _halted(reason: RunReason, detail: str) -> dict[str, Any]:
    return {"ending": "halted", "reason": reason, "detail": detail}


_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_TAKE_LEAVE = 5  # of a server that may be gone


class Worker:
    """From `Team.worker`. `run` it, or have it work in the background of a `with`."""

    def __init__(
        self,
        roster: Roster,
        location: Location,
        db: Address,
        endpoint: Endpoint,
        concurrency: int,
        task_queues: Sequence[str],
    ) -> None:
        if isinstance(concurrency, bool) or not isinstance(concurrency, int) or concurrency < 1:
            raise InputError(f"concurrency must be a whole number above 0, not {concurrency!r}")
        queues = {name: endpoint.queue_of(role) for name, role in roster.roles.items()}
        known = list(dict.fromkeys(queues.values()))
        wanted = [task_queues] if isinstance(task_queues, str) else task_queues
        for name in {*wanted}.difference(known):
            raise InputError(unknown("task queue", name, known))
        self._queues = list(dict.fromkeys(wanted)) or known
        self._roles = [name for name in queues if queues[name] in self._queues]
        for name in self._roles:
            agent_for(roster.roles[name], roster.limits, location.folder)
        self._roster, self._location, self._db = roster, location, db
        self._endpoint, self._concurrency = endpoint, concurrency
        self._stops = 0
        self._wake: SimpleQueue[object] = SimpleQueue()

    def run(self) -> None:
        """Until it is stopped, as by a Ctrl-C or SIGTERM."""
        with calling_on_signals(self.stop):
            self._start().result()

    def stop(self) -> None:
        """Take no more turns, and end once those in hand have. A second call gives them back.

        Safe from a thread or a signal handler.
        """
        self._stops += 1
        self._wake.put(None)

    def __enter__(self) -> Self:
        self._serving = self._start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.stop()
        if error:
            self.stop()
        try:
            self._serving.result()
        finally:
            self.stop()

    def _start(self) -> Future[None]:
        """Raises `InputError` for a server that cannot be used."""
        self._stops = 0
        temporal, store = connect(self._endpoint), Store(self._db, recovers=True)
        clean_up_dead_workers(store)
        handler = RequestHandler(
            WorkerContext(store, self._roster, self._location, self._roles), self._concurrency
        )
        draining: Future[None] = Future()
        polling = temporal.serve(
            self._queues, handler.take, self._concurrency, handler.name, draining
        )
        log.info(
            "worker %s serves %s from the task queue %s of %s, %s at once",
            *(handler.name, ", ".join(self._roles), ", ".join(self._queues), self._endpoint),
            plural(self._concurrency, "turn"),
        )
        return spawn(lambda: self._serve(store, handler, polling, draining))

    def _serve(
        self, store: Store, handler: RequestHandler, polling: Future[None], draining: Future[None]
    ) -> None:
        busy_at, looking = time.monotonic(), spawn(handler.look)
        polling.add_done_callback(self._wake.put)
        with closing(store), closing(handler):
            while not polling.done():
                with suppress(Empty):
                    self._wake.get(timeout=_SECONDS_BETWEEN_LOOKS)
                if self._stops and not draining.done():
                    log.info("draining; a second signal gives the turns in hand to other workers")
                    draining.set_result(None)
                handler.pass_on(self._stops)
                if looking.done():  # in a thread, as it waits while the database is away
                    looking.result()
                    looking = spawn(handler.look)
                if not (self._stops and handler.is_idle):
                    busy_at = time.monotonic()
                elif time.monotonic() - busy_at > _SECONDS_TO_TAKE_LEAVE:
                    break
            looking.result()
        if polling.done():
            polling.result()
