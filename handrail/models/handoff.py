"""What an agent is given: the handoff, messages from other roles, and people's answers."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pydantic import Field

from handrail.errors import InputError, unknown
from handrail.models.base import Json, PublicRecord, Record
from handrail.models.values import NotJson, as_text, to_json_value
from handrail.secrets import Secrets

INBOX_SIZE = 100
"""How many messages from one task may wait for one role."""
MAX_MESSAGE_BYTES = 1_000_000
_APPROVING = ("yes", "y", "approve", "approved", "ok", "lgtm", "true")
_as_json = partial(json.dumps, ensure_ascii=False)


class Message(PublicRecord):
    """A message between roles. An agent sends one with `turn.send`, and reads `turn.inbox`.

    Example:
        >>> from handrail import Message
        >>> Message(sender="scout", to="fixer", task_id="dates", payload={"line": 12}).payload
        {'line': 12}
    """

    sender: str
    """The role that sent the message."""
    to: str
    """The role that receives the message."""
    task_id: str
    """The sender's task. It pays for the turn in which the recipient is woken."""
    payload: Any = None
    """The content: any JSON value of up to 1 MB."""


class MessageRef(NamedTuple):
    """Where an unread message is stored: the index of its event, and its index in that event."""

    receipt: int
    place: int
    to: str


class Question(PublicRecord):
    """A question that waits for a person. It comes from an `Ask` or from a task's `approval`.

    Example:
        >>> from handrail import Ask, Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: Ask("Which bird?"))])
        >>> [question] = team.run(Goal(id="notes", tasks=[Task(id="intro")])).questions
        >>> question.id, question.text
        ('intro/1', 'Which bird?')
    """

    id: str
    """The key under which to give the answer, as in `team.resume(run_id, answers={id: ...})`."""
    task_id: str
    """The task that waits for the answer."""
    text: str
    """What the person is asked."""
    is_approval: bool = False
    """Whether the person is asked to approve the task's work."""
    work: str | None = None
    """For an approval, the work to approve: its diff, or else its output."""
    is_interrupt: bool = False
    """Whether a graph called `interrupt`. That call returns the answer, which is any JSON value."""
    value: Any = None
    """What `interrupt` was given, as JSON."""


class Answer(Record):
    question: str
    """It is empty for a note, which a person gave without being asked."""
    text: str
    """The person's answer, word for word."""


def approves(answer: str) -> bool:
    """Return whether the answer is one approving word. "Yes, but rename it" is not."""
    return answer.strip().rstrip(".!").casefold() in _APPROVING


def checked_answers(answers: Mapping[str, Any], asked: Mapping[str, Json]) -> dict[str, str]:
    """Return the answers as text. Raise `InputError` for a bad answer or an unknown question."""
    if not isinstance(answers, Mapping):
        raise InputError("answers must be a dict from a question's id to its answer")
    texts = {}
    for name, answer in answers.items():
        if name not in asked:
            raise InputError(unknown("open question", name, asked))
        if asked[name].get("is_interrupt"):  # as JSON, so that "true" and True stay apart
            texts[name] = words(f"the answer to {name!r}", answer, _as_json)
        elif answer is None or not str(answer).strip():
            raise InputError(f"the answer to {name!r} is blank")
        else:
            texts[name] = words(f"the answer to {name!r}", answer)
    return texts


def words(what: str, value: Any, write: Callable[[Any], str] = as_text) -> str:
    """Return a person's input as text to store. `what` names the input in any `InputError`."""
    try:
        text = write(to_json_value(value))
    except NotJson as error:
        raise InputError(f"{what}: {error}") from None
    if len(text.encode()) > MAX_MESSAGE_BYTES:
        raise InputError(f"{what} has more than {MAX_MESSAGE_BYTES:,} bytes")
    if name := Secrets().found_in(text):
        raise InputError(f"{what} holds the value of {name}, and keys are never stored")
    return text


