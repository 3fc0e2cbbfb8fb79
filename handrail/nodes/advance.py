"""What follows from work that a gate has admitted: its task moves on to its next stage."""

from handrail.nodes.clearance import clear, hold, note_signals
from handrail.nodes.people import ask_for_approval
from handrail.nodes.repeats import move
from handrail.state import (
    GOAL,
    Kind,
    Landing,
    Reason,
    Receipt,
    Roster,
    Stage,
    TaskReason,
    TaskStatus,
    Transfer,
    Work,
)
from handrail.state.draft import Draft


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
