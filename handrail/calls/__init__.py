"""Meter every model call of a turn, whichever library or process makes it.

A call comes in through a hook in this process (`hooks`) or through the `gateway`. Then it takes the
one path in `call`: it is answered from the journal, or else reserved, sent, settled and recorded.
"""

from handrail.calls.hooks import run_meter
from handrail.calls.langchain import stop_reason
from handrail.calls.meter import Meter, RunMeter, TurnFacts, TurnFailed, current_meter
from handrail.calls.prices import no_price, tariff_for

__all__ = [
    "Meter",
    "RunMeter",
    "TurnFacts",
    "TurnFailed",
    "current_meter",
    "no_price",
    "run_meter",
    "stop_reason",
    "tariff_for",
]
