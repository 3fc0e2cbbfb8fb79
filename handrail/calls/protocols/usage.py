"""Read a reply's usage in the units of genai-prices."""

from collections import Counter
from functools import cache
from typing import TYPE_CHECKING

from handrail.calls.protocols.values import as_count, as_dict
from handrail.models import Json

if TYPE_CHECKING:
    from genai_prices.types import UsageExtractor


def extract(provider: str, flavor: str, usage: Json) -> Counter[str]:
    """Return the counts in a reply's usage object. They are empty if it cannot be read."""
    extractor, required = _extractor(provider, flavor)
    usage = usage | {key: as_count(usage.get(key)) for key in required}
    try:
        _, counts = extractor.extract({str(extractor.root): usage})
    except (ValueError, TypeError, AttributeError):
        return Counter()
    return Counter({unit: as_count(count) for unit, count in vars(counts).items()})


def extract_openai(flavor: str, usage: Json) -> Counter[str]:
    """Return the counts in the usage object of OpenAI, or of a server that imitates it."""
    counts = extract("openai", flavor, usage)
    # Some servers count reasoning in the total, but not in the output.
    rest = as_count(usage.get("total_tokens")) - counts["input_tokens"]
    counts["output_tokens"] = max(counts["output_tokens"], rest)
    details = as_dict(usage.get("input_tokens_details") or usage.get("prompt_tokens_details"))
    writes = as_dict(details.get("cache_write_tokens_details"))
    counts["cache_write_12h_tokens"] = as_count(writes.get("ttl_12h_tokens"))
    # LiteLLM's proxy passes on what Chat Completions has no field for.
    writes = as_dict(details.get("cache_creation_token_details"))
    counts["cache_write_1h_tokens"] = as_count(writes.get("ephemeral_1h_input_tokens"))
    searches = as_dict(usage.get("server_tool_use")) or details
    counts["web_searches"] = as_count(searches.get("web_search_requests"))
    return counts


def reported(counts: Counter[str]) -> dict[str, int] | None:
    """Return the counts that are not zero, or None if the reply reports no tokens."""
    tokens = {unit: counts[unit] for unit in ("input_tokens", "output_tokens")}
    return tokens | dict(+counts) if any(tokens.values()) else None


@cache
def _extractor(provider: str, flavor: str) -> tuple["UsageExtractor", list[str]]:
    """Return an extractor, and the fields without which it would raise an error."""
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    extractors = get_snapshot().find_provider(None, provider, None).extractors or []
    extractor = next(each for each in extractors if each.api_flavor == flavor)
    return extractor, [str(each.path) for each in extractor.mappings if each.required]
