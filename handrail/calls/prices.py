"""What a model call costs, and the most that a request may cost."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from handrail.calls.protocols import Outcome, Terms
from handrail.models import Price, Role
from handrail.models.graphs import GRAPH
from handrail.models.spend import dollars

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_INPUT, _OUTPUT = "input_tokens", "output_tokens"
_READ, _WRITE = "cache_read_tokens", "cache_write_tokens"
# What Anthropic's and OpenAI's long-lived cache writes cost, as multiples of the input price.
_LONG_WRITES = {"cache_write_1h_tokens": 2, "cache_write_12h_tokens": 2.5}

# Each unit, with the units whose counts include it. A unit comes before those that include it.
_INCLUDED_IN: dict[str, tuple[str, ...]] = {
    "cache_audio_read_tokens": (_READ, "input_audio_tokens", _INPUT),
    "cache_image_read_tokens": (_READ, "input_image_tokens", _INPUT),
    **dict.fromkeys(_LONG_WRITES, (_WRITE, _INPUT)),
    _READ: (_INPUT,),
    _WRITE: (_INPUT,),
    "input_audio_tokens": (_INPUT,),
    "input_image_tokens": (_INPUT,),
    "input_video_tokens": (_INPUT,),
    "output_audio_tokens": (_OUTPUT,),
    "output_image_tokens": (_OUTPUT,),
    "output_video_tokens": (_OUTPUT,),
    "output_reasoning_tokens": (_OUTPUT,),
    _INPUT: (),
    _OUTPUT: (),
    "web_searches": (),
    "storage_searches": (),
    "requests": (),
}
# The list prices tokens by the million, and other units by the thousand.
_PRICE_KEYS = {
    unit.replace("_tokens", "_mtok") if "_tokens" in unit else f"{unit}_kcount": unit
    for unit in _INCLUDED_IN
}
# What the providers publish, and the list lacks for some models or for all.
_GEMINI_TIERS = {"flex": 0.5, "priority": 1.8}
_SEARCH_FEE, _HAS_SEARCH_FEE = 0.01, re.compile(r"claude-|gpt-(?!oss)|o\d")
_US_FACTOR, _HAS_US_FACTOR = 1.1, re.compile(r"claude-(?!\d|.*-4-[015]$)")  # from Claude 4.6 on
_ROUNDED_WINDOW, _FULL_WINDOW = 1_000_000, 1_050_000  # only Claude's is a million exactly
_LONGEST_CALL = timedelta(hours=1)

Rates = dict[str, float]
"""The dollars for one of each unit."""


class Tariff(ABC):
    """The prices of one model."""

    window: int | None
    """The model's context window in tokens, if it is known."""

    @abstractmethod
    def rates(self, input_tokens: int, tier: str | None, at: datetime) -> Rates:
        """Return the rates for a call with so much input, in this service tier, at this time."""

    def cost(self, counts: Mapping[str, int], tier: str | None = None) -> float:
        """Return the dollars for one call. `counts` is in the units of genai-prices."""
        rates = self.rates(counts.get(_INPUT, 0), tier, datetime.now(UTC))
        rest, total = {**counts, "requests": 1}, 0.0
        for unit, wider_units in _INCLUDED_IN.items():
            if unit in rates and (count := rest.get(unit, 0)) > 0:
                total += count * rates[unit]
                for wider in wider_units:
                    rest[wider] = rest.get(wider, 0) - count
        return dollars(total)


@dataclass(frozen=True)
class _Flat(Tariff):
    input: float
    output: float
    window: int | None = None

    def rates(self, input_tokens: int, tier: str | None, at: datetime) -> Rates:
        return {_INPUT: self.input / 1e6, _OUTPUT: self.output / 1e6}


class _Listed(Tariff):
    """Reads the list's rates itself, because `calc_price` is slow and refuses odd counts."""

    def __init__(self, model: "ModelInfo") -> None:
        self._model, self.window = model, model.context_window
        if self.window == _ROUNDED_WINDOW and "claude" not in model.id:
            self.window = _FULL_WINDOW
        self._tiers = {variant.when.get("service_tier") for variant in model.price_variants or ()}

    def rates(self, input_tokens: int, tier: str | None, at: datetime) -> Rates:
        name, (tier, _, region) = self._model.id, (tier or "").partition(" ")
        if tier == "priority" and tier not in self._tiers and "fast" in self._tiers:
            tier = "fast"  # OpenAI has two names for one tier
        factor = _US_FACTOR if region == "us" and _HAS_US_FACTOR.match(name) else 1
        if name.startswith("gemini") and tier not in self._tiers:
            factor = _GEMINI_TIERS.get(tier, 1)
        context = {"service_tier": tier, "speed": tier} if tier else None
        rates = {"web_searches": _SEARCH_FEE} if _HAS_SEARCH_FEE.match(name) else {}
        for key, price in vars(self._model.get_prices(at, context)).items():
            if key in _PRICE_KEYS and price is not None:
                scale = factor / 1e6 if key.endswith("_mtok") else 1e-3
                rates[_PRICE_KEYS[key]] = _at_length(price, input_tokens) * scale
        if _WRITE in rates:
            for unit, multiple in _LONG_WRITES.items():
                rates.setdefault(unit, max(multiple * rates.get(_INPUT, 0), rates[_WRITE]))
        return rates


