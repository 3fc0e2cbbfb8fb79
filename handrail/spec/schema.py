"""The keys of a spec file. Editors show these docstrings, through `schema.json`.

Some settings have several names, to accept LoopX's launch specs. The first one given is used.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from handrail.models import Json, Limits, Orchestration, Task, Workspace
from handrail.models.base import AnyCase, Labels, Lines, Name, Names, Text, UserRecord, Words
from handrail.models.checks import Check
from handrail.models.globs import Globs
from handrail.models.goal import NotTooMany
from handrail.models.role import CliName, Effort, Pays, RoleSettings
from handrail.secrets import URL_PASSWORD

EXPANDING_KEYS = {"each", "each_from"}
HINT_KEYS = ("hints", "handoff", "handoff_hints", "interaction_hints")
_UnlessBlank = BeforeValidator(lambda given: given if str(given).strip() else None)
_OneTableOrMany = BeforeValidator(lambda given: [given] if isinstance(given, dict) else given)


class SkillSpec(UserRecord):
    required_skill: Name | None = None
    """The skill's name (also `name` or `skill_name`). By default, the name of its folder."""
    name: Name | None = None
    skill_name: Name | None = None
    source: Text | None = None
    """The path of the skill's `SKILL.md` (also `path` or `worker_skill_source`)."""
    path: Text | None = None
    worker_skill_source: Text | None = None
    text: str = ""
    """The skill's instructions, if there is no file."""


class RoleSpec(RoleSettings):
    agent_id: Name
    """The role's id, in tasks, transfers and the ledger."""
    role_id: Annotated[Name | None, _UnlessBlank] = None
    """The name of the role's job. The name `reviewer` makes `reviewer` the default `lane`."""
    lane_id: Annotated[Name | None, _UnlessBlank] = None
    """The name of the role's lane."""
    agent_scope: str = ""
    responsibility: str = ""
    handoff: Labels = Field(default_factory=list)
    """Another name for `hints`, as are `handoff_hints` and `interaction_hints`."""
    handoff_hints: Labels = Field(default_factory=list)
    interaction_hints: Labels = Field(default_factory=list)
    skill: Annotated[SkillSpec | Name | None, _UnlessBlank] = None
    """A name, the path of a `SKILL.md`, or a table with `required_skill`."""
    output_language: Annotated[Name | None, _UnlessBlank] = None
    """The language in which the agent is told to write."""
    role_profile: Annotated[Json | None, _UnlessBlank] = None
    """Any table. The agent gets it as JSON, after the `instructions`."""
    role_profile_ref: str | None = None
    """LoopX's label for the profile. It has no effect here."""
    worker_turn_command: str | None = None
    """A LoopX command that is never run here. Use `command` for a program that takes the turns."""
    worker_loop_command: str | None = None
    """A LoopX command that is never run here."""
    tick_rounds: float | None = None
    """A LoopX setting that has no effect here."""
    tick_sleep_seconds: float | None = None
    """A LoopX setting that has no effect here."""
    workspace: str | None = None
    """LoopX's folder for the lane. It has no effect here: all roles share the spec's."""
    project: str | None = None
    """Another name for the role's `workspace`, which has no effect here."""
    command: Words | None = None
    """The agent as a program and its arguments. It is run directly, without a shell."""
    model: Text | None = None
    """The agent as a chat model, `provider:name`. With `cli`, the model that the CLI uses."""
    cli: Annotated[CliName | None, AnyCase] = None
    """The agent as a coding CLI. `cli_program` is its path, and `cli_args` are more arguments."""
    cli_program: Text | None = None
    cli_args: Words = Field(default_factory=list)
    cli_pays: Annotated[Pays | None, AnyCase] = None
    """Who pays for the coding CLI: its `login`, or an API `key`. By default the login, if any."""
    python: Name | None = None
    """The agent as `package.module:function`, looked for in the spec's folder first."""
    output: Name | None = None
    """The pydantic model that finished work must fit, as `package.module:Class`."""
    tools: Names = Field(default_factory=list)
    gates: Names = Field(default_factory=list)
    """Functions that may refuse the work, each as `package.module:function`."""

    @property
    def agent_count(self) -> int:
        return sum(each is not None for each in (self.command, self.cli or self.model, self.python))

    @model_validator(mode="before")
    @classmethod
    def _refuse_python_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and "id" in given:
            raise ValueError("unknown key 'id'; did you mean 'agent_id'?")
        if isinstance(given, dict) and "agent" in given:
            raise ValueError("unknown key 'agent'; give one of command, model, cli, python")
        return given

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        if self.agent_count > 1:
            raise ValueError(
                f"role {self.agent_id!r} may have only one of command, model, cli, python"
            )
        if URL_PASSWORD.search(self.base_url or ""):
            raise ValueError(
                "base_url holds a password, which would be stored with the run; remove it"
            )
        return self


