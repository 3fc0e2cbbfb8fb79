"""The kinds of agent, each made to look the same: a call on a `Turn` that gives a typed return."""

from handrail.agents.factory import Agent, agent_for
from handrail.agents.function import current_turn
from handrail.agents.turn import Turn

__all__ = ["Agent", "Turn", "agent_for", "current_turn"]
