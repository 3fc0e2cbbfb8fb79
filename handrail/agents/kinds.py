"""Which kind of agent a role has."""

import inspect
from collections.abc import Callable
from pathlib import Path

from langchain_core.language_models import BaseChatModel

from handrail.agents.command import CommandAgent
from handrail.agents.function import FunctionAgent
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.state import Limits, Return, Role
from handrail.threads import Leash

Agent = Callable[[Turn, Leash], Return]


def agent_for(role: Role, limits: Limits, folder: Path) -> Agent:
    """Refuses an agent that could not work: a missing command, a model with no price."""
    if isinstance(role.agent, str | BaseChatModel):
        from handrail.agents.chat import ChatAgent  # langchain is slow to import

        return FunctionAgent(ChatAgent(role, limits))
    if role.tools:
        raise InputError(f"role {role.id!r} has tools, but its agent is not a chat model")
    if role.is_command:
        return CommandAgent(role, folder)
    if callable(role.agent):
        _require_one_argument(role)
        return FunctionAgent(role.agent)
    raise InputError(
        f"role {role.id!r}: an agent is a function of a Turn, a chat model, 'provider:name' "
        f"or a command as a list, not a value of type {type(role.agent).__name__}"
    )


def _require_one_argument(role: Role) -> None:
    try:
        inspect.signature(role.agent).bind(None)
    except TypeError as error:
        raise InputError(f"role {role.id!r}: its agent must take one Turn: {error}") from None
    except ValueError:  # some built-in callables have no signature
        return
