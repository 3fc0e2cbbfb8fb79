"""The nodes that have run since the last pause, and the `Step` that they come to."""

from handrail.graph.caps import caps
from handrail.graph.driving.drive import Visit
from handrail.state import Entry, Handoff, Receipt, Roster, Snapshot, StateView, Step, handoff_for
from handrail.state.arrivals import is_turn


class Trail:
    def __init__(self, roster: Roster) -> None:
        self.is_whole = False
        """Whether the latest node ended a step: only a further turn could move the run on."""
        self._roster = roster
        self._visits: list[Visit] = []
        self._turn: tuple[Receipt, Handoff] | None = None
        self._granted_in: dict[str, StateView] = {}

    @property
    def has_turn(self) -> bool:
        return self._turn is not None

    @property
    def is_in_turn(self) -> bool:
        return self.has_turn and not self.is_whole

    def is_overtaken_by(self, visit: Visit) -> bool:
        return self.is_in_turn and _brings_turn(visit)

    def add(self, visit: Visit) -> None:
        view = visit.view
        if self.is_whole:
            self._turn = None
        if _brings_turn(visit):
            receipt = view.receipt()
            then = self._granted_in.get(receipt.lease_id, view)
            self._turn = receipt, handoff_for(then, self._roster, view.leases[receipt.lease_id])
        self._granted_in = {key: self._granted_in.get(key, view) for key in view.state["leases"]}
        if visit.node:
            self._visits.append(visit)
        self.is_whole = (
            self.has_turn
            and visit.node == "orchestrator"
            and caps(view.state) == "collect"
            and all(lease.is_turn for lease in view.leases.values())
        )

    def cut(self) -> list[Step]:
        """No step, if no node has run."""
        visits, self._visits = self._visits, []
        if not visits:
            return []
        receipt, handoff = self._turn or (None, None)
        written = (key for visit in visits for key, write in visit.writes.items() if write)
        entries = (entry for visit in visits for entry in visit.writes.get("ledger", ()))
        step = Step(
            number=visits[-1].view.state["step"],
            task_id=receipt.task_id if receipt else None,
            role=receipt.role if receipt else None,
            handoff=handoff,
            returned=receipt.returned.model_copy(deep=True) if receipt else None,
            gates=[decision for visit in visits for decision in visit.decisions],
            nodes=[visit.node for visit in visits],
            changed=sorted(set(written)),
            entries=list(map(Entry.model_validate, entries)),
            state=Snapshot(visits[-1].view, self._roster),
        )
        return [step]


def _brings_turn(visit: Visit) -> bool:
    return any(map(is_turn, visit.writes.get("arrivals", ())))
