"""The `intake` node: a goal becomes the first state of a run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from handrail.errors import InputError
from handrail.models import GOAL, Goal, Json, Planned, Task, Update
from handrail.models.globs import overlapping_pairs
from handrail.models.goal import in_task_order
from handrail.nodes.collect import Node
from handrail.rules.caps import default_steps
from handrail.state import Roster, StateView, TeamState
from handrail.state.check_functions import python_checks


def intake(roster: Roster) -> Node:
    """Make the first node. It starts from the given goal, or goes on with the thread's run.

    Args:
        roster: The team's roles and limits. A goal that they cannot work on raises `InputError`.

    Example:
        >>> def add_to(graph, roster):
        ...     graph.add_node("intake", intake(roster))
    """

    def take_in(state: TeamState) -> Update:
        goal = Goal.model_validate(state["goal"]) if state.get("goal") else None
        has_functions = goal and any(check.function for check in python_checks(goal).values())
        given = {"given_goal": goal} if has_functions else {}
        if state["surface"]:
            if goal is not None and goal != StateView(state).whole_goal():
                raise InputError("this thread holds a run of another goal; give a new thread_id")
            return {"phase": "opening", **given}
        if goal is None:
            raise InputError('the graph needs a goal: invoke it with {"goal": goal}')
        roster.check_goal(goal)
        return _first_writes(goal, roster) | given

    return take_in


def unopened(goal: Goal, roster: Roster) -> Json:
    """Give the state of a run that has not begun."""
    return _first_writes(goal, roster) | {"queue": [], "spend": {}, "step": 0, "default_steps": 0}


def _first_writes(goal: Goal, roster: Roster) -> Update:
    planned = plan(goal, roster)
    return {
        "phase": "opening",
        "surface": goal.model_copy(update={"tasks": []}).to_json(),
        "limits": roster.limits.model_dump(),
        "default_steps": default_steps(roster.limits, roster, len(planned)),
        "tasks": {each.task.id: each.to_json() for each in planned},
        "frontier": {each.task.id: {} for each in planned},
        # LangGraph searches the whole history for a delta key that was never written.
        **{key: [] for key in ("arrivals", "ledger")},
        **{key: {} for key in ("queue", "leases", "seen", "shared", "mail", "questions")},
        "tallies": {},
    }


def plan(goal: Goal, roster: Roster) -> list[Planned]:
    by_id = _placed(goal)
    return [*(by_id[task.id] for task in goal.tasks), *_goal_task(goal, roster)]


def _goal_task(goal: Goal, roster: Roster) -> list[Planned]:
    """Add a task for the whole goal, so that the same gates judge its check and rubric."""
    if not (roster.coordinator or goal.check or goal.rubric):
        return []
    fields: Json = goal.model_dump(include={"check", "rubric"}) | {
        "id": GOAL,
        "brief": goal.objective,
        "role": roster.coordinator,
        "reviewers": None if goal.rubric else [],
    }
    task = Task.model_validate(fields)  # not `Task(...)`: a stored goal may be past today's sizes
    return [Planned(task=task, order=len(goal.tasks), path=0, depth=0)]


def _placed(goal: Goal) -> dict[str, Planned]:
    ordered = in_task_order(goal.tasks)
    paths, dependants = longest_paths(ordered), _dependants_of(ordered)
    return {
        task.id: Planned(
            task=task, order=order, path=paths[task.id], dependants=dependants[task.id]
        )
        for order, task in enumerate(ordered)
    }


# Past this many pairs, only equal globs count as overlapping. That affects only the order.
_MOST_PAIRS = 50_000


def _dependants_of(ordered: Sequence[Task]) -> dict[str, list[str]]:
    dependants: dict[str, list[str]] = {task.id: [] for task in ordered}
    for task in ordered:
        for needed in dict.fromkeys(task.after):
            if needed in dependants:
                dependants[needed].append(task.id)
    return dependants


def longest_paths(ordered: Sequence[Task]) -> dict[str, float]:
    """Give, for each task, how long the run must still take once it starts. The longest goes first.

    `ordered` is in task order. A task with no estimate takes the mean of the others, or else 1.
    Tasks whose `writes` overlap wait for each other as if they depended on each other, in the
    order that their dependencies alone would give them.
    """
    mean = fmean([task.estimate for task in ordered if task.estimate is not None] or [1])
    seconds = {task.id: mean if task.estimate is None else task.estimate for task in ordered}
    dependants = _dependants_of(ordered)
    paths: dict[str, float] = {}

    def after_it(task: Task) -> float:
        return max((paths[later] for later in dependants[task.id]), default=0)

    last_first = ordered[::-1]
    for task in last_first:
        paths[task.id] = seconds[task.id] + after_it(task)
    overlaps = _Overlaps(ordered)
    for task in sorted(last_first, key=lambda task: paths[task.id]):
        paths[task.id] = seconds[task.id] + max(after_it(task), overlaps.longest(task.writes))
        overlaps.add(task.writes, paths[task.id])
    return paths


class _Overlaps:
    """The longest path so far among the tasks that could write the same file as a given one.

    When two globs overlap, the one that fewer tasks use keeps both up to date. So a thousand
    tasks that share `src/**` do not each look at a thousand files under it.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        uses = Counter(glob for task in tasks for glob in task.writes)
        self._commoner: defaultdict[str, list[str]] = defaultdict(list)
        for pair in islice(overlapping_pairs(task.writes for task in tasks), _MOST_PAIRS):
            rarer, commoner = sorted(pair, key=uses.__getitem__)
            self._commoner[rarer].append(commoner)
        self._own: defaultdict[str, float] = defaultdict(float)
        self._with_rarer: defaultdict[str, float] = defaultdict(float)

    def longest(self, globs: list[str]) -> float:
        commoner = (self._own[other] for glob in globs for other in self._commoner[glob])
        return max([0, *commoner, *(self._with_rarer[glob] for glob in globs)])

    def add(self, globs: list[str], path: float) -> None:
        for glob in globs:
            self._own[glob] = path
            for each in (glob, *self._commoner[glob]):
                self._with_rarer[each] = max(self._with_rarer[each], path)
