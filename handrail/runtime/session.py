"""A session drives one run, from taking the run's lock to releasing it."""

import asyncio
import logging
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import Self

from langchain_core.runnables import RunnableConfig

from handrail import tracing
from handrail.errors import InputError, RunStopped, StorageError
from handrail.live_output import Screen
from handrail.models import (
    Answered,
    Billed,
    Checking,
    Finished,
    Goal,
    GraphProgress,
    Halt,
    Incident,
    Json,
    Kind,
    Lease,
    Limits,
    Opened,
    Receipt,
    RunEvent,
    RunReason,
)
from handrail.models.limits import EXECUTOR_CAPS
from handrail.process import new_mark
from handrail.runtime import cleanup
from handrail.runtime.context import ContextBuilder, Location, RunContext, take_worker_reports
from handrail.runtime.jobs import Pool, outcome_of
from handrail.runtime.merge_queue import MergeQueue
from handrail.runtime.relay import Relay
from handrail.runtime.steering import Steering
from handrail.runtime.streams import Listener
from handrail.runtime.turns import Job
from handrail.state import Roster, StateView
from handrail.store import Store
from handrail.threads import POLL_SECONDS, CancelScope, Stopped, in_thread, spawn
from handrail.workspace.git import WorkspaceError
from handrail.workspace.workspace import keep_receipt

_HEARTBEAT_SECONDS = 5  # a kill loses at most this much of the run's clock
_GRACE_AFTER_A_HALT = 60  # nobody has asked for haste, and a turn that is cut short repeats work
_SLOW_CHECK_SECONDS = 0.2
"""A quicker check keeps its lane. That saves a pass through the graph, and keeps the order."""

_log = logging.getLogger("handrail")


