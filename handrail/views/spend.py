"""Describe spend so that what could not be measured never looks like a measured zero."""

from collections.abc import Iterable
from typing import Literal

from handrail.models import Usage
from handrail.models.graphs import GRAPH
from handrail.state.stored import EventJson

CHECKS = "(checks)"
"""In `spend.by_role`, the name for what guards and the checks of landings spent."""


def unmeasured(events: Iterable[EventJson], by: Literal["role", "task_id"] = "role") -> list[str]:
    """Return the roles, or the tasks, that made calls which could not be measured."""
    charges = (charge for event in events for charge in event.get("charges", ()))
    return sorted({each[by] or CHECKS for each in charges if each.get("basis") == "unmeasured"})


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
