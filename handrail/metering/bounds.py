"""At least the tokens in a request: no token is shorter than a byte."""

import json
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from pydantic import BaseModel

# What a provider wraps around our text. Anthropic's preamble for tools is about 530 tokens.
_TOKENS_A_REQUEST = 64
_TOKENS_A_MESSAGE = 16
_TOKENS_FOR_TOOLS = 768
_SENT_SETTINGS = ("tools", "functions", "response_format", "output_config", "system", "text")


class InputBounds:
    """A byte is a loose bound, so what a provider has already counted is not bounded again.

    Each request of a tool loop begins with the whole of the one before.
    """

    def __init__(self) -> None:
        self._counted: dict[bytes, int] = {}

    def bound(self, model: str, messages: Sequence[BaseMessage], settings: dict[str, Any]) -> int:
        bound = 0
        for digest, tokens in _beginnings(model, messages, settings):
            counted = self._counted.get(digest)
            bound = bound + tokens if counted is None else counted + _TOKENS_A_REQUEST
        return bound

    def learn(
        self, model: str, messages: Sequence[BaseMessage], settings: dict[str, Any], tokens: int
    ) -> None:
        *_, (whole, _) = _beginnings(model, messages, settings)
        self._counted[whole] = tokens


def _beginnings(
    model: str, messages: Sequence[BaseMessage], settings: dict[str, Any]
) -> Iterator[tuple[bytes, int]]:
    """For each beginning of the request, its digest and a bound on its last part."""
    sent = _bytes([settings[name] for name in _SENT_SETTINGS if settings.get(name)])
    digest = blake2b(model.encode() + sent)
    yield digest.digest(), len(sent) + _TOKENS_A_REQUEST + _TOKENS_FOR_TOOLS * bool(sent)
    for message in messages:
        parts = [message.content, message.name or "", getattr(message, "tool_call_id", "")]
        if isinstance(message, AIMessage):
            parts += [*message.tool_calls, *message.invalid_tool_calls]
        digest.update(message.type.encode() + (sent := _bytes(parts)))
        yield digest.digest(), len(sent) + _TOKENS_A_MESSAGE


def _bytes(parts: list[Any]) -> bytes:
    texts = (part if isinstance(part, str) else json.dumps(part, default=_shown) for part in parts)
    return "".join(texts).encode(errors="replace")


def _shown(value: object) -> object:
    is_schema = isinstance(value, type) and issubclass(value, BaseModel)
    return value.model_json_schema() if is_schema else str(value)  # type: ignore[attr-defined]
