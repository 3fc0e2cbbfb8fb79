"""What each reader of a task is told. A reviewer's handoff is built up, never filtered down."""

from typing import Any

from handrail.state.frontier import Lease, Stage
from handrail.state.handoff import Handoff, Remaining
from handrail.state.returns import Transfer
from handrail.state.spend import dollars
from handrail.state.view import StateView


def handoff_for(view: StateView, lease: Lease) -> Handoff:
    """What the holder of a lease is given."""
    if lease.stage == Stage.REVIEW:
        return for_reviewer(view, lease.task_id, lease.role)
    return _for_worker(view, lease.task_id, lease.role, view.progress(lease.task_id).transfer)


def proposed_handoff(view: StateView, receiver: str | None = None) -> Handoff:
    """The handoff that the latest receipt asks for, as a gate sees it."""
    receipt = view.receipt()
    transfer = view.now if isinstance(receipt.returned, Transfer) else None
    handoff = _for_worker(view, receipt.task_id, receiver, transfer)
    return handoff.model_copy(update={"sender": receipt.role})


def for_reviewer(view: StateView, task_id: str, reviewer: str) -> Handoff:
    evidence = _evidence(view, task_id)
    is_of_files = view.head is not None and bool(view.task(task_id).writes)
    return Handoff(
        **_contract(view, task_id),
        **evidence,
        sender=view.progress(task_id).role or "",
        receiver=reviewer,
        brief=view.task(task_id).brief,
        expects="A verdict on whether the work meets the brief, the constraints and the rubric.",
        output=evidence["diff"] if is_of_files else view.output(task_id),
    )


def _for_worker(
    view: StateView, task_id: str, receiver: str | None, transfer_at: int | None
) -> Handoff:
    task, progress = view.task(task_id), view.progress(task_id)
    sender, brief = "orchestrator", task.brief
    is_of_files = view.head is not None and bool(task.writes)
    expects = (
        "Edits to the files in `writes`." if is_of_files else "The work that the brief asks for."
    )
    if transfer_at is not None and isinstance(transfer := view.work(transfer_at), Transfer):
        sender = view.receipt(transfer_at).role
        brief, expects = transfer.brief or brief, transfer.expects or expects
    work = view.work(progress.work)
    return Handoff(
        **_contract(view, task_id),
        **_evidence(view, task_id),
        sender=sender,
        receiver=receiver,
        brief=brief,
        expects=expects,
        inputs={needed: view.output(needed) for needed in task.after},
        output=view.output(task_id),
        tried=progress.tried,
        decided=progress.decided,
        open_questions=work.open_questions if work else [],
        feedback=progress.objections,
    )


def _contract(view: StateView, task_id: str) -> dict[str, Any]:
    """The fields that come from the user and the runtime alone."""
    task = view.task(task_id)
    return {
        "task_id": task_id,
        "task_brief": task.brief,
        "objective": view.goal.objective,
        "constraints": view.goal.constraints,
        "check": task.check,
        "rubric": task.rubric,
        "writes": task.writes,
        "attempt": view.progress(task_id).attempt,
        "budget": remaining(view, task_id),
    }


def _evidence(view: StateView, task_id: str) -> dict[str, Any]:
    """What the runtime itself saw of the latest work."""
    index = view.progress(task_id).work
    if index is None:
        return {}
    receipt = view.receipt(index)
    return {
        "diff": receipt.change.diff if receipt.change else None,
        "files_touched": receipt.change.files if receipt.change else [],
        "check_output": receipt.check.output if receipt.check else None,
    }


def remaining(view: StateView, task_id: str) -> Remaining:
    limits, spend = view.limits, view.spend
    usd = [
        max(dollars(cap - spent), 0)
        for cap, spent in [
            (limits.max_usd, spend.usd),
            (limits.max_task_usd, view.progress(task_id).spent.usd),
        ]
        if cap is not None
    ]
    return Remaining(
        tokens=limits.max_tokens and max(limits.max_tokens - spend.tokens, 0),
        usd=min(usd, default=None),
        steps=max(view.max_steps - spend.steps, 0),
        seconds=max(limits.max_seconds - spend.seconds, 0),
    )
