"""The edges that decide whether the run goes on, and which lane an arrival belongs to."""

from typing import Literal

from handrail.state import Audit, Halt, Landing, Opened, Receipt, Stage, StateView, TeamState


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


def lane(state: TeamState) -> Literal["worker", "reviewer", "lander", "auditor", "orchestrator"]:
    view = StateView(state)
    match view.arrival:
        case Receipt(task_id=task_id):
            return "reviewer" if view.progress(task_id).stage == Stage.REVIEW else "worker"
        case Landing():
            return "lander"
        case Audit():
            return "auditor"
        case Opened() | Halt():
            return "orchestrator"
