"""Check the user's own wiring, so that a mistake shows when the team is made."""

from collections.abc import Iterator
from inspect import signature
from typing import Any

from langchain_core.runnables import Runnable
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel

from handrail.errors import InputError
from handrail.graph.wiring import TeamGraph, TeamWiring
from handrail.nodes.collect import Collect
from handrail.state import Roster, TeamState

_NEEDED_NODES = ("intake", "orchestrator", "collect", "send_back", "finish")
_TEAM_KEYS = TeamState.__annotations__
_NO_EXECUTOR: Any = None  # nothing runs


def require_drivable(wire: TeamWiring, roster: Roster) -> None:
    """Raise `InputError` unless a `Team` can drive the graph that `wire` builds."""
    try:
        signature(wire).bind(roster, _NO_EXECUTOR)
    except TypeError:
        raise InputError(
            "wire must be a function of `(roster, executor)`, like handrail.graph.wire"
        ) from None
    if not isinstance(graph := wire(roster, _NO_EXECUTOR), StateGraph):
        kind = type(graph).__name__
        raise InputError(f"wire must return a StateGraph that is not compiled, not a {kind}")
    for mistakes in (_mistakes_in_state, _mistakes_in_nodes, _mistakes_in_edges):
        if mistake := next(mistakes(graph), None):
            raise InputError(f"the team's graph cannot run: {mistake}")


def gate_edges(wire: TeamWiring, roster: Roster) -> dict[str, list[Runnable[Any, Any]]]:
    """Return the conditional edges that may hold a gate, by the node that they follow."""
    return {
        node: [branch.path for branch in branches.values()]
        for node, branches in wire(roster, _NO_EXECUTOR).branches.items()
        if node not in ("orchestrator", "collect", "finish")
    }


def _mistakes_in_state(graph: TeamGraph) -> Iterator[str]:
    declared = getattr(graph.state_schema, "__annotations__", {})
    if not declared.keys() >= _TEAM_KEYS.keys():
        yield "its state must be TeamState, or a subclass of it"
    for key, channel in graph.channels.items():
        if key in _TEAM_KEYS and declared[key] != _TEAM_KEYS[key]:
            yield f"TeamState has a key {key!r} already, so give yours another name"
        if key not in _TEAM_KEYS and isinstance(channel, DeltaChannel):
            yield f"the state's key {key!r} is stored whole, so leave out its `delta`"


def _mistakes_in_nodes(graph: TeamGraph) -> Iterator[str]:
    for name in _NEEDED_NODES:
        if name not in graph.nodes:
            yield f"it has no node {name!r}; add `nodes.{name}` by that name"
    for name, spec in graph.nodes.items():
        node = spec.runnable
        if isinstance(node, Collect) and node.executor is not _NO_EXECUTOR:
            yield "give `nodes.collect` the executor that `wire` gets, or a replay calls agents"
        if getattr(node, "func", node) is None:
            yield f"the node {name!r} is async; make it a plain function, or an agent"
        if isinstance(node, Pregel) and (both := _TEAM_KEYS.keys() & node.channels.keys()):
            yield (
                f"the subgraph {name!r} has TeamState's key {min(both)!r}, and would write it "
                "back. Give it only your own keys, or invoke it inside a node"
            )


def _mistakes_in_edges(graph: TeamGraph) -> Iterator[str]:
    try:
        graph.validate()
    except ValueError as error:
        yield f"{error}; add that node, or change the edge"
    if (START, "intake") not in graph.edges:
        yield "it must begin with the edge from START to 'intake'"
    for sources, target in graph.waiting_edges:
        yield f"{target!r} waits for {list(sources)}, but one node runs at a time; use plain edges"
    # LangGraph ends a run in silence if an edge with no list leads to a node that is not there.
    for source in ("worker", "coordinator"):
        if any(branch.ends is None for branch in graph.branches.get(source, {}).values()):
            for name in sorted({"extend", "park"} - graph.nodes.keys()):
                yield (
                    f"the edge after {source!r} may lead to {name!r}; add `nodes.{name}` by that "
                    "name, or list the edge's destinations"
                )
