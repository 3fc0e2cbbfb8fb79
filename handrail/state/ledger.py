"""The record of a run: every assignment, refusal, charge and stop, with its reason."""

from enum import StrEnum

from handrail.state.record import Record
from handrail.state.spend import Usage


class Kind(StrEnum):
    OPENED = "opened"
    NOTICE = "notice"
    CONTRACT = "contract"
    PHASE = "phase"
    ASSIGNED = "assigned"
    CHARGED = "charged"
    CHECKING = "checking"
    RETURNED = "returned"
    SENT = "sent"
    ASKED = "asked"
    ANSWERED = "answered"
    STALE = "stale"
    PLANNED = "planned"
    REPLACED = "replaced"
    REFUSED = "refused"
    READY = "ready"
    HELD = "held"
    HANDED_OFF = "handed_off"
    APPROVED = "approved"
    LANDED = "landed"
    ACCEPTED = "accepted"
    UNCHANGED = "unchanged"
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
    gate: str | None = None
    """Of a refusal that sent work back: `handoff`, `scope`, `verdict`, `landing` or `audit`."""

    @property
    def subject(self) -> str:
        return " ".join(filter(None, [self.task_id, self.role and f"({self.role})"]))

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}".rstrip() + f": {self.reason}"
