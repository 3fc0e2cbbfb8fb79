"""The one decider: it moves admitted work on, places what came back, and grants the leases."""

from handrail.errors import plural
from handrail.models import (
    GOAL,
    Answered,
    Audit,
    Billed,
    Checking,
    Halt,
    Kind,
    Lease,
    Opened,
    Reason,
    Receipt,
    Split,
    TaskStatus,
    Update,
)
from handrail.nodes.advance import advance
from handrail.nodes.collect import Node
from handrail.nodes.people import take_answers, take_retries
from handrail.nodes.queue import queue_goal_task, requeue, requeue_all
from handrail.nodes.scheduler import Scheduler, open_contract
from handrail.rules.caps import budget_cap, default_steps
from handrail.state import Draft, Roster, TeamState


def orchestrator(roster: Roster) -> Node:
    """Work that reaches it with its lease still held is admitted: `send_back` ends a lease."""

    def decide(state: TeamState) -> Update:
        if state["phase"] == "over":  # a person has answered
            return {"phase": "opening"}
        draft = Draft(state)
        match event := draft.event:
            case Billed() | Halt():
                return {}
            case Opened():
                _open(draft, roster, event)
                _take_stock(draft, roster)
            case Checking():
                _set_checking(draft, lease := draft.leases[event.lease_id], is_checking=True)
                said = "its check is slow, so its lane is free for other work"
                draft.log(Kind.CHECKING, Reason("slow_check", said), lease.task_id, lease.role)
            case Answered():
                for task_id in take_answers(draft, event.answers):
                    requeue(draft, roster, task_id)
            case Audit() | Receipt(returned=Split()):
                _take_stock(draft, roster)
            case _:
                if event.lease_id in state["leases"]:
                    advance(draft, roster, event)
                requeue(draft, roster, event.task_id)
        queue_goal_task(draft, roster)
        Scheduler(draft, roster).assign()
        return draft.update()

    return decide


def _set_checking(draft: Draft, lease: Lease, *, is_checking: bool) -> None:
    changed = lease.model_copy(update={"is_checking": is_checking, "takes_lane": not is_checking})
    draft.merge("leases", {lease.id: changed.to_json()})


def _take_stock(draft: Draft, roster: Roster) -> None:
    draft.writes["default_steps"] = default_steps(draft, roster)
    draft.max_steps = draft.limits.max_steps or draft.writes["default_steps"]
    requeue_all(draft, roster)


def _open(draft: Draft, roster: Roster, opened: Opened) -> None:
    if draft.now == 0:
        where = f", on {opened.branch} from {opened.head}" if opened.branch else ""
        tasks = plural(len(draft.task_ids), "task")
        draft.log(
            Kind.OPENED,
            Reason(
                "started",
                f"goal {draft.goal.id}, {tasks}{where}",
                goal=draft.goal.id,
                tasks=len(draft.task_ids),
            ),
        )
    elif opened.limits or draft.leases:
        changes = [f"{name} is now {value}" for name, value in opened.limits.items()]
        taken_up = [f"taking up {lease_id}" for lease_id in draft.leases]
        draft.log(
            Kind.OPENED,
            Reason(
                "resumed", "resumed: " + ", ".join(changes + taken_up), leases=list(draft.leases)
            ),
        )
    for lease in draft.leases.values():
        if lease.is_checking:  # with a journal that did not last, its agent will run again
            _set_checking(draft, lease, is_checking=False)
    open_contract(draft, roster)
    take_answers(draft, opened.answers)
    take_retries(draft, opened.retries)
    if (
        GOAL in draft.state["tasks"]
        and not roster.coordinator
        and draft.status(GOAL) == TaskStatus.FAILED
    ):
        draft.patch(GOAL, attempt=1, reason=None)  # the goal's check may pass by now
    for notice in opened.notices:
        draft.log(Kind.NOTICE, Reason("notice", notice))
    for *_, task_id in draft.state["queue"]:
        starved = draft.progress(task_id).starved
        is_by_the_run = starved and starved.cap in ("max_tokens", "max_usd")
        if starved and is_by_the_run and not budget_cap(draft, starved.needs):
            draft.patch(task_id, starved=None)
