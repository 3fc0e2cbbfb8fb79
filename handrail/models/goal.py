"""What the user asks for: a goal, its tasks, and the repository to work on."""

import re
import warnings
from collections.abc import Sequence, Sized
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from handrail.errors import plural, unknown
from handrail.models.base import Lines, Name, Names, OneOrMany, Text, UserRecord, Words
from handrail.models.checks import Check
from handrail.models.globs import Glob, Globs
from handrail.secrets import URL_PASSWORD, without_login

MAX_TASKS = 100_000
GOAL = "(goal)"
"""The id of the task for the goal as a whole. It is the coordinator's, and has the goal's check."""
RESERVED_IDS = (GOAL, "__overwrite__")  # LangGraph reads the key `__overwrite__` as a command


def _number_of_tasks(given: Any) -> Any:
    if isinstance(given, bool | list | tuple):
        raise ValueError("must be a number: how many of the tasks in `after` must be accepted")
    return given


class Task(UserRecord):
    """One piece of a goal, which is worked on, checked and reviewed as a unit.

    Example:
        >>> from handrail import Task
        >>> Task(id="fix", brief="Fix the parser", writes="src/*.py", check="pytest").writes
        ['src/*.py']
    """

    id: Name
    """The task's name, which is unique in its goal."""
    brief: str = ""
    """What the worker should do."""
    role: Name | None = None
    """The worker role that starts the task. By default, the least busy worker."""
    after: Names = Field(default_factory=list)
    """The ids of tasks that must be accepted first. Their outputs are this task's `inputs`."""
    need: Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_number_of_tasks)] = None
    """How many of `after` must be accepted, once they have all ended. By default, all of them."""
    writes: Globs = Field(default_factory=list)
    """Globs of the files that the task may change, from the repository root. Empty is read-only."""
    shares: Globs | None = None
    """Globs of files that it may change beside other tasks. `[]` leaves out the workspace's."""
    check: Check = None
    """A shell command that must exit with 0, or a function of the output that must return None."""
    rubric: str = ""
    """The criteria by which the reviewers judge the work."""
    reviewers: Names | None = None
    """The roles that must all approve the work. By default, every reviewer. Give `[]` for none."""
    approval: bool = False
    """Whether a person must approve the work, after its reviewers and before it lands."""
    priority: int = 0
    """Tasks with a higher priority start first."""
    estimate: float | None = Field(default=None, ge=0)
    """The expected duration in seconds, used to start the longest chain of tasks first."""


def _not_too_many(tasks: Any) -> Any:
    if isinstance(tasks, Sized) and len(tasks) > MAX_TASKS:
        raise ValueError(f"there are {len(tasks):,}, and a run takes at most {MAX_TASKS:,}")
    return tasks


NotTooMany = BeforeValidator(_not_too_many)
Tasks = Annotated[list[Task], NotTooMany]


class Goal(UserRecord):
    """What a team should achieve: a list of tasks, or an objective for a coordinator to plan.

    Example:
        >>> from handrail import Goal, Task
        >>> goal = Goal(id="notes", tasks=[Task(id="draft"), Task(id="edit", after="draft")])
        >>> goal.tasks[1].after
        ['draft']
    """

    id: Name
    """The goal's name, from which a run's default id is made."""
    objective: str = ""
    """What the team should achieve. Every agent is told this."""
    constraints: Lines = Field(default_factory=list)
    """Rules that every worker and reviewer is given, word for word."""
    tasks: Tasks = Field(default_factory=list)
    """The tasks. If there are none, the team's coordinator plans them."""
    writes: Globs = Field(default_factory=list)
    """Globs that limit the `writes` of the tasks that agents plan."""
    check: Check = None
    """A shell command or a function that the combined work must pass, once the tasks are done."""
    rubric: str = ""
    """The criteria by which the reviewers judge the combined work."""

    def all_globs(self, workspace: "Workspace | None") -> list[str]:
        """Return every glob of files that some task may change."""
        own = (glob for task in self.tasks for glob in (*task.writes, *(task.shares or ())))
        return list(dict.fromkeys([*self.writes, *own, *(workspace.shares if workspace else ())]))

    @model_validator(mode="after")
    def _check_task_ids(self) -> Self:
        ids: dict[str, None] = {}
        for task in self.tasks:
            if task.id in ids:
                raise ValueError(f"two tasks have the id {task.id!r}")
            ids[unreserved(task.id)] = None
        for task in self.tasks:
            for needed in task.after:
                if needed not in ids:
                    raise ValueError(f"task {task.id!r} comes after {unknown('task', needed, ids)}")
            if problem := why_need_is_too_high(task):
                raise ValueError(problem)
        in_task_order(self.tasks)
        return self


