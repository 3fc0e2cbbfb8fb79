"""What follows when a gate admits work: its task moves on to the next stage.

If the budget does not cover the receiver's turn, the handoff is held. The work stands, and the task
goes on from there once the cap is raised.
"""

from typing import get_args

from handrail.models import (
    GOAL,
    Kind,
    Landing,
    Lease,
    Reason,
    Receipt,
    Stage,
    Starved,
    TaskReason,
    Transfer,
    Work,
)
from handrail.models.progress import UNCHANGED_TEXT
from handrail.models.returns import raised_signals, unknown_signals
from handrail.models.spend import NO_USAGE, BudgetCap
from handrail.nodes.people import ask_for_approval, why_landing_waits
from handrail.rules.caps import is_metered_review, turn_cap
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.rules.repeats import transfer_fingerprint
from handrail.state import Draft, Roster


def advance(draft: Draft, roster: Roster, admitted: Receipt | Landing) -> None:
    draft.end_lease(admitted.lease_id)
    if isinstance(admitted, Landing) and admitted.needs_approval:
        ask_for_approval(draft, admitted.task_id, why_landing_waits(admitted))
    elif isinstance(admitted, Landing):
        _after_landing(draft, admitted)
    elif admitted.stage == Stage.REVIEW:
        _after_approval(draft, roster, admitted)
    else:
        _after_work(draft, roster, admitted)


def release_handoff(draft: Draft, lease: Lease) -> None:
    """Log a handoff that was held, now that its receiver is being granted a lease."""
    task_id, progress = lease.task_id, draft.progress(lease.task_id)
    if progress.held_for and lease.stage != Stage.MESSAGE:
        if progress.held_for == lease.role:
            reason = _handoff(draft, task_id, progress.reviewers or [lease.role])
            draft.log(Kind.HANDED_OFF, reason, task_id, _sender(draft, task_id))
        draft.patch(task_id, held_for=None)


def _after_work(draft: Draft, roster: Roster, receipt: Receipt) -> None:
    task_id, sender, work = receipt.task_id, receipt.role, receipt.returned
    assert isinstance(work, Work), "a gate admitted a turn with no work"
    draft.patch(task_id, failure=None)
    _log_signals(draft, roster, work)
    receiver = roster.receiver(sender, work.to) if isinstance(work, Transfer) else None
    if receiver and receiver.lane == "worker":
        transition(draft, task_id, TaskEvent.TRANSFER, role=receiver.id, transfer=draft.now)
        progress = draft.progress(task_id)
        draft.patch(task_id, handoffs=progress.handoffs + 1, has_attempted=False)
        draft.patch(task_id, first_attempt=progress.attempt)
        draft.merge("seen", {transfer_fingerprint(draft, receiver.id): draft.now})
        _hand_off(draft, roster, [receiver.id])
        draft.admit_shared(task_id, draft.progress(task_id).work)
    elif task_id == GOAL and draft.failures():
        transition(draft, GOAL, TaskEvent.BLOCK, reason=TaskReason.DEPENDENCY_FAILED)
        reason = Reason("no_plan", "the coordinator has no plan for what failed")
        draft.log(Kind.BLOCKED, reason, GOAL, sender)
    else:
        reviewers = roster.reviewers_for(draft.task(task_id), sender, work)
        draft.patch(task_id, feedback=[])
        _next_stage(draft, task_id, reviewers)
        if reviewers:
            _hand_off(draft, roster, reviewers)


def _after_approval(draft: Draft, roster: Roster, receipt: Receipt) -> None:
    task_id = receipt.task_id
    draft.patch(task_id, failure=None)
    remarks = getattr(receipt.returned, "findings", None) or ["no findings"]
    draft.log(Kind.APPROVED, Reason("by_reviewer", "\n".join(remarks)), task_id, receipt.role)
    _next_stage(draft, task_id, others := draft.progress(task_id).reviewers[1:])
    if others:
        _hold_if_unfunded(draft, roster, others)


