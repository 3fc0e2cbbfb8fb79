"""Check the user's own wiring, so that a mistake shows when the team is made."""

from inspect import signature
from typing import Any

from langgraph.channels import DeltaChannel
from langgraph.graph import StateGraph

from handrail.errors import InputError
from handrail.graph.wiring import TeamWiring
from handrail.state import Roster, TeamState
from handrail.state.stored import GROWING

_NEEDED_NODES = ("intake", "orchestrator", "collect", "finish")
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
    if not graph.channels.keys() >= TeamState.__annotations__.keys() - graph.managed.keys():
        raise InputError("the state of a team's graph must be TeamState, or a subclass of it")
    for name in _NEEDED_NODES:
        if name not in graph.nodes:
            raise InputError(
                f"the team's graph has no node {name!r}; add `nodes.{name}` by that name"
            )
    for key, channel in graph.channels.items():
        if isinstance(channel, DeltaChannel) and key not in GROWING:
            raise InputError(f"the state's key {key!r} is stored whole, so leave out its `delta`")
    graph.validate()


def state_schema(wire: TeamWiring, roster: Roster) -> type[TeamState]:
    return wire(roster, _NO_EXECUTOR).state_schema
