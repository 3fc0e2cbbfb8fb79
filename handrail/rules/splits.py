"""What a `Split` may add to the goal. No agent can widen a scope, or bring a command or a rule."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, filterfalse

from handrail.errors import InputError, plural, unknown
from handrail.models import GOAL, PASSED, Reason, Split, Task, TaskStatus
from handrail.models.base import too_large
from handrail.models.globs import covers
from handrail.models.goal import RESERVED_IDS, in_task_order, why_need_is_too_high
from handrail.state import Roster, StateView


@dataclass
class SplitPlan:
    """A split's tasks, sorted into those that are new and those that exist already."""

    new: dict[str, Task] = field(default_factory=dict)
    """By the name that the agent gave, in task order. Each task has been given an unused id."""
    retried: dict[str, Task] = field(default_factory=dict)
    """By id, the failed tasks that are asked for again, as they were asked for."""
    finished: dict[str, Task] = field(default_factory=dict)
    """By id, the accepted tasks that are asked for again. They will not run again."""


def check_split(view: StateView, roster: Roster, parent_id: str, split: Split) -> Reason | None:
    """Give the first reason to refuse a split."""
    return next(_problems(view, roster, parent_id, split), None)


def plan_split(view: StateView, parent_id: str, split: Split) -> SplitPlan:
    """Match a split's tasks with those that exist, and give ids to the rest."""
    plan, names = SplitPlan(), {task.id for task in split.tasks}
    ids: dict[str, str] = {}
    taken = set(RESERVED_IDS)
    for task in in_task_order(split.tasks):
        task = task.model_copy(update={"after": [ids.get(name, name) for name in task.after]})
        existing = _existing(view, parent_id, task)
        ids[task.id] = existing or _unused_id(view, parent_id, task.id, taken, names)
        taken.add(ids[task.id])
        if existing is None:
            plan.new[task.id] = task.model_copy(update={"id": ids[task.id]})
        elif view.status(existing) == TaskStatus.FAILED:
            plan.retried[existing] = task
        elif view.status(existing) in PASSED:
            plan.finished[existing] = task
        else:  # it is blocked, perhaps by its own parts
            for failed in view.failures():
                if existing in (planned.task.id for planned in view.ancestry(failed)):
                    plan.retried.setdefault(failed, Task.model_construct(id=failed))
    return plan


def asks_only_for_finished_parts(
    view: StateView, roster: Roster, parent_id: str, split: Split
) -> bool:
    """Whether a valid split repeats parts that are finished, while no other part is unfinished."""
    parts, found = view.parts(parent_id), set()
    if not view.is_split(parent_id) or not {*parts}.isdisjoint(view.unfinished()):
        return False
    for task in split.tasks:
        part = _existing(view, parent_id, task)
        if part is None or part in found or view.status(part) not in PASSED:
            return False
        if task.brief not in ("", view.task(part).brief):
            return False
        found.add(part)
    return not check_split(view, roster, parent_id, split)  # it will not reach the gate as a split


