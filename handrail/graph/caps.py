"""The edges that decide whether the run goes on, and which lane an arrival belongs to."""

from typing import Literal

from handrail.nodes.limits import stop_reason
from handrail.state import (
    GOAL,
    Answered,
    Audit,
    Billed,
    Halt,
    Landing,
    Opened,
    Receipt,
    Stage,
    StateView,
    TeamState,
)


def caps(state: TeamState) -> Literal["collect", "finish"]:
    """The hard caps.

    The orchestrator grants no lease past a cap, and turns that already run may finish. So a run
    ends when no lease is left, when its driver halts, or when it is resumed beyond a cap.
    """
    if state["phase"] == "opening":
        return "collect"
    view = StateView(state)
    match view.arrival:
        case Halt():
            return "finish"
        case Opened() if _beyond_a_cap(view):
            return "finish"
    return "collect" if state["leases"] else "finish"


def _beyond_a_cap(view: StateView) -> bool:
    return view.spend.seconds >= view.limits.max_seconds or view.spend.steps > view.max_steps


def waiting(state: TeamState) -> Literal["human", "__end__"]:
    """After `finish`, which has let go of the run and given out its result."""
    return "human" if state["questions"] and not stop_reason(StateView(state)) else "__end__"


def lane(
    state: TeamState,
) -> Literal["worker", "reviewer", "coordinator", "recipient", "lander", "auditor", "orchestrator"]:
    view = StateView(state)
    match view.arrival:
        case Receipt(lease_id=lease_id, task_id=task_id):
            stage = state["leases"][lease_id]["stage"]
            if stage == Stage.WORK:
                return "coordinator" if task_id == GOAL else "worker"
            return "reviewer" if stage == Stage.REVIEW else "recipient"
        case Landing():
            return "lander"
        case Audit():
            return "auditor"
        case Opened() | Answered() | Billed() | Halt():
            return "orchestrator"
