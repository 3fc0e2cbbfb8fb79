"""The record of a run: every assignment, refusal, charge and stop, with its reason."""

from collections.abc import Callable
from enum import StrEnum
from operator import eq
from typing import Any, Self

from pydantic import Field, model_validator

from handrail.models.base import Json, Record
from handrail.models.format1 import migrated_entry
from handrail.models.spend import Usage


class Kind(StrEnum):
    """What a ledger entry records. Each member equals its name in lower case.

    Example:
        >>> from handrail.state import Kind
        >>> Kind.REFUSED == "refused"
        True
    """

    OPENED = "opened"
    NOTICE = "notice"
    EDITED = "edited"
    CONTRACT = "contract"
    PHASE = "phase"
    ASSIGNED = "assigned"
    CHARGED = "charged"
    CHECKING = "checking"
    RETURNED = "returned"
    SENT = "sent"
    ASKED = "asked"
    ANSWERED = "answered"
    TOLD = "told"
    AMENDED = "amended"
    CANCELLED = "cancelled"
    STALE = "stale"
    PLANNED = "planned"
    REPLACED = "replaced"
    REFUSED = "refused"
    READY = "ready"
    HELD = "held"
    HANDED_OFF = "handed_off"
    ESCALATED = "escalated"
    APPROVED = "approved"
    LANDED = "landed"
    ACCEPTED = "accepted"
    UNCHANGED = "unchanged"
    AUDITED = "audited"
    UNDONE = "undone"
    FLAKY = "flaky"
    SYNCED = "synced"
    FAILED = "failed"
    BLOCKED = "blocked"
    REOPENED = "reopened"
    STOPPED = "stopped"
    WAITING = "waiting"
    DONE = "done"


QUOTING_CODES = ("custom", "gate")
"""With these codes the text is the user's own, so it is part of the decision."""


class Reason:
    """Why something was decided: a stable code, its wording, and the values behind it.

    A replay compares the code and the data, so the wording is free to change. Leave out of the data
    what is only quoted from an agent or a check: a replay is given the same text anyway.

    Example:
        >>> Reason("max_steps", "the run has used all 3 turns", limit=3).data
        {'limit': 3}
    """

    def __init__(self, code: str, text: str, /, **data: Any) -> None:
        self.code, self.text, self.data = code, text, data

    @classmethod
    def of(cls, given: "Reason | str") -> "Reason":
        """Plain text comes from the user's own node or gate, and gets the code `custom`."""
        return given if isinstance(given, Reason) else cls("custom", given)

    def __str__(self) -> str:
        return self.text


class Entry(Record):
    """One line of a run's ledger.

    Match on `kind` and `code`, which never change. `reason` is for people, and may be reworded.

    Example:
        >>> entry = Entry(step=1, kind="accepted", task_id="intro", code="passed", reason="fine")
        >>> print(entry)
        accepted intro: fine
    """

    step: int
    """How many turns had finished when it was written."""
    kind: Kind
    """What happened."""
    task_id: str | None = None
    role: str | None = None
    code: str
    """Why it happened, as a short stable string such as `check_failed`."""
    data: Json = Field(default_factory=dict)
    """The values behind the code, such as the limit that was reached."""
    reason: str
    """The same in words."""
    usage: Usage | None = None
    """The amount of a charge."""
    gate: str | None = None
    """The gate that sent the work back: `handoff`, `scope`, `verdict`, `landing` or `audit`."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, given: Any) -> Any:
        return migrated_entry(given) if isinstance(given, dict) and "code" not in given else given

    @classmethod
    def of(cls, step: int, kind: Kind, reason: Reason | str, **fields: Any) -> Self:
        why = Reason.of(reason)
        return cls(step=step, kind=kind, code=why.code, data=why.data, reason=why.text, **fields)

    def difference(self, later: "Entry", alike: Callable[[Any, Any], bool] = eq) -> str | None:
        """Name the first field that shows `later` to be another decision, or give None.

        Our own wording does not count, and nor does data that this entry lacks, since a later
        release may add some.
        """
        for name in ("kind", "step", "task_id", "role", "usage", "gate"):
            if not alike(getattr(self, name), getattr(later, name)):
                return name
        if self.code in QUOTING_CODES:
            return None if alike(self.reason, later.reason) else "reason"
        if self.code != later.code:
            # In format 1, a user's sentence that looks like one of ours is given our code.
            return None if alike(self.reason, later.reason) else "code"
        is_same = all(alike(value, later.data.get(name)) for name, value in self.data.items())
        return None if is_same else "data"

    def __eq__(self, other: object) -> bool:
        """Entries are equal if they record the same decision, however each release words it."""
        return isinstance(other, Entry) and not (self.difference(other) and other.difference(self))

    def __hash__(self) -> int:
        return hash((self.step, self.kind, self.task_id, self.role))

    @property
    def subject(self) -> str:
        return " ".join(filter(None, [self.task_id, self.role and f"({self.role})"]))

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}".rstrip() + f": {self.reason}"


class Decision(Record):
    """What one gate decided in a step."""

    gate: str
    """A gate of the graph such as `handoff`, or `check`, `readiness` or the name of your own."""
    admitted: bool
    reason: str
