"""The nodes after `collect`. Each records what its job brought back, and a gate then judges it."""

from typing import assert_never

from handrail.errors import plural
from handrail.models import (
    Ask,
    Audit,
    Done,
    Failed,
    Kind,
    Reason,
    Receipt,
    Return,
    Split,
    Starved,
    Transfer,
    Update,
    Verdict,
    Work,
)
from handrail.models.handoff import MessageRef
from handrail.models.values import as_text
from handrail.nodes.collect import Node
from handrail.nodes.sync import end_sync, invalidate_dependants, take_landing_back
from handrail.reducers import union
from handrail.rules.gates import Case, bad_shared_value, has_submitted, shared_conflict
from handrail.rules.repeats import note_novelty
from handrail.state import Draft, Roster, TeamState

MAX_NOTES = 100
"""How many of a task's latest `tried` notes, and of its `decided` notes, are kept."""
_EMPTY_OUTPUTS = ("", "null", "[]", "{}")


def worker() -> Node:
    """Make the node that records a worker's return, output, edits and messages.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("worker", worker())
    """
    return _record_work


def coordinator() -> Node:
    """Make the node that does the same as `worker`, for the task that stands for the whole goal.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("coordinator", coordinator())
    """
    return _record_work


def reviewer() -> Node:
    """Make the node that records a reviewer's return.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("reviewer", reviewer())
    """

    def record_verdict(state: TeamState) -> Update:
        _record_return(draft := Draft(state))
        return draft.update()

    return record_verdict


