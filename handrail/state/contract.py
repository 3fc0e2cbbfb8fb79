"""The orchestration contract: who coordinates, which roles have a lane, and how many work."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum
from hashlib import sha256
from json import dumps
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from handrail.errors import InputError, unknown
from handrail.state.limits import Count, Limits
from handrail.state.record import Authored, Name, Record, spelling

WITH_PEERS = "multi_subagent"


class Phase(StrEnum):
    ORCHESTRATION = "task_orchestration"
    REVIEW = "peer_evidence_review"
    """The coordinator weighs what the peers have brought."""


class Orchestration(Authored):
    """Makes each role a lane of its own, which runs one turn at a time."""

    mode: str = Field(default="default", examples=[WITH_PEERS])
    """Only `multi_subagent` gives peer lanes."""
    spawn_allowed: bool = False
    """Whether peer lanes may start."""
    max_children: Count | None = None
    """Peers that work at once."""
    coordinator: Name | None = None
    """The worker that coordinates, if no role is in the orchestrator lane. A spec elects one."""

    @field_validator("mode")
    @classmethod
    def _not_misspelt(cls, mode: str) -> str:
        if (spelt := spelling(mode)) != WITH_PEERS and get_close_matches(
            spelt, [WITH_PEERS], 1, 0.8
        ):
            raise ValueError(unknown("mode", mode, [WITH_PEERS]))
        return spelt

    @model_validator(mode="before")
    @classmethod
    def _zero_is_no_children(cls, given: Any) -> Any:
        """Launch specs write that where nothing may be spawned. Anywhere else it is refused."""
        if isinstance(given, dict) and str(given.get("max_children")) == "0":
            rest = {**given, "max_children": None}
            terms = cls.model_validate(rest)
            return given if terms.mode == WITH_PEERS and terms.spawn_allowed else rest
        return given

    @property
    def why_alone(self) -> str | None:
        """Why one agent works at a time, if it does."""
        if self.mode != WITH_PEERS:
            return f"its mode is not {WITH_PEERS}"
        if not self.spawn_allowed:
            return "spawn_allowed is not true"
        return None if self.max_children else "it gives no max_children"

    def elect(self, goal_id: str, candidates: Iterable[str]) -> Self:
        """The same on every machine, and in whatever order the candidates come."""
        if self.coordinator or self.why_alone:
            return self
        elected = min(
            candidates,
            key=lambda name: sha256(dumps([goal_id, name]).encode()).digest(),
            default=None,
        )
        return self.model_copy(update={"coordinator": elected})

    def applied_to(self, limits: Limits) -> Limits:
        width = 1 if self.why_alone else self.max_children
        is_given = "max_children" in limits.model_fields_set
        if is_given and limits.max_children not in (width, self.max_children):
            why = f", as {self.why_alone}" if self.why_alone else ""
            raise InputError(
                f"limits.max_children is {limits.max_children}, and the orchestration table "
                f"allows {width}{why}; give max_children there alone"
            )
        return limits.model_copy(update={"max_children": width})


class Contract(Record):
    """It travels with every turn, and never changes: new limits make a new one."""

    max_children: int
    coordinator: str | None = None
    """Its turns on the goal as a whole are not counted."""
    peer_lanes: tuple[str, ...] = ()
    """The roles that start."""
    deferred: tuple[str, ...] = ()
    """Those that take their turn when a lane frees."""
    must_attempt_work: bool = False
    """Whether a role must attempt a task before it may pass it on."""

    def __str__(self) -> str:
        parts = [
            f"max_children {self.max_children}",
            self.coordinator and f"coordinator {self.coordinator}",
            self.peer_lanes and f"peer lanes {', '.join(self.peer_lanes)}",
            self.deferred and f"deferred {', '.join(self.deferred)}",
        ]
        return "; ".join(str(part) for part in parts if part)
