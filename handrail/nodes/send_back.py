"""How a gate refuses work: `refuse`, and the `send_back` node that it leads to."""

from functools import partial
from typing import assert_never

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
    TaskReason,
    Update,
)
from handrail.nodes.collect import Node
from handrail.reducers import union
from handrail.rules.gates import Fault
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.rules.repeats import can_compare_work, fingerprint
from handrail.rules.routes import GATES, lane_of, require_run
from handrail.state import Draft, TeamState


class Refusal(Record):
    """What a gate sends to `send_back`: the entry for the ledger, and the changes to the task."""

    task_id: str
    lease_id: str
    entry: Entry
    progress: Json
    seen: dict[str, int]


def refuse(state: TeamState, *feedback: Reason | str, fault: Fault = Fault.WORK) -> Send:
    """Give the value that a gate returns to refuse the latest work.

    An edge cannot write to the state, so the refusal travels to the `send_back` node in a `Send`.

    Args:
        state: The state that the gate was given.
        *feedback: What is wrong. It goes into the ledger, and to the worker's next turn.
        fault: What the refusal costs the task. By default, one attempt.

    Example:
        >>> from handrail.graph import refuse
        >>> from handrail.state import StateView
        >>> def length_gate(state):
        ...     words = StateView(state).receipt().returned.output.split()
        ...     return refuse(state, "At most five words.") if len(words) > 5 else "orchestrator"
    """
    require_run(state)
    draft = Draft(state)
    event, texts = draft.event, list(map(str, feedback))
    assert isinstance(event, Receipt | Landing | Audit), "only finished work can be refused"
    task_id = event.culprit if isinstance(event, Audit) else event.task_id
    assert task_id is not None, "an audit with no culprit has nothing to send back"
    _charge(draft, task_id, texts, fault)
    seen = {}
    if fault in (Fault.WORK, Fault.REJECTED) and can_compare_work(draft, task_id):
        seen[mark := fingerprint(draft, task_id, fault)] = draft.now
        if mark in state["seen"]:
            draft.patch(
                task_id, reason=TaskReason.REPEAT, failure="the same work was refused twice"
            )
    first = Reason.of(next(iter(feedback), ""))
    entry = Entry.of(
        state["step"],
        Kind.REFUSED,
        Reason(first.code, "\n".join(texts), **first.data),
        task_id=task_id,
        role=event.role or None if isinstance(event, Receipt) else draft.progress(task_id).role,
        gate=GATES.get(lane_of(event)),
    )
    progress = draft.update().get("frontier", {}).get(task_id, {})
    refusal = Refusal(
        task_id=task_id, lease_id=event.lease_id, entry=entry, progress=progress, seen=seen
    )
    return Send("send_back", refusal.to_json())


def _charge(draft: Draft, task_id: str, feedback: list[str], fault: Fault) -> None:
    """Make the task pay what this fault costs."""
    progress, failure = draft.progress(task_id), "\n".join(feedback)
    rework = partial(
        transition, draft, task_id, TaskEvent.SEND_BACK, reviewers=[], failed_reviews=0
    )
    match fault:
        case Fault.WORK | Fault.REJECTED:
            rework(attempt=progress.attempt + 1, feedback=feedback, failure=None)
        case Fault.TURN:
            rework(attempt=progress.attempt + 1, failure=failure)
        case Fault.CONFLICT:
            rework(failure=failure)
            if isinstance(landing := draft.event, Landing) and landing.conflicts:
                claims, since = union(progress.claims, landing.conflicts), progress.claimed_at
                draft.patch(task_id, claims=claims, claimed_at=since or draft.now)
        case Fault.REVIEW:
            draft.patch(task_id, failed_reviews=progress.failed_reviews + 1, failure=failure)
        case Fault.BUDGET:
            draft.patch(task_id, starved=draft.receipt().returned)
        case Fault.REPEAT:
            draft.patch(task_id, reason=TaskReason.REPEAT, failure=failure)
        case Fault.FINAL:
            draft.patch(task_id, reason=TaskReason.GAVE_UP, failure=failure)
        case _:
            assert_never(fault)


def send_back() -> Node:
    """Make the node that records a refusal. Its input is what `refuse` sent, not the state.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("send_back", send_back())
    """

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
