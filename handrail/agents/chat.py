"""Run a LangChain chat model as an agent, on `create_agent`."""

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
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool, tool

from handrail.agents import memory, prompts
from handrail.agents.file_tools import FileAction, file_actions, file_tool
from handrail.agents.graphs import RepairLoop, repair_loop, run_graph
from handrail.agents.replies import MAX_REPAIRS, BadReply, describe_error, truncated
from handrail.agents.team_tools import TURN_CONTEXT, TeamTools, TurnContext, current_turn_context
from handrail.agents.turn import Turn
from handrail.calls import no_price, stop_reason, tariff_for
from handrail.errors import InputError
from handrail.models import Done, Limits, Return, Role
from handrail.models.values import as_text

DEFAULT_MODEL_CALLS = 25
_TRACING_KEYS = ("callbacks", "tags", "metadata")  # other config keys would limit the loop


class ChatAgent:
    """Runs a role's model in a tool loop. Turns with the same file tools share one graph."""

    def __init__(self, role: Role, limits: Limits) -> None:
        is_bound = isinstance(role.agent, RunnableBinding)
        self._settings: dict[str, Any] = dict(role.agent.kwargs) if is_bound else {}
        config = role.agent.config if is_bound else {}
        self._tracing = {key: config[key] for key in _TRACING_KEYS if key in config}
        model = role.agent.bound if is_bound else role.agent
        self._model = model if isinstance(model, BaseChatModel) else _named_model(role)
        if role.reasoning_effort and "reasoning_effort" in type(self._model).model_fields:
            self._settings.setdefault("reasoning_effort", role.reasoning_effort)
        if "tools" in self._settings:
            raise InputError(f"role {role.id!r}: give tools in `Role(tools=...)`, not `bind_tools`")
        params = self._model._get_ls_params(**self._settings)
        name = params.get("ls_model_name") or type(self._model).__name__
        tariff = tariff_for(name, role.price_of(name), params.get("ls_provider"))
        if limits.caps_dollars_of(role.id) and not tariff:
            raise InputError(f"role {role.id!r}: {no_price(name, role)}")
        try:
            self._tools = [_as_tool(each) for each in role.tools]
        except ValueError as error:
            raise InputError(f"role {role.id!r} has a tool that cannot be used: {error}") from None
        self._graph_for = cache(self._compile)

    def __call__(self, turn: Turn) -> Return | Awaitable[Return]:
        turn.meter.passed.may_be_handled = False
        context = TurnContext(turn)
        team_tools = context.team_tools

        def return_from_tools() -> Return | None:
            return context.final_return or team_tools.final_return()

        def loop() -> RepairLoop:
            inputs = {"messages": memory.opening_messages(turn, prompts.request(turn))}
            returned = yield from repair_loop(turn, inputs, return_from_tools)
            if isinstance(returned, Done):
                noted = {"shared": team_tools.shared, "signals": team_tools.signals}
                return returned.model_copy(update=noted)
            return returned

        graph = self._graph_for(file_actions(turn))
        return run_graph(graph, turn, loop(), **{TURN_CONTEXT: context})

    def _compile(self, actions: tuple[FileAction, ...]) -> Runnable[Any, Any]:
        tools = [*self._tools, *map(file_tool, actions)]
        middleware = [TurnMiddleware([each.name for each in tools], self._settings)]
        return create_agent(self._model, tools, middleware=middleware).with_config(**self._tracing)


