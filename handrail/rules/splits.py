"""What a `Split` may add to the goal. No agent can widen a scope, or bring a command or a rule."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import chain, count, filterfalse

from handrail.errors import InputError, plural, unknown
from handrail.models import GOAL, PASSED, Split, Task, TaskStatus
from handrail.models.base import too_large
from handrail.models.globs import covers
from handrail.models.goal import RESERVED_IDS, in_task_order
from handrail.state import Roster, StateView


class OutOfScope(Exception):
    """Its message is the feedback for the agent."""

    def __init__(self, feedback: str, code: str = "invalid_split") -> None:
        super().__init__(feedback)
        self.code = code


@dataclass
class SplitPlan:
    """What a split comes to, once what exists already is taken out."""

    new: dict[str, Task] = field(default_factory=dict)
    """By the name that the agent gave, in task order, each with an id that is free."""
    retried: dict[str, Task] = field(default_factory=dict)
    """By id, failed tasks as the coordinator asks for them again."""
    finished: dict[str, Task] = field(default_factory=dict)
    """By id, accepted tasks that were asked for again, and will not run again."""


def extension(view: StateView, roster: Roster, parent_id: str, split: Split) -> SplitPlan:
    if len(split.tasks) > view.max_tasks:
        raise OutOfScope(
            f"max_tasks: a run may have {view.max_tasks}, not {len(split.tasks):,}", "max_tasks"
        )
    if fault := too_large({"tasks": split.tasks}):
        raise OutOfScope(fault)
    names = Counter(task.id for task in split.tasks)
    if twice := [name for name, times in names.items() if times > 1]:
        raise OutOfScope(f"two of the tasks have the id {twice[0]!r}")
    parent = view.task(parent_id)
    allowed = view.goal.writes if parent_id == GOAL else parent.writes
    is_within = _within(allowed)
    for task in split.tasks:
        same = parent if parent_id != GOAL else _listed(view, task.id) or Task(id=task.id)
        _require_same_terms(task, same)
        wider = list(filterfalse(is_within, task.writes))
        if wider := wider and list(filterfalse(_within(same.writes), wider)):
            raise OutOfScope(
                f"task {task.id!r} asks to write {', '.join(wider)}; "
                f"it may have only files within: {', '.join(allowed) or 'nothing'}",
                "out_of_scope",
            )
        try:
            roster.check_roles(task.id, task.role, ())
        except InputError as error:
            raise OutOfScope(str(error)) from None
        for needed in task.after:
            _require_reachable(view, task, needed, names)
    made = SplitPlan()
    ids: dict[str, str] = {}
    taken = set(RESERVED_IDS)
    for task in _ordered(split.tasks):
        task = task.model_copy(update={"after": [ids.get(name, name) for name in task.after]})
        earlier = _earlier(view, parent_id, task)
        ids[task.id] = earlier or _free_id(view, parent_id, task.id, taken, names)
        taken.add(ids[task.id])
        if earlier is None:
            made.new[task.id] = task.model_copy(update={"id": ids[task.id]})
        elif view.status(earlier) == TaskStatus.FAILED:
            if more := set(task.after) - set(view.task(earlier).after):
                raise OutOfScope(f"task {earlier!r} cannot be made to wait for {min(more)!r}")
            made.retried[earlier] = task
        elif view.status(earlier) in PASSED:
            made.finished[earlier] = task
        else:  # it is blocked, perhaps by its own parts
            for failed in view.failures():
                if earlier in (planned.task.id for planned in view.ancestry(failed)):
                    made.retried.setdefault(failed, Task.model_construct(id=failed))
    if made.new:
        _require_room(view, parent_id, len(made.new))
    return made


def _require_same_terms(task: Task, same: Task) -> None:
    for name in ("check", "rubric", "reviewers", "approval"):
        if getattr(task, name) not in (None, "", False, getattr(same, name)):
            raise OutOfScope(
                f"task {task.id!r} brings its own {name}, which only the user can give",
                "out_of_scope",
            )


def _listed(view: StateView, task_id: str) -> Task | None:
    """The coordinator may ask for a task again on the terms that it has."""
    planned = view.state["tasks"].get(task_id)
    return view.task(task_id) if planned and task_id != GOAL and "parent" not in planned else None


def _within(allowed: list[str]) -> Callable[[str], bool]:
    """A first sieve. The diff is held to the scope of every task above, whatever passes here."""
    named = set(allowed)
    return lambda glob: glob in named or covers(allowed, glob.removeprefix("./").rstrip("/"))


def _require_reachable(view: StateView, task: Task, needed: str, names: Collection[str]) -> None:
    """Waiting only for siblings and for finished work, a new task can close no cycle."""
    if needed in names:
        return
    if needed == GOAL or needed not in view.state["tasks"]:
        raise OutOfScope(f"task {task.id!r} comes after {unknown('task', needed, names)}")
    if view.status(needed) not in PASSED:
        raise OutOfScope(f"task {task.id!r} comes after {needed!r}, which is not accepted")


def _ordered(tasks: list[Task]) -> list[Task]:
    try:
        return in_task_order(tasks)
    except ValueError as error:
        raise OutOfScope(str(error)) from None


def _earlier(view: StateView, parent_id: str, task: Task) -> str | None:
    """The task that this one asks for again, if there is one."""
    nested = view.failures() if parent_id == GOAL else []
    for part in [*reversed(view.parts(parent_id)), *nested]:
        old, status = view.planned(part), view.status(part)
        is_named = task.id in (part, old.name)
        is_alike = (task.brief, task.writes) == (old.task.brief, old.task.writes)
        if status in PASSED:
            # A worker may use one name for each step. A coordinator sees what is finished.
            is_again = is_named and (parent_id == GOAL or not task.brief)
            found = is_again or (is_alike and bool(task.brief))
        elif status == TaskStatus.FAILED:
            is_rewired = not set(task.after) <= set(old.task.after)
            found = is_named and not (is_rewired and not old.is_listed and old.parent is None)
        else:
            # A copy of the user's own task would go round its check and its approval.
            is_same = old.is_listed or task.after == old.task.after
            found = is_named and status == TaskStatus.BLOCKED and is_same
        if found:
            return part
    return None


def _free_id(
    view: StateView, parent_id: str, name: str, taken: set[str], names: Collection[str]
) -> str:
    stem = name if parent_id == GOAL else f"{parent_id}.{name}"
    return next(
        each
        for each in chain([name, stem], (f"{stem}.{number}" for number in count(2)))
        if each not in view.state["tasks"]
        and each not in taken
        and (each == name or each not in names)
    )


def _require_room(view: StateView, parent_id: str, added: int) -> None:
    if view.planned(parent_id).depth >= view.limits.max_depth:
        raise OutOfScope(
            f"max_depth: tasks go only {plural(view.limits.max_depth, 'level')} deep, "
            "so this one cannot be split; do it yourself",
            "max_depth",
        )
    if added > (room := max(view.max_tasks - len(view.task_ids), 0)):
        raise OutOfScope(
            f"max_tasks: there is room for {plural(room, 'more task')}, not {added}", "max_tasks"
        )
