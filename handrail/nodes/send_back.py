"""The node behind every gate that refuses."""

from langgraph.types import Send

from handrail.models import (
    Audit,
    Entry,
    Json,
    Kind,
    Landing,
    Reason,
    Receipt,
    Record,
    Stage,
    TaskReason,
    Update,
)
from handrail.nodes.collect import Node
from handrail.rules.gates import Fault
from handrail.rules.repeats import can_compare_work, fingerprint
from handrail.rules.routes import GATES, lane_of, require_run
from handrail.state import StateView, TeamState
from handrail.state.view import SharedView


class Refusal(Record):
    """What a gate sends to `send_back`: the entry for the ledger, and what follows from it."""

    task_id: str
    lease_id: str
    entry: Entry
    progress: Json
    seen: dict[str, int]


def refuse(state: TeamState, *reasons: Reason | str, fault: Fault = Fault.WORK) -> Send:
    """For a gate to return. An edge cannot write to the state, so the reason travels with it."""
    require_run(state)
    view = SharedView(state)
    event = view.event
    assert isinstance(event, Receipt | Landing | Audit), "only finished work can be refused"
    task_id = event.culprit if isinstance(event, Audit) else event.task_id
    assert task_id is not None, "an audit with no culprit has nothing to send back"
    progress = view.progress(task_id)
    feedback = list(map(str, reasons))
    changes = _consequences(view, task_id, feedback, fault)
    seen = {}
    if fault in (Fault.WORK, Fault.REJECTED) and can_compare_work(view, task_id):
        seen[mark := fingerprint(view, task_id, fault)] = view.now
        if mark in state["seen"]:
            changes |= {"reason": TaskReason.REPEAT, "failure": "the same work was refused twice"}
    first = Reason.of(next(iter(reasons), ""))
    entry = Entry.of(
        state["step"],
        Kind.REFUSED,
        Reason(first.code, "\n".join(feedback), **first.data),
        task_id=task_id,
        role=event.role or None if isinstance(event, Receipt) else progress.role,
        gate=GATES.get(lane_of(state["arrivals"][-1])),
    )
    refusal = Refusal(
        task_id=task_id,
        lease_id=event.lease_id,
        entry=entry,
        progress=changes,
        seen=seen,
    )
    return Send("send_back", refusal.to_json())


def _consequences(view: StateView, task_id: str, feedback: list[str], fault: Fault) -> Json:
    progress = view.progress(task_id)
    failure = "\n".join(feedback)
    rework: Json = {"stage": Stage.WORK, "reviewers": [], "failed_reviews": 0}
    match fault:
        case Fault.WORK | Fault.REJECTED:
            return rework | {"attempt": progress.attempt + 1, "feedback": feedback, "failure": None}
        case Fault.TURN:
            return rework | {"attempt": progress.attempt + 1, "failure": failure}
        case Fault.REVIEW:
            return {"failed_reviews": progress.failed_reviews + 1, "failure": failure}
        case Fault.CONFLICT:
            return rework | {"failure": failure}
        case Fault.BUDGET:
            return {"starved": view.receipt().returned}
        case Fault.REPEAT:
            return {"reason": TaskReason.REPEAT, "failure": failure}
        case Fault.FINAL:
            return {"reason": TaskReason.GAVE_UP, "failure": failure}


def send_back() -> Node:
    """Its input is not the state, but the `Refusal` that a gate sent."""

    def record_refusal(state: object) -> Update:
        refusal = Refusal.model_validate(state)
        update = {
            "leases": {refusal.lease_id: None},
            "frontier": {refusal.task_id: refusal.progress},
            "ledger": [refusal.entry.to_json()],
            "seen": refusal.seen,
        }
        return {key: write for key, write in update.items() if write}

    return record_refusal
