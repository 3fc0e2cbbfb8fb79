"""How a person steers a run that has begun: a note for one task, or an amendment of the goal."""

from collections.abc import Sequence

from pydantic import Field

from handrail.errors import InputError, unknown
from handrail.models.base import Json, Record
from handrail.models.goal import Goal


class Note(Record):
    """A person's words for a task's next turn."""

    id: str
    task_id: str
    text: str


class Amendment(Record):
    """A new version of a run's goal."""

    id: str
    goal: Json
    """The whole goal, with the tasks that `only` leaves out."""
    only: list[str] = Field(default_factory=list)
    """The tasks to run, with those that they come after. Empty means all."""
    limits: Json = Field(default_factory=dict)
    """The limits that change. They reach the state through an `Opened` event."""
    settings: list[str] = Field(default_factory=list)
    """What else has changed in the stored spec, such as `workspace.guard`."""
    former_limits: Json = Field(default_factory=dict)
    """What the spec had for the changed limits. A replay with the new spec starts from these."""
    former_goal: Json = Field(default_factory=dict)
    """The goal until now, which the driver adds. A replay starts from it."""
    refusal: str | None = None
    """Why the driver could not take it up. The goal then stays as it was."""

    def selected_goal(self) -> Goal:
        return narrowed(Goal.model_validate(self.goal), self.only)


def narrowed(goal: Goal, only: Sequence[str]) -> Goal:
    """Return the goal with only these tasks and those that they come after.

    If that leaves a task out, the goal's check and rubric go too, since they are about all tasks.
    """
    tasks, wanted = {task.id: task for task in goal.tasks}, set[str]()
    pending = list(only or tasks)
    while pending:
        if (name := pending.pop()) not in tasks:
            raise InputError(f"`only` names {unknown('task', name, tasks)}")
        if name not in wanted:
            wanted.add(name)
            pending += tasks[name].after
    if len(wanted) == len(tasks):
        return goal
    kept = [task for task in goal.tasks if task.id in wanted]
    return goal.model_copy(update={"tasks": kept, "check": None, "rubric": ""})
