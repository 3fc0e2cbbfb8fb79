"""What follows when a gate admits work: its task moves on to the next stage.

Otherwise it is held: the work stands, and goes on from there once a cap is raised.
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
    TaskStatus,
    Transfer,
    Usage,
    Work,
)
from handrail.models.returns import raised_signals, unknown_signals
from handrail.models.spend import BudgetCap
from handrail.nodes.people import ask_for_approval
from handrail.rules.caps import is_metered_review, turn_cap
from handrail.rules.repeats import move
from handrail.state import Draft, Roster


def advance(draft: Draft, roster: Roster, admitted: Receipt | Landing) -> None:
    draft.merge("leases", {admitted.lease_id: None})
    if isinstance(admitted, Landing):
        _count_landing(draft, admitted)
    elif admitted.stage == Stage.REVIEW:
        _count_approval(draft, roster, admitted)
    else:
        _hand_off(draft, roster, admitted)


def _hand_off(draft: Draft, roster: Roster, receipt: Receipt) -> None:
    """Pass a worker's work to a peer, or to its reviewers."""
    task_id, sender, work = receipt.task_id, receipt.role, receipt.returned
    assert isinstance(work, Work), "a gate admitted a turn with no work"
    draft.patch(task_id, failure=None)
    note_signals(draft, roster, work)
    receiver = roster.receiver(sender, work.to) if isinstance(work, Transfer) else None
    if receiver and receiver.lane == "worker":
        handoffs = draft.progress(task_id).handoffs + 1
        draft.patch(
            task_id,
            role=receiver.id,
            transfer=draft.now,
            handoffs=handoffs,
            has_attempted=False,
        )
        draft.merge("seen", {move(draft, receiver.id): draft.now})
        clear(draft, roster, [receiver.id])
        _admit_shared(draft, task_id)
    elif task_id == GOAL and draft.failures():
        draft.patch(GOAL, status=TaskStatus.BLOCKED, reason=TaskReason.DEPENDENCY_FAILED)
        draft.log(
            Kind.BLOCKED,
            Reason("no_plan", "the coordinator has no plan for what failed"),
            GOAL,
            sender,
        )
    else:
        reviewers = roster.reviewers_for(draft.task(task_id), sender, work)
        draft.patch(task_id, feedback=[])
        _await_reviewers(draft, task_id, reviewers)
        if reviewers:
            clear(draft, roster, reviewers)


def _count_approval(draft: Draft, roster: Roster, receipt: Receipt) -> None:
    draft.patch(receipt.task_id, failure=None)
    remarks = getattr(receipt.returned, "findings", None) or ["no findings"]
    draft.log(
        Kind.APPROVED, Reason("by_reviewer", "\n".join(remarks)), receipt.task_id, receipt.role
    )
    others = draft.progress(receipt.task_id).reviewers[1:]
    _await_reviewers(draft, receipt.task_id, others)
    if others:
        hold(draft, roster, others)


def _count_landing(draft: Draft, landing: Landing) -> None:
    if draft.head and landing.task_id != GOAL:
        draft.patch(landing.task_id, landing=draft.now)
    if landing.is_unchanged:
        reason = Reason("no_change", "it changed no file, and its check was green before the run")
        _close(draft, landing.task_id, reason, TaskStatus.UNCHANGED)
    elif landing.head != landing.base:
        _close(draft, landing.task_id, Reason("landed", "it is on the branch"))
    else:
        _close(draft, landing.task_id, Reason("passed", "it passed every gate"))


def _await_reviewers(draft: Draft, task_id: str, reviewers: list[str]) -> None:
    draft.patch(task_id, reviewers=reviewers, failed_reviews=0)
    if reviewers:
        draft.patch(task_id, stage=Stage.REVIEW)
    elif draft.task(task_id).approval:
        ask_for_approval(draft, task_id)
    elif (draft.head and task_id != GOAL) or draft.mail(task_id):
        # Even with no workspace, this is where a task waits for its messages to be read.
        draft.patch(task_id, stage=Stage.LAND)
    else:
        _close(draft, task_id, Reason("passed", "it passed every gate"))


def _admit_shared(draft: Draft, task_id: str) -> None:
    if write := draft.shared_write(task_id):
        draft.merge("shared", {str(draft.progress(task_id).work): write.to_json()})


def _close(
    draft: Draft, task_id: str, reason: Reason, status: TaskStatus = TaskStatus.ACCEPTED
) -> None:
    _admit_shared(draft, task_id)
    draft.patch(task_id, status=status, owns=False)
    draft.count("closed")
    draft.log(Kind(status), reason, task_id, draft.progress(task_id).role)
    if draft.head and task_id != GOAL:
        draft.writes["audit"] = "due"


def note_signals(draft: Draft, roster: Roster, work: Work) -> None:
    receipt = draft.receipt()
    hints = roster.roles[receipt.role].hints if receipt.role else []
    if others := unknown_signals(hints, work):
        said = f"it may not raise {', '.join(others)}"
        draft.log(
            Kind.REFUSED,
            Reason("unknown_signal", said, signals=others),
            receipt.task_id,
            receipt.role,
        )
    if hints:
        said = f"it raised {', '.join(raised_signals(hints, work))}"
        draft.log(
            Kind.READY,
            Reason("signals", said, signals=raised_signals(hints, work)),
            receipt.task_id,
            receipt.role,
        )


def clear(draft: Draft, roster: Roster, receivers: list[str]) -> None:
    """The first of the receivers has the next turn."""
    receipt = draft.receipt()
    if not hold(draft, roster, receivers):
        draft.log(
            Kind.HANDED_OFF, _to(draft, receipt.task_id, receivers), receipt.task_id, receipt.role
        )


def hold(draft: Draft, roster: Roster, receivers: list[str]) -> bool:
    """If it must be held."""
    task_id, role = draft.receipt().task_id, roster.roles[receivers[0]]
    # A command cannot reserve, so it goes by what its turns have cost. All others ask the budget.
    needs = draft.role_usage(role.id).usual if role.is_command else Usage()
    may_ask = is_metered_review(draft.progress(task_id), roster)
    if (reached := turn_cap(draft, task_id, role.id, None if may_ask else needs)) is None:
        return False
    draft.patch(task_id, held_for=role.id)
    said = f"{_to(draft, task_id, receivers)}, by {reached}"
    draft.log(
        Kind.HELD,
        Reason(reached.reason.value, said, to=receivers),
        task_id,
        _sender(draft, task_id),
    )
    if needs != Usage() and reached.reason in get_args(BudgetCap):
        draft.patch(task_id, starved=Starved(cap=reached.reason, needs=needs))
    return True


def release(draft: Draft, lease: Lease) -> None:
    """Call as a lease is granted."""
    task_id, progress = lease.task_id, draft.progress(lease.task_id)
    if progress.held_for and lease.stage != Stage.MESSAGE:
        if progress.held_for == lease.role:
            to = _to(draft, task_id, progress.reviewers or [lease.role])
            draft.log(Kind.HANDED_OFF, to, task_id, _sender(draft, task_id))
        draft.patch(task_id, held_for=None)


def _to(draft: Draft, task_id: str, receivers: list[str]) -> Reason:
    if draft.progress(task_id).reviewers:
        return Reason("to_review", f"to {', '.join(receivers)} for review", to=receivers)
    return Reason("to_worker", f"to {', '.join(receivers)}", to=receivers)


def _sender(draft: Draft, task_id: str) -> str | None:
    index = draft.progress(task_id).work
    return None if index is None else draft.receipt(index).role or None
