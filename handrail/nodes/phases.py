"""Under a contract, the ledger tells each contract and each phase as it begins."""

from handrail.state import GOAL, Entry, Kind, Lease, Reason, Roster
from handrail.state.contract import Phase
from handrail.state.draft import Draft


def open_contract(draft: Draft, roster: Roster) -> None:
    if not roster.orchestration:
        return
    contract = roster.contract(draft.limits)
    reason = Reason("contract", str(contract), **contract.model_dump(mode="json"))
    told = (entry for entry in reversed(draft.state["ledger"]) if entry["kind"] == Kind.CONTRACT)
    last = next(map(Entry.model_validate, told), None)
    if last is None or not last.data.items() <= reason.data.items():
        draft.log(Kind.CONTRACT, reason)
    _enter(draft, draft.contract_phase or Phase.ORCHESTRATION)


def note_phase(draft: Draft, roster: Roster, lease: Lease) -> None:
    """Call as a turn is granted. A new plan takes the run back to the first phase."""
    if roster.orchestration and roster.coordinator:
        is_weighing = lease.task_id == GOAL and draft.task_ids
        _enter(draft, Phase.REVIEW if is_weighing else Phase.ORCHESTRATION)


def _enter(draft: Draft, phase: Phase) -> None:
    if phase != draft.writes.get("contract_phase", draft.contract_phase):
        draft.writes["contract_phase"] = phase.value
        draft.log(Kind.PHASE, Reason(phase.value, phase.value))
