"""A new run from the state of another. The other's record, budget and branch do not change."""

from collections.abc import Callable, Sequence

from handrail.engine.driver import RunDriver
from handrail.engine.resume import require_no_secret, require_same_roles
from handrail.errors import InputError
from handrail.graph.replay import seed_thread
from handrail.models import (
    CLOSED,
    GOAL,
    Goal,
    Json,
    Kind,
    Limits,
    Planned,
    Reason,
    Role,
    TaskStatus,
)
from handrail.models.events import ForkOrigin
from handrail.models.spend import NO_USAGE
from handrail.nodes.intake import plan
from handrail.nodes.steering import replanned, restart_task
from handrail.reducers import deep_merge, merge_by_key
from handrail.rules.amendments import changed_terms, require_unplanned
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft, Roster, StateView
from handrail.state.graph_log import calls_up_to
from handrail.state.roster import role_limits
from handrail.state.schema import own_values
from handrail.store.store import checked_run_id, new_run_id, saved_state
from handrail.workspace.git import WorkspaceError
from handrail.workspace.repository import Repository

Edit = Callable[[Draft, Roster], dict[int, Json]]
"""Writes the user's edits to the draft, and returns each `Receipt.edited` by its event's index."""


def fork(
    old: RunDriver,
    view: StateView,
    roles: Sequence[Role] | None,
    limits: Limits | None,
    goal: Goal | None,
    run_id: str | None,
    edit: Edit,
) -> RunDriver:
    old.require_commits()
    terms = view
    if view.opened and view.opened.run_id != old.run_id:  # a step that `old` had kept as a fork
        with old.store_ref.open() as store:
            terms = saved_state(store, old.run_id)
    changed = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
    team = _team(old.roster, roles or ())
    limits = _inherited(terms.limits, old.roster, team).changed(changed)
    roster = Roster(team, limits, old.roster.shared.schema, old.roster.orchestration)
    goal = terms.whole_goal() if goal is None else Goal.model_validate(goal)
    roster.check_goal(goal)
    require_no_secret(goal)
    run_id = new_run_id(goal.id) if run_id is None else checked_run_id(run_id)
    start = _first_state(view, roster, goal, old.run_id, edit)
    require_same_roles(StateView(start), roster)
    with old.store_ref.open() as store, store.drivers.lock(run_id):
        if store.has_begun(run_id):
            raise InputError(f"run {run_id!r} exists already; give another id")
        branch = _branch(old, run_id, view.head) if view.head else None
        origin = _origin(old, start, limits).to_json()
        start["arrivals"][0] |= {"run_id": run_id, "branch": branch, "origin": origin}
        store.upgrade()
        first: Json = {"input": {}} if view.is_workflow else {}
        spec = None if roles else store.spec_of(old.run_id)  # so that `handrail resume` has a team
        store.add_run(run_id, first | goal.to_json(), spec, old.location.repo)
        store.calls(run_id).add_all(calls_up_to(start["arrivals"], store.calls(old.run_id).all()))
        seed_thread(start, store.saver, run_id)
    roster.check_functions = old.roster.check_functions
    roster.check_functions.remember(run_id, goal, forked_from=old.run_id)
    return RunDriver(run_id, old.wire, roster, old.location, old.store_ref)


def _team(old: Roster, roles: Sequence[Role]) -> list[Role]:
    if isinstance(roles, Role):
        raise InputError("`roles` must be a list, even for one role: write roles=[role]")
    given = [Role.model_validate(role) for role in roles]
    by_id = {role.id: role for role in given}
    if len(by_id) == len(given) and by_id.keys() <= old.roles.keys():
        return list((old.roles | by_id).values())
    if all(role.lane != "worker" for role in given):
        raise InputError(
            "one of `roles` has a new id, so they replace the whole team; list its workers too"
        )
    return given


def _inherited(limits: Limits, old: Roster, team: list[Role]) -> Limits:
    """Give the old run's limits, without the shares of roles that are gone, and with new ones."""
    kept = {role.id for role in team if role.id in old.roles}
    shares = {
        name: {role: share for role, share in getattr(limits, name).items() if role in kept}
        for name in ("max_role_steps", "max_role_usd")
    }
    before = role_limits(list(old.roles.values()))
    for name, own in role_limits(team).items():
        was = before.get(name, {})
        shares[name] |= {role: share for role, share in own.items() if share != was.get(role)}
    return limits.model_copy(update=shares)


