"""Each turn, landing and audit of a run, with the way that it took through the graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from handrail.state import Audit, Finished, Kind, Landing, StateView, read_arrival
from handrail.state.arrivals import is_turn
from handrail.state.route import GATES, lane_of, onwards


@dataclass(frozen=True)
class Lap:
    step: int
    task_id: str
    arrival: Finished
    lane: str
    outcome: str | None
    """The node after the lane's gate. None while it has not got there."""
    assignment: str
    refusal: str | None
    is_inherited: bool
    """Whether it is from before a fork, and so on another run's clock."""


def laps(view: StateView) -> Iterator[Lap]:
    assignments, refusals = _from_the_ledger(view)
    origin, step = view.opened.origin if view.opened else None, 0
    for index, stored in enumerate(view.state["arrivals"]):
        step += is_turn(stored)
        if (lane := lane_of(stored)) == "orchestrator":
            continue
        arrival = read_arrival(stored)
        assert isinstance(arrival, Finished)
        task_id = (arrival.culprit or "") if isinstance(arrival, Audit) else arrival.task_id
        refusal = refusals.get((step, task_id, GATES.get(lane)))
        if isinstance(arrival, Landing):
            refusal = arrival.refusal
        is_through = index < view.now or arrival.lease_id not in view.leases
        yield Lap(
            step=step,
            task_id=task_id,
            arrival=arrival,
            lane=lane,
            outcome=_outcome(lane, arrival, refusal) if is_through else None,
            assignment=assignments.get(step, "") if is_turn(stored) else "",
            refusal=refusal,
            is_inherited=origin is not None and index < origin.arrivals,
        )


def _outcome(lane: str, arrival: Finished, refusal: str | None) -> str:
    if refusal is not None:
        return "send_back"
    is_work = lane in ("worker", "coordinator")
    return onwards(getattr(arrival, "returned", None)) if is_work else "orchestrator"


def _from_the_ledger(
    view: StateView,
) -> tuple[dict[int, str], dict[tuple[int, str, str | None], str]]:
    """Why each step's turn had been assigned, and what each gate refused."""
    latest: dict[str, str] = {}
    assignments, refusals = {}, {}
    for entry in view.state["ledger"]:
        if entry["kind"] == Kind.ASSIGNED:
            latest[entry["task_id"]] = entry["reason"]
        elif entry["kind"] == Kind.RETURNED and "role" in entry:
            assignments[entry["step"]] = latest.get(entry["task_id"], "")
        elif "gate" in entry:
            refusals[entry["step"], entry["task_id"], entry["gate"]] = entry["reason"]
    return assignments, refusals