def recipient(roster: Roster) -> Node:
    """Make the node for a role that a message woke. It can only reply and update shared keys.

    Args:
        roster: The team's roles and shared keys.

    Example:
        >>> def add_to(graph, roster):
        ...     graph.add_node("recipient", recipient(roster))
    """

    def record_reply(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = _record_return(draft)
        task_id, refusal = receipt.task_id, None
        draft.end_lease(receipt.lease_id)
        match returned := receipt.returned:
            case Done():
                case = Case(draft, roster)
                if not (refusal := bad_shared_value(case) or shared_conflict(case)):
                    draft.admit_shared(task_id, draft.now)
            case Starved():
                draft.patch(
                    task_id, starved=returned, handoffs=draft.progress(task_id).handoffs - 1
                )
            case Failed():
                refusal = Reason("failed", returned.reason) if returned.reason else None
            case Transfer() | Split() | Ask() | Verdict():
                text = f"a role that a message woke cannot return a {returned.kind}; return Done"
                refusal = Reason("wrong_return", text)
            case _:
                assert_never(returned)
        if refusal:
            draft.log(Kind.REFUSED, refusal, task_id, receipt.role)
        return draft.update()

    return record_reply


def lander() -> Node:
    """Make the node that records a landing, and the new head of the run's branch.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("lander", lander())
    """

    def record_landing(state: TeamState) -> Update:
        draft = Draft(state)
        landing = draft.landing()
        if landing.head != landing.base:
            draft.writes["head"] = landing.head
            reason = Reason("commit", f"commit {landing.head}")
            draft.log(Kind.LANDED, reason, landing.task_id, draft.progress(landing.task_id).role)
        return draft.update()

    return record_landing


def auditor() -> Node:
    """Make the node that records an audit, and reopens the tasks whose landings it took back.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("auditor", auditor())
    """

    def record_audit(state: TeamState) -> Update:
        draft = Draft(state)
        audit = draft.event
        assert isinstance(audit, Audit)
        draft.end_lease(audit.lease_id)
        # After an undo, what remains on the branch may still break another task's check.
        draft.writes["audit"] = "due" if audit.red else "passed"
        passed = Reason("passed", "the checks pass together")
        failed = Reason("check_failed", f"with all work on the branch, {audit.red}")
        draft.log(Kind.AUDITED, failed if audit.red else passed, audit.broken)
        if audit.culprit:
            _undo(draft, audit.culprit)
        if audit.ends_sync:
            end_sync(draft)
        return draft.update()

    return record_audit


def _undo(draft: Draft, culprit: str) -> None:
    """Go back to before the culprit landed. Later work that did not need it keeps its approvals."""
    landings = draft.landings()
    first = [landing.task_id for landing in landings].index(culprit)
    draft.writes["head"] = landings[first].base
    for task_id in (landing.task_id for landing in landings[first:]):
        take_landing_back(draft, task_id)
        if task_id == culprit:
            draft.log(Kind.UNDONE, Reason("broke_check", "it broke a check"), task_id)
        else:
            draft.log(Kind.UNDONE, Reason("landed_later", f"it landed after {culprit}"), task_id)
    invalidate_dependants(draft, culprit)


def _record_work(state: TeamState) -> Update:
    draft = Draft(state)
    receipt = _record_return(draft)
    task_id = receipt.task_id
    if isinstance(transfer := receipt.returned, Transfer) and _is_attempt(draft, receipt, transfer):
        draft.patch(task_id, has_attempted=True)
    if (notes := draft.progress(task_id).notes) and not isinstance(receipt.returned, Starved):
        # A turn that started again after a stop has also read notes that came after its lease.
        since = max(draft.lease(receipt.lease_id).since, receipt.last_note + 1)
        draft.patch(task_id, notes=[(at, text) for at, text in notes if at >= since])
    if receipt.change:
        draft.patch(task_id, edits=draft.now)
    if isinstance(work := receipt.returned, Work):
        progress = draft.progress(task_id)
        draft.patch(
            task_id,
            work=draft.now,
            since=draft.lease(receipt.lease_id).since,
            output=progress.output if work.keeps_output else draft.now,
            tried=union(progress.tried, work.tried)[-MAX_NOTES:],
            decided=union(progress.decided, work.decided)[-MAX_NOTES:],
        )
    return draft.update()


def _is_attempt(draft: Draft, receipt: Receipt, transfer: Transfer) -> bool:
    """Whether the role brings something of its own, or has handed work in before."""
    change, edits = receipt.change, draft.edits(receipt.task_id)
    has_output = as_text(transfer.output).strip() not in _EMPTY_OUTPUTS
    return bool(
        (has_output and transfer.output != draft.output(receipt.task_id))
        or (change and change.files and not (edits and edits.digest == change.digest))
        or any(map(str.strip, transfer.tried))
        or transfer.shared
        or has_submitted(draft, receipt)
    )


def _record_return(draft: Draft) -> Receipt:
    receipt = draft.receipt()
    task_id, role, returned = receipt.task_id, receipt.role, receipt.returned
    text = _describe(returned)
    if isinstance(returned, Work | Verdict) and returned.signals:
        text += f", signalling {', '.join(returned.signals)}"
    draft.log(Kind.RETURNED, Reason(returned.kind, text), task_id, role or None)
    for refusal in receipt.refusals:
        draft.log(Kind.REFUSED, Reason("in_turn", refusal), task_id, role)
    for notice in receipt.notices:
        draft.log(Kind.NOTICE, Reason("notice", notice), task_id, role)
    if isinstance(returned, Starved) and returned.cap == "max_role_usd":
        usage, needs = draft.role_usage(role), returned.needs.usd
        draft.set_role_usage(
            role, starved=usage.starved + 1, needs=min(usage.needs or needs, needs)
        )
    _deliver_messages(draft, receipt)
    note_novelty(draft, receipt)
    return receipt


def _describe(returned: Return | Starved) -> str:
    match returned:
        case Done() | Failed():
            return returned.kind
        case Transfer():
            return f"transfer to {returned.to}"
        case Split():
            return f"split into {plural(len(returned.tasks), 'task')}"
        case Ask():
            return "a question"
        case Verdict():
            return "approved" if returned.approved else "not approved"
        case Starved():
            return f"ended by {returned.cap}"
        case _:
            assert_never(returned)


def _deliver_messages(draft: Draft, receipt: Receipt) -> None:
    """A message stays with its task, so that an answer finds the work that asked.

    A turn that will run again sends nothing, and gets its inbox back.
    """
    task_id, returned = receipt.task_id, receipt.returned
    if isinstance(returned, Starved) or (isinstance(returned, Failed) and returned.retry):
        draft.set_mail(task_id, [*draft.lease(receipt.lease_id).inbox, *draft.mail(task_id)])
        return
    sent = [MessageRef(draft.now, place, each.to) for place, each in enumerate(receipt.messages)]
    draft.set_mail(task_id, [*draft.mail(task_id), *sent])
    for each in sent:
        draft.log(Kind.SENT, Reason("message", f"to {each.to}", to=each.to), task_id, receipt.role)
