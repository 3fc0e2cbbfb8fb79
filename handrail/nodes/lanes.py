"""The lane nodes. Each notes what its lane brought back; the gate that follows judges it."""

from handrail.errors import plural
from handrail.models import (
    Ask,
    Audit,
    Done,
    Failed,
    Kind,
    Reason,
    Receipt,
    Split,
    Stage,
    Starved,
    TaskStatus,
    Transfer,
    Update,
    Verdict,
    Work,
)
from handrail.models.handoff import MessageRef
from handrail.models.values import as_text
from handrail.nodes.collect import Node
from handrail.nodes.people import withdraw_question
from handrail.reducers import union
from handrail.rules.gates import has_submitted
from handrail.rules.repeats import note_novelty
from handrail.state import Draft, Roster, TeamState

MAX_NOTES = 100
"""How many of a task's `tried`, and of its `decided`, travel with it: the latest."""
_NOTHING = ("", "null", "[]", "{}")


def worker() -> Node:
    return _note_work


def coordinator() -> Node:
    """It works on the task that stands for the whole goal, as a worker does on any other."""
    return _note_work


def recipient(roster: Roster) -> Node:
    """A role that a message woke. It can answer and update shared keys, and no more."""

    def note_answer(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = _note_return(draft)
        task_id, returned, fault = receipt.task_id, receipt.returned, None
        draft.merge("leases", {receipt.lease_id: None})
        if isinstance(returned, Starved):
            handoffs = draft.progress(task_id).handoffs - 1
            draft.patch(task_id, starved=returned, handoffs=handoffs)
        elif isinstance(returned, Failed):
            fault = Reason("failed", returned.reason) if returned.reason else None
        elif not isinstance(returned, Done):
            fault = Reason("wrong_return", f"a woken role cannot return a {returned.kind}")
        elif write := draft.shared_write(task_id, draft.now):
            since = draft.leases[receipt.lease_id].since
            if said := roster.shared.fault(write, draft.admitted()):
                fault = Reason("bad_shared_value", said)
            elif said := roster.shared.conflict(write, draft.admitted(), since):
                fault = Reason("shared_conflict", said)
            else:
                draft.merge("shared", {str(draft.now): write.to_json()})
        if fault:
            draft.log(Kind.REFUSED, fault, task_id, receipt.role)
        return draft.update()

    return note_answer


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
            draft.log(
                Kind.LANDED, Reason("commit", f"commit {landing.head}"), landing.task_id, role
            )
        return draft.update()

    return note_landing


def auditor() -> Node:
    def note_audit(state: TeamState) -> Update:
        draft = Draft(state)
        audit = Audit.model_validate(state["arrivals"][-1])
        draft.merge("leases", {audit.lease_id: None})
        # After an undo, what remains may still hold a red check of another task's.
        draft.writes["audit"] = "due" if audit.red else "passed"
        said = f"on everything together, {audit.red}" if audit.red else "the checks pass together"
        draft.log(
            Kind.AUDITED, Reason("check_failed" if audit.red else "passed", said), audit.broken
        )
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
        reason = (
            Reason("broke_check", "it broke a check")
            if landing.task_id == culprit
            else Reason("landed_later", f"it landed after {culprit}")
        )
        draft.log(Kind.UNDONE, reason, landing.task_id)
    stale = f"task {culprit!r}, which this work was built on, was undone; see its new output"
    for later in draft.downstream(culprit):
        if draft.progress(later).leases and draft.status(later) != TaskStatus.REPLACED:
            withdraw_question(draft, later)
            draft.patch(later, stage=Stage.WORK, reviewers=[], owns=False, failure=stale)


def _note_work(state: TeamState) -> Update:
    draft = Draft(state)
    receipt = _note_return(draft)
    if isinstance(transfer := receipt.returned, Transfer) and _is_attempt(draft, receipt, transfer):
        draft.patch(receipt.task_id, has_attempted=True)
    if receipt.change:
        draft.patch(receipt.task_id, edits=draft.now)
    if isinstance(work := receipt.returned, Work):
        progress = draft.progress(receipt.task_id)
        draft.patch(
            receipt.task_id,
            work=draft.now,
            since=draft.leases[receipt.lease_id].since,
            output=progress.output if work.keeps_output else draft.now,
            tried=union(progress.tried, work.tried)[-MAX_NOTES:],
            decided=union(progress.decided, work.decided)[-MAX_NOTES:],
        )
    return draft.update()


def _is_attempt(draft: Draft, receipt: Receipt, transfer: Transfer) -> bool:
    """Whether the role brings something of its own, or has handed work in before."""
    task_id, change = receipt.task_id, receipt.change
    edits = draft.edits(task_id)
    return bool(
        (
            as_text(transfer.output).strip() not in _NOTHING
            and transfer.output != draft.output(task_id)
        )
        or (change and change.files and not (edits and edits.digest == change.digest))
        or any(map(str.strip, transfer.tried))
        or transfer.shared
        or has_submitted(draft, receipt)
    )


def _note_return(draft: Draft) -> Receipt:
    receipt = draft.receipt()
    match returned := receipt.returned:
        case Done():
            account = "done"
        case Transfer():
            account = f"transfer to {returned.to}"
        case Split():
            account = f"split into {plural(len(returned.tasks), 'task')}"
        case Ask():
            account = "a question"
        case Verdict():
            account = "approved" if returned.approved else "not approved"
        case Failed():
            account = "failed"
        case Starved():
            account = f"ended by {returned.cap}"
            if returned.cap == "max_role_usd":
                role_usage, needs = draft.role_usage(receipt.role), returned.needs.usd
                least = min(role_usage.needs or needs, needs)
                draft.set_role_usage(receipt.role, starved=role_usage.starved + 1, needs=least)
    if isinstance(returned, Work | Verdict) and returned.signals:
        account += f", signalling {', '.join(returned.signals)}"
    draft.log(Kind.RETURNED, Reason(returned.kind, account), receipt.task_id, receipt.role or None)
    for refusal in receipt.refusals:
        draft.log(Kind.REFUSED, Reason("in_turn", refusal), receipt.task_id, receipt.role)
    for notice in receipt.notices:
        draft.log(Kind.NOTICE, Reason("notice", notice), receipt.task_id, receipt.role)
    post(draft, receipt)
    note_novelty(draft, receipt)
    return receipt


def post(draft: Draft, receipt: Receipt) -> None:
    """Deliver what the turn sent. A turn that will run again sends nothing, and reads again."""
    task_id, returned = receipt.task_id, receipt.returned
    if isinstance(returned, Starved) or (isinstance(returned, Failed) and returned.retry):
        draft.set_mail(task_id, [*draft.leases[receipt.lease_id].inbox, *draft.mail(task_id)])
        return
    sent = [
        MessageRef(draft.now, place, message.to) for place, message in enumerate(receipt.messages)
    ]
    draft.set_mail(task_id, [*draft.mail(task_id), *sent])
    for posted in sent:
        draft.log(
            Kind.SENT, Reason("message", f"to {posted.to}", to=posted.to), task_id, receipt.role
        )
