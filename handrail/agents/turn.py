"""What an agent is given."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from handrail.budget import Account, Reservation, Want
from handrail.models import Contract, Handoff, Json, Lease, Message, Role, Stage, Usage
from handrail.models.handoff import INBOX_SIZE, MAX_MESSAGE_BYTES
from handrail.models.values import TooLarge, as_text, to_json_value
from handrail.process import Launcher
from handrail.process.stray_writes import IsUsers
from handrail.state import Roster, StateView
from handrail.state.frontier import Frontier
from handrail.state.handoffs import handoff_for
from handrail.state.shared import summarize_shared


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
    is_users: IsUsers | None = None
    ran_out: threading.Event = field(default_factory=threading.Event)
    """Set if a limit on its time or its model calls has ended it."""
    outbox: list[Message] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    glimpsed: Json = field(default_factory=dict)
    reached: threading.Event = field(default_factory=threading.Event)
    """Set by `current_turn`."""

    @property
    def id(self) -> str:
        """The same if the turn is run again after a crash: use it as an idempotency key."""
        return f"{self.run_id}/{self.lease.id}"

    @property
    def goal_id(self) -> str:
        return self.view.goal.id

    @cached_property
    def role(self) -> Role:
        return self.roster.acting(self.lease.role, self.lease.task_id)

    @property
    def contract(self) -> Contract:
        return self.roster.contract(self.view.limits)

    @cached_property
    def handoff(self) -> Handoff:
        return handoff_for(self.view, self.roster, self.lease)

    @property
    def frontier(self) -> Frontier:
        """As it stood when the turn began."""
        return Frontier(self.view, self.lease)

    @cached_property
    def shared(self) -> Mapping[str, Any]:
        """The team's shared keys as the turn began. Update them with `Done(shared=...)`."""
        is_review = self.lease.stage == Stage.REVIEW
        values = {} if is_review else self.roster.shared.read(self.view.state["shared"])
        self.glimpsed.update(summarize_shared(values))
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
        too_long = ValueError(f"a message may have at most {MAX_MESSAGE_BYTES:,} bytes")
        try:  # text is counted without its escapes, which may make it six times as long
            payload = to_json_value(payload, 6 * MAX_MESSAGE_BYTES + 2)
        except TooLarge:
            raise too_long from None
        if len(as_text(payload).encode()) > MAX_MESSAGE_BYTES:
            raise too_long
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
