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

PEER_MODE = "multi_subagent"

Lane = Annotated[Literal["worker", "reviewer", "orchestrator"], AnyCase]
CliName = Literal["codex", "claude"]
Pays = Literal["login", "key"]
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None, AnyCase
]


class Price(UserRecord):
    """A model's price in dollars per million tokens, for when handrail does not know it.

    Example:
        >>> from handrail import Price, Role
        >>> Role(id="writer", agent="openai:local", price=Price(input=0.5, output=2)).price
        Price(input=0.5, output=2.0)
    """

    input: float = Field(ge=0)
    """Dollars per million input tokens."""
    output: float = Field(ge=0)
    """Dollars per million output tokens."""


class CodingCli(UserRecord):
    """Codex or Claude Code as a role's agent. It uses the same login as when you run it yourself.

    Example:
        >>> from handrail import CodingCli, Role
        >>> Role(id="fixer", agent="claude").agent == CodingCli(name="claude")
        True
    """

    name: Annotated[CliName, AnyCase]
    """Which CLI to run: `codex` or `claude`."""
    model: Text | None = None
    """The model, under the name that the CLI knows. By default, the CLI's own choice."""
    program: Text | None = None
    """The path of the program, if it is not on the PATH under its usual name."""
    args: Lines = Field(default_factory=list)
    """More command-line arguments, which follow handrail's own."""
    pays: Annotated[Pays | None, AnyCase] = None
    """Who pays: the CLI's `login`, or an API `key`. By default the login, if there is one."""


class Skill(UserRecord):
    name: Name
    text: str = ""
    """The instructions, as in a `SKILL.md`. If this is empty, the agent is told only the name."""


def _skill_by_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


class RoleSignature(Record):
    """The settings of a role that affect its turns. A replay compares them to notice a change."""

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
    """The fields that `Role` and a role in a spec file have in common."""

    lane: Lane = "worker"
    """A `worker` does tasks, a `reviewer` judges the work, and an `orchestrator` plans tasks."""
    role_id: Name | None = None
    """The name of the role's job, which several roles may share."""
    lane_id: Name | None = None
    """The name of the role's lane."""
    scope: str = ""
    """What the role is responsible for, in words."""
    reasoning_effort: Effort = None
    """How hard the model or coding CLI should reason. A command gets this in its JSON input."""
    instructions: str = ""
    """The system prompt of the model. A command gets this in its JSON input."""
    version: str | None = None
    """Any label. Change it when the agent's code changes, so that a replay reports the change."""
    transfers_to: Names = Field(default_factory=list)
    """The roles to which this role may transfer a task."""
    escalate_to: Name | None = None
    """The worker that takes over a task at which this role keeps failing, with fresh attempts."""
    escalate_after: Count | None = None
    """After how many failed attempts of this role that happens. By default, `max_attempts`."""
    hints: Labels = Field(default_factory=list)
    """The signals that the role may raise. If there are any, its work must raise one of them."""
    max_steps: Count | None = None
    """How many of the run's turns this role may take."""
    max_usd: Amount | None = None
    """How many of the run's dollars this role may spend."""
    splits: bool = False
    """Whether a model or a coding CLI is offered a way to split its task."""
    asks: bool = False
    """Whether a model or a coding CLI is offered a way to ask a person."""
    messages_to: Names = Field(default_factory=list)
    """The roles to which a chat model may write, with the tool `send_message`."""
    price: Price | None = None
    """The model's price. A dollar cap needs this if handrail does not know the price."""
    base_url: str | None = None
    """The URL of the server, for a model that is given by name."""
    max_output_tokens: Count | None = None
    """The most tokens in one reply of the model. By default, the model's own limit."""
    max_model_calls: Count | None = None
    """The most model calls in one turn. By default 25 for a chat model, and otherwise no limit."""
    task_queue: Name | None = None
    """The Temporal task queue for the role's turns. By default, the executor's queue."""


class Role(RoleSettings):
    """A member of a team: an agent, its lane, and what it may do.

    Example:
        >>> from handrail import Role, Verdict
        >>> writer = Role(id="writer", agent="openai:gpt-4o", instructions="Be brief.", max_usd=1)
        >>> editor = Role(id="editor", agent=lambda turn: Verdict(True), lane="reviewer")
        >>> writer.lane, editor.lane
        ('worker', 'reviewer')
    """

    id: Name
    """The role's name, which is unique in its team."""
    agent: Any
    """A function of a `Turn`, a chat model or its name, a graph, a command or a coding CLI."""
    skill: Annotated[Skill | None, BeforeValidator(_skill_by_name)] = None
    """A skill for the agent: a name, or a dict with the `name` and the `text` of a `SKILL.md`."""
    tools: list[Any] = Field(default_factory=list)
    """LangChain tools for a chat model."""
    output: type[BaseModel] | None = None
    """A pydantic model that finished work must fit. Later tasks get the work as an instance."""
    gates: list[Gate] = Field(default_factory=list)
    """Functions that judge each `Handoff` from a worker, or to a reviewer. A string refuses it."""
    prices: dict[str, Price] = Field(default_factory=dict)
    """Prices by the name of the model, for an agent that calls several. They go before `price`."""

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
        """Whether the agent is a command, which may report usage after its turn."""
        return isinstance(self.agent, list | tuple)

    def price_of(self, model: str) -> Price | None:
        """Return the price that the user has given for this model, if there is one."""
        return self.prices.get(model, self.price)

    def signature(self) -> RoleSignature:
        """Return the settings that a replay compares, with any API keys hidden."""
        prompted = {"instructions", "scope", "hints", "reasoning_effort"}
        settings = {
            **self.model_dump(include={*prompted, "max_output_tokens", "max_model_calls"}),
            "tools": sorted(map(_tool_name, self.tools)),
            "model": _model_name(self.agent),
            "skill": self.skill and f"{self.skill.name}\n{self.skill.text}".strip(),
        }
        redacted = Secrets([self.agent]).redact(settings)
        return RoleSignature(lane=self.lane, version=self.version, **redacted)


