"""A role binds an agent to a kind of lane."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from handrail.state.handoff import Gate
from handrail.state.limits import Count
from handrail.state.record import Authored, Lines, Name, Names

Lane = Annotated[
    Literal["worker", "reviewer"],
    BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given),
]


class Price(Authored):
    """Dollars a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class RoleSettings(Authored):
    """What a role and its entry in a spec file have in common."""

    lane: Lane = "worker"
    instructions: str = ""
    """A model's system prompt. Commands get it in their envelope."""
    transfers_to: Names = Field(default_factory=list)
    """The only roles that it may pass a task to."""
    hints: Lines = Field(default_factory=list)
    """Shown to its agent."""
    price: Price | None = None
    """Needed under a dollar cap where the model's price is not known."""
    base_url: str | None = None
    """The server of a model that is given by name."""
    max_output_tokens: Count | None = None
    """For one model call. By default the model's own limit, or else 4,096."""
    max_model_calls: Count = 25
    """In one turn of a model."""


class Role(RoleSettings):
    id: Name
    agent: Any
    """A function of a `Turn`, a chat model, `"provider:name"`, or a command as a list."""
    tools: list[Any] = Field(default_factory=list)
    """LangChain tools for a chat model."""
    gates: list[Gate] = Field(default_factory=list)
    """They judge the work that a worker hands on, or that a reviewer is about to get."""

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
