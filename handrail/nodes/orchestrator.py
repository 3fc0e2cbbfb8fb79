"""The `orchestrator` node: it moves admitted work on, queues what is ready, and grants leases."""

from typing import assert_never

from handrail.errors import plural
from handrail.models import (
    GOAL,
    Answered,
    Audit,
    Billed,
    Checking,
    Entry,
    GraphProgress,
    Halt,
    Kind,
    Landing,
    Lease,
    Opened,
    Phase,
    Reason,
    Receipt,
    Split,
    TaskStatus,
    Update,
)
from handrail.models.events import FromPeople
from handrail.nodes.advance import advance
from handrail.nodes.collect import Node, log_shared
from handrail.nodes.people import take_answers, take_retries
from handrail.nodes.queue import queue_goal_task, requeue, requeue_all
from handrail.nodes.scheduler import Scheduler, WritesIndex, enter_phase
from handrail.nodes.steering import take_amendment, take_notes
from handrail.nodes.sync import begin_sync
from handrail.rules.caps import budget_cap, default_steps
from handrail.state import Draft, Roster, TeamState


def orchestrator(roster: Roster) -> Node:
    """Make the node that decides what runs next. Follow it with the `caps` edge.

    Args:
        roster: The team's roles and limits.

    Example:
        >>> def add_to(graph, roster):
        ...     graph.add_node("orchestrator", orchestrator(roster))
    """
    writes_index = WritesIndex()

    def decide(state: TeamState) -> Update:
        if state["phase"] == "over":  # `human` has got an answer after `finish`, so reopen the run
            return {"phase": "opening"}
        draft = Draft(state)
        match event := draft.event:
            case Billed() | Halt() | GraphProgress():
                return {}
            case Opened():
                _open(draft, roster, event)
                _reset_steps_and_requeue(draft, roster)
            case Checking():
                _set_checking(draft, lease := draft.lease(event.lease_id), is_checking=True)
                reason = Reason(
                    "slow_check", "its check is slow, so its lane is free for other work"
                )
                draft.log(Kind.CHECKING, reason, lease.task_id, lease.role)
            case Answered():
                answered = take_answers(draft, event.answers)
                _steer(draft, roster, event)
                if event.amendment:
                    _reset_steps_and_requeue(draft, roster)
                for task_id in () if event.amendment else answered:
                    requeue(draft, roster, task_id)
            case Audit() | Receipt(returned=Split()):  # these can undo landings or add tasks
                _reset_steps_and_requeue(draft, roster)
            case Receipt() | Landing():
                # `send_back` ends the lease, so if it is still open, the gate admitted the work.
                if event.lease_id in state["leases"]:
                    advance(draft, roster, event)
                requeue(draft, roster, event.task_id)
            case _:
                assert_never(event)
        queue_goal_task(draft, roster)
        Scheduler(draft, roster, writes_index).assign()
        return draft.update()

    return decide


def _set_checking(draft: Draft, lease: Lease, *, is_checking: bool) -> None:
    changed = lease.model_copy(update={"is_checking": is_checking, "takes_lane": not is_checking})
    draft.merge("leases", {lease.id: changed.to_json()})


def _steer(draft: Draft, roster: Roster, event: FromPeople) -> None:
    if event.amendment:
        take_amendment(draft, roster, event.amendment)
    take_notes(draft, event.notes)


def _reset_steps_and_requeue(draft: Draft, roster: Roster) -> None:
    events = draft.state["arrivals"]
    retries = sum(len(event.get("retries", ())) for event in events)
    # An amendment may restart any task.
    retries += len(draft.state["tasks"]) * sum("amendment" in event for event in events[1:])
    steps = default_steps(draft.limits, roster, len(draft.state["tasks"]) + retries)
    draft.writes["default_steps"] = steps
    draft.max_steps = draft.limits.max_steps or steps
    requeue_all(draft, roster)


def log_opening(draft: Draft, opened: Opened) -> None:
    if len(draft.state["arrivals"]) == 1 and opened.graph:
        text = f"{draft.goal.id}, a graph of {plural(len(opened.graph.nodes), 'node')}"
        draft.log(Kind.OPENED, Reason("started", text))
    elif len(draft.state["arrivals"]) == 1:
        goal_id, tasks = draft.goal.id, len(draft.task_ids)
        where = f", on {opened.branch} from {opened.head}" if opened.branch else ""
        text = f"goal {goal_id}, {plural(tasks, 'task')}{where}"
        draft.log(Kind.OPENED, Reason("started", text, goal=goal_id, tasks=tasks))
    elif opened.limits or draft.leases:
        changes = [f"{name} is now {value}" for name, value in opened.limits.items()]
        changes += [] if opened.graph else [f"taking up {lease_id}" for lease_id in draft.leases]
        text = f"resumed: {', '.join(changes)}".removesuffix(": ")
        draft.log(Kind.OPENED, Reason("resumed", text, leases=list(draft.leases)))


def _open(draft: Draft, roster: Roster, opened: Opened) -> None:
    """Start or resume the run, and apply what the user has changed since it stopped."""
    log_opening(draft, opened)
    if opened.shared:
        log_shared(draft, opened.shared)
    for lease in draft.leases.values():
        if lease.is_checking:  # its agent may have to run again, so it takes a lane again
            _set_checking(draft, lease, is_checking=False)
    if roster.orchestration:
        _log_contract(draft, roster)
    take_answers(draft, opened.answers)
    take_retries(draft, opened.retries)
    has_goal_task = GOAL in draft.state["tasks"]
    if has_goal_task and not roster.coordinator and draft.status(GOAL) == TaskStatus.FAILED:
        draft.patch(GOAL, attempt=1, reason=None)  # the goal's check may pass by now
    for notice in opened.notices:
        draft.log(Kind.NOTICE, Reason("notice", notice))
    _steer(draft, roster, opened)
    if opened.sync:
        begin_sync(draft, opened.sync, opened.retries)
    for task_id in draft.queued():  # a raised budget frees the tasks that it had stopped
        starved = draft.progress(task_id).starved
        hit_run_budget = starved and starved.cap in ("max_tokens", "max_usd")
        if starved and hit_run_budget and not budget_cap(draft, starved.needs):
            draft.patch(task_id, starved=None)


def _log_contract(draft: Draft, roster: Roster) -> None:
    """Log the team's `Contract` if it has changed. Fields that an old entry lacks do not count."""
    contract = roster.contract(draft.limits)
    reason = Reason("contract", str(contract), **contract.model_dump(mode="json"))
    logged = (entry for entry in reversed(draft.state["ledger"]) if entry["kind"] == Kind.CONTRACT)
    last = next(map(Entry.model_validate, logged), None)
    if last is None or not last.data.items() <= reason.data.items():
        draft.log(Kind.CONTRACT, reason)
    enter_phase(draft, draft.contract_phase or Phase.ORCHESTRATION)
