"""Threads that never keep the process alive, waits that can be cancelled, and stop signals."""

import asyncio
import math
import signal
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar, cast
from weakref import WeakSet

T = TypeVar("T")

THREAD_NAME = "handrail"
POLL_SECONDS = 0.2
"""How often a driver polls for a stop or an answer that another process has stored."""


class Clock:
    """The source of time for caps and back-off. A test can replace the methods of `clock`."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float, until: threading.Event) -> None:
        until.wait(min(seconds, threading.TIMEOUT_MAX))


clock = Clock()


class locked_property(cached_property[T]):
    """A `cached_property` that threads compute only once. Since Python 3.12, that has no lock."""

    def __get__(self, instance: Any, owner: type[Any] | None = None) -> T:  # type: ignore[override]
        if instance is None:
            return cast(T, self)
        with vars(instance).setdefault("_property_lock", threading.RLock()):
            return cast(T, super().__get__(instance, owner))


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


class TurnEnded(BaseException):
    """Unwinds an agent that cannot go on. It is no `Exception`, so no retry loop catches it."""


class OutOfTime(Exception):
    """The deadline of a `CancelScope` passed."""

    def __init__(self, work: Future[Any] | None = None) -> None:
        self.work = work
        """The work that was being waited for. It may still finish."""


@dataclass(frozen=True)
class CancelScope:
    """Limits a job's waits by the run's stop signal and a deadline. Async agents use `loop`."""

    loop: asyncio.AbstractEventLoop | None = None
    seconds_left: Callable[[], float] = lambda: math.inf
    _stopping: Future[None] = field(default_factory=Future)
    _cancelled: Future[None] = field(default_factory=Future)
    _children: "WeakSet[CancelScope]" = field(default_factory=WeakSet, compare=False)

    def child(self, loop: asyncio.AbstractEventLoop | None) -> "CancelScope":
        """Return a scope that can be cancelled alone. Keep it, or it stops following this one."""
        self._children.add(child := CancelScope(loop))
        if self._cancelled.done():
            child.cancel()
        elif self.is_stopping:
            child.begin_stop()
        return child

    def within(self, seconds: float, excused: Callable[[], float] = lambda: 0) -> "CancelScope":
        """Return a scope whose deadline is `seconds` from now, plus the `excused` seconds."""
        deadline = clock.now() + seconds
        return replace(self, seconds_left=lambda: deadline + excused() - clock.now())

    def begin_stop(self) -> None:
        """Signal that the run is stopping. Work in progress may still finish."""
        with suppress(InvalidStateError):
            self._stopping.set_result(None)
        for child in list(self._children):
            child.begin_stop()

    def cancel(self) -> None:
        """Raise `Stopped` in every wait on this scope, and on the scopes made from it."""
        self.begin_stop()
        with suppress(InvalidStateError):
            self._cancelled.set_result(None)
        for child in list(self._children):
            child.cancel()

    def wait_for_stop(self) -> NoReturn:
        self.wait_for(self._stopping)
        raise Stopped

    def is_done_before_a_stop(self, work: Future[Any]) -> bool:
        wait([work, self._stopping], return_when=FIRST_COMPLETED)
        return work.done()

    def check(self) -> None:
        """Raise `Stopped` if the scope has been cancelled."""
        if self._cancelled.done():
            raise Stopped

    @property
    def is_stopping(self) -> bool:
        return self._stopping.done()

    def wait_for(self, work: Future[T]) -> T:
        """Return the result of `work`, unless `Stopped` or `OutOfTime` is raised first."""
        self.wait_for_any(work)
        return work.result()

    def wait_for_any(self, work: Future[Any], *others: Future[Any]) -> None:
        while not any(each.done() for each in (work, *others)):
            self.check()
            if (left := self.seconds_left()) <= 0:
                raise OutOfTime(work)
            wait(
                [work, *others, self._cancelled], min(left, threading.TIMEOUT_MAX), FIRST_COMPLETED
            )


def spawn(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. A pool's thread, if stuck, would keep Python from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            # From Python 3.14 a thread keeps its context, which would hold the turn in a cycle.
            future.set_result(copy_context().run(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    return future


class Threads:
    """Starts work beside a job, and waits for it. A simulation replaces it to control the order."""

    def __init__(self) -> None:
        self._started: set[Future[Any]] = set()

    def start_beside(self, work: Callable[[], T]) -> Future[T]:
        self._started.add(future := spawn(partial(copy_context().run, work)))
        future.add_done_callback(self._started.discard)
        return future

    def wait_for(self, work: Future[Any], cancel_scope: CancelScope | None = None) -> None:
        """Wait until `work` is done, or raise `Stopped` if the scope is cancelled first."""
        (cancel_scope or CancelScope()).wait_for_any(work)

    def join(self) -> None:
        wait(self._started.copy())


async def in_thread(work: Callable[[], T], on_cancel: Callable[[], object] | None = None) -> T:
    """Await blocking work. If cancelled, call `on_cancel` and wait, or without one abandon it."""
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


def run_now(awaitable: Awaitable[T]) -> T:
    """Return the result of a coroutine that never suspends. It needs no event loop."""
    try:
        next(awaitable.__await__())
    except StopIteration as finished:
        return cast(T, finished.value)
    raise RuntimeError(f"{awaitable!r} needs an event loop")


def iterate_now(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Yield the items of an async generator that never suspends."""
    try:
        with suppress(StopAsyncIteration):
            while True:
                yield run_now(anext(items))
    finally:
        run_now(items.aclose())


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


_loop_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def background_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one background loop, so async agents can keep clients between runs."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            spawn(_loops[0].run_forever)
        return _loops[0]


_MAX_HANDLED_SIGNALS = 2  # a third has its usual effect, in case the driver itself is stuck


@contextmanager
def calling_on_signals(
    stop: Callable[[], None], insist_on: Collection[signal.Signals] = ()
) -> Iterator[list[int]]:
    """Call `stop` on SIGINT, SIGTERM or SIGHUP, and yield the list of the signals caught.

    A signal that the program already handles or ignores is left alone, unless it is in `insist_on`.
    """
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {
        number: handler
        for number in ((signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ())
        if (handler := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler)
        or number in insist_on
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def catch(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) > _MAX_HANDLED_SIGNALS:
            restore()
            signal.raise_signal(number)
        stop()

    for number in before:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
