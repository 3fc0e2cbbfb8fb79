"""Meter every LangChain model call in a turn: reserve budget before it, and settle after it."""

from handrail.calls.langchain import install
from handrail.calls.meter import Meter, TurnFailed, current_meter, handling_cut_off, was_cut_off
from handrail.calls.pricing import NO_PRICE, tariff_for

__all__ = [
    "NO_PRICE",
    "Meter",
    "TurnFailed",
    "current_meter",
    "handling_cut_off",
    "install",
    "tariff_for",
    "was_cut_off",
]
