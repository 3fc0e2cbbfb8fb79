"""A goal becomes the first state of a run."""

from handrail.errors import InputError
from handrail.nodes.node import Node
from handrail.nodes.paths import dependants_of, longest_paths
from handrail.state import GOAL, Goal, Json, Planned, Roster, StateView, Task, TeamState, Update
from handrail.state.goal import in_task_order


def intake(roster: Roster) -> Node:
    """Start from the goal that was given, or go on with the one that the state holds."""

    def take_in(state: TeamState) -> Update:
        goal = Goal.model_validate(state["goal"]) if state.get("goal") else None
        if state["surface"]:
            if goal is not None and goal != StateView(state).whole_goal():
                raise InputError("this thread holds a run of another goal; give a new thread_id")
            return {"phase": "opening"}
        if goal is None:
            raise InputError('the graph needs a goal: invoke it with {"goal": goal}')
        roster.check_goal(goal)
        return _first_writes(goal, roster)

    return take_in


def unopened(goal: Goal, roster: Roster) -> Json:
    """The state of a run that has not begun."""
    return _first_writes(goal, roster) | {"queue": [], "spend": {}, "step": 0, "default_steps": 0}


def _first_writes(goal: Goal, roster: Roster) -> Update:
    planned = plan(goal, roster)
    return {
        "phase": "opening",
        "surface": goal.model_copy(update={"tasks": []}).to_json(),
        "limits": roster.limits.model_dump(),
        "tasks": {each.task.id: each.to_json() for each in planned},
        "frontier": {each.task.id: {} for each in planned},
        # LangGraph searches the whole history for a delta key that was never written.
        **{key: [] for key in ("arrivals", "ledger")},
        **{key: {} for key in ("queue", "leases", "seen", "shared", "mail", "questions")},
        "tallies": {},
    }


def plan(goal: Goal, roster: Roster) -> list[Planned]:
    by_id = _placed(goal)
    return [*(by_id[task.id] for task in goal.tasks), *_whole(goal, roster)]


def _whole(goal: Goal, roster: Roster) -> list[Planned]:
    """One more task stands for the goal, so that its check and rubric meet the same gates."""
    if not (roster.coordinator or goal.check or goal.rubric):
        return []
    terms: Json = goal.model_dump(include={"check", "rubric"}) | {
        "id": GOAL,
        "brief": goal.objective,
        "role": roster.coordinator,
        "reviewers": None if goal.rubric else [],
    }
    task = Task.model_validate(terms)  # not `Task(...)`: a stored goal may be past today's sizes
    return [Planned(task=task, order=len(goal.tasks), path=0, depth=0)]


def _placed(goal: Goal) -> dict[str, Planned]:
    ordered = in_task_order(goal.tasks)
    paths, dependants = longest_paths(ordered), dependants_of(ordered)
    return {
        task.id: Planned(
            task=task, order=order, path=paths[task.id], dependants=dependants[task.id]
        )
        for order, task in enumerate(ordered)
    }
