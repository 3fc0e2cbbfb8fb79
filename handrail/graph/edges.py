"""The edges that decide whether the run goes on, and which lane an arrival belongs to."""

from typing import Literal, cast

from handrail.models import Halt, Opened
from handrail.rules.caps import stop_reason
from handrail.rules.routes import lane_of, require_run
from handrail.state import StateView, TeamState
from handrail.state.view import SharedView

LaneNode = Literal[
    "worker", "reviewer", "coordinator", "recipient", "lander", "auditor", "orchestrator"
]


def caps(state: TeamState) -> Literal["collect", "finish"]:
    """The hard caps.

    The orchestrator grants no lease past a cap, and turns that already run may finish. So a run
    ends when no lease is left, when its driver halts, or when it is resumed beyond a cap.
    """
    require_run(state)
    if state["phase"] == "opening":
        return "collect"
    view = SharedView(state)
    match view.event:
        case Halt():
            return "finish"
        case Opened() if _beyond_a_cap(view):
            return "finish"
    return "collect" if state["leases"] else "finish"


def _beyond_a_cap(view: StateView) -> bool:
    return view.spend.seconds >= view.limits.max_seconds or view.spend.steps > view.max_steps


def waiting(state: TeamState) -> Literal["human", "__end__"]:
    """After `finish`, which has let go of the run and given out its result."""
    require_run(state)
    return "human" if state["questions"] and not stop_reason(SharedView(state)) else "__end__"


def lane(state: TeamState) -> LaneNode:
    """After `collect`: the node for what has arrived."""
    require_run(state)
    return cast(LaneNode, lane_of(state["arrivals"][-1]))
