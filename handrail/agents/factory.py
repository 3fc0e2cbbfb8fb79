"""Turn the value of `Role.agent` into an `Agent` that the runtime can call."""

import inspect
from collections.abc import Callable
from pathlib import Path

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableBinding
from langgraph.graph import StateGraph

from handrail.agents.clis.commands import refuse_if_unmetered
from handrail.agents.command import CommandAgent
from handrail.agents.function import FunctionAgent
from handrail.agents.graphs import GraphAgent
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.models import CodingCli, Limits, Return, Role
from handrail.threads import CancelScope

Agent = Callable[[Turn, CancelScope], Return]


def agent_for(role: Role, limits: Limits, folder: Path) -> Agent:
    """Build a role's agent. Raise `InputError` if it cannot work, as with a missing command."""
    if role.agent is ...:
        raise InputError(f"role {role.id!r} has no agent; give it one with `agent=`")
    if is_chat_model(role):
        # Imported here because langchain is slow to import.
        from handrail.agents.chat import DEFAULT_MODEL_CALLS, ChatAgent

        return FunctionAgent(ChatAgent(role, limits), DEFAULT_MODEL_CALLS)
    if role.tools:
        raise InputError(f"role {role.id!r} has tools, but its agent is not a chat model")
    if isinstance(role.agent, CodingCli):
        from handrail.agents.clis.agent import CliAgent

        return CliAgent(role, role.agent, limits, folder)
    if role.is_command:
        agent = CommandAgent(role, folder)
        refuse_if_unmetered(role, limits, folder)
        return agent
    if isinstance(role.agent, StateGraph | Runnable):
        return FunctionAgent(GraphAgent(role.agent))
    if callable(role.agent):
        _require_one_argument(role)
        return FunctionAgent(role.agent)
    raise InputError(
        f"role {role.id!r}: an agent is a function of a Turn, a chat model or its name, a graph, "
        f"a coding CLI or a command, not a value of type {type(role.agent).__name__}"
    )


def is_chat_model(role: Role) -> bool:
    unbound = role.agent.bound if isinstance(role.agent, RunnableBinding) else role.agent
    return isinstance(unbound, str | BaseChatModel)


def _require_one_argument(role: Role) -> None:
    try:
        inspect.signature(role.agent).bind(None)
    except TypeError as error:
        raise InputError(f"role {role.id!r}: its agent must take one Turn: {error}") from None
    except ValueError:  # some built-in callables have no signature
        return
