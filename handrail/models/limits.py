"""The limits of a run, and the reasons for which a run or a task stops."""

import re
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from handrail.models.base import Json, Name, UserRecord
from handrail.models.goal import MAX_TASKS
from handrail.reducers.merging import deep_merge

MAX_COUNT = 2**63 - 1  # what databases and LangGraph's savers hold


def _a_number(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("must be a number")
    is_scientific = isinstance(given, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", given)
    return float(given) if is_scientific else given


def _positive(limit: float) -> float:
    if limit <= 0:
        raise ValueError(f"must be greater than 0, not {limit:g} (zero never means unlimited)")
    return limit


def _storable(count: int) -> int:
    if count > MAX_COUNT:
        raise ValueError(f"must be at most {MAX_COUNT:,}")
    return count


_ABOVE_ZERO = Field(json_schema_extra={"exclusiveMinimum": 0})
Count = Annotated[
    int,
    BeforeValidator(_a_number),
    AfterValidator(_positive),
    AfterValidator(_storable),
    _ABOVE_ZERO,
]
Amount = Annotated[float, BeforeValidator(_a_number), AfterValidator(_positive), _ABOVE_ZERO]

EXECUTOR_CAPS = {
    *("max_tokens", "max_usd", "max_task_usd", "max_role_usd"),
    *("max_seconds", "turn_seconds", "check_seconds"),
}
"""Those that can end a job while it runs."""


class Limits(UserRecord):
    """Reaching one of these ends a task or the run with a reason, never with an exception."""

    max_children: Count = 1
    """Turns that run at once."""
    max_steps: Count | None = None
    """Turns started. By default, twice what the tasks' own caps allow."""
    max_tokens: Count | None = None
    """Tokens, over all lanes."""
    max_usd: Amount | None = None
    """Dollars, over all lanes."""
    max_seconds: Amount = 24 * 3600
    """Time spent being driven. The time between a stop and a resume does not count."""
    max_tasks: Annotated[Count, Field(le=MAX_TASKS)] | None = None
    """Tasks that ever exist. By default, the goal's own and 100 more."""
    max_depth: Count = 3
    """Levels of tasks. A goal's own tasks are the first level."""
    max_attempts: Count = 3
    """Times that one task's work may be refused or fail."""
    max_handoffs: Count = 8
    """Transfers and splits of one task, and turns that its messages wake."""
    max_replans: Count = 2
    """Plans that the coordinator may make once there are tasks."""
    max_task_usd: Amount | None = None
    """Dollars on one task, its reviews included."""
    max_role_steps: dict[Name, Count] = Field(default_factory=dict)
    """By role, its share of the turns. By default, the role's own `max_steps`."""
    max_role_usd: dict[Name, Amount] = Field(default_factory=dict)
    """By role, its share of the dollars. By default, the role's own `max_usd`."""
    turn_seconds: Amount = 3600
    """Time for one call of an agent."""
    check_seconds: Amount = 600
    """Time for one check, guard or setup command."""
    grace_seconds: float = Field(default=5, ge=0)
    """Time that running turns get to finish once the run is told to stop."""
    min_novelty: float | None = Field(default=0.1, ge=0, le=1)
    """Prose with a smaller share of new words is stale, and twice is a repeat. 0 turns it off."""

    @property
    def with_shares(self) -> list[str]:
        """The roles that have a share of their own."""
        return list(self.max_role_steps | self.max_role_usd)

    def caps_dollars_of(self, role: str) -> bool:
        return bool(self.max_usd or self.max_task_usd or role in self.max_role_usd)

    def changed(self, changes: Json) -> Self:
        """What is not named stays, be it a limit or one role's share."""
        return self.model_validate(deep_merge(self.model_dump(exclude_unset=True), changes))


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