class Remaining(Record):
    """The budget that is left for a turn. A field is None if no cap applies to it."""

    tokens: int | None = None
    usd: float | None = None
    """The dollars left under the tightest of the run's, the task's and the role's caps."""
    steps: int | None = None
    """The turns left under the tighter of the run's and the role's caps."""
    seconds: float | None = None


class Evidence(Record):
    """What handrail itself observed of an accepted task, as opposed to what the agent said."""

    role: str | None
    signals: list[str]
    check: str | None
    check_output: str | None
    """The end of the check's output, where a test runner prints its summary."""
    files_touched: list[str]


class Handoff(PublicRecord):
    """All that an agent is told about its task, as `turn.handoff`. Gates judge a handoff too.

    The user's own words are passed on unchanged. What agents add is kept in separate fields.

    Example:
        >>> from handrail import Handoff
        >>> def is_short(handoff: Handoff) -> str | None:
        ...     return "Use at most two words." if len(handoff.output.split()) > 2 else None
        >>> is_short(Handoff(task_id="title", output="Owls hunt at night"))
        'Use at most two words.'
    """

    task_id: str
    """The id of the task."""
    sender: str = "orchestrator"
    """The role that passed the task on, or "orchestrator" if none did."""
    receiver: str | None = None
    """The role that gets the task. A gate sees None for work that is handed in as done."""
    brief: str = ""
    """What to do: the transfer's brief if there is one, or else the task's."""
    task_brief: str = ""
    """The task's own brief, whatever a transfer said."""
    expects: str = ""
    """What the sender expects the receiver to produce."""
    objective: str = ""
    """The goal's objective."""
    constraints: list[str] = Field(default_factory=list)
    """The goal's constraints."""
    check: str | None = None
    """The shell command that the work must pass. It is None if the check is a Python function."""
    rubric: str = ""
    """The criteria by which the reviewers judge the work."""
    writes: list[str] = Field(default_factory=list)
    """Globs of the files that the task may change: those that it owns, and those that it shares."""
    inputs: dict[str, Any] = Field(default_factory=dict)
    """The accepted outputs of the tasks that this task waited for, by task id.

    For a reviewer, these are the sources that the work was built from.
    """
    evidence: dict[str, Evidence] = Field(default_factory=dict)
    """For a coordinator under an `Orchestration`, the evidence for each of the `inputs`."""
    signals: list[str] = Field(default_factory=list)
    """The signals that the work so far has raised. See `Role.hints`."""
    output: Any = None
    """The work so far. For a reviewer of a task that changes files, this is the diff."""
    diff: str | None = None
    """In a workspace, the edits so far."""
    files_touched: list[str] = Field(default_factory=list)
    """In a workspace, the paths that those edits change."""
    check_output: str | None = None
    """What the check printed for the work so far."""
    tried: list[str] = Field(default_factory=list)
    """Approaches that earlier turns tried, and that need no second try."""
    decided: list[str] = Field(default_factory=list)
    """Choices that earlier turns made, and that this turn should keep to."""
    open_questions: list[str] = Field(default_factory=list)
    """What the previous worker did not find out."""
    feedback: list[str] = Field(default_factory=list)
    """Why the task came back. A person's latest answer or notes come last."""
    answers: list[Answer] = Field(default_factory=list)
    """All answers and notes that people gave to this task, or to one that it was split from."""
    attempt: int = 1
    """The number of this attempt at the task, starting at 1."""
    budget: Remaining = Remaining()
    """The `tokens`, `usd`, `steps` and `seconds` that are left."""

    def __contains__(self, _: object) -> bool:
        # Without this, a gate that tests `"word" in handoff` would silently refuse all work.
        raise TypeError("this is a Handoff; the work is its `output`")


Gate = Callable[[Handoff], str | None]
"""A pure function that returns None to admit a handoff, or feedback to refuse it."""
