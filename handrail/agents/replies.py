"""Reading a model's words as typed data. What does not fit is sent back, never guessed at."""

import json
import re
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from pydantic import BaseModel, ValidationError

from handrail.calls import TurnFailed, was_cut_off
from handrail.models import Role, Split, Verdict
from handrail.models.base import explain
from handrail.models.values import Codec, as_text, to_json_value
from handrail.secrets import Secrets

REPAIRS = 2
PLAN = '{"tasks": [{"id": "...", "brief": "...", "after": [], "writes": []}]}'
KEPT_CHARACTERS = 8_000
INTERRUPTED = "the graph called interrupt(), which a turn cannot wait for; return an Ask instead"
_FENCED = re.compile(r"\A```(?:json)?(.*)```\Z", re.DOTALL)


class BadReply(Exception):
    def __init__(self, fault: str, raw: object = "") -> None:
        self.fault = fault
        super().__init__(f"{fault}. The reply was: {as_text(raw)}" if raw else fault)


def clipped(text: str) -> str:
    if len(text) <= KEPT_CHARACTERS:
        return text
    text = Secrets().hidden_in(text)  # half of one could not be hidden later
    return (
        f"{text[:KEPT_CHARACTERS]}\n[{max(len(text) - KEPT_CHARACTERS, 0):,} characters left out]"
    )


def is_interrupted(ended: object) -> bool:
    """Whether it is the state of a graph that has not come to its end."""
    return isinstance(ended, dict) and bool(ended.get("__interrupt__"))


def text_of(reply: BaseMessage) -> str:
    if was_cut_off(reply):
        raise BadReply("the reply was cut off at max_output_tokens; give a shorter one", reply.text)
    if isinstance(reply, AIMessage) and reply.invalid_tool_calls:
        raise BadReply("a tool call was malformed", reply.invalid_tool_calls)
    if isinstance(reply, AIMessage) and reply.tool_calls:
        raise TurnFailed(
            f"the last reply calls the tool {reply.tool_calls[0]['name']!r}, which nothing ran; "
            "make the bare model the agent, with the role's `tools`"
        )
    if not reply.text.strip() or isinstance(reply, HumanMessage):
        raise BadReply("the reply was empty")
    return str(reply.text)


def conforming(role: Role, output: Any) -> Any:
    """What to store of an output, be it a value or JSON text, that must fit the role's model."""
    if role.output is None:
        return output
    codec = Codec(role.output)
    try:
        if not isinstance(output, str):
            return codec.stored(output)
        codec.parse(text := _unfenced(output))
        return codec.stored(json.loads(text))
    except ValidationError as error:
        fault = f"the output is not a valid {role.output.__name__}: {explain(error)}"
        raise BadReply(fault, output) from None


def verdict(reply: Any) -> Verdict:
    """The whole reply must be the verdict: one quoted from the work must not pass for it."""
    try:
        said = json.loads(_unfenced(reply)) if isinstance(reply, str) else reply
        said = dict(said) if isinstance(said, BaseModel) else said
        given = Verdict(said["approved"], said.get("findings") or [])
    except (ValueError, TypeError, KeyError, RecursionError):
        fault = 'the reply is not a JSON verdict: {"approved": true or false, "findings": [...]}'
        raise BadReply(fault, reply) from None
    if given.approved or given.findings:
        return given
    others = [f"{key}: {as_text(said[key])}" for key in said if said[key] and key != "approved"]
    return Verdict(False, others)


def plan_in(reply: Any) -> Split | None:
    """The split that an agent with no tool for it has given as its whole reply, if it has."""
    with suppress(ValueError, RecursionError):
        reply = json.loads(_unfenced(reply)) if isinstance(reply, str) else to_json_value(reply)
    if not isinstance(reply, dict) or reply.keys() != {"tasks"}:
        return None
    try:
        return Split(reply["tasks"])
    except ValidationError as error:
        raise BadReply(f"the plan is not valid: {explain(error)}", reply) from None


def _unfenced(text: str) -> str:
    return _FENCED.sub(r"\1", text.strip())