def why_need_is_too_high(task: Task) -> str | None:
    if not task.need or task.need <= (count := len({*task.after})):
        return None
    return (
        f"task {task.id!r} has need={task.need}, and comes after {plural(count, 'task')}, "
        "so it could never start; lower its need, or add tasks to its after"
    )


def unreserved(name: str) -> str:
    if name in RESERVED_IDS:
        raise ValueError(f"handrail reserves the name {name!r}; give another id")
    return name


def in_task_order(tasks: Sequence[Task]) -> list[Task]:
    """Return the tasks as listed, but each after its dependencies. A cycle is a `ValueError`."""
    position = {task.id: index for index, task in enumerate(tasks)}
    if all(position.get(each, -1) < position[task.id] for task in tasks for each in task.after):
        return list(tasks)  # the usual case, and much quicker
    sorter = TopologicalSorter(
        {task.id: [each for each in task.after if each in position] for task in tasks}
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
            heappush(ready, position[task_id])
        ordered.append(tasks[heappop(ready)])
        sorter.done(ordered[-1].id)
    return ordered


def _one_path(given: Any) -> Any:
    """A missing path is created, and a blank one is the current folder, so refuse a likely slip."""
    if not isinstance(given, str | PathLike) or not str(given).strip():
        raise ValueError(
            f"must be a path, not {given!r}; in YAML, the home folder is '~' in quotes"
        )
    if isinstance(given, str) and re.search(r"^\$|\*", given):
        raise ValueError(f"{given!r} is taken as it is, with no $NAME or *; only ~ is filled in")
    return given


_IN_A_MESSAGE = ("id", "title", "brief", "role")

# The field `copy` replaces a deprecated method of pydantic's, on purpose.
warnings.filterwarnings("ignore", 'Field name "copy" in "Workspace" shadows')


class Workspace(UserRecord):
    """The git repository that a team works on. Each turn gets a private clone of it.

    Work starts from the repository's `HEAD`, and lands on the branch `handrail/<run id>`.

    Example:
        >>> from handrail import Workspace
        >>> Workspace(repo=".", protected="tests/**", guard="make lint").protected
        ['tests/**']
    """

    repo: Path = Path()
    """The repository's top folder."""
    protected: Globs = Field(default_factory=list)
    """Globs of the files that no task may change, whatever its `writes`."""
    shares: Globs = Field(default_factory=list)
    """Globs of files that every task may change, side by side. They are merged at landing."""
    setup: Text | None = None
    """A shell command that prepares each clone. It runs again if a file that it reads changes."""
    copy: Globs = Field(default_factory=list)  # type: ignore[assignment]
    """Globs of untracked files, such as `.env`, to copy into each clone. They never land."""
    guard: Text | None = None
    """A shell command that must still pass after every landing."""
    guard_report: Glob | None = None
    """The JUnit XML file that the guard writes. Tests that failed at the start may then fail."""
    commit_message: Text | None = None
    """The message of each commit, with `{id}`, `{title}`, `{brief}` and `{role}` filled in."""
    hooks: bool = True
    """Whether each commit goes through the repository's `pre-commit` and message hooks."""
    sandbox: bool = True
    """Whether a process in a clone can write only to that clone, its temp folder and caches."""
    writable: Annotated[list[Annotated[Path, BeforeValidator(_one_path)]], OneOrMany] = Field(
        default_factory=list
    )
    """More paths that the sandbox allows writes to. A missing path is created as a folder."""
    wrapper: Words = Field(default_factory=list)
    """A command, such as bubblewrap, that wraps each process in `{workdir}`. Replaces `sandbox`."""
    remote: Text | None = None
    """The git remote (name or URL) from which remote workers fetch. By default, the database."""

    @model_validator(mode="after")
    def _check_landing_settings(self) -> Self:
        if self.guard_report and not self.guard:
            raise ValueError("guard_report names the file that the guard writes, so give a guard")
        for name in re.findall(r"\{(\w+)\}", self.commit_message or ""):
            if name not in _IN_A_MESSAGE:
                raise ValueError(f"commit_message: {unknown('placeholder', name, _IN_A_MESSAGE)}")
        return self

    @field_validator("repo", "writable")
    @classmethod
    def _require_known_home(cls, given: Path | list[Path]) -> Path | list[Path]:
        for path in given if isinstance(given, list) else [given]:
            try:
                path.expanduser()
            except RuntimeError:
                raise ValueError(f"{path} names an unknown user; for your home, write ~/") from None
        return given

    @field_validator("remote")
    @classmethod
    def _refuse_login(cls, remote: str | None) -> str | None:
        if remote and (URL_PASSWORD.search(remote) or without_login(remote) != remote):
            raise ValueError(
                "it holds a login, which would be stored; remove it, as workers log in themselves"
            )
        return remote
