"""What an agent is given."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from handrail.budget import Account, Reservation, Want
from handrail.state import Handoff, Limits, Role, Stage, StateView, TaskStatus, Usage
from handrail.state.record import Record


class Standing(Record):
    """A task as other lanes see it. It holds nothing that an agent wrote."""

    id: str
    status: TaskStatus
    stage: Stage
    role: str | None
    after: list[str]
    writes: list[str]


class Frontier(Mapping[str, Standing]):
    """Every task by id, as it stood when the turn began."""

    def __init__(self, view: StateView) -> None:
        self._view = view

    def __getitem__(self, task_id: str) -> Standing:
        task, progress = self._view.task(task_id), self._view.progress(task_id)
        return Standing(
            id=task_id,
            status=progress.status,
            stage=progress.stage,
            role=progress.role or task.role,
            after=task.after,
            writes=task.writes,
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.state["tasks"])

    def __len__(self) -> int:
        return len(self._view.state["tasks"])

    def counts(self) -> dict[str, int]:
        counted = Counter(map(self._view.status, self))
        return {status.value: counted[status] for status in TaskStatus}

    def nearest(self, task_id: str, most: int = 20) -> list[Standing]:
        """The task, then what it needs, what needs it, what is under way and what is next."""
        view = self._view
        planned = view.planned(task_id)
        near = [
            task_id,
            *planned.task.after[:most],
            *planned.dependants[:most],
            *(lease.task_id for lease in view.leases.values() if lease.task_id),
            *(item[-1] for item in view.state["queue"][:most]),
        ]
        return [self[name] for name in list(dict.fromkeys(near))[:most]]


@dataclass(frozen=True)
class Turn:
    """One call of one agent on one task."""

    id: str
    """The same if the turn is run again after a crash: use it as an idempotency key."""
    run_id: str
    goal_id: str
    role: Role = field(repr=False)
    handoff: Handoff
    limits: Limits = field(repr=False)
    workdir: Path
    """The turn's private clone or, with no workspace, the team's folder."""
    frontier: Frontier = field(repr=False)
    protected: tuple[str, ...] | None = field(repr=False)
    """The workspace's protected globs. None if there is no workspace."""
    account: Account = field(repr=False)
    read_shared: Callable[[], dict[str, Any]] = field(repr=False)

    @cached_property
    def shared(self) -> Mapping[str, Any]:
        """The team's shared keys as the turn began. Update them with `Done(shared=...)`."""
        return MappingProxyType(self.read_shared())

    def reserve(self, tokens: int = 0, usd: float = 0.0) -> Reservation:
        """Reserve the most that a call can cost, with `with` or `async with`.

        This waits while other turns' reservations may still be refunded. When none can be, it ends
        the turn, and no attempt is used.
        """
        return Reservation(self.account, Want(Usage(tokens=tokens, usd=usd)))
