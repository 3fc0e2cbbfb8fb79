"""Estimate what a model call may cost: an upper bound on its input tokens, and their price."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from pydantic import BaseModel

from handrail.models import Price
from handrail.models.spend import dollars

# Tokens that a provider adds to our text. Anthropic's preamble for tools is about 530 tokens.
_TOKENS_PER_REQUEST = 64
_TOKENS_PER_MESSAGE = 16
_TOKENS_FOR_TOOLS = 768
_SENT_SETTINGS = ("tools", "functions", "response_format", "output_config", "system", "text")


def input_bound(
    model: str, messages: Sequence[BaseMessage], settings: dict[str, Any], counted: dict[bytes, int]
) -> tuple[int, bytes]:
    """Return an upper bound on the input tokens of a request, and the request's digest.

    One token for each byte is a safe but loose bound. Each request of a tool loop begins with the
    whole request before it, so for that part the provider's own count is used. `counted` has those
    counts, by digest.
    """
    sent = _bytes([settings[name] for name in _SENT_SETTINGS if settings.get(name)])
    digest = blake2b(model.encode() + sent)
    bound = len(sent) + _TOKENS_PER_REQUEST + _TOKENS_FOR_TOOLS * bool(sent)
    for message in messages:
        parts = [message.content, message.name or "", getattr(message, "tool_call_id", "")]
        if isinstance(message, AIMessage):
            parts += [*message.tool_calls, *message.invalid_tool_calls]
        digest.update(message.type.encode() + (sent := _bytes(parts)))
        bound += len(sent) + _TOKENS_PER_MESSAGE
        if digest.digest() in counted:
            bound = counted[digest.digest()] + _TOKENS_PER_REQUEST
    return bound, digest.digest()


def _bytes(parts: list[Any]) -> bytes:
    texts = (part if isinstance(part, str) else json.dumps(part, default=_plain) for part in parts)
    return "".join(texts).encode(errors="replace")


def _plain(value: object) -> object:
    is_schema = isinstance(value, type) and issubclass(value, BaseModel)
    return value.model_json_schema() if is_schema else str(value)  # type: ignore[attr-defined]


Tariff = Callable[..., float]
"""Prices `input_tokens`, `output_tokens`, `cache_read_tokens` and `cache_write_tokens`."""


NO_PRICE = (
    "role {role!r}: the price of its model is not known, so a dollar cap cannot be enforced. "
    "Give the role a price: its `input` and `output`, in dollars per million tokens"
)


def flat(price: Price) -> Tariff:
    def cost(input_tokens: int, output_tokens: int, **_: int) -> float:
        return dollars((input_tokens * price.input + output_tokens * price.output) / 1e6)

    return cost


FREE = flat(Price(input=0, output=0))


def tariff_for(
    model: BaseChatModel, price: Price | None, settings: dict[str, Any]
) -> Tariff | None:
    """Return the tariff from the role's `price`, or else from the price list, or else None."""
    if price:
        return flat(price)
    params = model._get_ls_params(**{"model": settings["model"]} if "model" in settings else {})
    return listed(params.get("ls_model_name"), params.get("ls_provider"))


@cache
def listed(name: str | None, provider: str | None) -> Tariff | None:
    """Return the model's tariff from genai-prices' bundled list, which needs no network."""
    if not name:
        return None
    import genai_prices  # slow to import

    # The second try is for another maker's model behind an OpenAI-compatible server.
    for provider_id in (provider, None):

        def cost(provider_id: str | None = provider_id, **counts: int) -> float:
            usage = genai_prices.Usage(**counts)
            price = genai_prices.calc_price(usage, name, provider_id=provider_id).total_price
            return dollars(float(price))

        with suppress(LookupError):
            cost(input_tokens=1, output_tokens=1)
            return cost
    return None
