"""A handoff that is ready clears only if the budget covers its receiver's turn.

Otherwise it is held: the work stands, and goes on from there once a cap is raised.
"""

from typing import get_args

from handrail.state import Kind, Lease, Reason, Roster, Stage, Starved, Usage, Work
from handrail.state.draft import Draft
from handrail.state.reached import is_metered_review, turn_cap
from handrail.state.signals import not_its_own, raised
from handrail.state.spend import BudgetCap


def note_signals(draft: Draft, roster: Roster, work: Work) -> None:
    receipt = draft.receipt()
    hints = roster.roles[receipt.role].hints if receipt.role else []
    if others := not_its_own(hints, work):
        said = f"it may not raise {', '.join(others)}"
        draft.log(
            Kind.REFUSED,
            Reason("unknown_signal", said, signals=others),
            receipt.task_id,
            receipt.role,
        )
    if hints:
        said = f"it raised {', '.join(raised(hints, work))}"
        draft.log(
            Kind.READY,
            Reason("signals", said, signals=raised(hints, work)),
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
    needs = draft.tally(role.id).usual if role.is_command else Usage()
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
