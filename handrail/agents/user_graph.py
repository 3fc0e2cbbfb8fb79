"""The graph of a `Workflow`, with all that is needed to invoke it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.graph import END, StateGraph
from langgraph.graph.state import CompiledStateGraph

from handrail.agents.graphs import is_async_only, needs_a_loop
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.models import Json
from handrail.models.graphs import GraphOutline
from handrail.patches.pregel import (
    DEFAULT_RECURSION_LIMIT,
    Writes,
    restored_channels,
    shown_values,
    stored_values,
)
from handrail.state.graph_log import StateReader, is_state_key
from handrail.state.objects import Objects

Compiled = CompiledStateGraph[Any, Any, Any, Any]
AnyGraph = StateGraph[Any, Any, Any, Any] | Compiled


@dataclass(eq=False)
class UserGraph(StateReader):
    """The agent of a workflow's one role. It returns the graph's exception, if there is one."""

    graph: Compiled
    """A copy of the user's graph, without a checkpointer."""
    config: RunnableConfig
    context: Any
    objects: Objects = field(default_factory=Objects)
    input: Any = None
    stream_options: Json = field(default_factory=lambda: {"stream_mode": []})
    on_chunk: Callable[[Any], object] = field(default=lambda chunk: None)
    prefers_async: bool = False

    def __call__(self, turn: Turn) -> Exception | Awaitable[BaseException | None] | None:
        arguments = {
            "config": self._config_for(turn),
            "context": self.context,
            **self.stream_options,
        }

        async def run_async() -> BaseException | None:
            try:
                async for chunk in self.graph.astream(self.input, **arguments):
                    self.on_chunk(chunk)
            except (Exception, asyncio.CancelledError) as error:
                return error
            return None

        if self.prefers_async or is_async_only(self.graph):
            return run_async()
        try:
            for chunk in self.graph.stream(self.input, **arguments):
                self.on_chunk(chunk)
        except Exception as error:
            return run_async() if needs_a_loop(error) else error
        return None

    def with_settings(self, config: RunnableConfig | None, context: Any) -> "UserGraph":
        """Return a copy with `config` added to its own, and with `context` if that is given."""
        merged = merge_configs(self.config, config) if config else self.config
        for each in (self.config, config or {}):
            if "recursion_limit" in each:  # LangChain drops a limit that equals its own default
                merged["recursion_limit"] = each["recursion_limit"]
        return replace(self, config=merged, context=self.context if context is None else context)

    @property
    def state_channels(self) -> dict[str, Any]:
        """The channels of the state's keys, without those that LangGraph keeps for its edges."""
        return {key: spec for key, spec in self.graph.channels.items() if is_state_key(key)}

    def state_from(self, channels: Json) -> Json:
        return shown_values(restored_channels(self.state_channels, channels))

    def with_updates(self, channels: Json, writes: Writes) -> Writes:
        """Return what the state's channels hold after these writes, if their reducers take them."""
        restored = restored_channels(self.state_channels, channels)
        for key in restored.keys() & dict(writes):
            with suppress(Exception):  # the superstep itself will raise it
                restored[key].update([value for name, value in writes if name == key])
        return stored_values(restored)

    @cached_property
    def outline(self) -> GraphOutline:
        builder, outputs = self.graph.builder, self.graph.output_channels
        joins = [(source, to) for sources, to in builder.waiting_edges for source in sources]
        branches = [
            (source, to)
            for source, named in builder.branches.items()
            for branch in named.values()
            for to in (branch.ends or {}).values()
        ]
        branches += [(name, to) for name, node in builder.nodes.items() for to in node.ends or ()]
        return GraphOutline(
            nodes=list(builder.nodes),
            edges=sorted({*builder.edges, *joins}),
            branches=sorted({each for each in branches if each[1] in (*builder.nodes, END)}),
            outputs=[outputs] if isinstance(outputs, str) else list(outputs),
            config_keys=self._config_keys(),
            has_context=self.context is not None,
        )

    def _config_keys(self) -> list[str]:
        """Return the user's own keys. The others are there if the config is that of a node."""
        configs = (self.graph.config or {}, self.config)
        keys = {str(key) for config in configs for key in config.get("configurable", ())}
        keys |= self.config.keys() - RunnableConfig.__annotations__  # LangGraph moves these there
        return sorted(key for key in keys if not key.startswith(("__", "checkpoint_")))

    def _config_for(self, turn: Turn) -> RunnableConfig:
        own = {"thread_id": turn.run_id, **self.config.get("configurable", {})}
        config: RunnableConfig = {**self.config, "configurable": own}
        has_limit = "recursion_limit" in {**(self.graph.config or {}), **config}
        if not has_limit and turn.view.max_steps >= DEFAULT_RECURSION_LIMIT:
            config["recursion_limit"] = turn.view.state["step"] + turn.view.max_steps + 1
        return config


def without_checkpointer(graph: AnyGraph) -> Compiled:
    """Return a compiled copy of a graph, so that the user's own is never changed."""
    if isinstance(graph, StateGraph):
        return graph.compile()
    if not isinstance(graph, CompiledStateGraph):
        advice = "Anything else can be a node of one"
        if callable(graph):
            advice = (
                'To run a plain function, make it an agent: `Team([Role(id="agent", '
                "agent=function)])`. If it builds a graph, call it first"
            )
        raise InputError(
            "a workflow needs a StateGraph, compiled or not, and not a "
            f"{type(graph).__name__}. {advice}"
        )
    return graph.copy({"checkpointer": None})