class TurnMiddleware(AgentMiddleware):
    """Adds the turn's prompt and team tools to each request, and answers their calls in order."""

    def __init__(self, own_tools: list[str], settings: dict[str, Any]) -> None:
        self._own_tools, self._settings = own_tools, settings

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        return handler(self._add_turn(request))

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        return await handler(self._add_turn(request))

    @hook_config(can_jump_to=["model", "end"])
    def after_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        reply = state["messages"][-1]
        assert isinstance(reply, AIMessage)
        if stop_reason(reply) == "pause_turn":  # the provider goes on when it gets its reply back
            return {"jump_to": "model"}
        if stop_reason(reply):  # its last tool call may be incomplete
            return {"messages": [_text_only(reply)], "jump_to": "end"}
        context = current_turn_context()
        team_tools = context.team_tools
        calls = [call for call in reply.tool_calls if call["name"] not in self._own_tools]
        answers = [self._answer(team_tools, call) for call in calls]
        problems = [answer.text for answer in answers if answer.status == "error"]
        context.bad_replies = context.bad_replies + 1 if problems else 0
        if problems and not (team_tools.transfer or team_tools.question):
            team_tools.tasks.clear()  # a plan with a task missing must not be used
            if context.bad_replies > MAX_REPAIRS:
                raise BadReply(problems[0], reply.tool_calls)
        if not calls or len(calls) < len(reply.tool_calls):
            return {"messages": answers}
        return {"messages": answers, "jump_to": "end" if team_tools.final_return() else "model"}

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        """End the loop if a team tool ended the turn. Every tool call has its result by now."""
        replies = [message for message in state["messages"] if isinstance(message, AIMessage)]
        results = {m.tool_call_id: m.text for m in state["messages"] if isinstance(m, ToolMessage)}
        evidence = [
            f"{call['name']}({as_text(call['args'])}) gave: {results.get(call['id'] or '')}"
            for call in (replies[-1].tool_calls if replies else ())
            if call["name"] in self._own_tools
        ]
        context = current_turn_context()
        context.final_return = context.team_tools.final_return([*map(truncated, evidence)])
        return {"jump_to": "end"} if context.final_return else None

    def _add_turn(self, request: ModelRequest) -> ModelRequest:
        context = current_turn_context()
        request = request.override(
            system_message=SystemMessage(context.system_prompt),
            tools=[*request.tools, *context.team_tools.schemas()],
            model_settings=self._settings,
        )
        # Force a tool call only in a repair: some models cannot reason when one is forced.
        is_repair = len(request.messages) > 1 and request.messages[-1].type == "human"
        must_call = is_repair and prompts.must_plan(context.turn)
        return request.override(tool_choice="any") if must_call else request

    def _answer(self, team_tools: TeamTools, call: Any) -> ToolMessage:
        try:
            if not team_tools.handles(call["name"]):
                names = [*self._own_tools, *(s["function"]["name"] for s in team_tools.schemas())]
                known = ", ".join(names)
                raise ValueError(f"there is no tool {call['name']!r}; there are: {known}")
            return ToolMessage(team_tools.call(call), tool_call_id=call["id"])
        except ValueError as refusal:
            again = " No task of this reply was taken: delegate them all again."
            text = f"Error: {describe_error(refusal)}." + again * (call["name"] == "delegate")
            return ToolMessage(text, tool_call_id=call["id"], status="error")


def _text_only(reply: AIMessage) -> AIMessage:
    """Drop a reply's tool calls, since providers refuse a call that has no result."""
    calls: dict[str, Any] = {"tool_calls": [], "invalid_tool_calls": [], "additional_kwargs": {}}
    return reply.model_copy(update={"content": str(reply.text), **calls})


def _as_tool(value: object) -> BaseTool:
    if isinstance(value, BaseTool):
        return value
    if not callable(value):  # given a string, `tool` would return a decorator
        raise ValueError(f"{value!r} is neither a LangChain tool nor a function")
    return tool(value)


def _named_model(role: Role) -> BaseChatModel:
    settings: dict[str, Any] = {"base_url": role.base_url} if role.base_url else {}
    try:
        # A client that the wire hooks cannot see would spend outside the budget as it retries.
        model: BaseChatModel = init_chat_model(role.agent, max_retries=0, **settings)
    except Exception as error:  # each provider has its own exception types
        cause = str(error).strip().splitlines()[0]
        if "Unable to infer model provider" in cause:
            cause = "it names no provider that LangChain knows, nor a module beside the spec"
        problem = f"cannot use the model {role.agent!r}: {cause}"
        raise InputError(f"role {role.id!r}: {problem}") from None
    return model
