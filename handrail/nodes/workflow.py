"""The `orchestrator` node of a workflow. It does little, as the user's graph decides what runs.

The graph has one lease until it ends or waits for a person. A stop leaves that lease open.
"""

from handrail.models import (
    Answered,
    Done,
    Kind,
    Lease,
    Opened,
    Reason,
    Receipt,
    Stage,
    TaskStatus,
    Update,
)
from handrail.models.graphs import GRAPH
from handrail.nodes.collect import Node
from handrail.nodes.orchestrator import log_opening
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft, TeamState

DEFAULT_STEPS = 1_000


def workflow_orchestrator() -> Node:
    """Make the node that grants the graph its lease whenever the graph can go on."""

    def decide(state: TeamState) -> Update:
        draft = Draft(state)
        match event := draft.event:
            case Opened():
                log_opening(draft, event)
                draft.writes["default_steps"] = DEFAULT_STEPS
                _take_answers(draft, event.answers)
                if not state["leases"] and (event.answers or not state["questions"]):
                    _grant(draft)
            case Answered():
                _take_answers(draft, event.answers)
            case Receipt(returned=Done()):
                draft.end_lease(event.lease_id)
                draft.merge("questions", dict.fromkeys(state["questions"]))
                transition(draft, GRAPH, TaskEvent.ACCEPT)
            case Receipt():
                draft.end_lease(event.lease_id)
                since = draft.lease(event.lease_id).since
                if any(each.get("answers") for each in state["arrivals"][since:]):
                    _grant(draft)  # its job may have begun before that answer
        return draft.update()

    return decide


def _grant(draft: Draft) -> None:
    if draft.status(GRAPH) == TaskStatus.ACCEPTED:  # a fork of a run that is done
        transition(draft, GRAPH, TaskEvent.RESTART)
    number = draft.progress(GRAPH).leases + 1
    draft.patch(GRAPH, leases=number, role=GRAPH)
    name, since = f"{GRAPH}/{number}", draft.now + 1
    lease = Lease(id=name, stage=Stage.GRAPH, task_id=GRAPH, role=GRAPH, since=since)
    draft.merge("leases", {lease.id: lease.to_json()})


def _take_answers(draft: Draft, answers: dict[str, str]) -> None:
    for question_id, text in answers.items():
        draft.merge("questions", {question_id: None})
        draft.log(Kind.ANSWERED, Reason("answer", f"[{question_id}] {text}"))