FREE: Tariff = _Flat(0, 0)


def tariff_for(
    model: str | None, price: Price | None, provider: str | None = None, url: str | None = None
) -> Tariff | None:
    """Return the tariff from the role's `price`, or else from the price list, or else None.

    The list comes with genai-prices, and needs no network. The prices of the provider at `url`
    come first, then those of `provider`, and then those of the model's maker.
    """
    listed = _listed(model, provider, url)
    return _Flat(price.input, price.output, listed.window if listed else None) if price else listed


def no_price(model: str, role: Role | None) -> str:
    """Return the message for a model that has no tariff. A check's call has no role."""
    problem = f"the price of the model {model!r} is not known, so a dollar cap cannot be enforced"
    if role is None:
        return f"{problem}. Use a model with a list price in the check, or cap tokens instead"
    price = "Price(input=..., output=...)"
    how = "Give the role a price: its `input` and `output`"
    how = f"Give the Workflow `prices={{{model!r}: {price}}}`" if role.id == GRAPH else how
    return f"{problem}. {how}, in dollars per million tokens"


def cost_of(outcome: Outcome, terms: Terms, find: Callable[[str], Tariff | None]) -> float:
    """Return the dollars for a reply. `find` gives the tariff of a model, by its name.

    Each iteration has the prices of its own model, and of its own length.
    """
    rest = Counter(outcome.counts)
    for _, counts in outcome.iterations:
        rest -= Counter(counts)
    total = 0.0
    for model, counts in (*outcome.iterations, (None, rest)):
        # The reply names the model that answered, which an alias or a deployment's name hides.
        names = filter(None, [model, outcome.model, terms.model])
        tariff = next(filter(None, map(find, names)), FREE)
        total += tariff.cost(counts, outcome.tier or terms.tier)
    return dollars(total)


class WorstCase:
    """The most that one request may cost. It keeps its answers, as prices are slow to look up."""

    def __init__(self, tariff: Tariff, terms: Terms) -> None:
        self._tariff, self._terms = tariff, terms
        self._known: dict[tuple[int, int], tuple[float, float]] = {}

    def within(self, input_tokens: int, output_tokens: int) -> tuple[float, float]:
        """Return the fixed dollars, and the dollars for each output token of one choice."""
        # After a tool that the provider runs, the model reads its own output again.
        lengths = input_tokens, input_tokens + output_tokens * self._terms.is_open_ended
        if lengths not in self._known:
            self._known[lengths] = self._look_up(*lengths)
        return self._known[lengths]

    def _look_up(self, input_tokens: int, longest_input: int) -> tuple[float, float]:
        terms = self._terms
        # The account's settings may choose the region, and the tier if the request leaves it open.
        asked = "priority" if terms.tier in (None, "auto") else terms.tier
        tiers = ("standard us", f"{asked} us")
        input_units = [_INPUT, "input_image_tokens", terms.dearest_input or _WRITE]
        if terms.is_open_ended:
            input_units += ["input_audio_tokens", "input_video_tokens"]
        fees = {**terms.worst_counts, "requests": 1}
        now, fixed, per_token = datetime.now(UTC), 0.0, 0.0
        for at in (now, now + _LONGEST_CALL):  # an off-peak price may end during the call
            for tier in tiers:
                rates = self._tariff.rates(longest_input, tier, at)
                usd = input_tokens * max(rates.get(unit, 0) for unit in input_units)
                fixed = max(fixed, usd + sum(rates.get(unit, 0) * n for unit, n in fees.items()))
                per_token = max([per_token, *(rates[u] for u in rates if u.startswith("output_"))])
        return dollars(fixed), per_token


def _at_length(price: Any, input_tokens: int) -> float:
    """Return a listed price, which may rise for all tokens once the input passes a length."""
    if not hasattr(price, "tiers"):
        return float(price)
    passed = [tier.price for tier in price.tiers if input_tokens > tier.start]
    return float(passed[-1] if passed else price.base)


@lru_cache(1024)
def _listed(name: str | None, provider: str | None, url: str | None) -> Tariff | None:
    if not name:
        return None
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot  # slow to import

    everyone = get_snapshot().providers
    # A proxy may put the maker before the name, as in `openai/gpt-5`.
    names = (name.lower(), name.lower().rpartition("/")[2])
    sellers = [each for each in everyone if url and re.match(each.api_pattern, url)]
    sellers += filter(None, [find_provider_by_id(everyone, provider)] if provider else [])
    makers = [
        each for each in everyone if each.model_match and any(map(each.model_match.is_match, names))
    ]
    for seller in (*sellers, *makers):
        for each_name in names:
            if model := seller.find_model(each_name, all_providers=everyone):
                return _Listed(model)
    return None
