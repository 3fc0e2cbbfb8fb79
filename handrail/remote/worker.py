"""A process that takes a team's turns, for runs that are driven elsewhere."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Self

from handrail.address import Address
from handrail.agents import agent_for
from handrail.errors import InputError, plural, unknown
from handrail.remote.bench import clear_after_the_dead
from handrail.remote.desk import Desk, log
from handrail.remote.endpoint import Endpoint
from handrail.remote.shift import Kit
from handrail.runtime.signals import calling_on_signals
from handrail.runtime.site import Site
from handrail.state import Roster
from handrail.store import Store
from handrail.threads import spawn

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_TAKE_LEAVE = 5  # of a server that may be gone


class Worker:
    """From `Team.worker`. `run` it, or have it work in the background of a `with`."""

    def __init__(
        self,
        roster: Roster,
        site: Site,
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
            agent_for(roster.roles[name], roster.limits, site.folder)
        self._roster, self._site, self._db = roster, site, db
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
        temporal, store = self._endpoint.connect(), Store(self._db, recovers=True)
        clear_after_the_dead(store)
        desk = Desk(Kit(store, self._roster, self._site, self._roles), self._concurrency)
        draining: Future[None] = Future()
        polling = temporal.serve(self._queues, desk.take, self._concurrency, desk.name, draining)
        log.info(
            "worker %s serves %s from the task queue %s of %s, %s at once",
            *(desk.name, ", ".join(self._roles), ", ".join(self._queues), self._endpoint),
            plural(self._concurrency, "turn"),
        )
        return spawn(lambda: self._serve(store, desk, polling, draining))

    def _serve(
        self, store: Store, desk: Desk, polling: Future[None], draining: Future[None]
    ) -> None:
        busy_at, looking = time.monotonic(), spawn(desk.look)
        polling.add_done_callback(self._wake.put)
        with closing(store), closing(desk):
            while not polling.done():
                with suppress(Empty):
                    self._wake.get(timeout=_SECONDS_BETWEEN_LOOKS)
                if self._stops and not draining.done():
                    log.info("draining; a second signal gives the turns in hand to other workers")
                    draining.set_result(None)
                desk.pass_on(self._stops)
                if looking.done():  # in a thread, as it waits while the database is away
                    looking.result()
                    looking = spawn(desk.look)
                if not (self._stops and desk.is_idle):
                    busy_at = time.monotonic()
                elif time.monotonic() - busy_at > _SECONDS_TO_TAKE_LEAVE:
                    break
            looking.result()
        if polling.done():
            polling.result()
