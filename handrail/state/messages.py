"""What one role tells another."""

from typing import Any, NamedTuple

from handrail.state.record import Record

INBOX_SIZE = 100
"""Messages of one task that may wait for one role."""
MAX_MESSAGE_BYTES = 1_000_000


class Message(Record):
    sender: str
    to: str
    task_id: str
    """The task that it was sent from, which pays for the turn that it wakes."""
    payload: Any = None


class Posted(NamedTuple):
    """Where a waiting message is stored."""

    receipt: int
    place: int
    to: str
