"""What an agent can return. Only these records steer a run; an agent's text never does."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, StrictBool

from handrail.models.base import Json, Lines, PublicRecord, Tagged, Text, normalize_name
from handrail.models.goal import Tasks
from handrail.models.handoff import MAX_MESSAGE_BYTES


class Work(Tagged, PublicRecord):
    """The fields that `Done` and `Transfer` have in common."""

    output: Any = None
    """The work itself: any value that can be stored as JSON."""
    tried: Lines = Field(default_factory=list)
    """Approaches that need no second try. Later workers see them; reviewers never do."""
    decided: Lines = Field(default_factory=list)
    """Choices that later workers should keep to."""
    open_questions: Lines = Field(default_factory=list)
    """What is still unknown, for the next worker."""
    signals: Lines = Field(default_factory=list)
    """Which of the role's `hints` the work raises. If the role has none, labels for the ledger."""
    shared: Json = Field(default_factory=dict)
    """Updates to the team's shared keys."""

    @property
    def keeps_output(self) -> bool:
        """Whether the task keeps its previous output, as it does after a transfer without one."""
        return isinstance(self, Transfer) and self.output is None


class Done(Work):
    """Hand in finished work for its check and its reviewers. A plain return value means the same.

    Example:
        >>> from handrail import Done
        >>> Done("Owls hunt at night.", decided="Use British spelling").decided
        ['Use British spelling']
    """

    kind: Literal["done"] = "done"

    def __init__(self, output: Any = None, **fields: Any) -> None:
        super().__init__(output=output, **fields)


class Transfer(Work):
    """Pass the task to another role. Without an `output`, the task keeps its previous output.

    Example:
        >>> from handrail import Transfer
        >>> Transfer("billing", "Refund this order", tried=["the FAQ"]).to
        'billing'
    """

    kind: Literal["transfer"] = "transfer"
    to: Text
    """The role that gets the task. It must be one of the sender's `transfers_to`."""
    brief: str = ""
    """What the receiver should do. By default, the task's brief."""
    expects: str = ""
    """What the receiver should produce."""

    def __init__(self, to: str = "", brief: str = "", output: Any = None, **fields: Any) -> None:
        super().__init__(**dict(fields, to=to, brief=brief, output=output))


class Failed(Tagged, PublicRecord):
    """Report that the turn produced no work. Like an exception, this uses one attempt.

    Example:
        >>> from handrail import Failed
        >>> Failed("The dataset does not exist.", retry=False).reason
        'The dataset does not exist.'
    """

    kind: Literal["failed"] = "failed"
    reason: str = ""
    """What went wrong. The next attempt gets this as feedback."""
    retry: bool = True
    """Whether another attempt could help. False ends the task at once."""

    def __init__(self, reason: str = "", **fields: Any) -> None:
        super().__init__(**dict(fields, reason=reason))


class Split(Tagged, PublicRecord):
    """Have other tasks done first. The task then comes back, with their outputs as its `inputs`.

    Example:
        >>> from handrail import Split, Task
        >>> split = Split([Task(id="owls"), Task(id="larks")])
        >>> [task.id for task in split.tasks]
        ['owls', 'larks']
    """

    kind: Literal["split"] = "split"
    tasks: Tasks
    """The subtasks. With none, the task comes back at once."""
    shared: Json = Field(default_factory=dict)
    """Updates to the team's shared keys."""

    def __init__(self, tasks: Any = (), **fields: Any) -> None:
        super().__init__(**dict(fields, tasks=tasks))


class Ask(Tagged, PublicRecord):
    """Ask a person a question. The task waits, keeps its edits, and comes back with the answer.

    Example:
        >>> from handrail import Ask
        >>> def write(turn):
        ...     answers = turn.handoff.answers
        ...     return f"A note on {answers[-1].text}." if answers else Ask("Which bird?")
    """

    kind: Literal["ask"] = "ask"
    question: Text = Field(max_length=MAX_MESSAGE_BYTES)
    """What to ask the person."""

    def __init__(self, question: str = "", **fields: Any) -> None:
        super().__init__(**dict(fields, question=question))


class Verdict(Tagged, PublicRecord):
    """Approve or reject the work under review. A reviewer must return this.

    Example:
        >>> from handrail import Verdict
        >>> Verdict(approved=False, findings="It cites no sources.").findings
        ['It cites no sources.']
    """

    kind: Literal["verdict"] = "verdict"
    approved: StrictBool
    """Whether the reviewer accepts the work."""
    findings: Lines = Field(default_factory=list)
    """What is wrong with the work. After a rejection, the worker gets these as feedback."""
    signals: Lines = Field(default_factory=list)
    """Which of the reviewer's `hints` the verdict raises."""

    def __init__(self, approved: bool | None = None, findings: Any = (), **fields: Any) -> None:
        super().__init__(**dict(fields, approved=approved, findings=findings))


Return = Done | Transfer | Split | Ask | Failed | Verdict


def raised_signals(hints: Sequence[str], returned: Work | Verdict) -> list[str]:
    """Return the hints that a return raises. A plain `Done` or `Verdict` raises the first."""
    if not returned.signals and isinstance(returned, Done | Verdict):
        return list(hints[:1])
    signals = {*map(normalize_name, returned.signals)}
    return [hint for hint in hints if normalize_name(hint) in signals]


def unknown_signals(hints: Sequence[str], returned: Work | Verdict) -> list[str]:
    """Return the signals that are not among the hints. A role without hints may raise any."""
    known = {*map(normalize_name, hints)}
    return [signal for signal in returned.signals if hints and normalize_name(signal) not in known]


def why_not_ready(hints: Sequence[str], returned: Work | Verdict) -> str | None:
    """Return feedback if the role has hints and the return raises none of them."""
    if not hints or raised_signals(hints, returned):
        return None
    return f"not ready: its return must carry one of the signals {', '.join(hints)}"
