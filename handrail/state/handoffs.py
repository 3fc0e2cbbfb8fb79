"""Building the `Handoff` that an agent or a gate is given.

A reviewer's handoff is built field by field, so that a worker's notes can never leak into it.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from handrail.errors import first_few
from handrail.models import (
    GOAL,
    PASSED,
    Ask,
    Done,
    Handoff,
    Lease,
    Receipt,
    Remaining,
    Stage,
    Starved,
    Transfer,
    Work,
)
from handrail.models.handoff import Evidence
from handrail.models.returns import raised_signals
from handrail.models.spend import dollars
from handrail.state.roster import Roster
from handrail.state.view import StateView

_CHECK_OUTPUT_KEPT = 500


def handoff_for(view: StateView, roster: Roster, lease: Lease) -> Handoff:
    """Build the handoff for the turn that has this lease."""
    if lease.stage == Stage.REVIEW:
        return _for_reviewer(view, roster, lease.task_id, lease.role)
    transfer = view.progress(lease.task_id).transfer
    handoff = _for_worker(view, roster, lease.task_id, lease.role, transfer)
    if lease.stage != Stage.MESSAGE:
        return handoff
    sender = view.receipt(lease.inbox[-1].receipt).role
    expects = "Read your inbox, and answer by message if need be. The task is not yours."
    return handoff.model_copy(update={"sender": sender, "expects": expects, "writes": []})


def proposed_handoff(view: StateView, roster: Roster, receiver: str | None = None) -> Handoff:
    """Build the handoff that the latest receipt asks for, for a gate to judge."""
    receipt = view.receipt()
    transfer = view.now if isinstance(receipt.returned, Transfer) else None
    handoff = _for_worker(view, roster, receipt.task_id, receiver, transfer)
    return handoff.model_copy(update={"sender": receipt.role})


def interrupted_leases(view: StateView, lease: Lease) -> list[str]:
    """Return the ids of the turns that began this lease's work, until the budget ended them."""
    turns = _earlier_turns(view, lease)
    return [each.lease_id for each in takewhile(lambda t: isinstance(t.returned, Starved), turns)]


def continued_leases(view: StateView, lease: Lease) -> list[str]:
    """Return the ids of the turns that began this lease's work, apart from `interrupted_leases`.

    A graph's `interrupt` has paused them, or another worker took them until its share was spent.
    """
    earlier, own = _earlier_turns(view, lease, of_any_worker=True), interrupted_leases(view, lease)
    turns = takewhile(lambda t: t.interrupt or isinstance(t.returned, Starved), earlier)
    return [each.lease_id for each in turns if each.lease_id not in own]


def turn_id(run_id: str, view: StateView, lease: Lease) -> str:
    """Return `Turn.id`. It has the id of the lease that began this work, whichever continues it."""
    if lease.stage == Stage.GRAPH:
        return f"{run_id}/{lease.task_id}/1"
    earlier = _earlier_turns(view, lease, of_any_worker=True)
    starved = list(takewhile(lambda t: isinstance(t.returned, Starved), earlier))
    return f"{run_id}/{starved[-1].lease_id if starved else lease.id}"


def previous_attempt(view: StateView, lease: Lease) -> str | None:
    """Return the id of the turn whose work was sent back to this role, or whose question it was."""
    turns = (
        _earlier_turns(view, lease) if lease.stage == Stage.WORK and lease.task_id != GOAL else ()
    )
    last = next((each for each in turns if not isinstance(each.returned, Starved)), None)
    if last is None or not isinstance(last.returned, Done | Ask):
        return None
    # Its conversation has the objective and the constraints from before any amendment.
    events = reversed(view.state["arrivals"])
    since = takewhile(lambda event: event.get("seconds", 0) > last.began, events)
    return None if any("amendment" in event for event in since) else last.lease_id


