"""One stretch of driving one run: from taking its lock to letting it go."""

import asyncio
import re
import secrets
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime
from queue import Empty, SimpleQueue
from typing import Self

from handrail.runtime.git import WorkspaceError
from handrail.runtime.jobs import do_job
from handrail.runtime.outfit import Outfitter
from handrail.runtime.site import Site
from handrail.runtime.turns import Halted, Job
from handrail.state import (
    Arrival,
    Billed,
    Goal,
    Halt,
    HaltReason,
    Json,
    Lease,
    Limits,
    Opened,
    Roster,
    StateView,
)
from handrail.store import Store
from handrail.threads import Leash, Stopped, clock, in_thread, spawn

_HEARTBEAT_SECONDS = 5  # the most driven time that a kill can lose


def new_run_id(goal_id: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", goal_id.lower())[:40].strip("-") or "run"
    return f"{name}-{datetime.now():%m%d-%H%M}-{secrets.token_hex(3)}"


class Session:
    """The executor of one run, with a thread for each lease. Enter it, then `prepare` it."""

    def __init__(self, run_id: str, roster: Roster, site: Site, store: Store) -> None:
        self.run_id = run_id
        self.loop: asyncio.AbstractEventLoop | None = None
        """Where async agents run. By default, a loop of handrail's own."""
        self.has_opened = False
        """Whether the graph has been told of this session."""
        self._store = store
        self._journal = store.journal(run_id)
        self._leash = Leash()
        self._held = ExitStack()
        self._outfitter = Outfitter(run_id, roster, site, store, self._leash, self._held)
        self._jobs: dict[str, Future[Arrival]] = {}
        self._finished: SimpleQueue[str | None] = SimpleQueue()
        self._is_cancelled = False
        self._seconds_before = 0.0
        self._since = clock.now()

    def __enter__(self) -> Self:
        self._held.enter_context(self._store.driving(self.run_id))
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self._end_jobs()
            if self.has_opened:
                self._journal.clock(self._seconds())

    def prepare(self, goal: Goal, limits: Limits, opened: Opened | None, changes: Json) -> None:
        """Raises `InputError` for what cannot work. `opened` is given for a run that has begun."""
        self._means, self._changes = self._outfitter.means(goal, limits, opened), changes
        if outer := self._means.budget.outer:
            outer.on_close.append(self.cancel)

    def cancel(self) -> None:
        """Make the run stop. Safe from any thread, and from a signal handler."""
        self._is_cancelled = True
        self._finished.put(None)

    def collect(self, view: StateView, *, wind_up: bool) -> Arrival:
        if not self.has_opened or view.state["phase"] == "opening":
            arrival: Arrival = self._open(view)
        else:
            arrival = self._next(view, wind_up)
        if isinstance(arrival, Halt):
            self._end_jobs()
        charges = self._journal.charges(after=view.state["last_charge"])
        return arrival.model_copy(update={"seconds": self._seconds(), "charges": charges})

    async def acollect(self, view: StateView, *, wind_up: bool) -> Arrival:
        self.loop = asyncio.get_running_loop()
        return await in_thread(lambda: self.collect(view, wind_up=wind_up), self.cancel)

    def close(self, run_id: str) -> None:
        if self._jobs:
            self._end_jobs()

    def _open(self, view: StateView) -> Opened:
        self.has_opened = True
        self._seconds_before = self._journal.clock(view.spend.seconds)
        self._since = clock.now()
        branch, head = None, view.head
        if workspace := self._means.workspace:
            branch = workspace.repository.branch
            head = head or workspace.repository.create_branch()
        return Opened(
            run_id=self.run_id,
            limits=self._changes,
            branch=branch,
            head=head,
            notices=self._means.notices,
        )

    def _next(self, view: StateView, wind_up: bool) -> Arrival:
        cap = view.limits.max_seconds
        while not self._is_cancelled and (left := cap - self._seconds()) > 0:
            if wind_up:
                if not wait(self._jobs.values(), min(left, _HEARTBEAT_SECONDS)).not_done:
                    detail = "the caller's recursion_limit is near; raise it, or use Team.run"
                    return Halt(reason=HaltReason.RECURSION_LIMIT, detail=detail)
            else:
                self._start(view)
                with suppress(Empty):
                    if lease_id := self._finished.get(timeout=min(left, _HEARTBEAT_SECONDS)):
                        return self._jobs.pop(lease_id).result()
            self._journal.clock(self._seconds())
            if not wind_up and self._journal.charges(after=view.state["last_charge"]):
                return Billed()
        self._end_jobs()
        # What did finish, a landing above all, belongs in the result.
        for lease_id, job in self._jobs.items():
            if not wind_up and not isinstance(job.exception(), Stopped):
                return self._jobs.pop(lease_id).result()
        if self._is_cancelled:
            return Halt(reason=HaltReason.CANCELLED, detail="the run was told to stop")
        return Halt(reason=HaltReason.MAX_SECONDS, detail=f"the run has had its {cap:g} s")

    def _start(self, view: StateView) -> None:
        """A first start and a recovery are the same: a lease that has no job gets one."""
        lanes = view.limits.max_children
        for lease in view.leases.values():
            # There are more turns than lanes only when a resume has narrowed the run.
            lanes -= lease.takes_lane
            if lease.id not in self._jobs and (lanes >= 0 or not lease.takes_lane):
                self._launch(view, lease)

    def _launch(self, view: StateView, lease: Lease) -> None:
        job = Job(self._means, view, lease, replace(self._leash, loop=self.loop))

        def do() -> Arrival:
            try:
                return do_job(job)
            except Halted as halted:
                return halted.halt
            except WorkspaceError as error:
                return Halt(reason=HaltReason.WORKSPACE, detail=str(error))

        self._jobs[lease.id] = spawn(do)
        self._jobs[lease.id].add_done_callback(lambda _: self._finished.put(lease.id))

    def _end_jobs(self) -> None:
        """What is cut short runs again on a resume."""
        self._leash.pull()
        wait(self._jobs.values())

    def _seconds(self) -> float:
        return round(self._seconds_before + clock.now() - self._since, 3)
