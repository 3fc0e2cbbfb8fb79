"""Changes to LangGraph, which has no setting for any of them.

- `_get_channel` picks the channel for a key. Its own starts a key at the type's empty value, such
  as 0, which is wrong for a maximum.
- `_channel_value_with_message_ids` takes a dict in any delta channel for a chat message if its
  `role` is "user" or the like, and then converts it or raises.
- `_coerce_state` makes a dataclass or pydantic state, and would validate our placeholders away.
- `local_read` copies every channel for a conditional edge, even those that the edge cannot read.
- `BackgroundExecutor.submit` hands each save to another thread, even if the loop then waits for it.

All five are private, so `pyproject.toml` pins LangGraph's minor version.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from langgraph.channels import BaseChannel
from langgraph.graph import state as graph_state
from langgraph.pregel import _algo, _messages
from langgraph.pregel._executor import BackgroundExecutor
from langgraph.pregel._loop import SyncPregelLoop


def patch_channels(
    channel_for: Callable[[Any], BaseChannel[Any, Any, Any] | None],
    write_to_store: Callable[[object, object], object],
    make_state: Callable[[Callable[[dict[str, Any]], Any], dict[str, Any]], Any],
) -> None:
    """Wrap the three functions. Call this once.

    Args:
        channel_for: Gives the channel for a key's annotation, or None to let LangGraph choose.
        write_to_store: Gives what is stored of a write to a channel, or `NotImplemented` to let
            LangGraph decide.
        make_state: Makes a state object, given LangGraph's way to make it and the values.
    """
    their_channel, their_state = graph_state._get_channel, graph_state._coerce_state
    their_write = _messages._channel_value_with_message_ids

    def get_channel(name: str, annotation: Any, **named: Any) -> Any:
        if (channel := channel_for(annotation)) is None:
            return their_channel(name, annotation, **named)
        channel.key = name
        return channel

    def stored_write(spec: object, value: object, *more: Any, **named: Any) -> object:
        ours = write_to_store(spec, value)
        return their_write(spec, value, *more, **named) if ours is NotImplemented else ours

    def coerce_state(schema: type[Any], input: dict[str, Any]) -> Any:
        return make_state(partial(their_state, schema), input)

    graph_state._get_channel, graph_state._coerce_state = get_channel, coerce_state
    _messages._channel_value_with_message_ids = stored_write


def copy_only_what_edges_read() -> None:
    """Spare an edge the copy of one channel for each node of its graph. Call this once."""
    theirs = _algo.local_read

    def read(
        scratchpad: Any, channels: Any, managed: Any, task: Any, select: Any, fresh: bool = False
    ) -> Any:
        if fresh and not isinstance(select, str):
            channels = {key: channels[key] for key in select if key in channels}
        return theirs(scratchpad, channels, managed, task, select, fresh)

    _algo.local_read = read


def save_in_the_graphs_thread(saver_type: type) -> None:
    """Have a sync graph call a checkpointer of this type directly. Call this once."""
    theirs = BackgroundExecutor.submit

    def submit(executor: BackgroundExecutor, work: Any, *given: Any, **named: Any) -> Future[Any]:
        owner = getattr(work, "__self__", None)
        if isinstance(owner, SyncPregelLoop) and work == owner._checkpointer_put_after_previous:
            owner = owner.checkpointer
        if not isinstance(owner, saver_type):
            return theirs(executor, work, *given, **named)
        done = Future[Any]()
        done.set_result(work(*given, **named))
        return done

    BackgroundExecutor.submit = submit  # type: ignore[assignment, method-assign]
