"""The state of a run: the dict and its reducers, `StateView` to read it, `Draft` to update it."""

from importlib import import_module
from typing import TYPE_CHECKING

from handrail.models import Kind
from handrail.state.draft import Draft
from handrail.state.gated import GatedState
from handrail.state.roster import Roster
from handrail.state.view import StateView

if TYPE_CHECKING:
    from handrail.state.schema import TeamInput, TeamOutput, TeamState

__all__ = [
    "Draft",
    "GatedState",
    "Kind",
    "Roster",
    "StateView",
    "TeamInput",
    "TeamOutput",
    "TeamState",
]


def __getattr__(name: str) -> object:
    """Import LangGraph only when the state dict is asked for. `handrail status` never asks."""
    if name in __all__:
        return getattr(import_module("handrail.state.schema"), name)
    raise AttributeError(f"module 'handrail.state' has no attribute {name!r}")
