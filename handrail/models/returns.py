"""What an agent can return. Only these change the flow of a run; its text never does."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, StrictBool

from handrail.models.base import Json, Lines, Tagged, Text, normalize_name
from handrail.models.goal import Tasks
from handrail.models.handoff import MAX_MESSAGE_BYTES


class Work(Tagged):
    """What `Done` and `Transfer` have in common."""

    output: Any = None
    tried: Lines = Field(default_factory=list)
    """Approaches that need no second try. Later workers see them; reviewers never do."""
    decided: Lines = Field(default_factory=list)
    """Choices that later workers should keep to."""
    open_questions: Lines = Field(default_factory=list)
    signals: Lines = Field(default_factory=list)
    """Those of its role's hints that it raises. With no hints, labels for the ledger."""
    shared: Json = Field(default_factory=dict)
    """Updates to the team's shared keys."""

    @property
    def keeps_output(self) -> bool:
        """Whether the task's last output stands, as it does after a transfer that brings none."""
        return isinstance(self, Transfer) and self.output is None


class Done(Work):
    """The work is ready for its check and its reviewers."""

    kind: Literal["done"] = "done"

    def __init__(self, output: Any = None, **fields: Any) -> None:
        super().__init__(output=output, **fields)


class Transfer(Work):
    """Pass the task to one of the role's `transfers_to`. With no output, the last one stands."""

    kind: Literal["transfer"] = "transfer"
    to: Text
    brief: str = ""
    expects: str = ""
    """What the receiver should produce."""

    def __init__(self, to: str = "", brief: str = "", output: Any = None, **fields: Any) -> None:
        super().__init__(**dict(fields, to=to, brief=brief, output=output))


class Failed(Tagged):
    """The turn produced no work. This uses up an attempt."""

    kind: Literal["failed"] = "failed"
    reason: str = ""
    retry: bool = True
    """False if no further attempt could do better, which ends the task."""

    def __init__(self, reason: str = "", **fields: Any) -> None:
        super().__init__(**dict(fields, reason=reason))


class Split(Tagged):
    """Have these tasks done first. The task then comes back, with their outputs as its inputs."""

    kind: Literal["split"] = "split"
    tasks: Tasks = Field(min_length=1)
    shared: Json = Field(default_factory=dict)

    def __init__(self, tasks: Any = (), **fields: Any) -> None:
        super().__init__(**dict(fields, tasks=tasks))


class Ask(Tagged):
    """Put a question to a person. The task waits, and comes back with the answer and its edits."""

    kind: Literal["ask"] = "ask"
    question: Text = Field(max_length=MAX_MESSAGE_BYTES)

    def __init__(self, question: str = "", **fields: Any) -> None:
        super().__init__(**dict(fields, question=question))


class Verdict(Tagged):
    """A reviewer's answer. The findings of a rejection reach the worker as feedback."""

    kind: Literal["verdict"] = "verdict"
    approved: StrictBool
    findings: Lines = Field(default_factory=list)
    signals: Lines = Field(default_factory=list)

    def __init__(self, approved: bool | None = None, findings: Any = (), **fields: Any) -> None:
        super().__init__(**dict(fields, approved=approved, findings=findings))


Return = Done | Transfer | Split | Ask | Failed | Verdict


def raised_signals(hints: Sequence[str], returned: Work | Verdict) -> list[str]:
    """In the hints' own words. A plain `Done`, or a plain approval, raises the first."""
    if not returned.signals and isinstance(returned, Done | Verdict):
        return list(hints[:1])
    signals = {*map(normalize_name, returned.signals)}
    return [hint for hint in hints if normalize_name(hint) in signals]


def unknown_signals(hints: Sequence[str], returned: Work | Verdict) -> list[str]:
    own = {*map(normalize_name, hints)}
    return [signal for signal in returned.signals if hints and normalize_name(signal) not in own]


def why_not_ready(hints: Sequence[str], returned: Work | Verdict) -> str | None:
    if not hints or raised_signals(hints, returned):
        return None
    return f"not ready: its return must carry one of the signals {', '.join(hints)}"
