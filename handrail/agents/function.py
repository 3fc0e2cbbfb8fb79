"""A Python function as an agent, sync or async."""

import asyncio
import inspect
import logging
import sysconfig
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from pathlib import Path

from langchain_core.exceptions import ContextOverflowError

from handrail import live_output, tracing
from handrail.agents.replies import INTERRUPTED, BadReply, is_interrupted
from handrail.agents.turn import Turn
from handrail.calls import Meter, TurnFailed
from handrail.models import Done, Failed, Return
from handrail.process import ProcessTracker
from handrail.process.stray_writes import WriteGuard
from handrail.secrets import Secrets
from handrail.threads import CancelScope, OutOfTime, Stopped, background_loop, spawn

_turn: ContextVar[Turn] = ContextVar("handrail_turn")
_log = logging.getLogger("handrail")
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/")


class FunctionAgent:
    """When its time is up, a coroutine is cancelled. A thread cannot be, and is abandoned."""

    def __init__(self, function: Callable[[Turn], object], **defaults: object) -> None:
        self._function, self._defaults = function, defaults

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        meter = Meter(turn.account, turn.role.model_copy(update=self._defaults))
        tracker = ProcessTracker(turn.launcher.mark, turn.launcher.sandbox, turn.workdir)
        guard, trace = WriteGuard(turn.is_users), tracing.current()

        def enter() -> None:
            _turn.set(turn)
            meter.switch_on()
            tracker.switch_on()
            guard.switch_on()
            live_output.switch_on(turn.launcher.show)
            tracing.carry_on(trace)

        try:
            value = cancel_scope.wait_for(spawn(lambda: self._call(turn, enter)))
            if inspect.isawaitable(value):
                loop = cancel_scope.loop or background_loop()
                running = asyncio.run_coroutine_threadsafe(_await(value, turn, enter), loop)
                try:
                    value = cancel_scope.wait_for(running)
                finally:
                    running.cancel()
        except (OutOfTime, Stopped):
            # Only now: a turn that returns may be keeping a tool's server for the next.
            tracker.end()
            raise
        guard.is_over = tracker.is_over = True
        if meter.failure:  # the agent may have caught it, and returned an apology
            turn.ran_out.set()
            return failure(meter.failure, turn)
        if is_interrupted(value):
            return Failed(INTERRUPTED)
        return value if isinstance(value, Return) else Done(value)

    def _call(self, turn: Turn, enter: Callable[[], None]) -> object:
        enter()
        try:
            return self._function(turn)
        except BaseException as error:
            return failure(error, turn)


def current_turn() -> Turn:
    """The turn that this code runs in: for the tools and nodes of your own agent."""
    if (turn := _turn.get(None)) is None:
        raise RuntimeError("this code is not running in a turn")
    turn.reached.set()
    return turn


async def _await(pending: Awaitable[object], turn: Turn, enter: Callable[[], None]) -> object:
    enter()
    try:
        return await pending
    except BaseException as error:  # a SystemExit would stop the loop that all turns share
        return failure(error, turn)


def failure(error: BaseException, turn: Turn) -> Failed:
    """The error and where the user's code raised it. The whole traceback goes to the log."""
    if _log.isEnabledFor(logging.INFO):
        trace = "".join(traceback.format_exception(error))
        _log.info("an agent raised:\n%s", Secrets([turn.role.agent]).hidden_in(trace))
    if isinstance(error, TurnFailed | BadReply):
        return Failed(str(error))
    if isinstance(error, ContextOverflowError) and turn.role.lane == "reviewer":
        return Failed(f"the work is too large for the reviewer's model: {error}", retry=False)
    said = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]:
        said += f" (at {Path(own[-1].filename).name}:{own[-1].lineno}, in {own[-1].name})"
    return Failed(said)