class Session:
    """The executor of one run, which has a job for each lease. Enter it, then call `prepare`."""

    def __init__(
        self,
        run_id: str,
        roster: Roster,
        location: Location,
        store: Store,
        pool: Pool | None = None,
    ) -> None:
        self.run_id = run_id
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop for async agents. By default they run on a loop of handrail's own."""
        self.screen: Screen | None = None
        self.listener: Listener | None = None
        self.config: RunnableConfig | None = None
        """The LangGraph config of the code around the run."""
        self.has_opened = False
        """Whether the graph has received this session's `Opened` event."""
        self.changes: Json = {}
        """For the `Opened` event: a new run's first values, or what a resume changes."""
        self.holds_turns = False
        """While this is set, no turn starts or is collected, so only landings go on."""
        self.steering = Steering(store.steering(run_id), self._context_for)
        self._scopes: dict[str, CancelScope] = {}
        self._held_back: deque[str] = deque()
        self._began: dict[str, float] = {}
        self._checking_since: dict[str, float] = {}
        self._roster, self.location, self._store = roster, location, store
        self._journal = store.journal(run_id)
        self._pool = pool or Pool()
        self._relay = Relay(store, run_id, on_send=self._pool.wake) if roster.graph else None
        self._ending: RunEvent | None = None
        """How a workflow's job ended, while the graph's last progress is still to be collected."""
        self._cancel_scope, self._merge_queue = CancelScope(), MergeQueue(self._pool.wake)
        self._own_stops = self._stored_stops = 0  # the stored ones come from other processes
        self._job_halt: Halt | None = None
        """Why a job has stopped the run, while the other jobs get time to finish."""
        self._stopping_since = math.inf
        self._seconds_before = 0.0
        self._has_closed = False
        self._since = self._polled_at = self._heartbeat_at = self._pool.now()

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(self._store.drivers.lock(self.run_id))
            self._store.upgrade()
            self._driver = self._store.drivers.add(self.run_id, new_mark())
            if self._store.address is None:
                note = cleanup.leaving_a_note(self._store, self._driver, self.location.repo)
                held.enter_context(note)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held, suppress(StorageError):
            self._end_jobs()
            if context := getattr(self, "_context", None):
                context.meter.is_over = True
            store, has_closed = self._store, self._has_closed
            if fault := cleanup.clean_up(store, self._driver, is_dead=False, has_closed=has_closed):
                warnings.warn(fault, stacklevel=1)
            if self.has_opened:
                self._journal.clock(self._seconds())

    def prepare(
        self,
        goal: Goal,
        limits: Limits,
        opened: Opened | None,
        *,
        is_new: bool,
        start: str | None = None,
        try_guard_on: str | None = None,
    ) -> None:
        """Build the context, or raise `InputError`. `opened` is given if the run has begun."""
        self._roster.check_functions.remember(self.run_id, goal)
        if repo := self.location.repo:
            for message in cleanup.clean_up_by_notes(repo):
                _log.warning("%s", message)
        parts = self._driver, self._roster, self.location, self._store, self._cancel_scope
        builder = ContextBuilder(*parts, self._pool, start, try_guard_on)
        self._context = self._run_cancellably(
            partial(self._build_context, builder, goal, limits, opened, is_new)
        )
        if workspace := self._context.workspace:
            self.steering.is_sparse = workspace.repository.sparse([]) is not None
        if outer := self._context.budget.outer:
            outer.on_close.append(self.cancel)
            if outer.is_closed:
                self.cancel()

    def has_input(self, view: StateView) -> bool:
        """Return whether a person has stored something that the state does not have."""
        (stored := self.steering.stored).poll()
        # With a lease left, a cap has ended the run. An amendment could wait for it for ever.
        is_steered = not view.leases and (stored.notes(view) or stored.amendment(view))
        return bool(is_steered or self._journal.answers(view.state["questions"]))

    def wait_for_input(self, view: StateView) -> None:
        """Block until `has_input`, or until a stop comes. The run's clock is stopped."""

        def has_arrived(seconds: float) -> bool:
            self._pool.next_finished(seconds)  # no job runs, so this is a sleep that a stop ends
            return self.has_input(view)

        self.pause(has_arrived)

    @property
    def can_go_on(self) -> bool:
        """Whether the graph can be invoked again in this session."""
        return not (self.is_stopping or self._cancel_scope.is_stopping)

    @property
    def must_reopen(self) -> bool:
        """Whether the session has stopped only so that a new one can take up an amendment."""
        return self.steering.needs_new_session and not self._stops

    def clean_up_dead_drivers(self) -> None:
        """Clean up after the run's killed drivers, for a caller that does not call `prepare`."""
        for fault in cleanup.clean_up_dead_drivers(self._store, self.run_id, but=self._driver):
            warnings.warn(fault, stacklevel=1)

    def stop(self) -> None:
        """Start no new job. A second call cancels the running jobs. Safe in a signal handler."""
        self._own_stops += 1
        self._pool.wake()

    def cancel(self) -> None:
        self.stop()
        self.stop()

    @property
    def is_stopping(self) -> bool:
        """Whether a stop was requested. The grace period begins when this is first true."""
        is_requested = bool(self._stops or self._job_halt or self.steering.needs_new_session)
        if is_requested and not self._cancel_scope.is_stopping:
            self._stopping_since = self._pool.now()
            self._cancel_scope.begin_stop()
        return is_requested

    @property
    def _stops(self) -> int:
        return self._own_stops + self._stored_stops

    @property
    def has_jobs(self) -> bool:
        return not all(job.done() for job in list(self._pool.jobs.values()))

    def wind_down(self) -> None:
        """Let a workflow's job end once its running nodes have. A turn ends by itself."""
        if self._relay:
            self._cancel_scope.begin_stop()  # or the job would be sent to a worker again
            self._relay.ask_to_stop()

    def pause(self, wait: Callable[[float], bool]) -> None:
        """Block until `wait(seconds)` returns True or a stop comes. The run's clock is stopped."""
        since = self._pool.now()
        while not (self.is_stopping or wait(POLL_SECONDS)):
            self._poll_stops()
        self._since += self._pool.now() - since

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """Return the run's next event, with the time, charges and incidents up to now."""
        is_opening = not self.has_opened or view.state["phase"] == "opening"
        event = self._open(view) if is_opening else self._ending or self._next(view, wind_up)
        self._ending = None
        if isinstance(event, Halt):
            self._end_jobs()
        is_ending = isinstance(event, Finished | Halt)
        if is_ending and self._relay and (progress := self._relay.take(view)):
            event, self._ending = progress, event
        lease_id = event.lease_id if isinstance(event, Finished) else ""
        self._checking_since.pop(lease_id, None)
        incidents = self._context.incidents
        stamp = {
            "seconds": self._seconds(),
            "began": self._began.pop(lease_id, 0.0),
            "charges": self._journal.charges(after=view.state["last_charge"]),
            "incidents": [incidents.popleft() for _ in range(len(incidents))],
            "is_stopping": self.is_stopping,
        }
        return event.model_copy(update=stamp)

    async def acollect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        self.loop = asyncio.get_running_loop()
        return await in_thread(lambda: self.collect(view, wind_up=wind_up), self.cancel)

    def answer(self, view: StateView, answers: dict[str, str]) -> None:
        self._journal.answer(answers)

    def close(self, view: StateView) -> None:
        """End the jobs, and save the edits that did not land under refs."""
        if self._pool.jobs:
            self._end_jobs()
        self._take_payloads()
        if workspace := self._context.workspace:
            try:
                workspace.keep_unlanded(view)
                self._has_closed = True
            except (WorkspaceError, OSError) as error:  # they are still in the store, for next time
                warnings.warn(f"refused edits could not be put under refs: {error}", stacklevel=1)

    def _build_context(
        self,
        builder: ContextBuilder,
        goal: Goal,
        limits: Limits,
        opened: Opened | None,
        is_new: bool,
    ) -> RunContext:
        orders = self._store.orders(self.run_id)
        for order in orders.all():  # workers may still have the turns of a killed driver
            orders.end(order.ticket)
        self._store.note_executor(self.run_id, None)
        return builder.context(goal, limits, opened, is_new=is_new, roles=self._roster.roles)

    def _work_for(self, job: Job) -> Callable[[], RunEvent | None]:
        return partial(outcome_of, job)

    def _poll_store(self) -> None:
        """Read what other processes have stored for this run."""
        self._poll_stops()
        self.steering.stored.poll()

    def _poll_stops(self) -> None:
        self._stored_stops = self._store.drivers.stops(self._driver)

    def _take_payloads(self) -> None:
        payloads = self._store.payloads(self.run_id)
        self._context.incidents.extend(take_worker_reports(payloads, self._context.workspace))

    def _run_cancellably(self, work: Callable[[], RunContext]) -> RunContext:
        """Do the work in a thread, so that a stop can end a slow setup."""
        building = spawn(partial(copy_context().run, work))
        try:
            while not wait([building], POLL_SECONDS).done:
                self._poll_stops()
                if self.is_stopping:
                    break
        finally:
            if not building.done():
                self._cancel_scope.cancel()
                wait([building])
        if isinstance(building.exception(), Stopped):
            raise RunStopped(f"run {self.run_id!r} was stopped before any turn; it can be resumed")
        return building.result()

    def _open(self, view: StateView) -> Opened:
        if not self.has_opened:
            self._seconds_before = self._journal.clock(view.spend.seconds)
            self._since = self._pool.now()
        if self.steering.stored.latest:  # the graph may have gone on since `prepare` saw the goal
            with suppress(InputError):
                for task_id, function in self._context.find_checks(view.whole_goal()).items():
                    self._context.check_functions.setdefault(task_id, function)
        graph = self._roster.graph
        if self._relay:
            self._relay.open()
        workspace = self._context.workspace
        repository = workspace.repository if workspace else None
        limits = view.limits.changed(self.changes.get("limits", {}))
        sync = None if self.has_opened else self.changes.get("sync")
        now = time.time()
        opened = Opened(
            run_id=self.run_id,
            opened_at=int(now),
            utc_offset=time.localtime(now).tm_gmtoff,
            caps=limits.model_dump(include=EXECUTOR_CAPS | ({"max_steps"} if graph else set())),
            graph=graph and graph.outline,
            shares=workspace.settings.shares if workspace else [],
            exempt_tests=workspace.exempt_tests if workspace else [],
            contract=self._roster.contract(limits),
            answers=self._journal.answers(view.state["questions"]),
            **self._due_steering(view),
            branch=repository.branch if repository else None,
            roles={name: role.signature() for name, role in self._roster.roles.items()},
            base=repository.checked_out() if repository and not view.head else None,
            head=sync.onto if sync else view.head or (repository.start if repository else None),
            **({} if self.has_opened else {"notices": self._context.notices, **self.changes}),
        )
        self.has_opened = True
        return opened

    def _next(self, view: StateView, wind_up: bool) -> RunEvent:
        """Start the jobs that are due, and wait for the next event."""
        jobs = self._pool.jobs
        while not (halt := self._halt(view.limits, wind_up)):
            if not (wind_up or self.is_stopping):
                if steering := self._due_steering(view):
                    return Answered(**steering)
                if not self.is_stopping:  # the amendment may need a new session
                    self._start(view)
            if (polled := self._poll(view)) and not wind_up:
                return polled
            lease_id = self._next_finished(view)
            if lease_id and not wind_up and (event := self._outcome(lease_id)):
                # With no storage, what the other jobs do could not be recorded.
                if not isinstance(event, Halt) or event.reason == RunReason.STORAGE:
                    return event
                self._job_halt = self._job_halt or event
        self._end_jobs()
        # Jobs that did finish belong in the result, above all a landing.
        for lease_id in [] if wind_up else list(jobs):
            if event := self._outcome(lease_id):
                return event
        return halt

    def _outcome(self, lease_id: str) -> RunEvent | None:
        """Return the event of a job that has ended, unless an amendment has called it off."""
        self._scopes.pop(lease_id, None)
        event = self._pool.jobs.pop(lease_id).result()
        return None if lease_id in self.steering.called_off else event

    def _due_steering(self, view: StateView) -> Json:
        """Cancel the jobs that an amendment calls off, and return what can enter the state."""
        steering, running = self.steering, self._pool.jobs.keys()
        due = steering.due(view, running)
        for lease_id in steering.called_off & running:
            self._scopes[lease_id].cancel()
        if "amendment" in due:
            self._keep_edits(steering.called_off)
            self._context = steering.context or self._context
        if steering.needs_new_session and not self._cancel_scope.is_stopping:
            self._note("the run stops and resumes by itself, to take up an amendment")
        return due

    def _context_for(self, goal: Goal) -> RunContext:
        return self._run_cancellably(partial(self._context.for_goal, goal))

    def _keep_edits(self, lease_ids: Iterable[str]) -> None:
        """Save under refs the edits of turns that were recorded, and will never be collected."""
        workspace = self._context.workspace
        for receipt in map(self._journal.recorded, sorted(lease_ids)):
            if workspace and isinstance(receipt, Receipt):
                try:
                    keep_receipt(receipt, workspace.trees, workspace.repository)
                except (WorkspaceError, OSError) as error:
                    self._note(f"the edits of {receipt.lease_id} are not under a ref: {error}")

    def _note(self, reason: str) -> None:
        self._context.incidents.append(Incident(kind=Kind.NOTICE, reason=reason))

    def _next_finished(self, view: StateView) -> str | None:
        is_holding = self.holds_turns and not self.is_stopping
        if self._held_back and not is_holding:
            return self._held_back.popleft()
        patience = self._relay.poll_seconds if self._relay else POLL_SECONDS
        lease_id = self._pool.next_finished(min(self._seconds_left(view.limits), patience))
        if lease_id and is_holding and view.leases[lease_id].is_turn:
            self._held_back.append(lease_id)
            return None
        return lease_id

    def _halt(self, limits: Limits, wind_up: bool) -> Halt | None:
        jobs, is_out_of_time = self._pool.jobs, self._seconds_left(limits) <= 0
        if self.is_stopping and (self._stops > 1 or is_out_of_time or not jobs):
            told = Halt(reason=RunReason.CANCELLED, detail="the run was told to stop")
            return self._job_halt or told
        if is_out_of_time:
            detail = f"the run has used its {limits.max_seconds:g} s"
            if outages := self._context.meter.outages.waited_for():
                detail += f", and was waiting because {', and '.join(outages)}"
            detail += ". Raise max_seconds and resume"
            return Halt(reason=RunReason.MAX_SECONDS, detail=detail)
        if wind_up and not self.has_jobs:
            detail = "the caller's recursion_limit is near; raise it, or use Team.run"
            return Halt(reason=RunReason.RECURSION_LIMIT, detail=detail)
        return None

    def _poll(self, view: StateView) -> Answered | Billed | Checking | GraphProgress | None:
        """Return any event other than a job's end, such as an answer, charges or a slow check."""
        now = self._pool.now()
        if now - self._polled_at >= POLL_SECONDS:
            self._polled_at = now
            self._poll_store()
            if answers := self._journal.answers(view.state["questions"]):
                return Answered(answers=answers)
            if self._context.incidents:
                return Billed()
        if now - self._heartbeat_at >= _HEARTBEAT_SECONDS:
            self._heartbeat_at = now
            self._journal.clock(self._seconds())
            if self._journal.charges(after=view.state["last_charge"]):
                return Billed()
        if self._relay:
            if self.is_stopping:
                self._relay.ask_to_stop()
            return self._relay.take(view)
        return None if self.holds_turns or self.is_stopping else self._slow_check(view, now)

    def _slow_check(self, view: StateView, now: float) -> Checking | None:
        """Return an event that frees the lane of a turn whose check is slow, if work is waiting.

        At most `max_children` checks run outside the lanes, so they cannot overload the machine.
        """
        checking, lanes = self._checking_since.copy(), view.limits.max_children
        slow = [key for key, since in checking.items() if now - since >= _SLOW_CHECK_SECONDS]
        if not (slow and view.state["queue"] and lanes > 1):
            return None
        in_lanes = {lease.id for lease in view.leases.values() if lease.takes_lane}
        outside_lanes = sum(lease.is_checking for lease in view.leases.values())
        # Under a contract, work may be waiting for this very role while other lanes are free.
        if outside_lanes >= lanes or not (len(in_lanes) >= lanes or self._roster.orchestration):
            return None
        return next((Checking(lease_id=key) for key in slow if key in in_lanes), None)

    def _start(self, view: StateView) -> None:
        """Start a job for each lease that has none. This also recovers a run after a kill."""
        lanes = view.limits.max_children
        for lease_id, stored in view.state["leases"].items():
            lanes -= stored.get("takes_lane", False)
            if lease_id in self._pool.jobs or lease_id in self.steering.called_off:
                continue
            lease = view.lease(lease_id)
            # There are more turns than lanes only when a resume has lowered `max_children`.
            must_wait = (lanes < 0 and lease.takes_lane) or (self.holds_turns and lease.is_turn)
            if not must_wait:
                job = self._job(view, lease)
                self._scopes[lease.id] = job.cancel_scope
                self._began[lease.id] = self._seconds()
                self._pool.start(lease.id, self._work_for(job))
        if view.head:
            self._merge_queue.plan(view, partial(self._job, view), self._context.checks.limit)

    def _job(self, view: StateView, lease: Lease) -> Job:
        cancel_scope = self._cancel_scope.child(self.loop)
        return Job(
            self._context.under(cancel_scope),
            view,
            lease,
            cancel_scope,
            trace=tracing.current(),
            show=partial(self.screen, lease.id) if self.screen else None,
            on_check=partial(self._note_check, lease.id),
            relay=self._relay,
            verified=self._merge_queue.verified,
            listener=self.listener,
            config=self.config,
        )

    def _note_check(self, lease_id: str) -> None:
        self._checking_since[lease_id] = self._pool.now()

    def _end_jobs(self) -> None:
        """Cancel the jobs and wait for them. A cancelled job runs again on a resume."""
        self._cancel_scope.cancel()
        self._pool.join()

    def _seconds(self) -> float:
        return round(self._seconds_before + self._pool.now() - self._since, 3)

    def _seconds_left(self, limits: Limits) -> float:
        least = _GRACE_AFTER_A_HALT if self._job_halt and not self._stops else 0
        grace_left = self._stopping_since + max(limits.grace_seconds, least) - self._pool.now()
        return min(limits.max_seconds - self._seconds(), grace_left)
