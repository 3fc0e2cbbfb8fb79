"""A LangChain chat model as a worker or a reviewer."""

import json
import re
from typing import Any

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from handrail.agents import pricing, prompts
from handrail.agents.file_tools import file_tools
from handrail.agents.metering import Metering, TurnFailed
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.state import Done, Failed, Limits, Price, Return, Role, Verdict

_FENCED = re.compile(r"\A```(?:json)?(.*)```\Z", re.DOTALL)


class ChatAgent:
    def __init__(self, role: Role, limits: Limits) -> None:
        self._model = role.agent if isinstance(role.agent, BaseChatModel) else _named_model(role)
        tariff = pricing.flat(role.price) if role.price else pricing.listed(self._model)
        if tariff is None and (limits.max_usd or limits.max_task_usd):
            raise InputError(
                f"role {role.id!r}: the price of its model is not known, so a dollar cap cannot "
                "hold. Give the role a price: its `input` and `output`, in dollars a million tokens"
            )
        self._tariff = tariff or pricing.flat(Price(input=0, output=0))

    def __call__(self, turn: Turn) -> Return:
        agent = create_agent(
            self._model,
            tools=[*turn.role.tools, *(file_tools(turn) if turn.protected is not None else ())],
            system_prompt=prompts.system_prompt(turn),
            middleware=[Metering(turn, self._tariff)],
        )
        try:
            ended = agent.invoke({"messages": [{"role": "user", "content": prompts.request(turn)}]})
        except TurnFailed as failure:
            return Failed(str(failure))
        reply = ended["messages"][-1]
        if isinstance(reply, AIMessage) and reply.invalid_tool_calls:
            return Failed(f"the model made a malformed tool call: {reply.invalid_tool_calls[0]}")
        if not (text := str(reply.text)).strip():
            return Failed("the model's reply was empty")
        return _verdict(text) if turn.role.lane == "reviewer" else Done(text)


def _named_model(role: Role) -> BaseChatModel:
    settings: dict[str, Any] = {"base_url": role.base_url} if role.base_url else {}
    try:
        # A client's own retries would spend outside the budget.
        model: BaseChatModel = init_chat_model(role.agent, max_retries=0, **settings)
    except Exception as error:  # each provider raises its own
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"role {role.id!r}: cannot use the model {role.agent!r}: {cause}"
        ) from None
    return model


def _verdict(text: str) -> Return:
    """The whole reply must be the verdict: one quoted from the work must not pass for it."""
    try:
        said = json.loads(_FENCED.sub(r"\1", text.strip()))
        return Verdict(said["approved"], said.get("findings") or [])
    except (ValueError, TypeError, KeyError):
        return Failed(f"the reply is not a JSON verdict: {text}")