def _tool_name(tool: Any) -> str:
    return str(getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__))


def _model_name(agent: Any) -> str | None:
    if isinstance(agent, str):
        return agent
    if isinstance(agent, CodingCli):
        return " ".join(filter(None, [agent.name, agent.model]))
    model = getattr(agent, "bound", agent)
    if not hasattr(type(model), "_get_ls_params"):  # every LangChain model has this method
        return None
    settings = getattr(agent, "kwargs", {}) if model is not agent else {}
    return str(model._get_ls_params(**settings).get("ls_model_name") or type(model).__name__)


class Phase(StrEnum):
    ORCHESTRATION = "task_orchestration"
    REVIEW = "peer_evidence_review"
    """The coordinator reviews the work of the peers."""


class Orchestration(UserRecord):
    """Settings that make each role a lane of its own, which runs one turn at a time.

    Roles work in parallel, as "peers", only if `mode`, `spawn_allowed` and `max_children` allow it.

    Example:
        >>> from handrail import Orchestration, Role, Team
        >>> peers = Orchestration(mode="multi_subagent", spawn_allowed=True, max_children=2)
        >>> Team([Role(id="ana", agent=["my-agent"])], orchestration=peers).limits.max_children
        2
    """

    mode: str = Field(default="default", examples=[PEER_MODE])
    """`multi_subagent` lets roles work in parallel. In any other mode, one works at a time."""
    spawn_allowed: bool = False
    """Whether roles may work in parallel."""
    max_children: Count | None = None
    """How many roles may work at once."""
    coordinator: Name | None = None
    """The worker that coordinates, if no role is in the orchestrator lane. A spec elects one."""

    @field_validator("mode")
    @classmethod
    def _refuse_misspelling(cls, mode: str) -> str:
        normalized = normalize_name(mode)
        if normalized != PEER_MODE and get_close_matches(normalized, [PEER_MODE], cutoff=0.8):
            raise ValueError(unknown("mode", mode, [PEER_MODE]))
        return normalized

    @model_validator(mode="before")
    @classmethod
    def _zero_is_no_children(cls, given: Any) -> Any:
        """Accept `max_children: 0` where nothing may be spawned, as launch specs write that."""
        if isinstance(given, dict) and str(given.get("max_children")) == "0":
            rest = {**given, "max_children": None}
            settings = cls.model_validate(rest)
            return given if settings.mode == PEER_MODE and settings.spawn_allowed else rest
        return given

    @property
    def why_serial(self) -> str | None:
        """The reason why only one agent works at a time, or None if roles work in parallel."""
        if self.mode != PEER_MODE:
            return f"its mode is not {PEER_MODE}"
        if not self.spawn_allowed:
            return "spawn_allowed is not true"
        return None if self.max_children else "it gives no max_children"

    def elect(self, goal_id: str, candidates: Iterable[str]) -> Self:
        """Return a copy with a coordinator, chosen by a hash so that every machine agrees."""
        if self.coordinator or self.why_serial:
            return self
        elected = min(
            candidates,
            key=lambda name: sha256(dumps([goal_id, name]).encode()).digest(),
            default=None,
        )
        return self.model_copy(update={"coordinator": elected})

    def applied_to(self, limits: Limits) -> Limits:
        """Return the limits with this `max_children`. Raise `InputError` if they set another."""
        lanes = 1 if self.why_serial else self.max_children
        is_given = "max_children" in limits.model_fields_set
        if is_given and limits.max_children not in (lanes, self.max_children):
            why = f", as {self.why_serial}" if self.why_serial else ""
            raise InputError(
                f"limits.max_children is {limits.max_children}, and the orchestration table "
                f"allows {lanes}{why}; set max_children only in that table"
            )
        return limits.model_copy(update={"max_children": lanes})


class Contract(Record):
    """How the roles share the lanes. Every turn gets it, and new limits make a new contract."""

    max_children: int
    coordinator: str | None = None
    """The coordinating role. Its turns on the goal as a whole do not take a lane."""
    peer_lanes: tuple[str, ...] = ()
    """The roles that get a lane first."""
    deferred: tuple[str, ...] = ()
    """The roles that wait until a lane is free."""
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
