"""The record of a run: every assignment, refusal, charge and stop, with its reason."""

from enum import StrEnum

from handrail.state.record import Record
from handrail.state.spend import Usage


class Kind(StrEnum):
    OPENED = "opened"
    NOTICE = "notice"
    ASSIGNED = "assigned"
    CHARGED = "charged"
    RETURNED = "returned"
    SENT = "sent"
    ASKED = "asked"
    ANSWERED = "answered"
    STALE = "stale"
    PLANNED = "planned"
    REPLACED = "replaced"
    REFUSED = "refused"
    HANDED_OFF = "handed_off"
    APPROVED = "approved"
    LANDED = "landed"
    ACCEPTED = "accepted"
    AUDITED = "audited"
    UNDONE = "undone"
    FAILED = "failed"
    BLOCKED = "blocked"
    REOPENED = "reopened"
    STOPPED = "stopped"
    WAITING = "waiting"
    DONE = "done"


class Entry(Record):
    step: int
    """How many turns had been collected."""
    kind: Kind
    task_id: str | None = None
    role: str | None = None
    reason: str
    usage: Usage | None = None
    """The amount of a charge."""
