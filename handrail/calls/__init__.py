"""Meter every LangChain model call in a turn: reserve budget before it, and settle after it."""

from handrail.calls.langchain import install
from handrail.calls.meter import Meter, TurnFailed, current_meter, mending_cuts, was_cut_off
from handrail.calls.pricing import NO_PRICE, tariff_for

__all__ = [
    "NO_PRICE",
    "Meter",
    "TurnFailed",
    "current_meter",
    "install",
    "mending_cuts",
    "tariff_for",
    "was_cut_off",
]
