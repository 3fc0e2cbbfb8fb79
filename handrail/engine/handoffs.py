"""Work out the `Handoff` that each turn was given, by following the states of its run."""

from copy import copy

from handrail.models import Handoff, Orchestration, Role, Update
from handrail.state import Roster, StateView
from handrail.state.handoffs import handoff_for
from handrail.state.roster import EMPTY_ROSTER
from handrail.store import Store
from handrail.store.nodes import stored_nodes


class Grants:
    """Keeps, for each open lease, the state from which its job started."""

    def __init__(self) -> None:
        self.views: dict[str, StateView] = {}

    def add(self, writes: Update, view: StateView) -> None:
        """Take note of a node that has run."""
        if any(event["kind"] == "opened" for event in writes.get("arrivals", ())):
            self.views = {}  # a resumed run starts its open leases again, under its new limits
        else:
            self.views = {key: self.views.get(key, view) for key in view.state["leases"]}


def stored_handoffs(store: Store, run_id: str, task_id: str) -> dict[str, Handoff]:
    """Return the handoffs of a task's turns, by lease id. This needs none of the user's code."""
    grants, views = Grants(), dict[str, StateView]()
    for node in stored_nodes(store, run_id):
        grants.add(node.writes, node.view)
        for lease_id, stored in node.view.state["leases"].items():
            if stored.get("task_id") == task_id and lease_id in grants.views:
                views[lease_id] = grants.views[lease_id]
    return {
        lease_id: handoff_for(view, _stored_roster(view), lease)
        for lease_id, view in views.items()
        if (lease := view.lease(lease_id)).is_turn
    }


def _stored_roster(view: StateView) -> Roster:
    """Return as much of the team as a handoff depends on."""
    roster, contract = copy(EMPTY_ROSTER), view.reopened and view.reopened.contract
    roster.roles = {
        name: Role(id=name, agent=..., hints=role.hints) for name, role in view.roles.items()
    }
    roster.orchestration = Orchestration() if contract and contract.must_attempt_work else None
    return roster
