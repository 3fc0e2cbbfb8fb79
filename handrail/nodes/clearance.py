"""A handoff that is ready clears only if the budget covers its receiver's turn.

Otherwise it is held: the work stands, and goes on from there once a cap is raised.
"""

from handrail.nodes.draft import Draft
from handrail.nodes.limits import is_metered_review, turn_cap
from handrail.state import Kind, Lease, Roster, Stage, Starved, Usage, Work
from handrail.state.signals import not_its_own, raised


def note_signals(draft: Draft, roster: Roster, work: Work) -> None:
    receipt = draft.receipt()
    hints = roster.roles[receipt.role].hints if receipt.role else []
    if others := not_its_own(hints, work):
        said = f"it may not raise {', '.join(others)}"
        draft.log(Kind.REFUSED, said, receipt.task_id, receipt.role)
    if hints:
        said = f"it raised {', '.join(raised(hints, work))}"
        draft.log(Kind.READY, said, receipt.task_id, receipt.role)


def clear(draft: Draft, roster: Roster, receivers: list[str]) -> None:
    """The first of the receivers has the next turn."""
    receipt, role = draft.receipt(), roster.roles[receivers[0]]
    task_id, to = receipt.task_id, _to(receivers, role.lane == "reviewer")
    # A command cannot reserve, so it goes by what its turns have cost. All others ask the budget.
    needs = draft.tally(role.id).usual if role.is_command else Usage()
    may_ask = is_metered_review(draft.progress(task_id), roster)
    reached = turn_cap(draft, task_id, role.id, None if may_ask else needs)
    if reached is None:
        draft.log(Kind.HANDED_OFF, to, task_id, receipt.role)
        return
    draft.patch(task_id, held_for=role.id)
    draft.log(Kind.HELD, f"{to}, by {reached}", task_id, receipt.role)
    if reached.reason == "max_role_usd":
        draft.set_tally(role.id, needs=needs.usd)
    elif needs != Usage() and reached.reason in ("max_tokens", "max_usd", "max_task_usd"):
        draft.patch(task_id, starved=Starved(cap=reached.reason, needs=needs))


def release(draft: Draft, lease: Lease) -> None:
    """Call as a lease is granted."""
    progress = draft.progress(lease.task_id)
    if progress.held_for and progress.work is not None and lease.stage != Stage.MESSAGE:
        if progress.held_for == lease.role:
            to = _to(progress.reviewers or [lease.role], lease.stage == Stage.REVIEW)
            draft.log(Kind.HANDED_OFF, to, lease.task_id, draft.receipt(progress.work).role)
        draft.patch(lease.task_id, held_for=None)


def _to(receivers: list[str], is_review: bool) -> str:
    return f"to {', '.join(receivers)}{' for review' * is_review}"
