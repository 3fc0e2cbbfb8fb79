"""A team's roles, and the orchestration settings that say how they share the lanes."""

import inspect
from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum
from hashlib import sha256
from json import dumps
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from handrail.errors import InputError, unknown
from handrail.models.base import (
    AnyCase,
    Labels,
    Lines,
    Name,
    Names,
    Record,
    Text,
    UserRecord,
    normalize_name,
)
from handrail.models.goal import unreserved
from handrail.models.handoff import Gate
from handrail.models.limits import Amount, Count, Limits
from handrail.secrets import Secrets

Lane = Annotated[Literal["worker", "reviewer", "orchestrator"], AnyCase]
CliName = Literal["codex", "claude"]
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None, AnyCase
]


class Price(UserRecord):
    """Dollars a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class CodingCli(UserRecord):
    """Codex or Claude Code as an agent. It logs in as it does when you run it yourself."""

    name: Annotated[CliName, AnyCase]
    model: Text | None = None
    program: Text | None = None
    """Its path, if it is not on the PATH under its name."""
    args: Lines = Field(default_factory=list)
    """More flags, after handrail's own."""


class Skill(UserRecord):
    name: Name
    text: str = ""
    """As in a `SKILL.md`. With none, the agent is told only the name."""


def _skill_by_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


class RoleSignature(Record):
    """What a role was when it took its turns."""

    lane: Lane = "worker"
    instructions: str = ""
    model: str | None = None
    version: str | None = None
    scope: str = ""
    hints: list[str] = Field(default_factory=list)
    skill: str | None = None
    reasoning_effort: str | None = None
    tools: list[str] = Field(default_factory=list)
    max_output_tokens: int | None = None
    max_model_calls: int | None = None


class RoleSettings(UserRecord):
    """What a role and its entry in a spec file have in common."""

    lane: Lane = "worker"
    role_id: Name | None = None
    """What its job is called, which several roles may share."""
    lane_id: Name | None = None
    """What its lane is called."""
    scope: str = ""
    """What it is responsible for, in words."""
    reasoning_effort: Effort = None
    """Given to its model or coding CLI. Commands get it in their envelope."""
    instructions: str = ""
    """A model's system prompt. Commands get it in their envelope."""
    version: str | None = None
    """Change it when the agent changes in a way that handrail cannot see, so that replays do."""
    transfers_to: Names = Field(default_factory=list)
    """The only roles that it may pass a task to."""
    hints: Labels = Field(default_factory=list)
    """The signals that it may raise. Its handoff is ready only with one of them."""
    max_steps: Count | None = None
    """Its share of the run's turns."""
    max_usd: Amount | None = None
    """Its share of the run's dollars."""
    splits: bool = False
    """Whether a model or a coding CLI is offered a way to split its task."""
    asks: bool = False
    """Whether a model or a coding CLI is offered a way to ask a person."""
    messages_to: Names = Field(default_factory=list)
    """The roles that a model is offered a tool to write to."""
    price: Price | None = None
    """Needed under a dollar cap where the model's price is not known."""
    base_url: str | None = None
    """The server of a model that is given by name."""
    max_output_tokens: Count | None = None
    """For one model call. By default the model's own limit, or else 4,096."""
    max_model_calls: Count | None = None
    """In one turn. By default 25 for a chat model, and no limit inside your own agent."""
    task_queue: Name | None = None
    """Under Temporal, where its turns go. By default, to that of the executor."""


class Role(RoleSettings):
    id: Name
    agent: Any
    """A function of a `Turn`, a chat model or its name, a graph, a command or a coding CLI."""
    skill: Annotated[Skill | None, BeforeValidator(_skill_by_name)] = None
    """A name, or a name with the text that its agent is given."""
    tools: list[Any] = Field(default_factory=list)
    """LangChain tools for a chat model."""
    output: type[BaseModel] | None = None
    """What its finished work must be. Dependants get it as an instance."""
    gates: list[Gate] = Field(default_factory=list)
    """They judge the work that a worker hands on, or that a reviewer is about to get."""

    @field_validator("id")
    @classmethod
    def _not_reserved(cls, name: str) -> str:
        return unreserved(name)

    @field_validator("agent")
    @classmethod
    def _cli_by_name(cls, agent: Any) -> Any:
        is_cli = isinstance(agent, str) and agent in get_args(CliName)
        return CodingCli(name=agent) if is_cli else agent

    @field_validator("gates")
    @classmethod
    def _not_async(cls, gates: list[Gate]) -> list[Gate]:
        if any(map(inspect.iscoroutinefunction, gates)):
            raise ValueError("a gate is a pure function, and cannot be async")
        return gates

    @property
    def is_command(self) -> bool:
        """A command cannot reserve: it tells its usage only when its turn is over."""
        return isinstance(self.agent, list | tuple)

    def signature(self) -> RoleSignature:
        told = {"instructions", "scope", "hints", "reasoning_effort"}
        said = {
            **self.model_dump(include={*told, "max_output_tokens", "max_model_calls"}),
            "tools": sorted(map(_tool_name, self.tools)),
            "model": _model_name(self.agent),
            "skill": self.skill and f"{self.skill.name}\n{self.skill.text}".strip(),
        }
        return RoleSignature(
            lane=self.lane, version=self.version, **Secrets([self.agent]).hidden_in(said)
        )


def _tool_name(tool: Any) -> str:
    return str(getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__))


def _model_name(agent: Any) -> str | None:
    if isinstance(agent, str):
        return agent
    if isinstance(agent, CodingCli):
        return " ".join(filter(None, [agent.name, agent.model]))
    model = getattr(agent, "bound", agent)
    if not hasattr(type(model), "_get_ls_params"):  # as every LangChain model has
        return None
    settings = getattr(agent, "kwargs", {}) if model is not agent else {}
    return str(model._get_ls_params(**settings).get("ls_model_name") or type(model).__name__)


WITH_PEERS = "multi_subagent"


class Phase(StrEnum):
    ORCHESTRATION = "task_orchestration"
    REVIEW = "peer_evidence_review"
    """The coordinator weighs what the peers have brought."""


class Orchestration(UserRecord):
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
        if (spelt := normalize_name(mode)) != WITH_PEERS and get_close_matches(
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
    def why_serial(self) -> str | None:
        """Why one agent works at a time, if it does."""
        if self.mode != WITH_PEERS:
            return f"its mode is not {WITH_PEERS}"
        if not self.spawn_allowed:
            return "spawn_allowed is not true"
        return None if self.max_children else "it gives no max_children"

    def elect(self, goal_id: str, candidates: Iterable[str]) -> Self:
        """The same on every machine, and in whatever order the candidates come."""
        if self.coordinator or self.why_serial:
            return self
        elected = min(
            candidates,
            key=lambda name: sha256(dumps([goal_id, name]).encode()).digest(),
            default=None,
        )
        return self.model_copy(update={"coordinator": elected})

    def applied_to(self, limits: Limits) -> Limits:
        width = 1 if self.why_serial else self.max_children
        is_given = "max_children" in limits.model_fields_set
        if is_given and limits.max_children not in (width, self.max_children):
            why = f", as {self.why_serial}" if self.why_serial else ""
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
