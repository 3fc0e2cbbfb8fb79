"""What a chat model's tokens cost."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from langchain_core.language_models import BaseChatModel

from handrail.state import Price
from handrail.state.spend import dollars

Tariff = Callable[..., float]
"""Dollars, from `input_tokens`, `output_tokens`, `cache_read_tokens` and `cache_write_tokens`."""


NO_PRICE = (
    "role {role!r}: the price of its model is not known, so a dollar cap cannot hold. "
    "Give the role a price: its `input` and `output`, in dollars a million tokens"
)


def flat(price: Price) -> Tariff:
    def cost(input_tokens: int, output_tokens: int, **_: int) -> float:
        return dollars((input_tokens * price.input + output_tokens * price.output) / 1e6)

    return cost


FREE = flat(Price(input=0, output=0))


def tariff_for(
    model: BaseChatModel, price: Price | None, settings: dict[str, Any]
) -> Tariff | None:
    if price:
        return flat(price)
    traits = model._get_ls_params(**{"model": settings["model"]} if "model" in settings else {})
    return listed(traits.get("ls_model_name"), traits.get("ls_provider"))


@cache
def listed(name: str | None, provider: str | None) -> Tariff | None:
    """The model's tariff in genai-prices' bundled list, which needs no network."""
    if not name:
        return None
    import genai_prices  # slow to import

    # The second try is for another maker's model behind an OpenAI-compatible server.
    for seller in (provider, None):

        def cost(seller: str | None = seller, **counts: int) -> float:
            usage = genai_prices.Usage(**counts)
            price = genai_prices.calc_price(usage, name, provider_id=seller).total_price
            return dollars(float(price))

        with suppress(LookupError):
            cost(input_tokens=1, output_tokens=1)
            return cost
    return None
