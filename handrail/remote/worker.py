"""`Worker`: takes a team's turns for runs that are driven by another process."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from handrail.address import Address
from handrail.agents import agent_for
from handrail.errors import InputError, StorageError, plural, unknown
from handrail.models import Halt, Incident, Json, Kind, RunReason
from handrail.remote.protocol import VERSION, Ending, Endpoint, Reply, TurnRequest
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
"""A run's clones are removed when it has sent no turn for this long, even if it is still driven."""

_MIN_IDLE_SECONDS = 2
_MAX_DETAIL_LENGTH = 2_000
_POLL_SECONDS = 0.5
_SECONDS_TO_SHUT_DOWN = 5  # Temporal may be down, and never confirm the shutdown

log = logging.getLogger("handrail.worker")


class Worker:
    """Takes a team's turns for runs that another process drives. `Team.worker` returns one.

    Call `run` to work in the foreground, or use a `with` block to work in the background. A worker
    needs a Temporal server, the run's database, and a team that is equal to the driver's.

    Example:
        >>> from handrail import Role, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt at night.")])
        >>> worker = team.worker("runs.db", "temporal://localhost:7233/default", concurrency=4)
        >>> worker.run()  # doctest: +SKIP
    """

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
        for name in self._roles:  # fail early if an agent cannot work on this machine
            agent_for(roster.roles[name], roster.limits, location.folder)
        self._roster, self._location, self._db = roster, location, db
        self._endpoint, self._concurrency = endpoint, concurrency
        self._stops = 0
        self._wake: SimpleQueue[object] = SimpleQueue()

    def run(self) -> None:
        """Take turns until `stop` is called, or until a Ctrl-C or SIGTERM.

        Raises:
            InputError: If Temporal or the database cannot be used.
        """
        with calling_on_signals(self.stop):
            self._start().result()

    def stop(self) -> None:
        """Take no more turns, and end when the running turns have finished.

        A second call interrupts them, so that other workers can take them. It is safe to call from
        a thread or a signal handler.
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
        self._stops = 0
        temporal, store = connect(self._endpoint), Store(self._db, recovers=True)
        clean_up_dead_workers(store)
        context = WorkerContext(store, self._roster, self._location, self._roles)
        handler = RequestHandler(context, self._concurrency)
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
        self, store: Store, handler: "RequestHandler", polling: Future[None], draining: Future[None]
    ) -> None:
        busy_at, checking = time.monotonic(), spawn(handler.poll)
        polling.add_done_callback(self._wake.put)
        with closing(store), closing(handler):
            while not polling.done():
                with suppress(Empty):
                    self._wake.get(timeout=_POLL_SECONDS)
                if self._stops and not draining.done():
                    log.info("draining; a second signal gives the running turns to other workers")
                    draining.set_result(None)
                handler.forward_stops(self._stops)
                if checking.done():  # in a thread, as it blocks while the database is down
                    checking.result()
                    checking = spawn(handler.poll)
                if not (self._stops and handler.is_idle):
                    busy_at = time.monotonic()
                elif time.monotonic() - busy_at > _SECONDS_TO_SHUT_DOWN:
                    break
            checking.result()
        if polling.done():
            polling.result()


class _RunningTurn(NamedTuple):
    run: WorkerRun
    cancel_scope: CancelScope


class RequestHandler:
    """Handles the turn requests of one worker, and keeps a `WorkerRun` for each run."""

    def __init__(self, worker: WorkerContext, concurrency: int) -> None:
        self.name = f"{os.getpid()}@{socket.gethostname()}"
        self._worker, self._slots = worker, threading.Semaphore(concurrency)
        self._runs: dict[str, WorkerRun] = {}
        """The runs that have sent turns, by their driver's mark."""
        self._turns: dict[str, _RunningTurn] = {}
        """The running turns, by ticket."""
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._turns

    def take(self, turn_id: str, raw_request: Json, cancel_scope: CancelScope) -> Reply:
        """Take one turn, in the calling thread. An expected error is returned in the reply."""
        try:
            self._require_compatible(raw_request)
            with self._slots:  # Temporal's own limit is only for each task queue
                log.info("%s: taken", turn_id)
                reply = self._take(TurnRequest.model_validate(raw_request), cancel_scope)
        except InputError as error:
            reply = self._reply("halted", f"it cannot take this run's turns: {error}")
        except (StorageError, WorkspaceError, OSError) as error:
            reply = self._reply("trouble", str(error))
        level = logging.WARNING if reply.detail else logging.INFO
        log.log(level, "%s: %s", turn_id, reply.detail or "done")
        return reply

    def forward_stops(self, stops: int) -> None:
        """Pass the worker's stops to its turns, whose processes may have had the signal too."""
        for turn in self._turns.copy().values():
            if stops > 1:
                turn.cancel_scope.cancel()
            elif stops:
                turn.cancel_scope.begin_stop()

    def poll(self) -> None:
        """End the turns that the driver has cancelled, and close idle and ended runs."""
        turns = self._turns.copy()
        with suppress(StorageError):
            for run_id in {each.run.run_id for each in turns.values()}:
                active = self._worker.store.orders(run_id).active_tickets(self.name)
                for ticket, each in turns.items():
                    if each.run.run_id == run_id and ticket not in active:
                        each.cancel_scope.cancel()
            for mark, run in self._runs.copy().items():
                if self._is_over(mark, run):
                    self._close_run(mark)

    def close(self) -> None:
        for mark in list(self._runs):
            self._close_run(mark)

    def _take(self, request: TurnRequest, cancel_scope: CancelScope) -> Reply:
        store = self._worker.store
        if (order := store.orders(request.run_id).claim(request.ticket, self.name)) is None:
            if store.find_run(request.run_id) and self._has_run(request):
                return self._reply("cut", "the turn was already taken or cancelled")
            raise InputError(
                f"it keeps its runs in {store.address}, and this one is in {request.db}; "
                "give both the same db"
            )
        outcome = None
        try:
            with self._running(request, cancel_scope) as run:
                outcome = run.take(request, order, cancel_scope)
        finally:
            if outcome is None or isinstance(outcome, Halt):
                self._report_if_late(request, order)
        if outcome is None:
            return self._reply("cut", "the turn was stopped or cancelled")
        if not isinstance(outcome, Halt):
            return self._reply("recorded", "")
        if outcome.reason == RunReason.STORAGE:
            return self._reply("trouble", outcome.detail)
        return self._reply("halted", outcome.detail, outcome.reason)

    def _reply(self, ending: Ending, detail: str, reason: RunReason = RunReason.EXECUTOR) -> Reply:
        if detail:
            secrets = Secrets(role.agent for role in self._worker.roster.roles.values())
            detail = secrets.redact(detail)[:_MAX_DETAIL_LENGTH]
        return Reply(worker=self.name, ending=ending, detail=detail, reason=reason)

    def _has_run(self, request: TurnRequest) -> bool:
        """Return whether our database has this very run, and not just one with the same id."""
        checkpoints = self._worker.store.checkpoints
        return bool(checkpoints.latest(request.run_id, checkpoint_id=request.checkpoint))

    def _require_compatible(self, raw_request: Json) -> None:
        if (theirs := raw_request.get("version")) != VERSION:
            raise InputError(f"it has handrail version {VERSION}, and the driver has {theirs}")
        host, here = raw_request.get("sqlite_host"), socket.gethostname()
        if host and host != here:
            raise InputError(
                f"the run is kept in SQLite on {host}, which works on one host only, and this is "
                f"{here}. Keep it in Postgres"
            )

    def _report_if_late(self, request: TurnRequest, order: Order) -> None:
        store, run_id = self._worker.store, request.run_id
        if store.orders(run_id).find(order.ticket) is None and store.find_run(run_id):
            reason = f"the work of worker {self.name} came after its turn had been given up"
            task_id = order.lease_id.rpartition("/")[0]
            late = Incident(kind=Kind.REFUSED, reason=reason, task_id=task_id, role=order.role)
            store.payloads(run_id).report(late)

    @contextmanager
    def _running(self, request: TurnRequest, cancel_scope: CancelScope) -> Iterator[WorkerRun]:
        with self._lock:
            if request.driver not in self._runs:
                self._runs[request.driver] = WorkerRun(self._worker, request.run_id)
            run = self._runs[request.driver]
            self._turns[request.ticket] = _RunningTurn(run, cancel_scope)
        try:
            yield run
        finally:
            run.idle_since = time.monotonic()
            del self._turns[request.ticket]

    def _is_over(self, mark: str, run: WorkerRun) -> bool:
        if (idle := time.monotonic() - run.idle_since) < _MIN_IDLE_SECONDS:
            return False
        drivers = self._worker.store.drivers.of(run.run_id)
        return idle > IDLE_SECONDS or mark not in [driver.mark for driver in drivers[-1:]]

    def _close_run(self, mark: str) -> None:
        with self._lock:
            if any(each.run is self._runs[mark] for each in self._turns.copy().values()):
                return
            run = self._runs.pop(mark)
        try:
            run.close()
        except (StorageError, InputError, WorkspaceError, OSError) as error:
            log.warning("run %s: its clones stay until a worker starts: %s", run.run_id, error)
