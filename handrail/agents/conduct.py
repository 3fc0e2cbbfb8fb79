"""The middleware that sees a chat model's tool loop through to a typed end."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    hook_config,
)
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage

from handrail.agents.prompts import must_plan
from handrail.agents.replies import REPAIRS, BadReply, clipped
from handrail.agents.sitting import current_sitting
from handrail.agents.team_tools import Refused, TeamTools
from handrail.metering import mending_cuts, was_cut_off
from handrail.state.plain import as_text


class Conduct(AgentMiddleware):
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
        sitting = current_sitting()
        team_tools = sitting.team_tools
        calls = [call for call in reply.tool_calls if call["name"] not in self._own_tools]
        answers = [self._answer(team_tools, call) for call in calls]
        faults = [answer.text for answer in answers if answer.status == "error"]
        sitting.bad_replies = sitting.bad_replies + 1 if faults else 0
        if faults and not (team_tools.transfer or team_tools.question):
            team_tools.tasks.clear()  # half a plan is no plan
            if sitting.bad_replies > REPAIRS:
                raise BadReply(faults[0], reply.tool_calls)
        if not calls or len(calls) < len(reply.tool_calls):
            return {"messages": answers}
        sitting.ending = team_tools.ending([])
        return {"messages": answers, "jump_to": "end" if sitting.ending else "model"}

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
        sitting = current_sitting()
        sitting.ending = sitting.team_tools.ending(evidence)
        return {"jump_to": "end"} if sitting.ending else None

    def _for_this_turn(self, request: ModelRequest) -> ModelRequest:
        sitting = current_sitting()
        request = request.override(
            system_message=SystemMessage(sitting.system_prompt),
            tools=[*request.tools, *sitting.team_tools.schemas()],
            model_settings=self._settings,
        )
        # Not from the start: some models cannot think and be made to call a tool at once.
        is_repair = len(request.messages) > 1 and request.messages[-1].type == "human"
        must_call = is_repair and must_plan(sitting.turn)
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
