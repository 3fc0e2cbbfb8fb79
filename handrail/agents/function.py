"""Run a Python function, sync or async, as an agent."""

import asyncio
import inspect
import logging
import sysconfig
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from langchain_core.exceptions import ContextOverflowError
from langgraph.errors import GraphInterrupt

from handrail import live_output, tracing
from handrail.agents.replies import INTERRUPTED, BadReply, is_interrupted
from handrail.agents.turn import Turn
from handrail.calls import Meter, TurnFailed
from handrail.errors import InputError
from handrail.models import Done, Failed, Return
from handrail.patches import pregel
from handrail.patches.runnable_config import set_config, take_over_variables
from handrail.process import IsUserFile, Launcher, ProcessTracker, WriteGuard
from handrail.secrets import Secrets
from handrail.threads import CancelScope, OutOfTime, Stopped, TurnEnded, background_loop, spawn

_turn: ContextVar[Turn] = ContextVar("handrail_turn")
_SECONDS_TO_UNWIND = 1
_log = logging.getLogger("handrail")
_LIBRARY_PATHS = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/")


def current_turn() -> Turn:
    """Return the `Turn` that this code runs in. Use it in your own graph's nodes and tools.

    Raises:
        RuntimeError: The code is not running in a turn.

    Example:
        >>> from handrail import Goal, Role, Task, Team, current_turn
        >>> def task_id() -> str:
        ...     return current_turn().handoff.task_id
        >>> team = Team([Role(id="writer", agent=lambda turn: task_id())])
        >>> team.run(Goal(id="notes", tasks=[Task(id="intro")])).tasks["intro"].output
        'intro'
    """
    if (turn := _turn.get(None)) is None:
        raise RuntimeError("this code is not running in a turn; call current_turn() in an agent")
    turn.was_accessed.set()
    return turn


class FunctionAgent:
    """Calls a function of the `Turn`, and takes a plain value for finished work."""

    def __init__(self, function: Callable[[Turn], object], max_calls: int | None = None) -> None:
        self._function, self._max_calls = function, max_calls

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        turn.meter.max_calls = turn.meter.max_calls or self._max_calls

        def enter_turn() -> None:
            take_over_variables(turn.variables)
            _turn.set(turn)
            pregel.switch_on(turn.graphs)
            set_config(turn.config)
            live_output.switch_on(turn.launcher.show)

        confines = (turn.meter, turn.launcher, turn.workdir, turn.is_user_file, cancel_scope)
        try:
            value = call_confined(partial(self._function, turn), *confines, enter_turn)
        except (OutOfTime, Stopped, TurnEnded):
            turn.is_abandoned.set()
            raise
        if isinstance(value, Raised):
            return failure(value.error, turn)
        if is_interrupted(value):
            return Failed(INTERRUPTED)
        return value if isinstance(value, Return) else Done(value)


@dataclass(frozen=True)
class Raised:
    """What `call_confined` gives if the user's function raised an exception."""

    error: BaseException


def call_confined(
    function: Callable[[], object],
    meter: Meter,
    launcher: Launcher,
    workdir: Path,
    is_user_file: IsUserFile | None,
    cancel_scope: CancelScope,
    on_enter: Callable[[], None] = lambda: None,
) -> object:
    """Call the user's function with its model calls metered, and its processes and writes tracked.

    When the time is up, a coroutine is cancelled. A thread cannot be, so it is abandoned.
    """
    tracker, guard = ProcessTracker(launcher, workdir), WriteGuard(is_user_file)
    trace = tracing.current()

    def enter() -> None:
        tracing.attach(trace)
        meter.switch_on()
        tracker.switch_on()
        guard.switch_on()
        on_enter()

    def call() -> object:
        enter()
        try:
            return function()
        except BaseException as error:
            return Raised(error)

    async def finish(pending: Awaitable[object]) -> object:
        enter()
        try:
            return await pending
        except BaseException as error:  # a SystemExit would stop the loop that all turns share
            return Raised(error)

    try:
        value = _result_of(spawn(call), meter, cancel_scope)
        if inspect.isawaitable(value):
            loop = cancel_scope.loop or background_loop()
            running = asyncio.run_coroutine_threadsafe(finish(value), loop)
            try:
                value = _result_of(running, meter, cancel_scope)
            finally:
                running.cancel()
    except (OutOfTime, Stopped, TurnEnded):
        # A call that returns normally keeps its processes: the next may need a tool's server.
        tracker.end()
        raise
    guard.is_over = tracker.is_over = True
    meter.has_returned = not meter.ended.done()
    return value


def _result_of(work: Future[object], meter: Meter, cancel_scope: CancelScope) -> object:
    """Wait for the agent. It may hang if the call that ended its turn was in another thread."""
    cancel_scope.wait_for_any(work, meter.ended)
    if not work.done():
        meter.wait_for_replies(cancel_scope)
        if not wait([work], _SECONDS_TO_UNWIND).done:
            raise TurnEnded("the turn is over")
    return work.result()


def failure(error: BaseException, turn: Turn) -> Failed:
    """Return a `Failed` that says where the user's code raised, and log the whole traceback."""
    turn.meter.passed.note_exception(error)
    if _log.isEnabledFor(logging.INFO) and not isinstance(error, GraphInterrupt):
        trace = "".join(traceback.format_exception(error))
        _log.info("an agent raised:\n%s", Secrets([turn.role.agent]).redact(trace))
    if isinstance(error, TurnFailed | BadReply):
        return Failed(str(error))
    if isinstance(error, ContextOverflowError) and turn.role.lane == "reviewer":
        return Failed(f"the work is too large for the reviewer's model: {error}", retry=False)
    is_misuse = isinstance(error, InputError) and error is turn.meter.failure
    return Failed(describe_exception(error), retry=not is_misuse)


def describe_exception(error: BaseException) -> str:
    """Return an exception's type and message, and the line of the user's code that raised it."""
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if user_frames := [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]:
        frame = user_frames[-1]
        reason += f" (at {Path(frame.filename).name}:{frame.lineno}, in {frame.name})"
    return reason
