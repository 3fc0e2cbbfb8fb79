"""Hooks in LangGraph's loop, through which a graph is followed without being changed.

A checkpointer is told of a superstep only after the fact, in another thread, and never of a node's
start or of its return value. So these are wrapped instead:

- `PregelLoop._first`, which takes in the input of a graph or a subgraph,
- `PregelLoop.tick` and `after_tick`, which plan a superstep and apply its writes,
- `run_with_retry` and `arun_with_retry`, which run one node.

They do nothing unless a `Parent` is switched on. `Loop` and `Task` keep every use of LangGraph's
private names in this module. `pyproject.toml` pins LangGraph's minor version.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as names
from langgraph._internal._config import DEFAULT_RECURSION_LIMIT, patch_configurable
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, DeltaChannel, EphemeralValue, Topic, UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.constants import START
from langgraph.errors import EmptyChannelError
from langgraph.graph.state import _control_branch
from langgraph.pregel import _runner
from langgraph.pregel._algo import sanitize_untracked_values_in_send, task_path_str
from langgraph.pregel._io import map_output_values
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._messages import StreamMessagesHandler
from langgraph.pregel._task_status import CONTROL_WRITES
from langgraph.types import Command, Interrupt, PregelExecutableTask, Send, _interrupt_id

from handrail.patches import once
from handrail.threads import run_now

__all__ = ["DEFAULT_RECURSION_LIMIT"]

T = TypeVar("T")
Writes = list[tuple[str, Any]]
Channels = Mapping[str, BaseChannel[Any, Any, Any]]

_WATCHER, _PARENT = "__handrail_watcher", "__handrail_parent"
_EDGE_PREFIX = "branch:to:"
_KEYS_OF_A_TEAM = {"arrivals", "leases", "ledger"}


class Parent(Protocol):
    """The code that invokes a graph: a node of a watched graph, or a turn."""

    def watch(self, loop: "Loop") -> "Watcher | None":
        """Return the watcher of a graph that has just taken in its input, if it needs one."""


class Watcher(Protocol):
    """Follows one invocation of a graph. It stops the graph by raising."""

    def before_superstep(self) -> None:
        """Called when the next nodes are known, or when it is known that there are none."""

    async def run_node(self, task: "Task") -> Any:
        """Call `task.run`, and return its result. In a sync graph this never suspends."""

    def finish_superstep(self, apply_writes: Callable[[], None]) -> None:
        """Called when all the nodes of a superstep have finished."""


current_parent: ContextVar[Parent | None] = ContextVar("handrail_graph_parent", default=None)


class Loop:
    """One invocation of a graph."""

    def __init__(self, loop: PregelLoop) -> None:
        self._loop, self.input = loop, loop.input
        self.node_names = sorted(loop.nodes)
        self.has_checkpointer = bool(loop.checkpointer)
        is_under_unwatched = loop.config[names.CONF].get(_WATCHER, True) is None
        has_no_input = loop.input is None or isinstance(loop.input, Command)
        self.is_continued = self.has_checkpointer and has_no_input and not loop.is_nested
        """Whether it continues a thread of the graph's own checkpointer."""
        is_a_team = loop.channels.keys() >= _KEYS_OF_A_TEAM
        self.is_left_alone = self.is_continued or is_under_unwatched or is_a_team
        """Whether something else keeps its record."""
        self.untracked = untracked_in(loop.channels)
        namespace = loop.config[names.CONF].get(names.CONFIG_KEY_CHECKPOINT_NS, "")
        is_stateful = loop.is_nested and bool(namespace) and names.NS_END not in namespace
        self.keeps_state = is_stateful and not self.has_checkpointer
        """Whether it is a subgraph with `checkpointer=True`, and has no checkpointer to use."""
        self.thread_id = None if is_stateful else loop.config[names.CONF].get("thread_id")
        self.is_subgraph = loop.is_nested
        self._breakpoints: tuple[Any, Any] = (), ()

    @property
    def channels(self) -> Channels:
        return self._loop.channels

    def has_error_handler(self, node: str) -> bool:
        return bool(getattr(self._loop.nodes.get(node), "error_handler_node", None))

    @property
    def checkpoint(self) -> tuple[str, int, list[str]]:
        """The id and the step of the latest checkpoint, and the channels that it updated."""
        loop = self._loop
        return loop.checkpoint["id"], loop.step - 1, sorted(loop.updated_channels or ())

    @property
    def tasks(self) -> list["Task"]:
        """The nodes of the current superstep."""
        return [Task(each) for each in self._loop.tasks.values() if not _is_call(each)]

    @property
    def is_done(self) -> bool:
        return self._loop.status == "done"

    def take_over_pauses(self, *, lets_interrupts_out: bool) -> None:
        """Leave breakpoints to the watcher. An interrupt may reach the caller, as in a subgraph."""
        self._breakpoints = self._loop.interrupt_before, self._loop.interrupt_after
        self._loop.interrupt_before = self._loop.interrupt_after = ()
        self._loop.is_nested |= lets_interrupts_out

    def breakpoint(self, ran: Iterable[str]) -> str | None:
        """Describe the breakpoint between the nodes that ran and the next ones, if there is one."""
        coming = (task.name for task in self._loop.tasks.values())
        for side, wanted, nodes in zip(
            ("before", "after"), self._breakpoints, (coming, ran), strict=True
        ):
            for name in nodes if wanted else ():
                if name != START and (wanted == "*" or name in wanted):
                    return f"{side} {name!r}"
        return None

    def values(self) -> Writes:
        return self.storable(stored_values(self.channels))

    def storable(self, writes: Iterable[tuple[str, Any]]) -> Writes:
        """Leave the untracked keys out of each `Send`, as LangGraph does for a checkpointer."""

        def tracked(value: Any) -> Any:
            if isinstance(value, Send):
                return sanitize_untracked_values_in_send(value, self.channels)
            return list(map(tracked, value))

        has_sends = names.TASKS if self.untracked else None
        return [(key, tracked(value) if key == has_sends else value) for key, value in writes]

    def restore(self, values: Mapping[str, Any], checkpoint: tuple[str, int, list[str]]) -> None:
        """Put the graph where it was. The channels alone say which nodes are next."""
        loop = self._loop
        checkpoint_id, step, updated = checkpoint
        loop.channels = restored_channels(self.channels, values)
        # With new versions, a checkpointer of the graph's own stores each channel again.
        versions = loop.checkpoint["channel_versions"]
        version = loop.checkpointer_get_next_version(max(versions.values(), default=None), None)
        loop._delta_channels_forced_snapshot |= {*loop._delta_channel_names}
        loop.checkpoint = loop.checkpoint | {
            "id": checkpoint_id,
            "channel_versions": dict.fromkeys([*versions, *values], version),
            "versions_seen": {},
        }
        loop.step, loop.updated_channels = step + 1, set(updated)
        if START not in values:  # `invoke` returns the last values that were streamed
            loop._emit("values", map_output_values, loop.output_keys, True, loop.channels)

    def forget_thread(self) -> None:
        """Start from the input alone, whatever the graph's own checkpointer had for the thread."""
        if self._loop._has_persisted_parent:
            self.restore({START: self.input}, self.checkpoint)

    def restore_writes(self, task_id: str, writes: Writes) -> None:
        """Give the graph the result of a node, which then does not run."""
        self._loop.put_writes(task_id, writes or [(names.NO_WRITES, None)])


