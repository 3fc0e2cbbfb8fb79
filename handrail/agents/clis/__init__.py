"""Coding CLIs as agents: headless, in the turn's clone, on a reserved slice of the budget."""

from handrail.agents.clis.agent import CliAgent

__all__ = ["CliAgent"]