class TaskSpec(Task):
    each: Text | list[Text] | None = None
    """A glob or a list. Each match gives one task, with `{path}`, `{stem}` and `{item}` filled."""
    each_from: Text | None = None
    """A shell command that prints JSON objects. Each gives one task, with `{field}` filled."""

    @model_validator(mode="before")
    @classmethod
    def _check_each(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "each_from" in given:
            if "each" in given or given["each_from"] is None or "id" not in given:
                raise ValueError('each_from needs a command, an id such as "{number}", and no each')
            return given
        if "each" not in given:
            for key in ("writes", "shares"):
                if unfilled := re.search(r"\{(path|stem|item)\}", str(given.get(key))):
                    raise ValueError(f"its {key} have {unfilled[0]}, but it has no `each`")
            return given
        if given["each"] is None:
            raise ValueError("each has nothing after it: give a glob or a list")
        return {"id": "{item}", **given}


Roles = Annotated[list[RoleSpec], _OneTableOrMany]


class SpecFile(UserRecord):
    """A team and its goal, for `handrail run`."""

    schema_version: Literal["generic_multi_agent_launch_spec_v0"] | None = None
    """The version label of a LoopX launch spec. It is optional."""
    goal_id: Name
    """The goal's name, from which a run's default id is made."""
    session_name: Annotated[str | None, _UnlessBlank] = None
    """The name of the tmux session for `--tmux`."""
    objective: str = ""
    """What the team should achieve. Every agent is told this."""
    constraints: Lines = Field(default_factory=list)
    """Rules that every worker and reviewer is given, word for word."""
    writes: Globs = Field(default_factory=list)
    """Globs of the files that tasks may change if they are not listed under `tasks`."""
    check: Check = None
    """A shell command or a function that the combined work must pass, once the tasks are done."""
    rubric: str = ""
    """The criteria by which the reviewers judge the combined work."""
    notify: Lines = Field(default_factory=list)
    """Apprise URLs, or `$NAME` for one in the environment. They are never stored with a run."""
    on_finish: Text | None = None
    """A shell command to run in the spec's folder when the run is done."""
    limits: Limits = Limits()
    orchestration: Orchestration | None = None
    workspace: Workspace | None = None
    default_reasoning_effort: Effort = None
    """The `reasoning_effort` of each role that sets none."""
    reasoning_effort: Effort = None
    roles: Roles = Field(default_factory=list)
    """The members of the team, each with an `agent_id` and an agent."""
    agents: Roles = Field(default_factory=list)
    """Another name for `roles`, read if there are no `roles`."""
    lanes: Roles = Field(default_factory=list)
    """Another name for `roles`, read if there are no `roles` and no `agents`."""
    tasks: Annotated[list[TaskSpec], NotTooMany, _OneTableOrMany] = Field(default_factory=list)
    """The tasks. If there are none, an orchestrator role plans them, or each worker gets one."""

    @property
    def role_keys(self) -> list[str]:
        """The keys under which this spec lists roles. Only the first is read."""
        return [key for key in ("roles", "agents", "lanes") if getattr(self, key)]

    @property
    def listed(self) -> list[RoleSpec]:
        return list(getattr(self, self.role_keys[0]))

    def effort_of(self, role: RoleSpec) -> str | None:
        return role.reasoning_effort or self.default_reasoning_effort or self.reasoning_effort

    @model_validator(mode="after")
    def _require_distinct_roles(self) -> Self:
        if not self.role_keys:
            raise ValueError("roles: give at least one, with an agent_id")
        key, indexes = self.role_keys[0], dict[str, int]()
        for index, role in enumerate(self.listed):
            if (first := indexes.setdefault(role.agent_id, index)) != index:
                problem = f"{role.agent_id!r} is already the id of {key}[{first}]"
                raise ValueError(f"{key}[{index}].agent_id: {problem}")
        return self