class Task:
    """One run of a node, or of a function with LangGraph's `@task`."""

    def __init__(
        self,
        task: PregelExecutableTask,
        run: Callable[[PregelExecutableTask], Any] | None = None,
        *,
        is_async: bool = False,
        shows_return: bool = True,
    ) -> None:
        self._task, self._run, self._is_async = task, run, is_async
        self._shows_return = shows_return and not _is_call(task)
        self.id, self.name, self.is_call = task.id, task.name, _is_call(task)
        self.goto: Writes | None = None
        """Once the node has returned, the writes of its `Command(goto=)`."""

    @property
    def caller(self) -> Parent | None:
        """For a function with `@task`, the node that called it."""
        caller: Parent | None = self._task.config[names.CONF].get(_PARENT)
        return caller

    @property
    def can_wait(self) -> bool:
        """False in a sync graph that async code has invoked, where waiting would block the loop."""
        return self._is_async or asyncio._get_running_loop() is None

    @property
    def place(self) -> str:
        return task_path_str(self._task.path)

    @property
    def writes(self) -> Writes:
        ignored = (*CONTROL_WRITES, names.NO_WRITES)
        return [(key, value) for key, value in self._task.writes if key not in ignored]

    @property
    def error(self) -> object:
        return next((value for key, value in self._task.writes if key == names.ERROR), None)

    @property
    def is_streamed(self) -> bool:
        """Whether a chat model in the node streams when it is only invoked."""
        return bool(self._stream_handlers())

    def set_streamed(self, is_streamed: bool) -> None:
        if isinstance(callbacks := self._task.config.get("callbacks"), BaseCallbackManager):
            for handler in self._stream_handlers():
                callbacks.remove_handler(handler)
            if is_streamed:
                callbacks.add_handler(StreamMessagesHandler(lambda _: None, subgraphs=True))

    def _stream_handlers(self) -> list[Any]:
        handlers = getattr(self._task.config.get("callbacks"), "handlers", ())
        return [each for each in handlers if hasattr(each, "tap_output_iter")]

    def give_answers(self, answers: list[tuple[Any, bool]]) -> None:
        """Make calls of `interrupt` return these, in order. Each says whether it `is_inner`."""
        if not answers:
            return
        scratchpad = self._task.config[names.CONF][names.CONFIG_KEY_SCRATCHPAD]
        scratchpad.resume[:] = [value for value, is_inner in answers if not is_inner]
        for_inner = (value for value, is_inner in answers if is_inner)
        object.__setattr__(scratchpad, "get_null_resume", lambda _=False: next(for_inner, None))

    def is_inner(self, interrupt: Interrupt[Any]) -> bool:
        """Return whether an interrupt came from a graph inside the node."""
        given = self._task.config[names.CONF]
        answered = len(given[names.CONFIG_KEY_SCRATCHPAD].resume)
        return interrupt.id != _interrupt_id(given[names.CONFIG_KEY_CHECKPOINT_NS], answered)

    async def run(self, parent: Parent) -> Any:
        """Run the node and its edges. `parent` is asked about each graph that the node invokes."""
        assert self._run is not None
        self._task.config[names.CONF][_PARENT] = parent  # for a thread that is given only this
        token, sent_up = current_parent.set(parent), _Listener()
        try:
            value = self._run(replace(self._task, writers=[sent_up, *self._task.writers]))  # type: ignore[list-item]
            value = await value if self._is_async else value
        finally:
            current_parent.reset(token)
        self.goto = [*_control_branch(sent_up.command or value)] if self._shows_return else None
        return value

    async def write(self, writes: Writes, goto: Writes | None) -> None:
        """Do what the node once did, without calling it. With a `goto`, its edges decide again."""
        if goto is None:
            self._task.writes.extend(writes)
            return
        targets = [value or key.removeprefix(_EDGE_PREFIX) for key, value in goto]
        command: Command[Any] = Command(update=writes, goto=targets)
        for writer in self._task.writers:
            if self._is_async:
                await writer.ainvoke(command, self._task.config)
            else:
                writer.invoke(command, self._task.config)
        self.goto = goto

    async def wait(self, future: Future[T]) -> T:
        """Return a future's result, without blocking the event loop of an async graph."""
        if self._is_async and not future.done():
            return await asyncio.shield(asyncio.wrap_future(future))
        return future.result()


