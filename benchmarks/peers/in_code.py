"""Orchestration in plain asyncio, for peers that leave it to the application."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress

from .peer import Task

SCHEDULE_SETTING = "our own asyncio code, with a semaphore"


async def in_dependency_order(
    tasks: Sequence[Task], lanes: int, run: Callable[[str], Awaitable[object]]
) -> None:
    """Run each task, by its id, as soon as it is ready and a lane is free."""
    free_lanes = asyncio.Semaphore(lanes)
    done = {task["id"]: asyncio.Event() for task in tasks}

    async def when_ready(task: Task) -> None:
        for earlier in task["after"]:
            await done[earlier].wait()
        async with free_lanes:
            await run(task["id"])
        done[task["id"]].set()

    await asyncio.gather(*map(when_ready, tasks))


class CapReached(Exception):
    """Raised by a hook of ours, to refuse a model call."""


async def at_once(runs: Iterable[Awaitable[object]], refusal: type[Exception] = CapReached) -> None:
    """Wait for all the runs. A refusal ends only the run that meets it."""

    async def until_refused(run: Awaitable[object]) -> None:
        with suppress(refusal):
            await run

    await asyncio.gather(*map(until_refused, runs))
