"""How a run ended."""

from enum import StrEnum
from typing import Any

from handrail.state.frontier import TaskReason, TaskStatus
from handrail.state.ledger import Entry
from handrail.state.record import Record
from handrail.state.spend import Spend, Usage


class RunStatus(StrEnum):
    DONE = "done"
    STOPPED = "stopped"


class RunReason(StrEnum):
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_USD = "max_usd"
    MAX_SECONDS = "max_seconds"
    TASKS_FAILED = "tasks_failed"
    GOAL_CHECK = "goal_check"
    GOAL_RUBRIC = "goal_rubric"
    COORDINATOR = "coordinator"
    CANCELLED = "cancelled"
    RECURSION_LIMIT = "recursion_limit"
    WORKSPACE = "workspace"
    PROVIDER = "provider"
    OUTER_BUDGET = "outer_budget"


class TaskResult(Record):
    status: TaskStatus
    reason: TaskReason | None
    output: Any
    """The last output, accepted or not."""
    feedback: list[str]
    """What still stands against the work: findings, a red check, an error."""
    commit: str | None
    """Where it landed."""
    spend: Usage


class Result(Record):
    run_id: str
    status: RunStatus
    reason: RunReason | None
    """Why it stopped. The last ledger entry says more."""
    output: Any
    """The coordinator's last, if there is one."""
    tasks: dict[str, TaskResult]
    """By id, in the goal's order."""
    spend: Spend
    shared: dict[str, Any]
    branch: str | None
    ledger: list[Entry]
