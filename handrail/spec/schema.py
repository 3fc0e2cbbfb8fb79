"""The keys of a spec file."""

import shlex
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from handrail.state import Limits, Task, Workspace
from handrail.state.record import Authored, Lines, Name, Names, Text
from handrail.state.role import RoleSettings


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
    """`provider:name`."""
    python: Name | None = None
    """`package.module:function`, looked for in the spec's folder first."""
    gates: Names = Field(default_factory=list)
    """Each as `package.module:function`."""

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if [self.command, self.model, self.python].count(None) != 2:
            raise ValueError(f"role {self.agent_id!r} needs exactly one of command, model, python")
        return self


class SpecFile(Authored):
    goal_id: Name
    objective: str = ""
    constraints: Lines = Field(default_factory=list)
    check: Text | None = None
    """The goal's: the whole must pass it."""
    limits: Limits = Limits()
    workspace: Workspace | None = None
    roles: list[RoleSpec]
    tasks: list[Task]