def answered_interrupt(view: StateView, lease: Lease) -> tuple[str, str] | None:
    """If the previous turn ended at a graph's `interrupt`, return its id and the answer."""
    last = next(
        (t for t in _earlier_turns(view, lease) if not isinstance(t.returned, Starved)), None
    )
    for event in reversed(view.state["arrivals"]) if last and last.interrupt else ():
        if last and last.lease_id in event.get("answers", ()):
            return last.lease_id, event["answers"][last.lease_id]
    return None


def _earlier_turns(
    view: StateView, lease: Lease, *, of_any_worker: bool = False
) -> Iterator[Receipt]:
    """Yield the task's turns at this stage, latest first, back to one that another role took."""
    first = f"{lease.task_id}/1"
    restarted_at = view.progress(lease.task_id).restarted_at
    for index in range(view.now, restarted_at, -1) if lease.id != first else ():
        stored = view.state["arrivals"][index]
        if stored["kind"] != "receipt" or stored["task_id"] != lease.task_id:
            continue
        if (receipt := view.receipt(index)).stage == lease.stage:
            if receipt.role != lease.role and not (of_any_worker and lease.stage == Stage.WORK):
                return
            yield receipt
        if receipt.lease_id == first:
            return


def typed_output(view: StateView, roster: Roster, task_id: str) -> Any:
    index = view.progress(task_id).output
    return None if index is None else roster.typed(view.receipt(index).role, view.output(task_id))


def _for_reviewer(view: StateView, roster: Roster, task_id: str, reviewer: str) -> Handoff:
    evidence, output = _evidence(view, roster, task_id), typed_output(view, roster, task_id)
    is_of_files = view.must_edit(task_id) or (task_id == GOAL and not output)
    sender = view.progress(task_id).role
    return Handoff(
        **_terms(view, task_id, reviewer),
        **evidence,
        sender=sender or "orchestrator",
        receiver=reviewer,
        brief=view.task(task_id).brief,
        expects="A verdict on whether the work meets the brief, the constraints and the rubric.",
        # With no coordinator, the goal's work is the tasks' outputs themselves.
        inputs=_inputs(view, roster, task_id) if sender or task_id != GOAL else {},
        output=evidence["diff"] if view.head and is_of_files else output,
    )


def _for_worker(
    view: StateView, roster: Roster, task_id: str, receiver: str | None, transfer_at: int | None
) -> Handoff:
    task, progress = view.task(task_id), view.progress(task_id)
    sender = progress.escalated_by[-1] if progress.escalated_by else "orchestrator"
    brief, expects = task.brief, _expected(view, roster, task_id)
    if transfer_at is not None and isinstance(transfer := view.work(transfer_at), Transfer):
        sender = view.receipt(transfer_at).role
        brief, expects = transfer.brief or brief, transfer.expects or expects
    if progress.without:
        expects += (
            f" These tasks failed, so do without their outputs: {first_few(progress.without)}."
        )
    work = view.work(progress.work)
    inputs = _inputs(view, roster, task_id)
    failures = (
        [_describe_failure(view, name) for name in view.failures()] if task_id == GOAL else []
    )
    with_evidence = inputs if task_id == GOAL and roster.orchestration else {}
    return Handoff(
        **_terms(view, task_id, receiver),
        **_evidence(view, roster, task_id),
        sender=sender,
        receiver=receiver,
        brief=brief,
        expects=expects,
        inputs=inputs,
        evidence={name: _evidence_of_input(view, roster, name) for name in with_evidence},
        output=typed_output(view, roster, task_id),
        tried=progress.tried,
        decided=progress.decided,
        open_questions=work.open_questions if work else [],
        feedback=[*failures, *progress.objections, *(text for _, text in progress.notes)],
        answers=[
            answer
            for above in reversed(view.ancestry(task_id))
            for answer in view.progress(above.task.id).answers
        ],
    )


