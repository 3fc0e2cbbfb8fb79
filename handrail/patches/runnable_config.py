"""Give an agent the LangGraph config, and the context variables, of the code around its run.

An agent runs outside any superstep, and outlives the node that started it. So it gets the
callbacks, the user's own keys, the store, the context and the stream writer, and none of the
private keys that would make its graphs subgraphs of that node.

LangGraph lets the store in a config replace a graph's own, even with None. `Pregel._defaults` is
wrapped, so that an agent keeps the store that it was compiled with.
"""

from contextvars import Context
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as names
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime

from handrail.patches import once

_OF_A_THREAD = ("thread_id", "checkpoint_id", "checkpoint_map")
_IS_FOR_AN_AGENT = "__handrail_agent"
_STORE = 5  # its place among the defaults


def current_config() -> RunnableConfig | None:
    """Return the config of the node, or other `Runnable`, that this code runs in."""
    return var_child_runnable_config.get()


def take_over_variables(context: Context) -> None:
    """Set the user's context variables as they are in `context`, and none of ours."""
    for variable, value in context.items():
        # OpenTelemetry's is `current_context`, and the turn has a span of its own.
        if not variable.name.startswith(("handrail_", "current_context")):
            variable.set(value)
    set_config(None)


def set_config(config: RunnableConfig | None) -> None:
    var_child_runnable_config.set(config)


def for_an_agent(outer: RunnableConfig, metadata: dict[str, str]) -> RunnableConfig:
    _keep_own_stores(None)
    given = outer.get("configurable", {})
    kept = {k: v for k, v in given.items() if not (k.startswith("__") or k in _OF_A_THREAD)}
    if runtime := given.get(names.CONFIG_KEY_RUNTIME):
        shared = {name: getattr(runtime, name) for name in ("context", "store", "stream_writer")}
        # A graph passes the writer on only if there is a stream. This one takes nothing else.
        no_stream = StreamProtocol(lambda chunk: None, set())
        kept |= {names.CONFIG_KEY_RUNTIME: Runtime(**shared), names.CONFIG_KEY_STREAM: no_stream}
    return {
        "callbacks": outer.get("callbacks"),
        "tags": outer.get("tags", []),
        "metadata": {**outer.get("metadata", {}), **metadata},
        "configurable": kept | {_IS_FOR_AN_AGENT: True},
    }


@once
def _keep_own_stores(_: None) -> None:
    their_defaults = Pregel._defaults

    def defaults(graph: Pregel[Any], config: RunnableConfig, **named: Any) -> Any:
        found, given = [*their_defaults(graph, config, **named)], config.get("configurable", {})
        is_outermost = _IS_FOR_AN_AGENT in given and names.CONFIG_KEY_TASK_ID not in given
        if is_outermost and graph.store is not None:
            found[_STORE] = graph.store
        return tuple(found)

    setattr(Pregel, "_defaults", defaults)  # noqa: B010
