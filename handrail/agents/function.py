"""A Python function as an agent, sync or async."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

from handrail.agents.turn import Turn
from handrail.state import Done, Failed, Return
from handrail.threads import Leash, background_loop, spawn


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
    return Failed(f"{type(error).__name__}: {error}".removesuffix(": "))
