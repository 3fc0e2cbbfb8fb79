"""Why a run stopped, and why a task was not accepted."""

from enum import StrEnum


class RunReason(StrEnum):
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_USD = "max_usd"
    MAX_SECONDS = "max_seconds"
    MAX_ROLE_STEPS = "max_role_steps"
    MAX_ROLE_USD = "max_role_usd"
    TASKS_FAILED = "tasks_failed"
    GOAL_CHECK = "goal_check"
    GOAL_RUBRIC = "goal_rubric"
    COORDINATOR = "coordinator"
    CANCELLED = "cancelled"
    RECURSION_LIMIT = "recursion_limit"
    WORKSPACE = "workspace"
    STORAGE = "storage"
    """A disk is full, or the database is locked or gone."""
    EXECUTOR = "executor"
    """Temporal cannot be reached, or a worker cannot take this run's turns."""
    PROVIDER = "provider"
    OUTER_BUDGET = "outer_budget"


class TaskReason(StrEnum):
    MAX_ATTEMPTS = "max_attempts"
    MAX_HANDOFFS = "max_handoffs"
    MAX_TASK_USD = "max_task_usd"
    REPEAT = "repeat"
    GAVE_UP = "gave_up"
    DEPENDENCY_FAILED = "dependency_failed"
