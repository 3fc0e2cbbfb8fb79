"""The record of a call that was made during a turn."""

from typing import Literal

from pydantic import Field

from handrail.models.base import Json, Record

CallKind = Literal["model", "check", "tool", "function", "store", "memory", "graph", "printed"]
Ending = Literal["whole", "dropped", "cancelled", "failed", "raised"]


class CallRecord(Record):
    """One call with its reply. It has none of the request's headers, and API keys are hidden."""

    kind: CallKind = "model"
    """A `model` call of an agent, a model call of a `check`, a LangChain `tool` call, the call
    of a durable `function`, an operation of a LangGraph `store`, the `memory` that an agent left
    for its next attempt, the progress of an agent's `graph`, or the end of what a command
    `printed`."""
    lease_id: str
    """The id of the turn's lease. In a workflow, the id of the node's run."""
    task_id: str
    role: str
    node_id: str = ""
    """In a team, the id of the node that made the call, if the agent has a graph."""
    steps_before: int | None = None
    """In a workflow, how many steps had finished when the call was made."""
    inside: list[str] = Field(default_factory=list)
    """A hash of each call of a durable function that this call was made in."""
    protocol: str = ""
    """The format of `request` and `response`, such as `chat_completions` or `messages`."""
    model: str = ""
    request: Json = Field(default_factory=dict)
    """The request as the agent made it, before handrail set an output limit."""
    response: Json = Field(default_factory=dict)
    """The reply. A stream is added up to the reply that it would be without streaming."""
    status: int = 200
    """The HTTP status of the reply."""
    retry_headers: dict[str, str] = Field(default_factory=dict)
    """Of an error, the headers from which a client decides whether to try again."""
    tokens: int = 0
    usd: float = 0.0
    seconds: float = 0.0
    cut_at: int | None = None
    """The output limit, if handrail's limit cut the reply off, so that the agent did not get it."""
    ending: Ending = "whole"
    """Unless it is `whole`: the caller `dropped` the stream or `cancelled`, the try `failed`, or
    the call `raised` the exception that `response` describes."""
    is_first: bool = False
    """Whether it is the first record since its turn started, or started again."""
    runs_again: bool = False
    """Whether a rerun runs the tool or the model itself, as when it only makes other calls."""
    is_reusable: bool = False
    """Whether a turn that runs again gets this reply for an equal request."""
    is_fallback: bool = False
    """Whether it was made after the error of another model."""

    @property
    def is_error(self) -> bool:
        """Whether the caller got an error."""
        has_error = self.status >= 400 or bool(self.response.get("error"))
        return has_error and self.ending in ("whole", "raised")

    @property
    def is_note(self) -> bool:
        """Whether it only keeps something of the turn, and no call was made."""
        return self.kind in ("memory", "graph", "printed")


def is_system_field(path: str) -> bool:
    """Return whether a path in a request is in a system prompt that is not a message."""
    return path.startswith(("system", "instructions"))


def is_system_message(message: Json) -> bool:
    return message.get("role", message.get("type")) in ("system", "developer")
