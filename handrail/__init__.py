"""Run a team of agents on a goal: the run ends, inside one budget, with work that was checked.

A `Goal` lists `Task`s. A `Team` has `Role`s, each with an agent, and `Limits`. An agent gets a
`Turn`, and returns its work or one of `Done`, `Transfer`, `Split`, `Ask`, `Failed` and `Verdict`.
`Team.run` returns a `Result`. Call `help()` on any of these names to learn more.

Example:
    >>> from handrail import Goal, Limits, Role, Task, Team
    >>> writer = Role(id="writer", agent=lambda turn: f"A note on {turn.handoff.brief}.")
    >>> team = Team([writer], Limits(max_usd=2))
    >>> result = team.run(Goal(id="notes", tasks=[Task(id="intro", brief="owls")]))
    >>> print(result.status, result.tasks["intro"].output)
    done A note on owls.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from handrail.agents import Turn, current_turn
    from handrail.calls.durable import durable
    from handrail.engine.run import Run
    from handrail.engine.team import Team
    from handrail.engine.workflow import Workflow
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
    "Workflow",
    "Workspace",
    "current_turn",
    "durable",
]
_MODULES = (
    "errors",
    "models",
    "views.snapshot",
    "calls.durable",
    "agents",
    "engine.run",
    "engine.team",
    "engine.workflow",
)


def __getattr__(name: str) -> object:
    """Import a name on first use, so that `handrail --help` need not wait for LangGraph."""
    if name in __all__:
        for module in _MODULES:
            if found := getattr(import_module(f"handrail.{module}"), name, None):
                return found
    raise AttributeError(f"module 'handrail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
