"""A night in a moment: the real graph, session, budget and store, with all else made up."""

from handrail.testing.simulation.monitor import BrokenPromise
from handrail.testing.simulation.simulator import Simulated, simulate

__all__ = ["BrokenPromise", "Simulated", "simulate"]
