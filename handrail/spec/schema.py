"""The keys of a spec file."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from handrail.state import Limits, Task, Workspace
from handrail.state.record import Authored, Lines, Name, Names, Text
from handrail.state.role import RoleSettings
from handrail.state.scopes import Globs


def _words(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if {"&&", "||", "|", ";", "<", ">", ">>"}.intersection(shlex.split(given, posix=False)):
        raise ValueError('no shell reads a command; write it as ["sh", "-c", "..."]')
    return shlex.split(given)


class RoleSpec(RoleSettings):
    agent_id: Name
    command: Annotated[list[str], BeforeValidator(_words)] | None = None
    """A program and its arguments. No shell reads it."""
    model: Text | None = None
    """`provider:name`, or with `cli` the name that the CLI knows."""
    cli: Literal["codex", "claude"] | None = None
    cli_program: Text | None = None
    cli_args: Annotated[list[str], BeforeValidator(_words)] = Field(default_factory=list)
    python: Name | None = None
    """`package.module:function`, looked for in the spec's folder first."""
    output: Name | None = None
    """A pydantic model, as `package.module:Class`."""
    tools: Names = Field(default_factory=list)
    gates: Names = Field(default_factory=list)
    """Each as `package.module:function`."""

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if [self.command, self.cli or self.model, self.python].count(None) != 2:
            raise ValueError(
                f"role {self.agent_id!r} needs exactly one of command, model, cli, python"
            )
        return self


class SpecFile(Authored):
    goal_id: Name
    objective: str = ""
    constraints: Lines = Field(default_factory=list)
    writes: Globs = Field(default_factory=list)
    check: Text | None = None
    rubric: str = ""
    limits: Limits = Limits()
    workspace: Workspace | None = None
    roles: list[RoleSpec]
    tasks: list[Task] = Field(default_factory=list)