def _problems(view: StateView, roster: Roster, parent_id: str, split: Split) -> Iterator[Reason]:
    """Each step assumes that the ones before it found nothing, so read only the first."""
    if len(split.tasks) > view.max_tasks:
        text = f"max_tasks: a run may have {view.max_tasks}, not {len(split.tasks):,}"
        yield Reason("max_tasks", text)
    if problem := too_large({"tasks": split.tasks}):
        yield _invalid(problem)
    names = Counter(task.id for task in split.tasks)
    yield from (_invalid(f"two of the tasks have the id {n!r}") for n in names if names[n] > 1)
    parent = view.task(parent_id)
    allowed = view.plannable(parent_id)
    is_allowed = _within(allowed)
    for task in split.tasks:
        model = parent if parent_id != GOAL else _top_level(view, task.id) or Task(id=task.id)
        yield from _own_check_or_review(task, model)
        wider = list(filterfalse(is_allowed, [*task.writes, *(task.shares or ())]))
        if wider := wider and list(
            filterfalse(_within([*model.writes, *(model.shares or ())]), wider)
        ):
            yield Reason(
                "out_of_scope",
                f"task {task.id!r} asks to write {', '.join(wider)}; "
                f"it may have only files within: {', '.join(allowed) or 'nothing'}",
            )
        try:
            roster.check_roles(task.id, task.role, ())
        except InputError as error:
            yield _invalid(str(error))
        yield from _bad_dependencies(view, task, names)
    try:
        plan = plan_split(view, parent_id, split)
    except ValueError as cycle:
        yield _invalid(str(cycle))
    for task_id, task in plan.retried.items():
        if more := set(task.after) - set(view.task(task_id).after):
            yield _invalid(f"task {task_id!r} cannot be made to wait for {min(more)!r}")
    if plan.new and view.planned(parent_id).depth >= view.limits.max_depth:
        yield Reason(
            "max_depth",
            f"max_depth: tasks go only {plural(view.limits.max_depth, 'level')} deep, "
            "so this one cannot be split; do it yourself",
        )
    if len(plan.new) > (room := max(view.max_tasks - len(view.task_ids), 0)):
        text = f"max_tasks: there is room for {plural(room, 'more task')}, not {len(plan.new)}"
        yield Reason("max_tasks", text, room=room)


def _invalid(text: str) -> Reason:
    return Reason("invalid_split", text)


def _own_check_or_review(task: Task, model: Task) -> Iterator[Reason]:
    """A new task may repeat how its parent is judged, but cannot bring a way of its own."""
    for name in ("check", "rubric", "reviewers", "approval"):
        if getattr(task, name) not in (None, "", False, getattr(model, name)):
            text = f"task {task.id!r} brings its own {name}, which only the user can give"
            yield Reason("out_of_scope", text)


def _top_level(view: StateView, task_id: str) -> Task | None:
    """Give the top-level task with this id, which the coordinator may ask for again as it is."""
    planned = view.state["tasks"].get(task_id)
    return view.task(task_id) if planned and task_id != GOAL and "parent" not in planned else None


def _within(allowed: list[str]) -> Callable[[str], bool]:
    """This test is rough. A task's diff is later held to the scope of every task above it."""
    named = set(allowed)
    return lambda glob: glob in named or covers(allowed, glob.removeprefix("./").rstrip("/"))


def _bad_dependencies(view: StateView, task: Task, names: Collection[str]) -> Iterator[Reason]:
    """A new task may wait only for its siblings and for finished work, so it can close no cycle."""
    if problem := why_need_is_too_high(task):
        yield _invalid(problem)
    for needed in filterfalse(names.__contains__, task.after):
        if needed == GOAL or needed not in view.state["tasks"]:
            yield _invalid(f"task {task.id!r} comes after {unknown('task', needed, names)}")
        elif view.status(needed) not in PASSED:
            yield _invalid(f"task {task.id!r} comes after {needed!r}, which is not accepted")


def _existing(view: StateView, parent_id: str, task: Task) -> str | None:
    """Give the id of the task that this one asks for again, if there is one."""
    nested = view.failures() if parent_id == GOAL else []
    for part in [*reversed(view.parts(parent_id)), *nested]:
        old, status = view.planned(part), view.status(part)
        is_named = task.id in (part, old.name)
        is_alike = (task.brief, task.writes) == (old.task.brief, old.task.writes)
        if status in PASSED:
            # A worker may use the same name for each new step. A coordinator sees what is finished.
            is_again = is_named and (parent_id == GOAL or not task.brief)
            found = is_again or (is_alike and bool(task.brief))
        elif status == TaskStatus.FAILED:
            is_rewired = not set(task.after) <= set(old.task.after)
            found = is_named and not (is_rewired and not old.is_listed and old.parent is None)
        else:
            # A copy of the user's own task would escape its check and its approval.
            is_same = old.is_listed or task.after == old.task.after
            found = is_named and status == TaskStatus.BLOCKED and is_same
        if found:
            return part
    return None


def _unused_id(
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
