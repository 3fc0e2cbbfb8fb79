"""Carry a model's conversation from one attempt at a task to the next."""

from collections.abc import Sequence

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    messages_from_dict,
    messages_to_dict,
)

from handrail.agents import prompts
from handrail.agents.turn import Turn
from handrail.calls.langchain import as_json
from handrail.models import Stage

_KEPT_METADATA = ("model_provider", "output_version")  # they say how to read the content


def opening_messages(turn: Turn, prompt: str) -> list[BaseMessage]:
    """Return the previous attempt's conversation with what is new, or else just the prompt."""
    note = turn.meter.recall(is_finished=True) or {}
    if "messages" not in note:
        return [HumanMessage(prompt)]
    return [*messages_from_dict(note["messages"]), HumanMessage(prompts.follow_up(turn))]


def remember(turn: Turn, messages: Sequence[object]) -> None:
    """Store a worker's conversation, in case the work is sent back or waits for an answer."""
    kept = [_bare(each) for each in messages if isinstance(each, BaseMessage)]
    has_reply = any(isinstance(each, AIMessage) for each in kept)
    is_work = turn.role.lane == "worker" and turn.lease.stage == Stage.WORK
    if is_work and has_reply and len(kept) == len(messages):
        stored = messages_to_dict(kept)
        for each in stored:
            each["data"] = {
                key: value for key, value in each["data"].items() if value or key == "content"
            }
        turn.meter.remember({"messages": as_json(stored)})


def _bare(message: BaseMessage) -> BaseMessage:
    """Return the message without what a model is never sent."""
    metadata = {k: v for k, v in message.response_metadata.items() if k in _KEPT_METADATA}
    unsent = {name: None for name in ("id", "usage_metadata", "artifact") if hasattr(message, name)}
    return message.model_copy(update={"response_metadata": metadata, **unsent})
