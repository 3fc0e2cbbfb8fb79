"""What an amendment does to each task of a run. Accepted work is never touched."""

from collections.abc import Container
from dataclasses import dataclass

from pydantic import ValidationError

from handrail.errors import InputError
from handrail.models import CLOSED, GOAL, PASSED, Goal, Lease, Reason, Task, TaskStatus
from handrail.models.base import explain
from handrail.models.steering import Amendment
from handrail.state import StateView
from handrail.state.view import amendments_in

_TERMS = sorted(Task.model_fields.keys() - {"id", "priority", "estimate"})
"""The fields that a task's work depends on. The others affect only the order of the queue."""


def changed_terms(old: Task, new: Task) -> list[str]:
    """Name the fields whose change means that the task's work must be done again."""
    ignored = ("role", "brief") if old.id == GOAL else ()
    return [n for n in _TERMS if n not in ignored and getattr(old, n) != getattr(new, n)]


def require_unplanned(view: StateView, goal: Goal) -> None:
    """Raise `InputError` if a task of the goal has the id of one that an agent has planned."""
    for task in goal.tasks:
        if "name" in view.state["tasks"].get(task.id, {}):
            raise InputError(f"an agent has planned a task {task.id!r}; give yours another id")


@dataclass(frozen=True)
class Changes:
    """The effect of an amendment. Each dict has the reason for the ledger, by task id."""

    goal: Goal
    """The goal from here on. It has the accepted tasks as they were, even those left out."""
    added: dict[str, Reason]
    restarted: dict[str, Reason]
    cancelled: dict[str, Reason]
    ignored: dict[str, Reason]
    """The accepted tasks that the amendment would change or drop."""

    def affected_leases(self, view: StateView) -> list[Lease]:
        affected = {*self.restarted, *self.cancelled}
        return [lease for lease in view.leases.values() if lease.task_id in affected]


def changes_of(view: StateView, amendment: Amendment) -> Changes:
    """Compare an amendment with the run. Raise `InputError` if the run cannot take it up."""
    goal = amendment.selected_goal()
    require_unplanned(view, goal)
    old = {task.id: task for task in view.whole_goal().tasks}
    new = {task.id: task for task in goal.tasks}
    changes = Changes(goal, {}, {}, {}, {})
    for name, task in new.items():
        if name not in old:
            changes.added[name] = Reason("added", task.brief or "it is a new task")
        elif terms := changed_terms(old[name], task):
            _note_change(view, changes, name, terms)
    listed = {task["id"] for task in amendment.goal.get("tasks", ())}
    staying = {name for name in old if _has_passed(view, name)} | _kept_before(view, amendment)
    for name in (name for name in old if name not in new):
        if name not in staying:
            loss = ", so its commit leaves the branch" * (name in view.sync.get("tasks", ()))
            left_out = Reason("not_selected", f"it is not among the selected tasks{loss}")
            dropped = Reason("dropped", f"it is not in the amended goal{loss}")
            changes.cancelled[name] = left_out if name in listed else dropped
        elif name not in listed:
            text = "it is not in the amended goal, but it has passed already, so its work stays"
            changes.ignored[name] = Reason("already_accepted", text)
    _spread(view, changes)
    _restart_goal_task(view, changes)
    _require_room(view, changes, amendment)
    gone = {*changes.cancelled, *changes.restarted}
    passed = (name for name in old if name in staying and name not in gone)
    kept = {name: without_needs(old[name], gone) for name in passed}
    try:
        whole = Goal.model_validate({**dict(goal), "tasks": list((new | kept).values())})
    except ValidationError as error:
        raise InputError(f"with the tasks that are accepted already, {explain(error)}") from None
    return Changes(whole, changes.added, changes.restarted, changes.cancelled, changes.ignored)


def without_needs(task: Task, gone: Container[str]) -> Task:
    """Return a finished task that does not come after these, so their fate cannot affect it."""
    after = [name for name in task.after if name not in gone]
    need = task.need and min(task.need, len({*after}))
    return task if after == task.after else task.model_copy(update={"after": after, "need": need})


def _has_passed(view: StateView, task_id: str) -> bool:
    return view.status(task_id) in PASSED or _is_being_synced(view, task_id)


def _kept_before(view: StateView, amendment: Amendment) -> set[str]:
    """Return the tasks in a sync that the last amendment had left out too, and so had kept."""
    taken = amendments_in(view.state["arrivals"]) if view.sync else []
    if not (earlier := [each for each in taken if each.id != amendment.id]):
        return set()
    listed = {
        task["id"] for each in (earlier[-1], amendment) for task in each.goal.get("tasks", ())
    }
    return {name for name in view.sync["tasks"] if name not in listed}


def _is_being_synced(view: StateView, task_id: str) -> bool:
    """Return whether the task's work is on the branch, and may land again with no person's help."""
    is_stuck = view.status(task_id) in (TaskStatus.FAILED, TaskStatus.WAITING, TaskStatus.CANCELLED)
    return not is_stuck and task_id in view.sync.get("tasks", ())


def _note_change(view: StateView, changes: Changes, task_id: str, terms: list[str]) -> None:
    if view.status(task_id) != TaskStatus.ACCEPTED and not _is_being_synced(view, task_id):
        text = f"it starts afresh, with a new {', '.join(terms)}"
        changes.restarted[task_id] = Reason("changed", text, fields=terms)
    elif terms != ["after"]:
        text = f"it is accepted, so it keeps its {', '.join(terms)}; add a task for more work"
        changes.ignored[task_id] = Reason("already_accepted", text, fields=terms)


def _spread(view: StateView, changes: Changes) -> None:
    """Add the unfinished work that was built on a restarted or a cancelled task."""
    restarted, cancelled = changes.restarted, changes.cancelled
    for name in [name for name in restarted if view.status(name) == TaskStatus.UNCHANGED]:
        for later in view.dependants(name):
            has_begun = view.progress(later).leases and view.status(later) not in CLOSED
            if has_begun and later not in cancelled:
                reason = Reason("input_changed", f"it starts afresh after {name}", after=name)
                restarted.setdefault(later, reason)
    for name, planned in view.state["tasks"].items():  # an agent's task follows those it needs
        if "name" not in planned or view.status(name) in CLOSED:
            continue
        parent = planned.get("parent")
        is_orphan = parent in restarted or parent in cancelled
        if is_orphan or any(each in cancelled for each in view.needs(name)):
            restarted.pop(name, None)
            cancelled[name] = Reason("plan_changed", "it was planned for a task that has changed")


def _restart_goal_task(view: StateView, changes: Changes) -> None:
    old, new = view.goal, changes.goal
    has_other_terms = (old.check, old.rubric) != (new.check, new.rubric)
    has_other_work = changes.added or changes.restarted or changes.cancelled
    has_begun = GOAL in view.state["tasks"] and view.progress(GOAL).leases
    if has_begun and (has_other_terms or has_other_work):
        changes.restarted[GOAL] = Reason("goal_changed", "the whole goal is judged again")


def _require_room(view: StateView, changes: Changes, amendment: Amendment) -> None:
    count = len({*view.task_ids, *changes.added})
    if (most := view.limits.changed(amendment.limits).max_tasks) and count > most:
        raise InputError(f"the run would have {count} tasks, and max_tasks is {most}; raise it")
