"""A thread for each job, and the clock. The simulator puts its own in their place."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue

from handrail.state import Arrival
from handrail.threads import clock, spawn

SECONDS_BETWEEN_LOOKS = 0.2
"""How soon a driver sees a stop or an answer that another process has stored."""


class Pool:
    def __init__(self) -> None:
        self.jobs: dict[str, Future[Arrival | None]] = {}
        """By lease. One that was cut short gives None."""
        self._finished: SimpleQueue[str | None] = SimpleQueue()

    def now(self) -> float:
        return clock.now()

    def start(self, lease_id: str, work: Callable[[], Arrival | None]) -> None:
        self.jobs[lease_id] = spawn(work)
        self.jobs[lease_id].add_done_callback(lambda _: self._finished.put(lease_id))

    def next_finished(self, seconds: float) -> str | None:
        """The lease of the next job to finish. It may give up sooner than it is asked to."""
        with suppress(Empty):
            return self._finished.get(timeout=max(min(seconds, SECONDS_BETWEEN_LOOKS), 0))
        return None

    def wake(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._finished.put(None)

    def join(self) -> None:
        wait(self.jobs.values())
