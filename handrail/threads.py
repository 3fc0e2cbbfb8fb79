"""Threads that never keep the process alive, and waits that can be cut short."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

THREAD_NAME = "handrail"


class Clock:
    """The time that caps and back-off go by. A test can put its own methods on `clock`."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float, until: threading.Event) -> None:
        until.wait(min(seconds, threading.TIMEOUT_MAX))


clock = Clock()


class Stopwatch:
    """Counts the seconds during which at least one thread is inside its `with`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside, self._since, self._before = 0, 0.0, 0.0

    def seconds(self) -> float:
        with self._lock:
            return self._before + (clock.now() - self._since if self._inside else 0)

    def __enter__(self) -> None:
        with self._lock:
            self._since = self._since if self._inside else clock.now()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            self._before += 0 if self._inside else clock.now() - self._since


class Stopped(Exception):
    """The run is ending, so the wait was given up."""


class OutOfTime(Exception):
    """The leash's deadline passed."""

    def __init__(self, work: Future[Any] | None = None) -> None:
        self.work = work
        """What was being waited for, and may yet finish."""


@dataclass(frozen=True)
class Leash:
    """What a job runs under: the run's stop signal, a deadline, and a loop for async agents."""

    loop: asyncio.AbstractEventLoop | None = None
    seconds_left: Callable[[], float] = lambda: math.inf
    _warned: Future[None] = field(default_factory=Future)
    _pulled: Future[None] = field(default_factory=Future)

    def within(self, seconds: float, excused: Callable[[], float] = lambda: 0) -> "Leash":
        """With a deadline, which is put off by the seconds that are `excused`."""
        deadline = clock.now() + seconds
        return replace(self, seconds_left=lambda: deadline + excused() - clock.now())

    def warn(self) -> None:
        """Say that the run is stopping. What is under way may still finish."""
        with suppress(InvalidStateError):
            self._warned.set_result(None)

    def pull(self) -> None:
        """End every wait on this leash and on those made from it."""
        self.warn()
        with suppress(InvalidStateError):
            self._pulled.set_result(None)

    def wait_for_stop(self) -> NoReturn:
        self.wait_for(self._warned)
        raise Stopped

    def is_done_before_a_stop(self, work: Future[Any]) -> bool:
        wait([work, self._warned], return_when=FIRST_COMPLETED)
        return work.done()

    def check(self) -> None:
        if self._pulled.done():
            raise Stopped

    @property
    def is_stopping(self) -> bool:
        return self._warned.done()

    def wait_for(self, work: Future[T]) -> T:
        either: list[Future[Any]] = [work, self._pulled]
        while not work.done():
            self.check()
            if (left := self.seconds_left()) <= 0:
                raise OutOfTime(work)
            wait(either, min(left, threading.TIMEOUT_MAX), FIRST_COMPLETED)
        return work.result()


def spawn(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. A pool's threads would be joined at exit, however stuck."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    return future


async def in_thread(work: Callable[[], T], on_cancel: Callable[[], object] | None = None) -> T:
    """Await blocking work. If cancelled, tell it to end and wait until it has, or else leave it."""
    future = asyncio.wrap_future(spawn(partial(copy_context().run, work)))
    try:
        while not future.done():  # ipykernel acts on an interrupt only when its loop next wakes
            await asyncio.wait([future], timeout=0.2)
    except asyncio.CancelledError:
        if on_cancel:
            on_cancel()
            with suppress(Exception):
                await future
        raise
    return future.result()


_loop_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def background_loop() -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, so an async agent can keep a client between runs."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            spawn(_loops[0].run_forever)
        return _loops[0]