def _origin(old: RunDriver, start: Json, limits: Limits) -> ForkOrigin:
    own, earlier = old.roster.limits, start["arrivals"][0].get("origin", {})
    inherited = {name: getattr(limits, name) for name in earlier.get("limits", ())}
    return ForkOrigin(
        run_id=old.run_id,
        step=start["step"],
        arrivals=len(start["arrivals"]),
        entries=len(start["ledger"]),
        limits=inherited | {name: cap for name, cap in limits if cap != getattr(own, name)},
        start={key: value for key, value in start.items() if key not in ("arrivals", "ledger")},
    )


def _branch(old: RunDriver, run_id: str, head: str) -> str:
    if old.location.repo is None:
        raise InputError(
            f"run {old.run_id!r} began in a workspace, so its fork needs a team with that workspace"
        )
    try:
        repository = Repository(old.location.repo, run_id)
        repository.require_free_name(may_be_ours=False)
        repository.create_branch(head)
    except WorkspaceError as error:
        raise InputError(f"the fork's branch cannot start at {head}: {error}") from None
    return repository.branch


_COPIED_KEYS = ("step", "head", "shares", "audit", "contract_phase")
_NOT_INHERITED = ("charges", "seconds", "began", "glimpse", "needed")


def _first_state(
    view: StateView,
    roster: Roster,
    goal: Goal,
    old_id: str,
    edit: Edit,
) -> Json:
    """Build the fork's first state. Its queue is empty, since opening a run builds it again."""
    state, draft = view.state, Draft(view.state)
    for lease in view.leases.values():
        draft.revoke(lease)
    tasks = _replanned(draft, roster, goal)
    known = (task.id for task in goal.tasks if task.id in state["tasks"])
    revived = {name for name in known if view.status(name) == TaskStatus.CANCELLED}
    has_more_work = bool(revived or tasks.keys() - state["tasks"])
    for task_id, planned in tasks.items():
        if task_id in state["tasks"]:
            _apply_changes(
                draft, roster, planned, has_more_work=has_more_work, is_revived=task_id in revived
            )
    edits = edit(draft, roster)
    # This entry comes last, since the views know by it that the fork has not gone on yet.
    text = f"forked from {old_id} after step {state['step']}; the charges above are that run's"
    draft.log(Kind.OPENED, Reason("forked", text))
    writes = draft.update()
    frontier = deep_merge(state["frontier"], writes.get("frontier", {}))
    return {
        **own_values(state),
        **{key: state.get(key) for key in _COPIED_KEYS if key in state},
        "seen": dict(state["seen"]),
        "shared": merge_by_key(state["shared"], writes.get("shared", {})),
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
            {name: value for name, value in event.items() if name not in _NOT_INHERITED}
            | ({"edited": edits[index]} if index in edits else {})
            for index, event in enumerate([*state["arrivals"], *writes.get("arrivals", ())])
        ],
        "ledger": [*state["ledger"], *writes["ledger"]],
    }


def _replanned(draft: Draft, roster: Roster, goal: Goal) -> dict[str, Planned]:
    """Give the fork's tasks. A task that the goal has lost is left out, as if it had never been."""
    require_unplanned(draft, goal)
    tasks, listed = replanned(draft, roster, goal), {each.task.id for each in plan(goal, roster)}
    for task_id in [name for name, each in tasks.items() if each.is_listed and name not in listed]:
        if not draft.progress(task_id).leases:
            del tasks[task_id]
        elif draft.status(task_id) != TaskStatus.CANCELLED:
            raise InputError(f"task {task_id!r} has had a turn; to drop it, fork before that")
    return tasks


def _apply_changes(
    draft: Draft, roster: Roster, planned: Planned, *, has_more_work: bool, is_revived: bool
) -> None:
    """Have work done again if its task has changed, or if it waits for a reviewer who is gone."""
    task_id, old = planned.task.id, draft.task(planned.task.id)
    progress = draft.progress(task_id)
    changed = changed_terms(old, planned.task)
    draft.patch(task_id, spent=NO_USAGE, starved=None)
    if progress.role not in roster.roles:
        draft.patch(task_id, role=None)
    if task_id == GOAL and (changed or has_more_work):
        restart_task(draft, task_id, "replans", "answers")  # the whole goal is checked again
    elif is_revived:
        restart_task(draft, task_id)
    elif changed and (progress.status in CLOSED or planned.parts):
        raise InputError(
            f"task {task_id!r} is {progress.status if progress.status in CLOSED else 'split'} "
            f"by then, so its {changed[0]} cannot change; fork before its turns"
        )
    elif changed:
        restart_task(draft, task_id)
    elif progress.status not in CLOSED and not roster.roles.keys() >= {*progress.reviewers}:
        transition(draft, task_id, TaskEvent.INVALIDATE, reviewers=[], retries=progress.retries + 1)