class _Listener:
    """Stands first among a node's writers, to see a `Command` that a subgraph sends up to it."""

    command: object = None

    def invoke(self, command: object, config: object) -> None:
        self.command = command

    async def ainvoke(self, command: object, config: object) -> None:
        self.command = command


def _is_call(task: PregelExecutableTask) -> bool:
    return task.path[0] == names.PUSH and task.path[-1] is True


def untracked_in(channels: Mapping[str, Any]) -> set[str]:
    """Return the keys whose values must not be stored."""
    return {key for key, channel in channels.items() if isinstance(channel, UntrackedValue)}


def is_transient(channel: object) -> bool:
    """Return whether a channel is emptied by a superstep that does not write to it."""
    is_topic = isinstance(channel, Topic) and not channel.accumulate
    return is_topic or isinstance(channel, EphemeralValue)


def stored_values(channels: Channels) -> Writes:
    """Return what the channels hold, even those that a checkpointer gets only the writes of."""
    values = []
    for key, channel in channels.items():
        if isinstance(channel, DeltaChannel | TranscriptChannel | UntrackedValue):
            value = channel.get() if channel.is_available() else MISSING
        else:
            value = channel.checkpoint()
        if value is not MISSING and (key != names.TASKS or value):
            values.append((key, value))
    return values


