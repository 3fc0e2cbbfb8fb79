"""What the user wants: a goal and its tasks."""

from collections.abc import Sequence, Sized
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from handrail.errors import unknown
from handrail.state.record import Authored, Lines, Name, Names, Text
from handrail.state.scopes import Globs

MAX_TASKS = 100_000
GOAL = "(goal)"
"""The task that stands for the whole. It is the coordinator's, and has the goal's check."""
RESERVED_IDS = (GOAL, "__overwrite__")  # LangGraph takes the second for an instruction


class Task(Authored):
    """One piece of a goal, which is worked, checked and reviewed as a whole."""

    id: Name
    brief: str = ""
    """What to do."""
    role: Name | None = None
    """The worker that starts it. By default, the least busy one."""
    after: Names = Field(default_factory=list)
    """Tasks that must be accepted first. Their outputs are this task's `inputs`."""
    writes: Globs = Field(default_factory=list)
    """The files it may change, from the repository root. None means read-only."""
    check: Text | None = None
    """A shell command that must exit 0 on the work."""
    rubric: str = ""
    """What the reviewers hold the work to."""
    reviewers: Names | None = None
    """Roles that must all approve. By default every reviewer; `[]` for none."""
    approval: bool = False
    """Whether a person must approve the work, after its reviewers and before it lands."""
    priority: int = 0
    """Higher goes first."""
    estimate: float | None = Field(default=None, ge=0)
    """Expected seconds, so that the longest path can start first."""


def _not_too_many(tasks: Any) -> Any:
    if isinstance(tasks, Sized) and len(tasks) > MAX_TASKS:
        raise ValueError(f"there are {len(tasks):,}, and a run takes at most {MAX_TASKS:,}")
    return tasks


NotTooMany = BeforeValidator(_not_too_many)
Tasks = Annotated[list[Task], NotTooMany]


class Goal(Authored):
    """The surface that all lanes share."""

    id: Name
    objective: str = ""
    constraints: Lines = Field(default_factory=list)
    """Given verbatim to every worker and reviewer."""
    tasks: Tasks = Field(default_factory=list)
    """A coordinator plans them if there are none."""
    writes: Globs = Field(default_factory=list)
    """The most that a planned task may own."""
    check: Text | None = None
    """A shell command that the whole must pass, once every task is accepted."""
    rubric: str = ""
    """What the reviewers hold the whole to."""

    @model_validator(mode="after")
    def _tasks_fit_together(self) -> Self:
        ids: dict[str, None] = {}
        for task in self.tasks:
            if task.id in ids:
                raise ValueError(f"two tasks have the id {task.id!r}")
            ids[unreserved(task.id)] = None
        for task in self.tasks:
            for needed in task.after:
                if needed not in ids:
                    raise ValueError(f"task {task.id!r} comes after {unknown('task', needed, ids)}")
        in_task_order(self.tasks)
        return self


def unreserved(name: str) -> str:
    if name in RESERVED_IDS:
        raise ValueError(f"handrail reserves the name {name!r}; give another id")
    return name


def in_task_order(tasks: Sequence[Task]) -> list[Task]:
    """The tasks as listed, except that each stands after those it depends on."""
    place = {task.id: index for index, task in enumerate(tasks)}
    sorter = TopologicalSorter(
        {task.id: [each for each in task.after if each in place] for task in tasks}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " after ".join(reversed(error.args[1]))
        raise ValueError(f"the tasks form a dependency cycle: {cycle}") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for task_id in sorter.get_ready():
            heappush(ready, place[task_id])
        ordered.append(tasks[heappop(ready)])
        sorter.done(ordered[-1].id)
    return ordered
