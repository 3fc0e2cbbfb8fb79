"""What an agent is given: the handoff, messages from other roles, and people's answers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pydantic import Field

from handrail.errors import InputError, unknown
from handrail.models.base import Record
from handrail.models.values import NotJson, as_text, to_json_value
from handrail.secrets import Secrets

INBOX_SIZE = 100
"""Messages of one task that may wait for one role."""
MAX_MESSAGE_BYTES = 1_000_000


class Message(Record):
    sender: str
    to: str
    task_id: str
    """The task that it was sent from, which pays for the turn that it wakes."""
    payload: Any = None


class MessageRef(NamedTuple):
    """Where a waiting message is stored."""

    receipt: int
    place: int
    to: str


_APPROVING = ("yes", "y", "approve", "approved", "ok", "lgtm", "true")


class Question(Record):
    id: str
    task_id: str
    text: str
    is_approval: bool = False
    work: str | None = None
    """Of an approval: the diff, or else the output."""


class Answer(Record):
    question: str
    text: str
    """The person's words, verbatim."""


def approves(answer: str) -> bool:
    """One plain word does. "Yes, but rename it" asks for a change."""
    return answer.strip().rstrip(".!").casefold() in _APPROVING


def checked_answers(answers: Mapping[str, Any], open_ids: Collection[str]) -> dict[str, str]:
    """As text. Raises `InputError` unless every one can be taken."""
    if not isinstance(answers, Mapping):
        raise InputError("answers must be a dict from a question's id to its answer")
    for question_id, answer in answers.items():
        if question_id not in open_ids:
            raise InputError(unknown("open question", question_id, open_ids))
        if answer is None or not str(answer).strip():
            raise InputError(f"the answer to {question_id!r} is blank")
    return {name: words(f"the answer to {name!r}", answer) for name, answer in answers.items()}


def words(what: str, said: Any) -> str:
    """A person's words as they will be stored."""
    try:
        text = as_text(to_json_value(said))
    except NotJson as error:
        raise InputError(f"{what}: {error}") from None
    if len(text.encode()) > MAX_MESSAGE_BYTES:
        raise InputError(f"{what} has more than {MAX_MESSAGE_BYTES:,} bytes")
    if name := Secrets().found_in(text):
        raise InputError(f"{what} holds the value of {name}, and keys are never stored")
    return text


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