def _after_landing(draft: Draft, landing: Landing) -> None:
    if draft.head and landing.task_id != GOAL:
        draft.patch(landing.task_id, landing=draft.now)
    if landing.is_unchanged:
        _close(
            draft, landing.task_id, TaskEvent.FIND_UNCHANGED, Reason("no_change", UNCHANGED_TEXT)
        )
    elif landing.head != landing.base:
        _close(draft, landing.task_id, TaskEvent.ACCEPT, Reason("landed", "it is on the branch"))
    else:
        _close(draft, landing.task_id, TaskEvent.ACCEPT, Reason("passed", "it passed every gate"))


def _next_stage(draft: Draft, task_id: str, reviewers: list[str]) -> None:
    """Move finished work on to the first of these that it needs: review, approval, landing."""
    draft.patch(task_id, reviewers=reviewers, failed_reviews=0)
    if reviewers:
        transition(draft, task_id, TaskEvent.REQUEST_REVIEW)
    elif draft.task(task_id).approval:
        ask_for_approval(draft, task_id)
    elif (draft.head and task_id != GOAL) or draft.mail(task_id):
        # With no workspace, this stage is still where a task waits for its messages to be read.
        transition(draft, task_id, TaskEvent.REQUEST_LANDING)
    else:
        _close(draft, task_id, TaskEvent.ACCEPT, Reason("passed", "it passed every gate"))


def _close(draft: Draft, task_id: str, event: TaskEvent, reason: Reason) -> None:
    draft.admit_shared(task_id, draft.progress(task_id).work)
    transition(draft, task_id, event)
    draft.log(Kind(draft.status(task_id)), reason, task_id, draft.progress(task_id).role)
    for _, note in draft.progress(task_id).notes:
        text = f"it needed no more turns, so no agent has read the note: {note}"
        draft.log(Kind.NOTICE, Reason("unread_note", text), task_id)
    if draft.head and task_id != GOAL:
        draft.writes["audit"] = "due"


def _log_signals(draft: Draft, roster: Roster, work: Work) -> None:
    receipt = draft.receipt()
    hints = roster.roles[receipt.role].hints if receipt.role else []
    if others := unknown_signals(hints, work):
        text = f"it may not raise {', '.join(others)}; its hints are {', '.join(hints)}"
        draft.log(
            Kind.REFUSED,
            Reason("unknown_signal", text, signals=others),
            receipt.task_id,
            receipt.role,
        )
    if hints:
        signals = raised_signals(hints, work)
        reason = Reason("signals", f"it raised {', '.join(signals)}", signals=signals)
        draft.log(Kind.READY, reason, receipt.task_id, receipt.role)


def _hand_off(draft: Draft, roster: Roster, receivers: list[str]) -> None:
    receipt = draft.receipt()
    if not _hold_if_unfunded(draft, roster, receivers):
        reason = _handoff(draft, receipt.task_id, receivers)
        draft.log(Kind.HANDED_OFF, reason, receipt.task_id, receipt.role)


def _hold_if_unfunded(draft: Draft, roster: Roster, receivers: list[str]) -> bool:
    """Hold the handoff if a cap leaves no room for the first receiver. Give whether it is held."""
    task_id, role = draft.receipt().task_id, roster.roles[receivers[0]]
    # A command cannot reserve before it spends, so go by what its turns have cost so far.
    needs = draft.role_usage(role.id).mean_charge if role.is_command else NO_USAGE
    may_try = is_metered_review(draft.progress(task_id), roster)
    if not (cap := turn_cap(draft, task_id, role.id, None if may_try else needs)):
        return False
    draft.patch(task_id, held_for=role.id)
    text = f"{_handoff(draft, task_id, receivers)}, by {cap}"
    draft.log(Kind.HELD, Reason(cap.code, text, to=receivers), task_id, _sender(draft, task_id))
    if needs != NO_USAGE and cap.code in get_args(BudgetCap):
        draft.patch(task_id, starved=Starved(cap=cap.code, needs=needs))
    return True


def _handoff(draft: Draft, task_id: str, receivers: list[str]) -> Reason:
    if draft.progress(task_id).reviewers:
        return Reason("to_review", f"to {', '.join(receivers)} for review", to=receivers)
    return Reason("to_worker", f"to {', '.join(receivers)}", to=receivers)


def _sender(draft: Draft, task_id: str) -> str | None:
    index = draft.progress(task_id).work
    return None if index is None else draft.receipt(index).role or None
