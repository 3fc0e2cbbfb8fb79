"""Describe spend so that what could not be measured never looks like a measured zero."""

from handrail.models import Usage
from handrail.models.graphs import GRAPH


def amount(text: str, value: float, is_partial: object) -> str:
    """Return the text of an amount, marked if `is_partial` says that more may have been spent."""
    if not is_partial:
        return text
    return f"at least {text}" if value else "unmeasured"


def usage_text(usage: Usage, is_partial: object) -> str:
    return amount(Usage.__str__(usage), usage.tokens or usage.usd, is_partial)


def unmeasured_note(roles: list[str]) -> str:
    calls = "Some calls" if roles == [GRAPH] else f"Calls of {', '.join(roles)}"
    return f"{calls} could not be measured. The ledger says why."
