"""Reading a model's words as typed data. What does not fit is sent back, never guessed at."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from handrail.state import Role, Split, Verdict
from handrail.state.plain import as_text, plain
from handrail.state.record import explain

REPAIRS = 2
PLAN = '{"tasks": [{"id": "...", "brief": "...", "after": [], "writes": []}]}'
KEPT_CHARACTERS = 8_000
_FENCED = re.compile(r"\A```(?:json)?(.*)```\Z", re.DOTALL)


class BadReply(Exception):
    def __init__(self, fault: str, raw: object = "") -> None:
        self.fault = fault
        super().__init__(f"{fault}. The reply was: {as_text(raw)}" if raw else fault)


def clipped(text: str) -> str:
    if len(text) <= KEPT_CHARACTERS:
        return text
    return f"{text[:KEPT_CHARACTERS]}\n[{len(text) - KEPT_CHARACTERS:,} characters left out]"


def conforming(role: Role, output: Any) -> Any:
    """The output as the role's model, from a value or from JSON text."""
    if role.output is None:
        return output
    text = _unfenced(output) if isinstance(output, str) else json.dumps(plain(output))
    try:
        return role.output.model_validate_json(text)
    except ValidationError as error:
        fault = f"the output is not a valid {role.output.__name__}: {explain(error)}"
        raise BadReply(fault, output) from None


def verdict(reply: Any) -> Verdict:
    """The whole reply must be the verdict: one quoted from the work must not pass for it."""
    try:
        said = json.loads(_unfenced(reply)) if isinstance(reply, str) else reply
        said = dict(said) if isinstance(said, BaseModel) else said
        return Verdict(said["approved"], said.get("findings") or [])
    except (ValueError, TypeError, KeyError, RecursionError):
        fault = 'the reply is not a JSON verdict: {"approved": true or false, "findings": [...]}'
        raise BadReply(fault, reply) from None


def plan_in(reply: Any) -> Split | None:
    """The split that an agent with no tool for it has given as its whole reply, if it has."""
    with suppress(ValueError, RecursionError):
        reply = json.loads(_unfenced(reply)) if isinstance(reply, str) else plain(reply)
    if not isinstance(reply, dict) or reply.keys() != {"tasks"}:
        return None
    try:
        return Split(reply["tasks"])
    except ValidationError as error:
        raise BadReply(f"the plan is not valid: {explain(error)}", reply) from None


def _unfenced(text: str) -> str:
    return _FENCED.sub(r"\1", text.strip())
