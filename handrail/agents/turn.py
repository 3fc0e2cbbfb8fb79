"""What an agent is given."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from handrail.budget import Account, Reservation, Want
from handrail.process import Launcher
from handrail.state import (
    GOAL,
    Handoff,
    Lease,
    Message,
    Role,
    Roster,
    Stage,
    StateView,
    TaskStatus,
    Usage,
    handoff_for,
)
from handrail.state.messages import INBOX_SIZE, MAX_MESSAGE_BYTES
from handrail.state.plain import as_text, plain
from handrail.state.record import Json, Record
from handrail.state.shared import in_brief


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
        return iter(self._view.task_ids)

    def __len__(self) -> int:
        return len(self._view.task_ids)

    def counts(self) -> dict[str, int]:
        counted = Counter(map(self._view.status, self))
        return {status.value: counted[status] for status in TaskStatus}

    def nearest(self, task_id: str, most: int = 20) -> list[Standing]:
        """The task, then what it needs, what needs it, what is under way and what is next."""
        view = self._view
        planned = view.planned(task_id)
        near = [
            task_id,
            *view.needs(task_id)[:most],
            *planned.dependants[:most],
            *(lease.task_id for lease in view.leases.values() if lease.task_id),
            *(item[-1] for item in view.state["queue"][:most]),
        ]
        return [self[name] for name in list(dict.fromkeys(near))[:most] if name != GOAL]


@dataclass(frozen=True, repr=False)
class Turn:
    """One call of one agent on one task."""

    run_id: str
    workdir: Path
    """The turn's private clone or, with no workspace, the team's folder."""
    protected: tuple[str, ...] | None
    """The workspace's protected globs. None if there is no workspace."""

    # The runtime's side of the turn. An agent has no need of these.
    account: Account
    view: StateView
    roster: Roster
    lease: Lease
    launcher: Launcher
    outbox: list[Message] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    glimpsed: Json = field(default_factory=dict)

    @property
    def id(self) -> str:
        """The same if the turn is run again after a crash: use it as an idempotency key."""
        return f"{self.run_id}/{self.lease.id}"

    @property
    def goal_id(self) -> str:
        return self.view.goal.id

    @property
    def role(self) -> Role:
        return self.roster.roles[self.lease.role]

    @cached_property
    def handoff(self) -> Handoff:
        return handoff_for(self.view, self.roster, self.lease)

    @property
    def frontier(self) -> Frontier:
        return Frontier(self.view)

    @cached_property
    def shared(self) -> Mapping[str, Any]:
        """The team's shared keys as the turn began. Update them with `Done(shared=...)`."""
        is_review = self.lease.stage == Stage.REVIEW
        values = {} if is_review else self.roster.shared.read(self.view.state["shared"])
        self.glimpsed.update(in_brief(values))
        return MappingProxyType(values)

    @cached_property
    def inbox(self) -> list[Message]:
        """The messages to this role about this task, oldest first."""
        found = (
            self.view.receipt(posted.receipt).messages[posted.place] for posted in self.lease.inbox
        )
        return [message.model_copy(deep=True) for message in found]

    def send(self, to: str, payload: Any) -> None:
        """Write to a role. The message is delivered when this turn is recorded."""
        recipient = self.roster.recipient(to)
        if self.role.lane == "reviewer":
            raise ValueError("a reviewer sends no messages: its findings go in its verdict")
        if recipient is None:
            allowed = [name for name in self.roster.roles if name not in self.roster.reviewers]
            raise ValueError(f"cannot write to {to!r}, only to {', '.join(allowed)}")
        if len(as_text(payload := plain(payload)).encode()) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message may have at most {MAX_MESSAGE_BYTES:,} bytes")
        waiting = [each.to for each in self.view.mail(self.lease.task_id)]
        if [*waiting, *(each.to for each in self.outbox)].count(recipient.id) >= INBOX_SIZE:
            raise ValueError(f"the inbox of {recipient.id} is full, with {INBOX_SIZE} messages")
        self.outbox.append(
            Message(
                sender=self.role.id, to=recipient.id, task_id=self.lease.task_id, payload=payload
            )
        )

    def __repr__(self) -> str:
        return f"Turn(id={self.id!r}, handoff={self.handoff!r}, inbox={self.inbox!r})"

    def reserve(self, tokens: int = 0, usd: float = 0.0) -> Reservation:
        """Reserve the most that a call can cost, with `with` or `async with`.

        This waits while other turns' reservations may still be refunded. When none can be, it ends
        the turn, and no attempt is used.
        """
        return Reservation(self.account, Want(Usage(tokens=tokens, usd=usd)))
