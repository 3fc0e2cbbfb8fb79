"""`Turn`: the argument that an agent is called with."""

import threading
from collections.abc import Mapping
from contextvars import Context
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from langchain_core.runnables import RunnableConfig

from handrail.budget import Account, Reservation, Want
from handrail.calls import Meter
from handrail.models import Contract, Handoff, Json, Lease, Message, Role, Stage, Usage
from handrail.models.handoff import INBOX_SIZE, MAX_MESSAGE_BYTES
from handrail.models.spend import dollars
from handrail.models.values import TooLarge, as_text, to_json_value
from handrail.patches.pregel import Parent
from handrail.process import IsUserFile, Launcher
from handrail.state import Roster, StateView
from handrail.state.frontier import Frontier
from handrail.state.handoffs import handoff_for, turn_id
from handrail.state.shared import summarize_shared


@dataclass(frozen=True, repr=False)
class Turn:
    """One call of one agent on one task.

    handrail makes the turn and passes it to your agent. Start with `handoff`, which has the task.

    Example:
        >>> from handrail import Goal, Role, Task, Team, Turn
        >>> def shout(turn: Turn) -> str:
        ...     return turn.handoff.brief.upper()
        >>> goal = Goal(id="greet", tasks=[Task(id="hello", brief="Hello")])
        >>> Team([Role(id="writer", agent=shout)]).run(goal).tasks["hello"].output
        'HELLO'
    """

    run_id: str
    workdir: Path
    """The turn's private clone, or the team's folder if there is no workspace."""
    protected: tuple[str, ...] | None
    """The globs of the files that no task may change, or None if there is no workspace."""

    # The fields below are for the runtime. An agent does not need them.
    meter: Meter
    view: StateView
    roster: Roster
    lease: Lease
    launcher: Launcher
    is_user_file: IsUserFile | None = None
    graphs: Parent | None = None
    """What follows the LangGraph graphs that the agent invokes."""
    config: RunnableConfig | None = None
    """What the agent has of the LangGraph config around the run."""
    variables: Context = field(default_factory=Context)
    """The context variables of the code that drives the run."""
    is_abandoned: threading.Event = field(default_factory=threading.Event)
    """Set if the turn ended while a thread of its agent may still be running."""
    outbox: list[Message] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    shared_read: Json = field(default_factory=dict)
    """A summary of the shared keys that the agent read, for a replay to compare."""
    was_accessed: threading.Event = field(default_factory=threading.Event)
    """Set when the agent calls `current_turn`."""

    @cached_property
    def id(self) -> str:
        """The turn's id, which you can use as an idempotency key.

        It stays the same when the turn starts again after a cap, a stop, a kill or a provider's
        error. A new attempt has a new id.
        """
        return turn_id(self.run_id, self.view, self.lease)

    @property
    def account(self) -> Account:
        return self.meter.account

    @property
    def goal_id(self) -> str:
        return self.view.goal.id

    @cached_property
    def role(self) -> Role:
        """The role that is taking this turn."""
        return self.roster.role_for(self.lease.role, self.lease.task_id)

    @property
    def contract(self) -> Contract:
        """The team's rules for working together, such as `max_children` and the coordinator."""
        return self.roster.contract(self.view.limits)

    @cached_property
    def handoff(self) -> Handoff:
        """The task, with its inputs, the work so far and any feedback."""
        return handoff_for(self.view, self.roster, self.lease)

    @property
    def frontier(self) -> Frontier:
        """Every task's status, stage and role when the turn began, by task id."""
        return Frontier(self.view, self.lease)

    @cached_property
    def shared(self) -> Mapping[str, Any]:
        """The team's shared keys when the turn began. Update them with `Done(shared=...)`."""
        is_review = self.lease.stage == Stage.REVIEW
        values = {} if is_review else self.roster.shared.read(self.view.state["shared"])
        self.shared_read.update(summarize_shared(values))
        return MappingProxyType(values)

    @cached_property
    def inbox(self) -> list[Message]:
        """The messages to this role about this task, oldest first."""
        return [message.model_copy(deep=True) for message in inbox_of(self.view, self.lease)]

    def send(self, to: str, payload: Any) -> None:
        """Send a message to a role. It is delivered when this turn is recorded.

        Args:
            to: The id of a role that is not a reviewer.
            payload: Text, or any value that can be stored as JSON.

        Raises:
            ValueError: The sender or the receiver is not allowed, the message is too large, or
                the receiver's inbox is full.
        """
        recipient = self.roster.recipient(to)
        if self.role.lane == "reviewer":
            raise ValueError("a reviewer sends no messages: its findings go in its verdict")
        if recipient is None:
            allowed = [name for name in self.roster.roles if name not in self.roster.reviewers]
            raise ValueError(f"cannot write to {to!r}, only to {', '.join(allowed)}")
        too_long = ValueError(f"a message may have at most {MAX_MESSAGE_BYTES:,} bytes")
        try:  # the limit is on the plain text, and JSON escapes can make it six times as long
            payload = to_json_value(payload, 6 * MAX_MESSAGE_BYTES + 2)
        except TooLarge:
            raise too_long from None
        if len(as_text(payload).encode()) > MAX_MESSAGE_BYTES:
            raise too_long
        task_id = self.lease.task_id
        waiting = [each.to for each in self.view.mail(task_id)]
        if [*waiting, *(each.to for each in self.outbox)].count(recipient.id) >= INBOX_SIZE:
            raise ValueError(f"the inbox of {recipient.id} is full, with {INBOX_SIZE} messages")
        message = Message(sender=self.role.id, to=recipient.id, task_id=task_id, payload=payload)
        self.outbox.append(message)

    def reserve(self, tokens: int = 0, usd: float | None = None) -> Reservation:
        """Reserve the most that a call can cost. Use the result in `with` or `async with`.

        Use it for a cost that handrail cannot meter. A model call inside it is not counted again.
        Entering it waits while other turns' reservations may still be refunded. If the amount
        can never fit, the turn ends, and the task does not lose an attempt. Call `settle` with
        the real cost, or the whole reservation is charged.

        Args:
            tokens: The most tokens that the call can use.
            usd: The most dollars that the call can cost. By default, the tokens at the dearer of
                the role's two prices. Under a dollar cap, the role needs a `price` for that.
        """
        price = self.role.price if usd is None else None
        if price is None and usd is None and tokens and self.account.free()[1] is not None:
            self.meter.stop_run(
                f"it reserved {tokens:,} tokens and no dollars, so a dollar cap cannot be "
                "enforced. Give `usd` to `reserve` too, or give the role a `price`"
            )
        per_token = max(price.input, price.output) / 1e6 if price else None
        most = Usage(tokens=tokens, usd=dollars(usd or tokens * (per_token or 0)))
        return Reservation(self.account, Want(most), per_token)

    def __repr__(self) -> str:
        return f"Turn(id={self.id!r}, handoff={self.handoff!r}, inbox={self.inbox!r})"


def inbox_of(view: StateView, lease: Lease) -> list[Message]:
    return [view.receipt(posted.receipt).messages[posted.place] for posted in lease.inbox]
