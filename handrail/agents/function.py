"""A Python function as an agent, sync or async."""

import asyncio
import inspect
import logging
import sysconfig
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path

from handrail.agents.turn import Turn
from handrail.state import Done, Failed, Return
from handrail.threads import Leash, background_loop, spawn

_log = logging.getLogger("handrail")
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/")


class FunctionAgent:
    """When its time is up, a coroutine is cancelled. A thread cannot be, and is abandoned."""

    def __init__(self, function: Callable[[Turn], object]) -> None:
        self._function = function

    def __call__(self, turn: Turn, leash: Leash) -> Return:
        value = leash.wait_for(spawn(lambda: self._call(turn)))
        if inspect.isawaitable(value):
            loop = leash.loop or background_loop()
            running = asyncio.run_coroutine_threadsafe(_await(value), loop)
            try:
                value = leash.wait_for(running)
            finally:
                running.cancel()
        return value if isinstance(value, Return) else Done(value)

    def _call(self, turn: Turn) -> object:
        try:
            return self._function(turn)
        except BaseException as error:
            return failure(error)


async def _await(pending: Awaitable[object]) -> object:
    try:
        return await pending
    except BaseException as error:  # a SystemExit would stop the loop that all turns share
        return failure(error)


def failure(error: BaseException) -> Failed:
    """The error and where the user's code raised it. The whole traceback goes to the log."""
    _log.info("an agent raised", exc_info=error)
    said = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]:
        said += f" (at {Path(own[-1].filename).name}:{own[-1].lineno}, in {own[-1].name})"
    return Failed(said)
