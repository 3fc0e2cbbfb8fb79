"""A fake clock on which jobs take turns. Only one thread runs at a time, so a seed fixes all."""

import heapq
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from random import Random

from handrail.runtime.pool import Pool
from handrail.state import Arrival
from handrail.threads import spawn


class Hung(Exception):
    """The driver waits, and nothing will ever happen."""


class Timeline(Pool):
    def __init__(self, chance: Random, on_idle: Callable[[int], None]) -> None:
        super().__init__()
        self._chance, self._on_idle = chance, on_idle
        self._time, self._order = 0.0, count()
        self._asleep: list[tuple[float, int, threading.Semaphore]] = []
        self._waiting: list[threading.Semaphore] = []
        self._errands: list[tuple[float, int, Callable[[], None]]] = []
        self._done: list[str] = []
        self._driver = threading.Semaphore(0)

    def now(self) -> float:
        return self._time

    def start(self, lease_id: str, work: Callable[[], Arrival | None]) -> None:
        job = self.jobs[lease_id] = Future()
        spawn(partial(self._do, lease_id, work, job))
        self._driver.acquire()

    def next_finished(self, seconds: float) -> str | None:
        deadline = self._time + seconds
        while not self._done:
            if not self._asleep:
                raise Hung
            self._on_idle(len(self.jobs))
            errand_at = self._errands[0][0] if self._errands else math.inf
            self._time = min(self._asleep[0][0], errand_at, deadline)
            while self._asleep and self._asleep[0][0] == self._time:
                self._resume(heapq.heappop(self._asleep)[-1])
                self._resume_waiting()
            if self._time == errand_at:
                heapq.heappop(self._errands)[-1]()
            if self._time in (errand_at, deadline):
                return None
        return self._done.pop(self._chance.randrange(len(self._done)))

    def wake(self) -> None:
        """An errand has the driver look up anyway."""

    def join(self) -> None:
        while self._asleep:
            self._resume(heapq.heappop(self._asleep)[-1])
        self._resume_waiting()

    def later(self, seconds: float, errand: Callable[[], None]) -> None:
        """Have a person do something while the run is being driven."""
        heapq.heappush(self._errands, (self._time + seconds, next(self._order), errand))

    def sleep(self, seconds: float) -> None:
        """For a job to call."""
        alarm = threading.Semaphore(0)
        heapq.heappush(self._asleep, (self._time + seconds, next(self._order), alarm))
        self._yield(alarm)

    def wait_for_others(self) -> None:
        """For a job to call: it goes on once another has done something."""
        self._waiting.append(alarm := threading.Semaphore(0))
        self._yield(alarm)

    def _do(
        self, lease_id: str, work: Callable[[], Arrival | None], job: Future[Arrival | None]
    ) -> None:
        try:
            job.set_result(work())
        except BaseException as error:
            job.set_exception(error)
        self._done.append(lease_id)
        self._driver.release()

    def _yield(self, alarm: threading.Semaphore) -> None:
        self._driver.release()
        alarm.acquire()

    def _resume(self, alarm: threading.Semaphore) -> None:
        alarm.release()
        self._driver.acquire()

    def _resume_waiting(self) -> None:
        """Round and round, for as long as one of them gets further."""
        while waiting := self._waiting:
            self._waiting = []
            for alarm in waiting:
                self._resume(alarm)
            if len(self._waiting) == len(waiting):
                return
