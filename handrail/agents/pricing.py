"""What a chat model's tokens cost."""

from collections.abc import Callable
from contextlib import suppress

from langchain_core.language_models import BaseChatModel

from handrail.state import Price
from handrail.state.spend import dollars

Tariff = Callable[..., float]
"""Dollars, from `input_tokens`, `output_tokens`, `cache_read_tokens` and `cache_write_tokens`."""


def flat(price: Price) -> Tariff:
    def cost(input_tokens: int, output_tokens: int, **_: int) -> float:
        return dollars((input_tokens * price.input + output_tokens * price.output) / 1e6)

    return cost


def listed(model: BaseChatModel) -> Tariff | None:
    """The model's tariff in genai-prices' bundled list, which needs no network."""
    traits = model._get_ls_params()
    if not (name := traits.get("ls_model_name")):
        return None
    import genai_prices  # slow to import

    # The second try is for another maker's model behind an OpenAI-compatible server.
    for provider in (traits.get("ls_provider"), None):

        def cost(provider: str | None = provider, **counts: int) -> float:
            usage = genai_prices.Usage(**counts)
            price = genai_prices.calc_price(usage, name, provider_id=provider).total_price
            return dollars(float(price))

        with suppress(LookupError):
            cost(input_tokens=1, output_tokens=1)
            return cost
    return None
