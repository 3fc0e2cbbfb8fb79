"""Run a team of agents on a goal: it ends, inside one budget, with work that was checked."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from handrail.agents import Turn, current_turn
    from handrail.engine.run import Run
    from handrail.engine.team import Team
    from handrail.errors import Divergence, InputError, RunBusy, RunStopped, StorageError
    from handrail.models import (
        Ask,
        CodingCli,
        Done,
        Failed,
        Goal,
        Handoff,
        Limits,
        Message,
        Orchestration,
        Price,
        Question,
        Role,
        Split,
        Task,
        Transfer,
        Verdict,
        Workspace,
    )
    from handrail.views.snapshot import Result, Snapshot, Step

__all__ = [
    "Ask",
    "CodingCli",
    "Divergence",
    "Done",
    "Failed",
    "Goal",
    "Handoff",
    "InputError",
    "Limits",
    "Message",
    "Orchestration",
    "Price",
    "Question",
    "Result",
    "Role",
    "Run",
    "RunBusy",
    "RunStopped",
    "Snapshot",
    "Split",
    "Step",
    "StorageError",
    "Task",
    "Team",
    "Transfer",
    "Turn",
    "Verdict",
    "Workspace",
    "current_turn",
]


def __getattr__(name: str) -> object:
    """LangGraph takes a second to import, which `handrail --help` should not wait for."""
    if name in __all__:
        for package in (
            "errors",
            "models",
            "views.snapshot",
            "agents",
            "engine.run",
            "engine.team",
        ):
            if found := getattr(import_module(f"handrail.{package}"), name, None):
                return found
    raise AttributeError(f"module 'handrail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
