"""Drive a run in a background thread, and yield what its graph or its agents stream."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import wait
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.store.base import BaseStore

from handrail.errors import InputError, unknown
from handrail.patches.runnable_config import set_config
from handrail.threads import in_thread, spawn

Put = Callable[[Any], object]
_END = object()
_AGENT_MODES = ("messages", "custom")


def stream_agents(
    finish_with: Callable[[RunnableConfig], None],
    put: Put,
    stream_mode: str | Sequence[str] | None,
    config: RunnableConfig | None = None,
    context: Any = None,
    store: BaseStore | None = None,
) -> None:
    """Finish a team's run inside a graph of one node, whose stream has what the agents send."""
    is_one_mode = stream_mode is None or isinstance(stream_mode, str)
    modes: list[Any] = [stream_mode or "messages"] if is_one_mode else [*(stream_mode or ())]
    for mode in set(modes) - set(_AGENT_MODES):
        raise InputError(f"{unknown('stream mode of a team', mode, _AGENT_MODES)}; or use `step`")

    def team(state: object, config: RunnableConfig) -> None:
        set_config(None)  # or the callbacks would read the run's whole state at each of its nodes
        finish_with(config)

    graph = StateGraph[Any](dict).add_node(team).add_edge(START, "team").compile(store=store)
    chunks: Any = graph.stream({}, config, context=context, stream_mode=modes, subgraphs=True)
    for _, mode, chunk in chunks:
        put(chunk if is_one_mode else (mode, chunk))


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
