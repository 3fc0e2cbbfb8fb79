"""For testing teams with no key and no network."""

from handrail.testing.scripted import ModelCall, ScriptedModel, tool_call

__all__ = ["ModelCall", "ScriptedModel", "tool_call"]
