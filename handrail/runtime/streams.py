"""Pass on what a run's graph or agents stream, to the code that reads it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph

from handrail.errors import InputError, unknown
from handrail.models import Json
from handrail.patches.runnable_config import set_config

T = TypeVar("T")

WORKFLOW_OPTIONS = ("stream_mode", "subgraphs", "version")
_LOCAL_OPTIONS = ("config", "context", "store")
_TEAM_MODES = ("messages", "custom")


class Listener(NamedTuple):
    """The reader of a run's stream."""

    options: Json
    """The arguments of `Run.stream`."""
    put: Callable[[Any], object]


def check_options(options: Json, *, is_workflow: bool, is_remote: bool) -> None:
    """Raise `InputError` unless a run of this kind can be streamed with these arguments."""
    known = WORKFLOW_OPTIONS if is_workflow else ("stream_mode", *_LOCAL_OPTIONS)
    for name in options:
        if name not in known:
            raise InputError(unknown("argument of stream", name, known))
        if is_remote and name in _LOCAL_OPTIONS:
            raise InputError(f"`{name}` is never stored, so it cannot reach the agents on a worker")
    for mode in () if is_workflow else _modes(options):
        if mode not in _TEAM_MODES:
            problem = unknown("stream mode of a team", mode, _TEAM_MODES)
            raise InputError(f"{problem}. To follow its decisions, iterate over its steps")


def listening(listener: Listener, work: Callable[[RunnableConfig], T]) -> T:
    """Do a team's job inside a graph of one node, whose stream then has what the agent sends."""
    options, results = listener.options, list[T]()

    def turn(state: object, config: RunnableConfig) -> None:
        set_config(None)
        results.append(work(config))

    graph = StateGraph[Any](dict).add_node(turn).add_edge(START, "turn")
    chunks: Any = graph.compile(store=options.get("store")).stream(
        {},
        options.get("config"),
        context=options.get("context"),
        stream_mode=_modes(options),
        subgraphs=True,
    )
    has_one_mode = isinstance(options["stream_mode"], str | None)
    for _, mode, chunk in chunks:
        listener.put(chunk if has_one_mode else (mode, chunk))
    return results[0]


def _modes(options: Json) -> list[Any]:
    given = options["stream_mode"] or "messages"
    return [given] if isinstance(given, str) else list(given)
