"""The contract that an agent receives, and that a gate judges."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from handrail.state.questions import Answer
from handrail.state.record import Record


class Remaining(Record):
    """What is left. None means that there is no such cap."""

    tokens: int | None = None
    usd: float | None = None
    """The least of the run's, the task's and the role's."""
    steps: int | None = None
    """The lesser of the run's and the role's."""
    seconds: float | None = None


class Evidence(Record):
    """What the runtime saw of one accepted task."""

    role: str | None
    signals: list[str]
    check: str | None
    check_output: str | None
    """Its end, where a test runner sums up."""
    files_touched: list[str]


class Handoff(Record):
    """The user's words travel verbatim. What agents add stands in fields of its own."""

    task_id: str
    sender: str = "orchestrator"
    """The role that passed the task on, if one did."""
    receiver: str | None = None
    """The role that gets it. A gate sees None for work that is handed in as done."""
    brief: str = ""
    """The transfer's brief if there is one, or else the task's."""
    task_brief: str = ""
    """The task's own brief, whatever a transfer said."""
    expects: str = ""
    """What the receiver must produce."""
    objective: str = ""
    constraints: list[str] = Field(default_factory=list)
    check: str | None = None
    rubric: str = ""
    writes: list[str] = Field(default_factory=list)
    inputs: dict[str, Any] = Field(default_factory=dict)
    """The accepted outputs of the task's `after`, by id."""
    evidence: dict[str, Evidence] = Field(default_factory=dict)
    """For a coordinator under a contract, what stands behind each of the `inputs`."""
    signals: list[str] = Field(default_factory=list)
    """The hints that the work so far has raised."""
    output: Any = None
    """The work so far. For a reviewer of files, the diff."""
    diff: str | None = None
    """In a workspace, the edits so far."""
    files_touched: list[str] = Field(default_factory=list)
    check_output: str | None = None
    """What the check printed on that work."""
    tried: list[str] = Field(default_factory=list)
    decided: list[str] = Field(default_factory=list)
    open_questions: list[str] = Field(default_factory=list)
    feedback: list[str] = Field(default_factory=list)
    """Why the task came back. If a person has just answered, their words come last."""
    answers: list[Answer] = Field(default_factory=list)
    """All that people have said to this task and to those that it is a part of."""
    attempt: int = 1
    budget: Remaining = Remaining()

    def __contains__(self, _: object) -> bool:
        """Or a gate that takes it for text would refuse all work, and never say why."""
        raise TypeError("this is a Handoff; the work is its `output`")


Gate = Callable[[Handoff], str | None]
"""A pure function. A string refuses the handoff, and is the feedback."""
