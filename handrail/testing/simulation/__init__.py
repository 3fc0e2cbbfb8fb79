"""A night in a moment: the real graph, session, budget and store, with all else made up."""

from handrail.testing.simulation.night import Simulated, simulate
from handrail.testing.simulation.witness import BrokenPromise

__all__ = ["BrokenPromise", "Simulated", "simulate"]
