"""The records of a run, and the state dict that binds each key to its reducer.

The names that are not in `__all__` are for the other packages, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from handrail.state.arrivals import (
    Answered as Answered,
    Arrival as Arrival,
    Audit as Audit,
    Billed as Billed,
    Change,
    Checking as Checking,
    CheckRun,
    Finished as Finished,
    Halt as Halt,
    Incident as Incident,
    Landing as Landing,
    Opened as Opened,
    Receipt,
    Starved,
    read_arrival as read_arrival,
)
from handrail.state.briefing import (
    handoff_for as handoff_for,
    proposed_handoff as proposed_handoff,
    typed_output as typed_output,
)
from handrail.state.contract import Contract, Orchestration, Phase
from handrail.state.frontier import (
    Lease as Lease,
    Planned as Planned,
    Progress as Progress,
    Stage,
    TaskStatus,
)
from handrail.state.goal import GOAL, Goal, Task
from handrail.state.handoff import Gate, Handoff, Remaining
from handrail.state.ledger import Entry, Kind, Reason as Reason
from handrail.state.limits import Limits
from handrail.state.messages import Message
from handrail.state.projection import Frontier, Standing
from handrail.state.questions import Answer, Question
from handrail.state.reasons import RunReason, TaskReason
from handrail.state.record import Json as Json, Update as Update
from handrail.state.recording import Recording as Recording
from handrail.state.result import Result, RunStatus, TaskResult
from handrail.state.returns import Ask, Done, Failed, Return, Split, Transfer, Verdict, Work as Work
from handrail.state.role import CodingCli, Price, Role, Skill
from handrail.state.roster import Roster
from handrail.state.snapshot import Snapshot, TaskState
from handrail.state.spend import Charge as Charge, Spend, Usage
from handrail.state.step import Decision, Step
from handrail.state.view import StateView
from handrail.state.workspace import Workspace

if TYPE_CHECKING:
    from handrail.state.schema import TeamInput, TeamOutput, TeamState

__all__ = [
    "GOAL",
    "Answer",
    "Ask",
    "Change",
    "CheckRun",
    "CodingCli",
    "Contract",
    "Decision",
    "Done",
    "Entry",
    "Failed",
    "Frontier",
    "Gate",
    "Goal",
    "Handoff",
    "Kind",
    "Limits",
    "Message",
    "Orchestration",
    "Phase",
    "Price",
    "Question",
    "Receipt",
    "Remaining",
    "Result",
    "Return",
    "Role",
    "Roster",
    "RunReason",
    "RunStatus",
    "Skill",
    "Snapshot",
    "Spend",
    "Split",
    "Stage",
    "Standing",
    "Starved",
    "StateView",
    "Step",
    "Task",
    "TaskReason",
    "TaskResult",
    "TaskState",
    "TaskStatus",
    "TeamInput",
    "TeamOutput",
    "TeamState",
    "Transfer",
    "Usage",
    "Verdict",
    "Workspace",
]


def __getattr__(name: str) -> object:
    """The state dict needs LangGraph, which `handrail status` should not wait for."""
    if name in __all__:
        return getattr(import_module("handrail.state.schema"), name)
    raise AttributeError(f"module 'handrail.state' has no attribute {name!r}")
