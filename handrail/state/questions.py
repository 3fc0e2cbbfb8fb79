"""What a run asks of a person, and what it is told."""

from collections.abc import Collection, Mapping
from typing import Any

from handrail.errors import InputError, unknown
from handrail.keys import Keys
from handrail.state.messages import MAX_MESSAGE_BYTES
from handrail.state.plain import NotJson, as_text, plain
from handrail.state.record import Record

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
        text = as_text(plain(said))
    except NotJson as error:
        raise InputError(f"{what}: {error}") from None
    if len(text.encode()) > MAX_MESSAGE_BYTES:
        raise InputError(f"{what} has more than {MAX_MESSAGE_BYTES:,} bytes")
    if name := Keys().found_in(text):
        raise InputError(f"{what} holds the value of {name}, and keys are never stored")
    return text
