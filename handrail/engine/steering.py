"""Check a note or an amendment, and store it for the run's current or next driver."""

import secrets
from collections.abc import Iterable
from typing import Any

from handrail.engine.resume import require_no_secret
from handrail.errors import InputError, unknown
from handrail.models import CLOSED, GOAL, Goal, Json, Limits
from handrail.models.base import too_large
from handrail.models.handoff import words
from handrail.models.steering import Amendment, Note
from handrail.rules.amendments import Changes, changes_of
from handrail.state import Roster, StateView
from handrail.store import Store
from handrail.store.store import opened_state

Only = str | Iterable[str]
"""The id of the task to run, or several ids."""


def selection(only: Only) -> list[str]:
    return [only] if isinstance(only, str) else list(dict.fromkeys(only))


def new_amendment(goal: Goal, only: Only, **fields: Any) -> Amendment:
    return Amendment(id=secrets.token_hex(8), goal=goal.to_json(), only=selection(only), **fields)


def store_note(store: Store, run_id: str, task_id: str, text: str) -> None:
    view, steering = _state_to_steer(store, run_id), store.steering(run_id)
    if text is None or not str(text).strip():
        raise InputError(f"the note for task {task_id!r} is blank")
    amendment = steering.amendment(view)
    changes = amendment and changes_of(view, amendment)
    if not (changes and task_id in changes.added | changes.restarted):
        if task_id not in view.state["tasks"]:
            raise InputError(unknown("task", task_id, view.task_ids))
        if (status := view.status(task_id)) in CLOSED:
            has_landed = view.progress(task_id).landing is not None
            advice = "retry it with a note" if has_landed else "amend the run with a task"
            raise InputError(f"task {task_id!r} is {status}, so it has no next turn; {advice}")
        if task_id in view.left_out():
            raise InputError(
                f"the goal has gone on without task {task_id!r}, so it has no next turn"
            )
    steering.add(Note(id=secrets.token_hex(8), task_id=task_id, text=words("the note", text)))


def store_amendment(
    store: Store,
    run_id: str,
    roster: Roster,
    goal: Goal | None,
    limits: Limits | None,
    only: Only | None,
    spec: Json | None = None,
    shares: Json | None = None,
    **fields: Any,
) -> Changes:
    """Store an amendment, and return what it would change now. A value of None changes nothing.

    `shares` has changes to the roles' shares, for `merge_limits`. `Limits` cannot remove one.
    """
    view, steering = _state_to_steer(store, run_id), store.steering(run_id)
    latest = steering.latest
    if goal is None:
        goal = Goal.model_validate(latest.goal) if latest else view.whole_goal()
    elif fault := too_large(vars(goal := Goal.model_validate(goal))):
        raise InputError(fault)
    if goal.id != view.goal.id:
        raise InputError(
            f"run {run_id!r} works on the goal {view.goal.id!r}, and this one is {goal.id!r}; "
            "keep the id, or start another run"
        )
    if roster.coordinator != (view.task(GOAL).role if GOAL in view.state["tasks"] else None):
        raise InputError("a run must go on with the coordinator it began with")
    new_limits = Limits.model_validate(limits or {})
    roster.check_limits(new_limits)
    changed = new_limits.model_dump(exclude_unset=True) | (shares or {})
    roster.check_goal(goal, view.limits.changed(changed))
    require_no_secret(goal, spec)
    if only is None:
        only = latest.only if latest else ()
    amendment = new_amendment(goal, only, limits=changed, **fields)
    changes = changes_of(view, amendment)
    roster.check_functions.remember(run_id, goal)
    steering.add(amendment, spec)
    return changes


def _state_to_steer(store: Store, run_id: str) -> StateView:
    if store.is_workflow(run_id):
        raise InputError(f"run {run_id!r} is a workflow's, so it has no tasks to steer")
    return opened_state(store, run_id, store.checkpoints.latest(run_id))
