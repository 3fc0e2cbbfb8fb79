"""What the user asks for: a goal, its tasks, and the repository to work on."""

import warnings
from collections.abc import Sequence, Sized
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from handrail.errors import unknown
from handrail.models.base import Lines, Name, Names, OneOrMany, Text, UserRecord, Words
from handrail.models.globs import Globs
from handrail.secrets import URL_PASSWORD, without_login

MAX_TASKS = 100_000
GOAL = "(goal)"
"""The task that stands for the whole. It is the coordinator's, and has the goal's check."""
RESERVED_IDS = (GOAL, "__overwrite__")  # LangGraph takes the second for an instruction


class Task(UserRecord):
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


class Goal(UserRecord):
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


# pydantic has a deprecated method of that name, which the field takes the place of.
warnings.filterwarnings("ignore", 'Field name "copy" in "Workspace" shadows')


class Workspace(UserRecord):
    """Work starts from the repository's `HEAD`, and lands on the branch `handrail/<run id>`."""

    repo: Path = Path()
    """The repository's top folder."""
    protected: Globs = Field(default_factory=list)
    """Files that no task may change, whatever its `writes`."""
    setup: Text | None = None
    """A shell command that prepares each private clone, and again if what it reads has changed."""
    copy: Globs = Field(default_factory=list)  # type: ignore[assignment]
    """Ignored files of the checkout, such as `.env`, to put in each clone. They never land."""
    guard: Text | None = None
    """A shell command that must stay green after every landing."""
    sandbox: bool = True
    """Whether what starts in a clone can write only there, to its own temp folder and to caches."""
    writable: Annotated[list[Path], OneOrMany] = Field(default_factory=list)
    """More paths that the sandbox lets it write to. One that is missing is made as a folder."""
    wrapper: Words = Field(default_factory=list)
    """A command, such as bubblewrap, around all that runs in `{workdir}`. It replaces `sandbox`."""
    remote: Text | None = None
    """A git remote's name or URL, from which workers fetch `HEAD`. By default the store has it."""

    @field_validator("remote")
    @classmethod
    def _with_no_login(cls, remote: str | None) -> str | None:
        if remote and (URL_PASSWORD.search(remote) or without_login(remote) != remote):
            raise ValueError("it holds a login, and is stored; workers use their own credentials")
        return remote
