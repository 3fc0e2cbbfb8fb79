"""The first state of a fork: what was done stays, what was under way is given back."""

from handrail.errors import InputError
from handrail.nodes.intake import plan
from handrail.nodes.people import withdraw_question
from handrail.reducers import deep_merge, merge_by_key
from handrail.state import (
    GOAL,
    Goal,
    Json,
    Kind,
    Lease,
    Planned,
    Progress,
    Reason,
    Roster,
    Stage,
    StateView,
    TaskStatus,
    Usage,
)
from handrail.state.draft import Draft
from handrail.state.frontier import CLOSED

_THE_OLD_RUNS = ("charges", "seconds", "began", "glimpse", "needed")
_TERMS = {"brief", "after", "writes", "check", "rubric", "reviewers", "approval", "role"}


def restart(view: StateView, roster: Roster, goal: Goal, old_id: str) -> Json:
    """The queue is left empty, since opening a run places every task afresh."""
    state, draft = view.state, Draft(view.state)
    for lease in view.leases.values():
        _give_back(draft, lease)
    tasks = _replanned(draft, roster, goal)
    for task_id, planned in tasks.items():
        if task_id in state["tasks"]:
            _recast(draft, roster, planned, has_more_work=bool(tasks.keys() - state["tasks"]))
    said = f"forked from {old_id} after step {state['step']}; the charges above are that run's"
    draft.log(Kind.OPENED, Reason("forked", said))
    writes = draft.update()
    frontier = deep_merge(state["frontier"], writes.get("frontier", {}))
    return {
        **{
            key: state.get(key)
            for key in ("seen", "shared", "step", "head", "audit", "contract_phase")
            if key in state
        },
        "mail": merge_by_key(state["mail"], writes.get("mail", {})),
        "questions": merge_by_key(state["questions"], writes.get("questions", {})),
        "surface": goal.model_copy(update={"tasks": []}).to_json(),
        "limits": roster.limits.model_dump(),
        "tasks": {task_id: planned.to_json() for task_id, planned in tasks.items()},
        "frontier": {task_id: frontier.get(task_id, {}) for task_id in tasks},
        "queue": [],
        "leases": {},
        "tallies": {},
        "arrivals": [
            {name: value for name, value in arrival.items() if name not in _THE_OLD_RUNS}
            for arrival in state["arrivals"]
        ],
        "ledger": [*state["ledger"], *writes["ledger"]],
    }


def _give_back(draft: Draft, lease: Lease) -> None:
    if lease.stage == Stage.AUDIT:
        return
    task_id, progress = lease.task_id, draft.progress(lease.task_id)
    draft.set_mail(task_id, [*lease.inbox, *draft.mail(task_id)])
    draft.patch(task_id, leases=progress.leases - 1)
    if lease.stage == Stage.MESSAGE:
        draft.patch(task_id, handoffs=progress.handoffs - 1)
    if progress.leases == 1:
        draft.patch(task_id, role=None, owns=False)


def _replanned(draft: Draft, roster: Roster, goal: Goal) -> dict[str, Planned]:
    """The goal's tasks as they are given now, and then those that agents have planned."""
    old = {task_id: draft.planned(task_id) for task_id in draft.state["tasks"]}
    added = {task_id: planned for task_id, planned in old.items() if not planned.is_listed}
    listed = {planned.task.id: planned for planned in plan(goal, roster)}
    if taken := listed.keys() & added.keys():
        raise InputError(f"an agent has planned a task {min(taken)!r}; give yours another id")
    for task_id in old.keys() - added.keys():
        if task_id in listed:
            later = [name for name in old[task_id].dependants if name in added]
            kept = {"dependants": listed[task_id].dependants + later, "parts": old[task_id].parts}
            listed[task_id] = listed[task_id].model_copy(update=kept)
        elif draft.progress(task_id).leases:
            raise InputError(f"task {task_id!r} has had a turn; to drop it, fork before that")
    return listed | added


def _recast(draft: Draft, roster: Roster, planned: Planned, *, has_more_work: bool) -> None:
    """Work that was done on other terms, or waits for a reviewer who has gone, is done again."""
    task_id, old = planned.task.id, draft.task(planned.task.id)
    progress = draft.progress(task_id)
    terms = _TERMS - {"role", "brief"} if task_id == GOAL else _TERMS
    changed = sorted(name for name in terms if getattr(planned.task, name) != getattr(old, name))
    draft.patch(task_id, spent=Usage(), starved=None)
    if progress.role not in roster.roles:
        draft.patch(task_id, role=None)
    if task_id == GOAL and (changed or has_more_work):
        _start_afresh(draft, task_id, "replans", "answers")  # the whole is checked once more
    elif changed and (progress.status in CLOSED or planned.parts):
        raise InputError(
            f"task {task_id!r} is {progress.status if progress.status in CLOSED else 'split'} "
            f"by then, so its {changed[0]} cannot change; fork before its turns"
        )
    elif changed:
        _start_afresh(draft, task_id)
    elif progress.status not in CLOSED and not roster.roles.keys() >= {*progress.reviewers}:
        draft.patch(task_id, stage=Stage.WORK, reviewers=[], retries=progress.retries + 1)


def _start_afresh(draft: Draft, task_id: str, *kept: str) -> None:
    withdraw_question(draft, task_id)
    draft.set_mail(task_id, [])
    old = draft.progress(task_id)
    if old.status == TaskStatus.BLOCKED and task_id != GOAL:
        kept += ("status", "reason")
    fresh = Progress(leases=old.leases, retries=old.retries + 1)
    draft.patch(task_id, **{name: value for name, value in fresh if name not in kept})