def _inputs(view: StateView, roster: Roster, task_id: str) -> dict[str, Any]:
    accepted = (name for name in view.needs(task_id) if view.status(name) in PASSED)
    return {name: typed_output(view, roster, name) for name in accepted}


def _expected(view: StateView, roster: Roster, task_id: str) -> str:
    if task_id == GOAL and not view.is_split(GOAL):
        return "A plan: the tasks that together reach the objective."
    if view.is_split(task_id) and not view.parts(task_id):
        return "The finished whole. It was split into no tasks, so there is nothing to wait for."
    if task_id == GOAL and view.failures():
        return "A new plan for what failed. Give a failed task's id to have it tried again."
    if task_id == GOAL and roster.orchestration:
        return (
            "Weigh the peers' evidence. Give the finished whole, or new tasks for what it lacks. "
            "This turn changes no file: `writes` is the most that those tasks may own."
        )
    if view.parts(task_id):
        return "The finished whole, combined from the outputs of its parts."
    is_of_files = view.head and view.must_edit(task_id)
    return "Edits to the files in `writes`." if is_of_files else "The work that the brief asks for."


def _describe_failure(view: StateView, task_id: str) -> str:
    progress = view.progress(task_id)
    blocked = ", ".join(view.blocked_by(task_id))
    text = f"task {task_id!r} failed ({progress.reason}){blocked and ', blocking '}{blocked}"
    return ": ".join([text, *progress.objections[:1]])


def _terms(view: StateView, task_id: str, role: str | None) -> dict[str, Any]:
    """Give the fields that no agent can influence."""
    task = view.task(task_id)
    return {
        "task_id": task_id,
        "task_brief": task.brief,
        "objective": view.goal.objective,
        "constraints": view.goal.constraints,
        "check": task.check if isinstance(task.check, str) else None,  # agents may run it
        "rubric": task.rubric,
        "writes": view.plannable(task_id),
        "attempt": view.progress(task_id).attempt,
        "budget": remaining(view, task_id, role),
    }


def _evidence(view: StateView, roster: Roster, task_id: str) -> dict[str, Any]:
    """Give what handrail itself saw of the task's latest work."""
    index = view.progress(task_id).work
    if index is None:
        return {}
    receipt = view.receipt(index)
    sender, work = roster.roles.get(receipt.role), receipt.returned
    return {
        "signals": raised_signals(sender.hints, work) if sender and isinstance(work, Work) else [],
        "diff": receipt.change.diff if receipt.change else None,
        "files_touched": receipt.change.files if receipt.change else [],
        "check_output": receipt.check.output if receipt.check else None,
    }


def _evidence_of_input(view: StateView, roster: Roster, task_id: str) -> Evidence:
    seen, check = _evidence(view, roster, task_id), view.task(task_id).check
    return Evidence(
        role=view.progress(task_id).role,
        signals=seen["signals"],
        check=None if check is None else str(check),
        check_output=seen["check_output"] and seen["check_output"][-_CHECK_OUTPUT_KEPT:],
        files_touched=seen["files_touched"],
    )


def remaining(view: StateView, task_id: str, role: str | None) -> Remaining:
    limits, spend, role_usage = view.limits, view.spend, view.role_usage(role := role or "")
    steps = view.max_steps - spend.steps
    if role in limits.max_role_steps:
        steps = min(steps, limits.max_role_steps[role] - role_usage.steps)
    usd = [
        max(dollars(cap - spent), 0)
        for cap, spent in [
            (limits.max_usd, spend.usd),
            (limits.max_task_usd, view.progress(task_id).spent.usd),
            (limits.max_role_usd.get(role), role_usage.spent.usd),
        ]
        if cap is not None
    ]
    return Remaining(
        tokens=limits.max_tokens and max(limits.max_tokens - spend.tokens, 0),
        usd=min(usd, default=None),
        steps=max(steps, 0),
        seconds=max(limits.max_seconds - spend.seconds, 0),
    )
