"""The route that each event takes through the graph. The edges follow it, and the views draw it."""

from collections.abc import Mapping
from typing import Literal, assert_never

from handrail.errors import InputError
from handrail.models import (
    GOAL,
    Answered,
    Ask,
    Audit,
    Billed,
    Checking,
    Done,
    Failed,
    GraphProgress,
    Halt,
    Landing,
    Opened,
    Receipt,
    RunEvent,
    Split,
    Stage,
    Starved,
    Transfer,
    Verdict,
)

LaneNode = Literal[
    "worker", "reviewer", "coordinator", "recipient", "lander", "auditor", "orchestrator"
]

GATES = {
    "worker": "handoff",
    "coordinator": "scope",
    "reviewer": "verdict",
    "lander": "landing",
    "auditor": "audit",
}
"""The gate that follows each node."""


def lane_of(event: RunEvent) -> LaneNode:
    """Give the node that an event goes to from `collect`."""
    match event:
        case Receipt(stage=Stage.WORK):
            return "coordinator" if event.task_id == GOAL else "worker"
        case Receipt():
            return "reviewer" if event.stage == Stage.REVIEW else "recipient"
        case Landing():
            return "lander"
        case Audit():
            return "auditor"
        case Opened() | Checking() | Answered() | Billed() | Halt() | GraphProgress():
            return "orchestrator"
        case _:
            assert_never(event)


def next_node(event: RunEvent) -> str:
    """Give the node that an event goes to once its gate has admitted it."""
    if not isinstance(event, Receipt) or event.stage != Stage.WORK:
        return "orchestrator"
    match returned := event.returned:
        case Split():
            return "extend"
        case Ask():
            return "park"
        case Done() | Transfer() | Verdict() | Failed() | Starved():
            return "orchestrator"
        case _:
            assert_never(returned)


class Destination(str):
    """The name of the node that an edge chooses.

    An edge cannot see its graph. If the node is not among the edge's destinations, LangGraph raises
    a `KeyError` that shows only the name's `repr`, so that is where the advice has to be.
    """

    def __repr__(self) -> str:
        name = super().__repr__()
        return f"{name} (the graph needs `nodes.{self}`, listed among this edge's destinations)"


def require_run(state: Mapping[str, object]) -> None:
    """Explain the mistake of using one of our edges in a graph that has another state."""
    if not state.get("surface"):
        raise InputError(
            "handrail's gates and caps need a graph on TeamState that begins with nodes.intake. "
            "For a graph with its own state, make its node the agent of a Role with `gates`, in a "
            "Team with `Limits`: see docs/moving.md"
        )
