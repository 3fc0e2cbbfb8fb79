"""A LangChain chat model as an agent, on `create_agent`."""

from collections.abc import Awaitable
from functools import cache
from typing import Any

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool, tool

from handrail.agents import prompts
from handrail.agents.conduct import Conduct
from handrail.agents.file_tools import FileAction, file_actions, file_tool
from handrail.agents.graphs import Exchange, converse, exchange
from handrail.agents.sitting import SITTING, Sitting
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.metering import NO_PRICE, tariff_for
from handrail.state import Done, Limits, Return, Role

DEFAULT_MODEL_CALLS = 25
_WATCHERS = ("callbacks", "tags", "metadata")  # the rest of a model's config would bound the loop


class ChatAgent:
    def __init__(self, role: Role, limits: Limits) -> None:
        is_bound = isinstance(role.agent, RunnableBinding)
        self._settings: dict[str, Any] = dict(role.agent.kwargs) if is_bound else {}
        config = role.agent.config if is_bound else {}
        self._watchers = {key: config[key] for key in _WATCHERS if key in config}
        model = role.agent.bound if is_bound else role.agent
        self._model = model if isinstance(model, BaseChatModel) else _named_model(role)
        if role.reasoning_effort and "reasoning_effort" in type(self._model).model_fields:
            self._settings.setdefault("reasoning_effort", role.reasoning_effort)
        if "tools" in self._settings:
            raise InputError(
                f"role {role.id!r}: give its tools as `tools`, so that they can be run"
            )
        if limits.caps_dollars_of(role.id) and not tariff_for(self._model, role.price, {}):
            raise InputError(NO_PRICE.format(role=role.id))
        try:
            self._tools = [_as_tool(each) for each in role.tools]
        except ValueError as error:
            raise InputError(f"role {role.id!r} has a tool that cannot be used: {error}") from None
        self._graph_for = cache(self._compiled)

    def __call__(self, turn: Turn) -> Return | Awaitable[Return]:
        sitting = Sitting(turn)

        def talk() -> Exchange:
            given = {"messages": [HumanMessage(prompts.request(turn))]}
            returned = yield from exchange(
                turn, given, lambda: sitting.ending or sitting.team_tools.ending([])
            )
            if isinstance(returned, Done):
                return returned.model_copy(update=sitting.team_tools.notes())
            return returned

        return converse(self._graph_for(file_actions(turn)), turn, talk(), **{SITTING: sitting})

    def _compiled(self, actions: tuple[FileAction, ...]) -> Runnable[Any, Any]:
        tools = [*self._tools, *map(file_tool, actions)]
        conduct = Conduct([each.name for each in tools], self._settings)
        return create_agent(self._model, tools, middleware=[conduct]).with_config(**self._watchers)


def _as_tool(given: object) -> BaseTool:
    if isinstance(given, BaseTool):
        return given
    if not callable(given):  # of a name, `tool` would make a decorator
        raise ValueError(f"{given!r} is neither a LangChain tool nor a function")
    return tool(given)


def _named_model(role: Role) -> BaseChatModel:
    settings: dict[str, Any] = {"base_url": role.base_url} if role.base_url else {}
    try:
        # A client's own retries would spend outside the budget.
        model: BaseChatModel = init_chat_model(role.agent, max_retries=0, **settings)
    except Exception as error:  # each provider raises its own
        cause = str(error).strip().splitlines()[0]
        if "Unable to infer model provider" in cause:
            cause = "it names no provider that LangChain knows, nor a module beside the spec"
        raise InputError(
            f"role {role.id!r}: cannot use the model {role.agent!r}: {cause}"
        ) from None
    return model
