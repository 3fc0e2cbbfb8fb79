"""The keys of a spec file."""

from typing import Literal, Self

from pydantic import Field, model_validator

from handrail.keys import URL_PASSWORD
from handrail.state import Limits, Workspace
from handrail.state.goal import Tasks
from handrail.state.record import Authored, Lines, Name, Names, Text, Words
from handrail.state.role import RoleSettings
from handrail.state.scopes import Globs


class RoleSpec(RoleSettings):
    agent_id: Name
    command: Words | None = None
    """A program and its arguments. No shell reads it."""
    model: Text | None = None
    """`provider:name`, or with `cli` the name that the CLI knows."""
    cli: Literal["codex", "claude"] | None = None
    cli_program: Text | None = None
    cli_args: Words = Field(default_factory=list)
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
        if URL_PASSWORD.search(self.base_url or ""):
            raise ValueError("base_url holds a password, and a spec is stored with its run")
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
    tasks: Tasks = Field(default_factory=list)
