"""The way that each arrival takes through the graph."""

from collections.abc import Mapping

from handrail.errors import InputError
from handrail.models import GOAL, Ask, Json, Split, Stage

GATES = {
    "worker": "handoff",
    "coordinator": "scope",
    "reviewer": "verdict",
    "lander": "landing",
    "auditor": "audit",
}
"""The gate that follows each lane node."""


def require_run(state: Mapping[str, object]) -> None:
    """LangGraph lets an edge into any graph, where ours would fail on a missing key."""
    if not state.get("surface"):
        raise InputError(
            "handrail's gates and caps need a graph on TeamState that begins with nodes.intake. "
            "For a graph with its own state, make its node the agent of a Role with `gates`, in a "
            "Team with `Limits`: see docs/moving.md"
        )


def lane_of(event: Json) -> str:
    """The node that an arrival goes to from `collect`."""
    if event["kind"] != "receipt":
        return {"landing": "lander", "audit": "auditor"}.get(event["kind"], "orchestrator")
    if (stage := event.get("stage", Stage.WORK)) == Stage.WORK:
        return "coordinator" if event["task_id"] == GOAL else "worker"
    return "reviewer" if stage == Stage.REVIEW else "recipient"


def next_node(returned: object) -> str:
    """The node that a worker's return goes to, once its gate has admitted it."""
    nodes: dict[type, str] = {Split: "extend", Ask: "park"}
    return nodes.get(type(returned), "orchestrator")
