"""What a turn can see of the other tasks. It is read-only, and has no agent's work or notes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from handrail.models import GOAL, PASSED, Json, Lease, Record, Remaining, Stage, TaskStatus
from handrail.state.handoffs import remaining
from handrail.state.view import StateView

MOST = 20
"""The most tasks in any list that is given here. `counts` covers all tasks."""

_HELD_UP = (TaskStatus.BLOCKED, TaskStatus.WAITING, TaskStatus.FAILED)


class TaskSummary(Record):
    """A task as the turns of other tasks see it."""

    id: str
    status: TaskStatus
    stage: Stage
    role: str | None
    after: list[str]
    writes: list[str]


class Frontier(Mapping[str, TaskSummary]):
    """Every task by id, as `turn.frontier` gives it."""

    def __init__(self, view: StateView, lease: Lease) -> None:
        self._view, self._lease = view, lease

    def __getitem__(self, task_id: str) -> TaskSummary:
        task, progress = self._view.task(task_id), self._view.progress(task_id)
        return TaskSummary(
            id=task_id,
            status=progress.status,
            stage=progress.stage,
            role=progress.role or task.role,
            after=task.after,
            writes=task.writes,
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.task_ids)

    def __len__(self) -> int:
        return len(self._view.task_ids)

    @property
    def owns(self) -> list[str]:
        """The task of this turn, and then the role's other tasks that are not over."""
        lease, tasks = self._lease, self._view.state["tasks"]
        others = (
            name
            for name, progress in self._view.state["frontier"].items()
            if (progress.get("role") or tasks[name]["task"].get("role")) == lease.role
            and self._view.status(name) in (TaskStatus.OPEN, TaskStatus.WAITING)
            and name != lease.task_id
        )
        return _first([lease.task_id, *_first(others)])

    @property
    def ready(self) -> list[str]:
        """The tasks that are queued for a turn, the next one first."""
        return _first(item[-1] for item in self._view.state["queue"])

    @property
    def blocked(self) -> list[str]:
        """The tasks that wait for another task or for a person, or have failed."""
        return _first(
            name
            for name, progress in self._view.state["frontier"].items()
            if progress.get("status") in _HELD_UP
            or (progress.get("waits") and self._view.status(name) == TaskStatus.OPEN)
        )

    @property
    def done(self) -> list[str]:
        return _first(name for name in self if self._view.status(name) in PASSED)

    @property
    def budget(self) -> Remaining:
        return remaining(self._view, self._lease.task_id, self._lease.role)

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(map(self._view.status, self))
        return {status.value: counted[status] for status in TaskStatus}

    @property
    def nearest(self) -> list[TaskSummary]:
        """The task, then what it needs, what needs it, what is under way and what is next."""
        view, task_id = self._view, self._lease.task_id
        near = [
            task_id,
            *view.needs(task_id)[:MOST],
            *view.planned(task_id).dependants[:MOST],
            *(lease.task_id for lease in view.leases.values() if lease.task_id),
            *self.ready,
        ]
        return [self[name] for name in _first(dict.fromkeys(near))]

    def projection(self) -> Json:
        """Give all this as JSON, at a size that does not grow with the run."""
        return {
            "counts": self.counts,
            "owns": self.owns,
            "ready": self.ready,
            "blocked": self.blocked,
            "done": self.done,
            "budget": self.budget.model_dump(),
            "tasks": [
                task.model_dump(mode="json") | {"after": task.after[:MOST]} for task in self.nearest
            ],
        }


def _first(task_ids: Iterable[str]) -> list[str]:
    return list(islice((name for name in task_ids if name != GOAL), MOST))
