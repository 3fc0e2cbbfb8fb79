"""Every call of a role's chat model is reserved before and settled after."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from handrail.agents.pricing import Tariff
from handrail.agents.turn import Turn
from handrail.budget import Reservation, Want
from handrail.state import Usage

DEFAULT_OUTPUT_TOKENS = 4_096
_LEAST_OUTPUT_TOKENS = 16  # OpenAI's Responses API refuses a lower limit

# What a provider wraps around our text. Anthropic's preamble for tools is about 530 tokens.
_TOKENS_A_REQUEST = 64
_TOKENS_A_MESSAGE = 16
_TOKENS_FOR_TOOLS = 768

_LIMIT_FIELDS = ("max_tokens", "max_output_tokens", "num_predict")


class TurnFailed(Exception):
    """The model cannot finish this turn."""


def input_bound(messages: Sequence[BaseMessage], tools: Sequence[Any]) -> int:
    """At least the tokens in a text request: no token is shorter than a byte."""
    parts: list[Any] = [convert_to_openai_tool(tool) for tool in tools]
    for message in messages:
        parts += [message.content, getattr(message, "tool_call_id", "")]
        if isinstance(message, AIMessage):
            parts += [*message.tool_calls, *message.invalid_tool_calls]
    texts = (part if isinstance(part, str) else json.dumps(part, default=str) for part in parts)
    wrapping = _TOKENS_A_REQUEST + _TOKENS_A_MESSAGE * len(messages)
    return sum(len(text.encode()) for text in texts) + wrapping + _TOKENS_FOR_TOOLS * bool(tools)


class Metering(AgentMiddleware):
    """One for each turn."""

    def __init__(self, turn: Turn, tariff: Tariff) -> None:
        self._turn, self._tariff = turn, tariff
        self._calls = 0

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        role = self._turn.role
        if self._calls >= role.max_model_calls:
            raise TurnFailed(f"the model used its {role.max_model_calls} calls without finishing")
        self._calls += 1
        system = [request.system_message] if request.system_message else []
        bound = input_bound([*system, *request.messages], request.tools)
        most = role.max_output_tokens or _own_limit(request.model) or DEFAULT_OUTPUT_TOKENS
        least = min(_LEAST_OUTPUT_TOKENS, most)
        while True:
            with Reservation(self._turn.account, self._want(bound, least, most)) as reservation:
                granted = reservation.output_tokens
                response = handler(_limited(request, granted))
                reply = response.result[0]
                assert isinstance(reply, AIMessage)
                self._settle(reservation, reply)
            if not _was_cut_off(reply):
                return response
            if granted == most:
                raise TurnFailed(f"the reply was cut off at {most} tokens: {reply.text}")
            # The budget cut it short, not the role's limit. Only much more room is worth a call;
            # if there is none, reserving ends the turn without using an attempt.
            least = min(2 * granted, most)

    def _want(self, bound: int, least: int, most: int) -> Want:
        # The dearest case: no input is read from a cache, and all of it may be written to one.
        bare = self._tariff(input_tokens=bound, output_tokens=0)
        cached = self._tariff(input_tokens=bound, output_tokens=0, cache_write_tokens=bound)
        a_token = (self._tariff(input_tokens=bound, output_tokens=most) - bare) / most
        return Want(Usage(tokens=bound, usd=max(bare, cached)), least, most, a_token)

    def _settle(self, reservation: Reservation, reply: AIMessage) -> None:
        usage = reply.usage_metadata
        if not usage or not usage["total_tokens"]:
            return
        details = usage.get("input_token_details", {})
        usd = self._tariff(
            input_tokens=usage["input_tokens"],
            output_tokens=usage["output_tokens"],
            cache_read_tokens=details.get("cache_read") or 0,
            cache_write_tokens=details.get("cache_creation") or 0,
        )
        reservation.settle(tokens=usage["total_tokens"], usd=usd)


def _own_limit(model: BaseChatModel) -> int | None:
    limits = (getattr(model, name, None) for name in _LIMIT_FIELDS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _limited(request: ModelRequest, tokens: int) -> ModelRequest:
    """Most providers take `max_tokens` with the call. Google and Ollama have a field instead."""
    for name in _LIMIT_FIELDS[1:]:
        if name in type(request.model).model_fields:
            return request.override(model=request.model.model_copy(update={name: tokens}))
    return request.override(model_settings={**request.model_settings, "max_tokens": tokens})


def _was_cut_off(reply: AIMessage) -> bool:
    said = reply.response_metadata
    reasons = [said.get(key) for key in ("finish_reason", "stop_reason", "done_reason")]
    reasons.append((said.get("incomplete_details") or {}).get("reason"))
    return any(str(why).lower() in ("length", "max_tokens", "max_output_tokens") for why in reasons)
