"""Drive a run in a background thread, and yield what its graph or its agents stream."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import wait
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from handrail.threads import in_thread, spawn

Put = Callable[[Any], object]
_END = object()


def chunks_of(drive: Callable[[Put], object], stop: Callable[[], None]) -> Iterator[Any]:
    """Yield what `drive` puts. If the reader leaves early, call `stop` and wait for the end."""
    chunks: SimpleQueue[Any] = SimpleQueue()
    driving = spawn(partial(copy_context().run, drive, chunks.put))
    driving.add_done_callback(lambda _: chunks.put(_END))
    try:
        while (chunk := chunks.get()) is not _END:
            yield chunk
    finally:
        if not driving.done():
            stop()
            wait([driving])
    driving.result()


async def async_chunks_of(
    drive: Callable[[Put], object], stop: Callable[[], None]
) -> AsyncGenerator[Any, None]:
    """Do the same as `chunks_of`, without blocking the event loop."""
    chunks: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def put(chunk: object) -> None:
        loop.call_soon_threadsafe(chunks.put_nowait, chunk)

    driving = spawn(partial(copy_context().run, drive, put))
    driving.add_done_callback(lambda _: put(_END))
    try:
        while (chunk := await chunks.get()) is not _END:
            yield chunk
    finally:
        if not driving.done():
            stop()
            await in_thread(partial(wait, [driving]))
    driving.result()
