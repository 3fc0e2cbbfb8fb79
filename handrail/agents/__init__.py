"""Every kind of agent behind one interface: a call that takes a `Turn` and gives a return."""

from handrail.agents.factory import Agent, agent_for
from handrail.agents.function import current_turn
from handrail.agents.turn import Turn

__all__ = ["Agent", "Turn", "agent_for", "current_turn"]