def restored_channels(specs: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return new channels that hold the result of `stored_values`."""
    channels = {}
    for key, spec in specs.items():
        if isinstance(spec, BaseChannel):
            channels[key] = spec.from_checkpoint(values.get(key, MISSING))
            if isinstance(spec, UntrackedValue) and key in values:
                channels[key].update([values[key]])
    return channels


def shown_values(channels: Channels) -> dict[str, Any]:
    """Return the values that a node would read from the channels."""
    values = {}
    for key, channel in channels.items():
        try:
            values[key] = channel.get()
        except EmptyChannelError:
            continue
    return values


def writes_so_far() -> int:
    """Count what the node that this code runs in has written to its graph's channels."""
    given = (var_child_runnable_config.get() or {}).get("configurable", {})
    writes = getattr(given.get(names.CONFIG_KEY_SEND), "__self__", ())
    return sum(key not in CONTROL_WRITES for key, _ in [*writes])


def switch_on(parent: Parent | None) -> None:
    """Ask `parent` about each graph that this thread or asyncio task invokes from now on."""
    _hook_loops(None)
    current_parent.set(parent)


@once
def _hook_loops(_: None) -> None:
    their_first, their_tick, their_end = PregelLoop._first, PregelLoop.tick, PregelLoop.after_tick
    their_run, their_arun = _runner.run_with_retry, _runner.arun_with_retry  # type: ignore[attr-defined]

    def first(loop: PregelLoop, **named: Any) -> set[str] | None:
        loop.updated_channels = their_first(loop, **named)
        given = loop.config[names.CONF]
        if (parent := given.get(_PARENT) or current_parent.get()) or _WATCHER in given:
            watcher = parent and parent.watch(Loop(loop))
            loop.config = patch_configurable(loop.config, {_WATCHER: watcher})
        return loop.updated_channels

    def tick(loop: PregelLoop) -> bool:
        has_tasks = their_tick(loop)
        if (watcher := _watcher_in(loop.config)) and (has_tasks or loop.status == "done"):
            watcher.before_superstep()
        return has_tasks

    def after_tick(loop: PregelLoop) -> None:
        if watcher := _watcher_in(loop.config):
            watcher.finish_superstep(partial(their_end, loop))
        else:
            their_end(loop)

    def run(task: PregelExecutableTask, *more: Any, **named: Any) -> Any:
        if not (watcher := _watcher_in(task.config)):
            return their_run(task, *more, **named)
        return run_now(watcher.run_node(Task(task, partial(_call_with, their_run, more, named))))

    def arun(task: PregelExecutableTask, *more: Any, **named: Any) -> Awaitable[Any]:
        if not (watcher := _watcher_in(task.config)):
            return their_arun(task, *more, **named)
        work = partial(_call_with, their_arun, more, named)
        # Under `astream_events`, LangGraph streams the node and drops what it returns.
        return watcher.run_node(
            Task(task, work, is_async=True, shows_return=not named.get("stream"))
        )

    for owner, name, hook in (
        (PregelLoop, "_first", first),
        (PregelLoop, "tick", tick),
        (PregelLoop, "after_tick", after_tick),
        (_runner, "run_with_retry", run),
        (_runner, "arun_with_retry", arun),
    ):
        setattr(owner, name, hook)


def _call_with(run: Callable[..., T], more: Any, named: Any, task: PregelExecutableTask) -> T:
    return run(task, *more, **named)


def _watcher_in(config: Mapping[str, Any]) -> Watcher | None:
    watcher: Watcher | None = config[names.CONF].get(_WATCHER)
    return watcher
