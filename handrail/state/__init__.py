"""The records of a run, and the state dict that binds each key to its reducer."""

from importlib import import_module
from typing import TYPE_CHECKING

from handrail.state.arrivals import (
    Answered,
    Arrival,
    Audit,
    Billed,
    Change,
    Checking,
    CheckRun,
    Finished,
    Halt,
    Incident,
    Landing,
    Opened,
    Receipt,
    Starved,
    read_arrival,
)
from handrail.state.briefing import handoff_for, proposed_handoff, typed_output
from handrail.state.contract import Contract, Orchestration, Phase
from handrail.state.frontier import Lease, Planned, Progress, Stage, TaskStatus
from handrail.state.goal import GOAL, Goal, Task
from handrail.state.handoff import Gate, Handoff, Remaining
from handrail.state.ledger import Entry, Kind
from handrail.state.limits import Limits
from handrail.state.messages import Message
from handrail.state.questions import Answer, Question
from handrail.state.reasons import RunReason, TaskReason
from handrail.state.record import Json, Update
from handrail.state.recording import Recording
from handrail.state.result import Result, RunStatus, TaskResult
from handrail.state.returns import Ask, Done, Failed, Return, Split, Transfer, Verdict, Work
from handrail.state.role import CodingCli, Price, Role, Skill
from handrail.state.roster import Roster
from handrail.state.snapshot import Snapshot, TaskState
from handrail.state.spend import Charge, Spend, Usage
from handrail.state.step import Decision, Step
from handrail.state.view import StateView
from handrail.state.workspace import Workspace

if TYPE_CHECKING:
    from handrail.state.schema import TeamInput, TeamOutput, TeamState

__all__ = [
    "GOAL",
    "Answer",
    "Answered",
    "Arrival",
    "Ask",
    "Audit",
    "Billed",
    "Change",
    "Charge",
    "CheckRun",
    "Checking",
    "CodingCli",
    "Contract",
    "Decision",
    "Done",
    "Entry",
    "Failed",
    "Finished",
    "Gate",
    "Goal",
    "Halt",
    "Handoff",
    "Incident",
    "Json",
    "Kind",
    "Landing",
    "Lease",
    "Limits",
    "Message",
    "Opened",
    "Orchestration",
    "Phase",
    "Planned",
    "Price",
    "Progress",
    "Question",
    "Receipt",
    "Recording",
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
    "Update",
    "Usage",
    "Verdict",
    "Work",
    "Workspace",
    "handoff_for",
    "proposed_handoff",
    "read_arrival",
    "typed_output",
]


def __getattr__(name: str) -> object:
    """The state dict needs LangGraph, which `handrail status` should not wait for."""
    if name in __all__:
        return getattr(import_module("handrail.state.schema"), name)
    raise AttributeError(f"module 'handrail.state' has no attribute {name!r}")
