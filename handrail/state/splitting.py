"""What a `Split` may add to the goal. No agent can widen a scope, or bring a command or a rule."""

from dataclasses import dataclass, field
from itertools import chain, count

from handrail.errors import InputError, plural, unknown
from handrail.state.frontier import TaskStatus
from handrail.state.goal import GOAL, RESERVED_IDS, Task, in_task_order
from handrail.state.returns import Split
from handrail.state.roster import Roster
from handrail.state.scopes import covers
from handrail.state.view import StateView


class OutOfScope(Exception):
    """Its message is the feedback for the agent."""


@dataclass
class Extension:
    """What a split comes to, once what exists already is taken out."""

    new: dict[str, Task] = field(default_factory=dict)
    """By the name that the agent gave, in task order, each with an id that is free."""
    retried: list[Task] = field(default_factory=list)
    """Failed tasks that the coordinator asks for again."""
    finished: list[str] = field(default_factory=list)
    """Accepted tasks that were asked for again, and will not run again."""


def extension(view: StateView, roster: Roster, parent_id: str, split: Split) -> Extension:
    names = [task.id for task in split.tasks]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OutOfScope(f"two of the tasks have the id {twice[0]!r}")
    for task in split.tasks:
        _require_in_scope(view, roster, parent_id, task)
        for needed in task.after:
            _require_reachable(view, task, needed, names)
    made = Extension()
    ids: dict[str, str] = {}
    for task in _ordered(split.tasks):
        task = task.model_copy(update={"after": [ids.get(name, name) for name in task.after]})
        earlier = _earlier(view, parent_id, task)
        ids[task.id] = earlier or _free_id(view, parent_id, task.id, {*ids.values()}, names)
        if earlier is None:
            made.new[task.id] = task.model_copy(update={"id": ids[task.id]})
        elif view.status(earlier) == TaskStatus.FAILED:
            made.retried.append(task.model_copy(update={"id": earlier}))
        elif view.status(earlier) == TaskStatus.ACCEPTED:
            made.finished.append(earlier)
    if made.new:
        _require_room(view, parent_id, len(made.new))
    return made


def _require_in_scope(view: StateView, roster: Roster, parent_id: str, task: Task) -> None:
    parent = view.task(parent_id)
    same = parent if parent_id != GOAL else _listed(view, task.id) or Task(id=task.id)
    for name in ("check", "rubric", "reviewers"):
        if getattr(task, name) not in (None, "", getattr(same, name)):
            raise OutOfScope(
                f"task {task.id!r} brings its own {name}, which only the user can give"
            )
    allowed = view.goal.writes if parent_id == GOAL else parent.writes
    if wider := [glob for glob in task.writes if not _within(glob, [*allowed, *same.writes])]:
        raise OutOfScope(
            f"task {task.id!r} asks to write {', '.join(wider)}; "
            f"it may have only files within: {', '.join(allowed) or 'nothing'}"
        )
    try:
        roster.check_roles(task.id, task.role, ())
    except InputError as error:
        raise OutOfScope(str(error)) from None


def _listed(view: StateView, task_id: str) -> Task | None:
    """The coordinator may ask for a task again on the terms that it has."""
    return view.task(task_id) if task_id in view.parts(GOAL) else None


def _within(glob: str, allowed: list[str]) -> bool:
    """A first sieve. The diff is held to the scope of every task above, whatever passes here."""
    return glob in allowed or covers(allowed, glob.removeprefix("./").rstrip("/"))


def _require_reachable(view: StateView, task: Task, needed: str, names: list[str]) -> None:
    """Waiting only for siblings and for finished work, a new task can close no cycle."""
    if needed in names:
        return
    if needed == GOAL or needed not in view.state["tasks"]:
        raise OutOfScope(f"task {task.id!r} comes after {unknown('task', needed, names)}")
    if view.status(needed) != TaskStatus.ACCEPTED:
        raise OutOfScope(f"task {task.id!r} comes after {needed!r}, which is not accepted")


def _ordered(tasks: list[Task]) -> list[Task]:
    try:
        return in_task_order(tasks)
    except ValueError as error:
        raise OutOfScope(str(error)) from None


def _earlier(view: StateView, parent_id: str, task: Task) -> str | None:
    """The part of this parent that the task asks for again: by name or, if finished, by brief."""
    for part in reversed(view.parts(parent_id)):
        old, status = view.planned(part), view.status(part)
        is_named = task.id in (part, old.name)
        is_same = bool(task.brief) and (task.brief, task.writes) == (
            old.task.brief,
            old.task.writes,
        )
        if status == TaskStatus.ACCEPTED and (is_named or is_same):
            return part
        if is_named and (
            status == TaskStatus.FAILED
            or (status == TaskStatus.BLOCKED and task.after == old.task.after)
        ):
            return part
    return None


def _free_id(view: StateView, parent_id: str, name: str, taken: set[str], names: list[str]) -> str:
    stem = name if parent_id == GOAL else f"{parent_id}.{name}"
    return next(
        each
        for each in chain([name, stem], (f"{stem}.{number}" for number in count(2)))
        if each not in view.state["tasks"]
        and each not in (*taken, *RESERVED_IDS)
        and (each == name or each not in names)
    )


def _require_room(view: StateView, parent_id: str, added: int) -> None:
    if view.planned(parent_id).depth >= view.limits.max_depth:
        raise OutOfScope(
            f"max_depth: tasks go only {plural(view.limits.max_depth, 'level')} deep, "
            "so this one cannot be split; do it yourself"
        )
    if added > (room := max(view.max_tasks - len(view.task_ids), 0)):
        raise OutOfScope(f"max_tasks: there is room for {plural(room, 'more task')}, not {added}")
