"""The limits of a run, and the reasons for which a run or a task stops."""

import re
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from handrail.models.base import Json, Name, UserRecord
from handrail.models.goal import MAX_TASKS
from handrail.reducers.merging import deep_merge

MAX_COUNT = 2**63 - 1  # what databases and LangGraph's savers hold


def _as_number(given: Any) -> Any:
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
    BeforeValidator(_as_number),
    AfterValidator(_positive),
    AfterValidator(_storable),
    _ABOVE_ZERO,
]
Amount = Annotated[float, BeforeValidator(_as_number), AfterValidator(_positive), _ABOVE_ZERO]

EXECUTOR_CAPS = {
    *("max_tokens", "max_usd", "max_task_usd", "max_role_usd"),
    *("max_seconds", "turn_seconds", "check_seconds"),
}
"""The limits that can end a job while the job runs."""


ROLE_SHARES = {"max_role_steps": "max_steps", "max_role_usd": "max_usd"}
"""The limits that have a share for each role, with the role's own field for its share."""


def merge_limits(current: Json, changes: Json) -> Json:
    """Apply changes to limits as JSON. None in place of a role's share removes that share."""
    merged = deep_merge(current, changes)
    for name in ROLE_SHARES.keys() & merged.keys():
        merged[name] = {role: share for role, share in merged[name].items() if share is not None}
    return merged


class Limits(UserRecord):
    """The caps on a run. Reaching one ends a task or the run with a reason, not an exception.

    A cap must be greater than zero. Zero never means unlimited.

    Example:
        >>> from handrail import Limits
        >>> Limits(max_children=4, max_usd=2).max_attempts
        3
    """

    max_children: Count = 1
    """The number of lanes: how many turns may run at once."""
    max_checks: Count | None = None
    """How many checks and guards may run at once. By default, `max_children`."""
    max_steps: Count | None = None
    """How many turns the run may start. By default, twice what the per-task caps allow."""
    max_tokens: Count | None = None
    """How many tokens the whole run may use."""
    max_usd: Amount | None = None
    """How many dollars the whole run may spend."""
    max_seconds: Amount = 24 * 3600
    """How long the run may take. The time between a stop and a resume does not count."""
    max_tasks: Annotated[Count, Field(le=MAX_TASKS)] | None = None
    """How many tasks the run may have in total. By default, the goal's own and 100 more."""
    max_depth: Count = 3
    """How many levels of tasks there may be. The goal's are level 1, and a split adds a level."""
    max_attempts: Count = 3
    """How many times one task's work may fail or be refused."""
    max_handoffs: Count = 8
    """How many transfers, splits, and turns woken by its messages one task may have."""
    max_replans: Count = 2
    """How many more plans the coordinator may make once the run has tasks."""
    max_task_usd: Amount | None = None
    """How many dollars one task may cost, including its reviews."""
    max_role_steps: dict[Name, Count] = Field(default_factory=dict)
    """How many turns each role may take, by role id. By default, the role's own `max_steps`."""
    max_role_usd: dict[Name, Amount] = Field(default_factory=dict)
    """How many dollars each role may spend, by role id. By default, the role's own `max_usd`."""
    turn_seconds: Amount = 3600
    """How long one call of an agent may take."""
    check_seconds: Amount = 600
    """How long one check, guard or setup command may take."""
    grace_seconds: float = Field(default=5, ge=0)
    """How long running turns get to finish once the run is told to stop."""
    min_novelty: float | None = Field(default=0.1, ge=0, le=1)
    """The least fraction of new words in a reply. Two replies below it end the task. 0 is off."""

    @property
    def checks_at_once(self) -> int:
        return self.max_checks or self.max_children

    @property
    def roles_with_shares(self) -> list[str]:
        """The ids of the roles that have their own cap on turns or dollars."""
        return list(self.max_role_steps | self.max_role_usd)

    def caps_dollars_of(self, role: str) -> bool:
        """Return whether any dollar cap applies to this role."""
        return bool(self.max_usd or self.max_task_usd or role in self.max_role_usd)

    def changed(self, changes: Json) -> Self:
        """Return a copy with these changes. Limits and role shares that are not named are kept."""
        return self.model_validate(merge_limits(self.model_dump(exclude_unset=True), changes))


class RunReason(StrEnum):
    """Why a run stopped. A `MAX_` member means that the run reached the limit of that name."""

    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_USD = "max_usd"
    MAX_SECONDS = "max_seconds"
    MAX_ROLE_STEPS = "max_role_steps"
    MAX_ROLE_USD = "max_role_usd"
    TASKS_FAILED = "tasks_failed"
    GOAL_CHECK = "goal_check"
    """The combined work failed the goal's check."""
    GOAL_RUBRIC = "goal_rubric"
    """The reviewers did not approve the combined work."""
    COORDINATOR = "coordinator"
    """The coordinator gave no usable plan or final output."""
    CANCELLED = "cancelled"
    """The run was told to stop, or its graph ended early."""
    RECURSION_LIMIT = "recursion_limit"
    """The run was about to reach LangGraph's `recursion_limit`."""
    WORKSPACE = "workspace"
    """The repository or one of its clones could not be used."""
    STORAGE = "storage"
    """A disk is full, or the database is locked or gone."""
    EXECUTOR = "executor"
    """Temporal cannot be reached, or a remote worker cannot take this run's turns."""
    PROVIDER = "provider"
    """A model's provider refuses calls, or keeps failing."""
    OUTER_BUDGET = "outer_budget"
    """The run is nested in a turn of another run, whose budget is spent."""
    NODE_FAILED = "node_failed"
    """In a workflow, a node raised an exception or took longer than `turn_seconds`."""
    REPEAT = "repeat"
    """In a workflow, the model calls of a cycle brought nothing new."""


class TaskReason(StrEnum):
    """Why a task failed or is blocked. A `MAX_` member names the limit that the task reached."""

    MAX_ATTEMPTS = "max_attempts"
    MAX_HANDOFFS = "max_handoffs"
    MAX_TASK_USD = "max_task_usd"
    REPEAT = "repeat"
    """The task was in a loop: the same work, or almost the same words, came again."""
    GAVE_UP = "gave_up"
    """No further attempt could help, as when an agent returns `Failed(retry=False)`."""
    DEPENDENCY_FAILED = "dependency_failed"
