"""A LangChain chat model as an agent, built on `create_agent`."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    hook_config,
)
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool, tool

from handrail.agents import prompts
from handrail.agents.file_tools import FileAction, file_actions, file_tool
from handrail.agents.graphs import Exchange, converse, exchange
from handrail.agents.prompts import must_plan
from handrail.agents.replies import REPAIRS, BadReply, clipped
from handrail.agents.team_tools import (
    TURN_CONTEXT,
    Refused,
    TeamTools,
    TurnContext,
    current_turn_context,
)
from handrail.agents.turn import Turn
from handrail.calls import NO_PRICE, mending_cuts, tariff_for, was_cut_off
from handrail.errors import InputError
from handrail.models import Done, Limits, Return, Role
from handrail.models.values import as_text


class TurnMiddleware(AgentMiddleware):
    """The team's tools are answered here, in the reply's own order."""

    def __init__(self, own_tools: list[str], settings: dict[str, Any]) -> None:
        self._own_tools, self._settings = own_tools, settings

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        with mending_cuts():
            return handler(self._for_this_turn(request))

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        with mending_cuts():
            return await handler(self._for_this_turn(request))

    @hook_config(can_jump_to=["model", "end"])
    def after_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        reply = state["messages"][-1]
        assert isinstance(reply, AIMessage)
        if was_cut_off(reply):  # its last call may be only the start of what it meant
            return {"messages": [_text_only(reply)], "jump_to": "end"}
        turn_context = current_turn_context()
        team_tools = turn_context.team_tools
        calls = [call for call in reply.tool_calls if call["name"] not in self._own_tools]
        answers = [self._answer(team_tools, call) for call in calls]
        faults = [answer.text for answer in answers if answer.status == "error"]
        turn_context.bad_replies = turn_context.bad_replies + 1 if faults else 0
        if faults and not (team_tools.transfer or team_tools.question):
            team_tools.tasks.clear()  # half a plan is no plan
            if turn_context.bad_replies > REPAIRS:
                raise BadReply(faults[0], reply.tool_calls)
        if not calls or len(calls) < len(reply.tool_calls):
            return {"messages": answers}
        turn_context.ending = team_tools.ending([])
        return {"messages": answers, "jump_to": "end" if turn_context.ending else "model"}

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        """By now every call of the last reply has its result, so control may move."""
        replies = [message for message in state["messages"] if isinstance(message, AIMessage)]
        results = {m.tool_call_id: m.text for m in state["messages"] if isinstance(m, ToolMessage)}
        evidence = [
            clipped(
                f"{call['name']}({as_text(call['args'])}) gave: {results.get(call['id'] or '')}"
            )
            for call in (replies[-1].tool_calls if replies else ())
            if call["name"] in self._own_tools
        ]
        turn_context = current_turn_context()
        turn_context.ending = turn_context.team_tools.ending(evidence)
        return {"jump_to": "end"} if turn_context.ending else None

    def _for_this_turn(self, request: ModelRequest) -> ModelRequest:
        turn_context = current_turn_context()
        request = request.override(
            system_message=SystemMessage(turn_context.system_prompt),
            tools=[*request.tools, *turn_context.team_tools.schemas()],
            model_settings=self._settings,
        )
        # Not from the start: some models cannot think and be made to call a tool at once.
        is_repair = len(request.messages) > 1 and request.messages[-1].type == "human"
        must_call = is_repair and must_plan(turn_context.turn)
        return request.override(tool_choice="any") if must_call else request

    def _answer(self, team_tools: TeamTools, call: Any) -> ToolMessage:
        try:
            if not team_tools.handles(call["name"]):
                names = [*self._own_tools, *(s["function"]["name"] for s in team_tools.schemas())]
                raise Refused(f"there is no tool {call['name']!r}; there are: {', '.join(names)}")
            return ToolMessage(team_tools.call(call), tool_call_id=call["id"])
        except Refused as refusal:
            again = " No task of this reply was taken: delegate them all again."
            said = f"Error: {refusal}." + again * (call["name"] == "delegate")
            return ToolMessage(said, tool_call_id=call["id"], status="error")


def _text_only(reply: AIMessage) -> AIMessage:
    """Providers refuse a history that holds a call with no result."""
    calls: dict[str, Any] = {"tool_calls": [], "invalid_tool_calls": [], "additional_kwargs": {}}
    return reply.model_copy(update={"content": str(reply.text), **calls})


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
        turn_context = TurnContext(turn)

        def talk() -> Exchange:
            given = {"messages": [HumanMessage(prompts.request(turn))]}
            returned = yield from exchange(
                turn, given, lambda: turn_context.ending or turn_context.team_tools.ending([])
            )
            if isinstance(returned, Done):
                return returned.model_copy(update=turn_context.team_tools.notes())
            return returned

        return converse(
            self._graph_for(file_actions(turn)), turn, talk(), **{TURN_CONTEXT: turn_context}
        )

    def _compiled(self, actions: tuple[FileAction, ...]) -> Runnable[Any, Any]:
        tools = [*self._tools, *map(file_tool, actions)]
        conduct = TurnMiddleware([each.name for each in tools], self._settings)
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
