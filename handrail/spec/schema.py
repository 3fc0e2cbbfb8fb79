"""The keys of a spec file. Launch specs have several names for some, and the first given counts."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from handrail.models import Json, Limits, Orchestration, Task, Workspace
from handrail.models.base import AnyCase, Labels, Lines, Name, Names, Text, UserRecord, Words
from handrail.models.globs import Globs
from handrail.models.goal import NotTooMany
from handrail.models.role import CliName, Effort, RoleSettings
from handrail.secrets import URL_PASSWORD

_UnlessBlank = BeforeValidator(lambda given: given if str(given).strip() else None)
_OneTableOrMany = BeforeValidator(lambda given: [given] if isinstance(given, dict) else given)


class SkillSpec(UserRecord):
    required_skill: Name | None = None
    """Its name. By default, that of the folder which holds its `SKILL.md`."""
    name: Name | None = None
    skill_name: Name | None = None
    source: Text | None = None
    """The path of its `SKILL.md`."""
    path: Text | None = None
    worker_skill_source: Text | None = None
    text: str = ""
    """What its agent is given, where there is no file."""


class RoleSpec(RoleSettings):
    agent_id: Name
    """The role's id, in tasks, transfers and the ledger."""
    role_id: Annotated[Name | None, _UnlessBlank] = None
    """What its job is called. A `reviewer` is in that lane unless it has a `lane`."""
    lane_id: Annotated[Name | None, _UnlessBlank] = None
    """What its lane is called."""
    agent_scope: str = ""
    responsibility: str = ""
    handoff: Labels = Field(default_factory=list)
    """Its hints: the signals that it may raise."""
    handoff_hints: Labels = Field(default_factory=list)
    interaction_hints: Labels = Field(default_factory=list)
    skill: Annotated[SkillSpec | Name | None, _UnlessBlank] = None
    """A name, the path of a `SKILL.md`, or a table with `required_skill`."""
    output_language: Annotated[Name | None, _UnlessBlank] = None
    """The language that it is told to write in."""
    role_profile: Annotated[Json | None, _UnlessBlank] = None
    """Any table. Its agent is given it, after the `instructions`."""
    role_profile_ref: str | None = None
    """LoopX's label for the profile. It has no effect here."""
    worker_turn_command: str | None = None
    """LoopX's, and never run here. A program that takes the turns is the `command`."""
    worker_loop_command: str | None = None
    """LoopX's, and never run here."""
    tick_rounds: float | None = None
    """LoopX's. It has no effect here."""
    tick_sleep_seconds: float | None = None
    """LoopX's. It has no effect here."""
    workspace: str | None = None
    """LoopX's folder for the lane. It has no effect here: all roles share the spec's."""
    project: str | None = None
    """As `workspace`."""
    command: Words | None = None
    """A program and its arguments. No shell reads it."""
    model: Text | None = None
    """`provider:name`, or with `cli` the name that the CLI knows."""
    cli: Annotated[CliName | None, AnyCase] = None
    """A coding CLI as its agent."""
    cli_program: Text | None = None
    cli_args: Words = Field(default_factory=list)
    python: Name | None = None
    """`package.module:function`, looked for in the spec's folder first."""
    output: Name | None = None
    """A pydantic model, as `package.module:Class`."""
    tools: Names = Field(default_factory=list)
    gates: Names = Field(default_factory=list)
    """Each as `package.module:function`."""

    @property
    def agents(self) -> int:
        return 3 - [self.command, self.cli or self.model, self.python].count(None)

    @model_validator(mode="before")
    @classmethod
    def _not_as_in_python(cls, given: Any) -> Any:
        if isinstance(given, dict) and "id" in given:
            raise ValueError("unknown key 'id'; did you mean 'agent_id'?")
        if isinstance(given, dict) and "agent" in given:
            raise ValueError("unknown key 'agent'; give one of command, model, cli, python")
        return given

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if self.agents > 1:
            raise ValueError(
                f"role {self.agent_id!r} may have only one of command, model, cli, python"
            )
        if URL_PASSWORD.search(self.base_url or ""):
            raise ValueError("base_url holds a password, and a spec is stored with its run")
        return self


class TaskSpec(Task):
    each: Text | list[Text] | None = None
    """A glob or a list. Gives one task a match, with `{path}`, `{stem}` and `{item}` filled in."""

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_match(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "each" not in given:
            if unfilled := re.search(r"\{(path|stem|item)\}", str(given.get("writes"))):
                raise ValueError(f"its writes have {unfilled[0]}, but it has no `each`")
            return given
        if given["each"] is None:
            raise ValueError("each has nothing after it: give a glob or a list")
        return {"id": "{item}", **given}


Roles = Annotated[list[RoleSpec], _OneTableOrMany]


class SpecFile(UserRecord):
    """A team and its goal, for `handrail run`."""

    schema_version: Literal["generic_multi_agent_launch_spec_v0"] | None = None
    """As LoopX's launch specs have it."""
    goal_id: Name
    """Names the goal, and by default its runs."""
    session_name: Annotated[str | None, _UnlessBlank] = None
    """The tmux session of `--tmux`."""
    objective: str = ""
    """What the team should achieve. Every agent is told."""
    constraints: Lines = Field(default_factory=list)
    """Given verbatim to every worker and reviewer."""
    writes: Globs = Field(default_factory=list)
    """The most that a task which is not listed may own."""
    check: Text | None = None
    """A shell command that the whole must pass."""
    rubric: str = ""
    """What the reviewers hold the whole to."""
    limits: Limits = Limits()
    orchestration: Orchestration | None = None
    workspace: Workspace | None = None
    default_reasoning_effort: Effort = None
    """For the roles that give none."""
    reasoning_effort: Effort = None
    roles: Roles = Field(default_factory=list)
    """Each binds an agent to a kind of lane."""
    agents: Roles = Field(default_factory=list)
    """Read if there are no `roles`."""
    lanes: Roles = Field(default_factory=list)
    """Read if there are no `roles` and no `agents`."""
    tasks: Annotated[list[TaskSpec], NotTooMany, _OneTableOrMany] = Field(default_factory=list)
    """With none, a role in the orchestrator lane plans them, or else each worker gets one."""

    @property
    def role_keys(self) -> list[str]:
        """Those that list roles. The first is read."""
        return [key for key in ("roles", "agents", "lanes") if getattr(self, key)]

    @property
    def listed(self) -> list[RoleSpec]:
        return list(getattr(self, self.role_keys[0]))

    @model_validator(mode="after")
    def _has_roles_of_their_own(self) -> Self:
        if not self.role_keys:
            raise ValueError("roles: give at least one, with an agent_id")
        key, places = self.role_keys[0], dict[str, int]()
        for place, role in enumerate(self.listed):
            if (first := places.setdefault(role.agent_id, place)) != place:
                said = f"{role.agent_id!r} is that of {key}[{first}] too"
                raise ValueError(f"{key}[{place}].agent_id: {said}")
        return self
