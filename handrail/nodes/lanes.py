"""The lane nodes. Each notes what its lane brought back; the gate that follows judges it."""

from handrail.nodes.draft import Draft, Node
from handrail.reducers import union
from handrail.state import (
    Audit,
    Done,
    Failed,
    Kind,
    Receipt,
    Stage,
    Starved,
    TaskStatus,
    TeamState,
    Transfer,
    Update,
    Verdict,
    Work,
)

MAX_NOTES = 100
"""How many of a task's `tried`, and of its `decided`, travel with it: the latest."""


def worker() -> Node:
    def note_work(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = _note_return(draft)
        if isinstance(work := receipt.returned, Work):
            progress = draft.progress(receipt.task_id)
            keeps_output = isinstance(work, Transfer) and work.output is None
            draft.patch(
                receipt.task_id,
                work=draft.now,
                since=draft.leases[receipt.lease_id].since,
                output=progress.output if keeps_output else draft.now,
                tried=union(progress.tried, work.tried)[-MAX_NOTES:],
                decided=union(progress.decided, work.decided)[-MAX_NOTES:],
            )
        return draft.update()

    return note_work


def reviewer() -> Node:
    def note_verdict(state: TeamState) -> Update:
        draft = Draft(state)
        _note_return(draft)
        return draft.update()

    return note_verdict


def lander() -> Node:
    def note_landing(state: TeamState) -> Update:
        draft = Draft(state)
        landing = draft.landing()
        if landing.head != landing.base:
            draft.writes["head"] = landing.head
            role = draft.progress(landing.task_id).role
            draft.log(Kind.LANDED, f"commit {landing.head}", landing.task_id, role)
        return draft.update()

    return note_landing


def auditor() -> Node:
    def note_audit(state: TeamState) -> Update:
        draft = Draft(state)
        audit = Audit.model_validate(state["arrivals"][-1])
        draft.merge("leases", {audit.lease_id: None})
        if audit.red is None:
            draft.writes["audit"] = "passed"
            draft.log(Kind.AUDITED, "the checks pass on everything together")
        else:
            # After an undo, what remains may still hold a red check of another task's.
            draft.writes["audit"] = "due" if audit.culprit else "failed"
            draft.log(Kind.AUDITED, f"on everything together, {audit.red}", audit.broken)
        if audit.culprit:
            _undo(draft, audit.culprit)
        return draft.update()

    return note_audit


def _undo(draft: Draft, culprit: str) -> None:
    """The branch is back before the culprit. Later work that did not need it keeps its approval."""
    landings = draft.landings()
    first = [landing.task_id for landing in landings].index(culprit)
    draft.writes["head"] = landings[first].base
    for landing in landings[first:]:
        draft.patch(landing.task_id, status=TaskStatus.OPEN, landing=None)
        draft.merge("shared", {str(draft.progress(landing.task_id).work): None})
        draft.count("closed", -1)
        reason = "it broke a check" if landing.task_id == culprit else f"it landed after {culprit}"
        draft.log(Kind.UNDONE, reason, landing.task_id)
    stale = f"task {culprit!r}, which this work was built on, was undone; see its new output"
    for later in draft.downstream(culprit):
        if draft.progress(later).leases:
            draft.patch(later, stage=Stage.WORK, reviewers=[], owns=False, failure=stale)


def _note_return(draft: Draft) -> Receipt:
    receipt = draft.receipt()
    match returned := receipt.returned:
        case Done():
            account = "done"
        case Transfer():
            account = f"transfer to {returned.to}"
        case Verdict():
            account = "approved" if returned.approved else "not approved"
        case Failed():
            account = "failed"
        case Starved():
            account = f"ended by {returned.cap}"
    if isinstance(returned, Work) and returned.signals:
        account += f", signalling {', '.join(returned.signals)}"
    draft.log(Kind.RETURNED, account, receipt.task_id, receipt.role)
    return receipt
