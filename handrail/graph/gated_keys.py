"""The state keys behind `add_gate` and `add_cap`: checking them, writing them, and resetting them.

`feedback` and `stop_reason` belong to the user's state, which may give them any reducer or none.
The counts are in a private key, which is in checkpoints but not in the graph's input or output.
"""

from collections.abc import Sequence
from typing import Annotated, Any, get_origin, get_type_hints

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.pregel._read import ChannelRead
from langgraph.pregel._write import ChannelWrite, ChannelWriteEntry
from langgraph.types import Overwrite
from typing_extensions import TypedDict

from handrail.errors import InputError
from handrail.graph.same_work import Fingerprint
from handrail.reducers import merge_by_key
from handrail.reducers.hints import annotated, without_none

Graph = StateGraph[Any, Any, Any, Any]
Values = dict[str, Any]

COUNTS = "gates_and_caps"

_DECLARATIONS = {
    "feedback": "feedback: Annotated[list[str], append]",
    "stop_reason": "stop_reason: Annotated[str | None, replace]",
}


class Counts(TypedDict, total=False):
    """What one node's gate or cap remembers in this invocation."""

    visits: int
    refused: list[Fingerprint]
    """The work that was sent back, since work was last admitted or given up."""
    stop_reason: str
    """Set if the node's latest visit led to `otherwise`."""


class PrivateState(TypedDict):
    gates_and_caps: Annotated[dict[str, Counts], merge_by_key]


def require_keys(graph: Graph, *keys: str) -> None:
    """Raise `InputError` if the state lacks a key, since LangGraph would drop writes to it."""
    state = getattr(graph.state_schema, "__name__", graph.state_schema)
    if missing := [key for key in keys if key not in graph.schemas[graph.state_schema]]:
        declarations = " and ".join(f"`{_DECLARATIONS[key]}`" for key in missing)
        raise InputError(
            f"the state {state} has no key {' or '.join(map(repr, missing))}. Make it a subclass "
            f"of handrail.state.GatedState, or declare {declarations} in it, with the reducers "
            "from handrail.reducers"
        )
    if "feedback" in keys:
        declared = without_none(_declared_type(graph, "feedback"))
        if (get_origin(declared) or declared) not in (list, Sequence, Any):
            raise InputError(
                f"the key 'feedback' of the state {state} is {declared!r}, but a gate keeps a "
                f"list of reasons there. Declare it as `{_DECLARATIONS['feedback']}`"
            )


def counts_of(values: Values, node: str) -> Counts:
    counts: Counts = values[COUNTS].get(node, Counts())
    return counts


def counts_update(graph: Graph, values: Values, node: str, counts: Counts) -> Values:
    """Give the update that stores a node's new counts, and keeps `stop_reason` in step."""
    update: Values = {COUNTS: {node: counts}}
    if "stop_reason" in counts:
        update["stop_reason"] = counts["stop_reason"]
    elif "stop_reason" in counts_of(values, node):
        # This node has been given another chance, but another node's reason still stands.
        reasons = (each.get("stop_reason") for each in (values[COUNTS] | update[COUNTS]).values())
        update["stop_reason"] = next(filter(None, reasons), _emptying(graph, "stop_reason"))
    return update


def feedback_update(graph: Graph, values: Values, reason: str) -> Values:
    """Give the update that adds a reason: that alone if the key appends, or else the whole list."""
    trial = graph.channels["feedback"].from_checkpoint([reason])
    trial.update([[reason]])
    earlier = [] if len(trial.get()) > 1 else values.get("feedback") or []
    return {"feedback": [*earlier, reason]}


def reset_at_start(graph: Graph, *keys: str) -> None:
    """Make each invocation start with no counts, and without what the last one left in `keys`.

    This is an edge from START that leads nowhere and writes to the state, which takes LangGraph's
    private calls. A node would be too late, as it would run beside the user's first node.
    """
    for key in keys:
        if (name := f"reset_{key}") not in graph.branches[START]:
            _add_reset(graph, key, name)


def _add_reset(graph: Graph, key: str, name: str) -> None:
    def reset(_: PrivateState, config: RunnableConfig) -> list[str]:
        _require_entry_point(graph)
        before = ChannelRead.do_read(config, select=[key, START])
        after = ChannelRead.do_read(config, select=[key], fresh=True)  # with the input applied
        if key not in after:
            write = _empty(graph, key)
        elif START in before and before.get(key) and is_left_over(before[key], after[key]):
            write = _emptying(graph, key)  # `update_state` runs this edge too, but with no START
        else:
            return []
        ChannelWrite.do_write(config, [ChannelWriteEntry(key, write)])
        return []

    def is_left_over(before: object, after: object) -> bool:
        # A key with no reducer cannot be written twice, even if the input gave it an equal value.
        return before == after if _has_reducer(graph, key) else before is after

    reset.__name__ = name
    graph.add_conditional_edges(START, reset, [])


def _require_entry_point(graph: Graph) -> None:
    """Our edges from START make `compile` believe that the graph has an entry point."""
    has_edge = any(source == START for source, _ in graph.edges)
    if not has_edge and all(branch.ends == {} for branch in graph.branches[START].values()):
        raise InputError("the graph has no entry point. Add an edge from START to its first node")


def _declared_type(graph: Graph, key: str) -> Any:
    return annotated(get_type_hints(graph.state_schema, include_extras=True)[key])[0]


def _has_reducer(graph: Graph, key: str) -> bool:
    return isinstance(graph.channels[key], BinaryOperatorAggregate | DeltaChannel)


def _emptying(graph: Graph, key: str) -> object:
    """Give the write that empties the key, whatever its reducer."""
    return Overwrite(_empty(graph, key)) if _has_reducer(graph, key) else _empty(graph, key)


def _empty(graph: Graph, key: str) -> object:
    if key == "stop_reason":
        return "" if _declared_type(graph, key) is str else None
    return [] if key == "feedback" else {}
