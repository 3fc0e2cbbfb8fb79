"""The edges that decide whether the run goes on, and which node gets each event."""

from typing import Literal, cast

from handrail.models import Halt
from handrail.rules.caps import exceeded, stop_reason
from handrail.rules.routes import Destination, LaneNode, lane_of, require_run
from handrail.state import StateView, TeamState


def caps(state: TeamState) -> Literal["collect", "finish"]:
    """The edge after `orchestrator`. It ends the run at a cap, or when nothing is left to do.

    handrail's orchestrator grants no turn past a cap, so its runs end when no lease is left. This
    edge does not rely on that. It counts the turns itself, and ends the run before any turn starts
    that would pass a cap in `rules.caps.CAPS`.

    Args:
        state: The state, with the leases that the orchestrator has just granted.

    Example:
        >>> from handrail.graph import caps
        >>> from handrail.state import TeamState
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_conditional_edges("orchestrator", caps)
    """
    require_run(state)
    if state["phase"] == "opening":  # a resumed run must collect its `Opened` event first
        return "collect"
    view = StateView(state)
    if isinstance(view.event, Halt) or not state["leases"] or exceeded(view):
        return "finish"
    return "collect"


def lane(state: TeamState) -> LaneNode:
    """The edge after `collect`. It sends each event to the node that handles its kind.

    Args:
        state: The state, with the event that `collect` has just added.

    Example:
        >>> from handrail.graph import lane
        >>> from handrail.state import TeamState
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_conditional_edges("collect", lane)
    """
    require_run(state)
    return cast(LaneNode, Destination(lane_of(StateView(state).event)))


def waiting(state: TeamState) -> Literal["human", "__end__"]:
    """The edge after `finish`. It goes to `human` if only a person's answer can move the run on.

    Args:
        state: The state after `finish`.

    Example:
        >>> from handrail.graph import waiting
        >>> from handrail.state import TeamState
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_conditional_edges("finish", waiting)
    """
    require_run(state)
    return "human" if state["questions"] and not stop_reason(StateView(state)) else "__end__"
