"""When a turn should leave its lane: its agent has returned, and only its check keeps it."""

from handrail.state import Checking, Roster, StateView

SLOW_SECONDS = 0.2
"""A quicker check is not worth a lap of the graph, and leaves a run's order as it would be."""


def slow_check(view: StateView, roster: Roster, ages: dict[str, float]) -> Checking | None:
    """`ages` has the seconds that each running check has taken, by its lease.

    As many turns may be out of their lanes as there are lanes, so checks cannot swamp a machine.
    """
    slow = [lease_id for lease_id, age in ages.items() if age >= SLOW_SECONDS]
    lanes = view.limits.max_children
    if not (slow and view.state["queue"] and lanes > 1):
        return None
    in_lanes = {lease.id for lease in view.leases.values() if lease.takes_lane}
    out_of_them = sum(lease.is_checking for lease in view.leases.values())
    # Under a contract, work may be waiting for this very role while other lanes are free.
    if out_of_them >= lanes or not (len(in_lanes) >= lanes or roster.orchestration):
        return None
    return next((Checking(lease_id=lease_id) for lease_id in slow if lease_id in in_lanes), None)
