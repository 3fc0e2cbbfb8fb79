"""Parse a model's reply into typed data. A reply that does not fit is never guessed at."""

import json
import re
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from pydantic import BaseModel, ValidationError

from handrail.calls import TurnFailed, stop_reason
from handrail.models import Role, Split, Verdict
from handrail.models.base import explain
from handrail.models.values import Codec, as_text, to_json_value
from handrail.secrets import Secrets

MAX_REPAIRS = 2
PLAN_FORMAT = '{"tasks": [{"id": "...", "brief": "...", "after": [], "writes": []}]}'
MAX_KEPT_CHARACTERS = 8_000
INTERRUPTED = "the graph called interrupt() where it cannot be resumed; return an Ask instead"
_FENCED = re.compile(r"\A```(?:json)?(.*)```\Z", re.DOTALL)


class BadReply(Exception):
    """A reply cannot be used. `problem` says why, so that the model can repair it."""

    def __init__(self, problem: str, raw: object = "") -> None:
        self.problem = problem
        super().__init__(f"{problem}. The reply was: {as_text(raw)}" if raw else problem)


def describe_error(error: ValueError) -> str:
    return explain(error) if isinstance(error, ValidationError) else str(error)


def truncated(text: str) -> str:
    if len(text) <= MAX_KEPT_CHARACTERS:
        return text
    text = Secrets().redact(text)  # first, because half of a secret would not be recognized
    left_out = max(len(text) - MAX_KEPT_CHARACTERS, 0)
    return f"{text[:MAX_KEPT_CHARACTERS]}\n[{left_out:,} characters left out]"


def is_interrupted(state: object) -> bool:
    """Return whether `state` is that of a graph which paused at `interrupt()`."""
    return isinstance(state, dict) and bool(state.get("__interrupt__"))


def text_of(reply: BaseMessage) -> str:
    """Return a reply's text. Raise if it is unfinished or empty, or still calls a tool."""
    if (stop := stop_reason(reply)) == "length":
        raise BadReply("the reply was cut off at max_output_tokens; give a shorter one", reply.text)
    if stop:
        raise BadReply(f"the provider did not finish the reply ({stop})", reply.text)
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


def validate_output(role: Role, output: Any) -> Any:
    """Validate a value or JSON text against `role.output`, and return the form to store."""
    if role.output is None:
        return output
    codec = Codec(role.output)
    try:
        if not isinstance(output, str):
            return codec.stored(output)
        codec.parse(text := _strip_fence(output))
        return codec.stored(json.loads(text))
    except ValidationError as error:
        problem = f"the output is not a valid {role.output.__name__}: {explain(error)}"
        raise BadReply(problem, output) from None


def parse_verdict(reply: Any) -> Verdict:
    """Parse the whole reply as a verdict, so that one quoted from the work cannot count."""
    try:
        fields = json.loads(_strip_fence(reply)) if isinstance(reply, str) else reply
        fields = dict(fields) if isinstance(fields, BaseModel) else fields
        parsed = Verdict(fields["approved"], fields.get("findings") or [])
    except (ValueError, TypeError, KeyError, RecursionError):
        problem = 'the reply is not a JSON verdict: {"approved": true or false, "findings": [...]}'
        raise BadReply(problem, reply) from None
    if parsed.approved or parsed.findings:
        return parsed
    # The model may have given its reasons under another key.
    keys = [key for key in fields if fields[key] and key != "approved"]
    return Verdict(False, [f"{key}: {as_text(fields[key])}" for key in keys])


def parse_plan(reply: Any) -> Split | None:
    """Return the `Split` if the whole reply is a plan in `PLAN_FORMAT`, or else None."""
    with suppress(ValueError, RecursionError):
        reply = json.loads(_strip_fence(reply)) if isinstance(reply, str) else to_json_value(reply)
    if not isinstance(reply, dict) or reply.keys() != {"tasks"}:
        return None
    try:
        return Split(reply["tasks"])
    except ValidationError as error:
        raise BadReply(f"the plan is not valid: {explain(error)}", reply) from None


def _strip_fence(text: str) -> str:
    return _FENCED.sub(r"\1", text.strip())
