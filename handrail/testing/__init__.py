"""Tools for testing teams with no API key and no network."""

from handrail.testing.recorded import Recorded
from handrail.testing.scripted import ModelCall, ScriptedModel, tool_call
from handrail.testing.simulation.monitor import BrokenPromise
from handrail.testing.simulation.simulator import Simulated, simulate

__all__ = [
    "BrokenPromise",
    "ModelCall",
    "Recorded",
    "ScriptedModel",
    "Simulated",
    "simulate",
    "tool_call",
]
