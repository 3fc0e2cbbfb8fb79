"""What the three peers built on LangGraph share: the model, the store and the agents."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest, wrap_model_call
from langchain.tools import BaseTool, ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.pregel import Pregel
from langgraph.types import Command

from .in_code import CapReached, at_once
from .peer import Peer, Setup
from .scripts import (
    CALL_TOKENS,
    GOAL,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Reply,
    Script,
    handoff_tool_name,
    take_step,
)

OPENING = {"messages": [{"role": "user", "content": GOAL}]}


class ScriptedModel(BaseChatModel):
    script: Script
    speaker: str
    has_tools: bool = False

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[object], **kwargs: Any) -> Self:
        return self.model_copy(update={"has_tools": bool(tools)})

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return self.result_of(self.script.reply(self.speaker, messages))

    async def _agenerate(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> ChatResult:
        return self.result_of(await self.script.areply(self.speaker, messages))

    def result_of(self, reply: Reply) -> ChatResult:
        # An agent with no tools hands off by answering: an edge of the graph does the rest.
        calls_tool = reply.tool and self.has_tools
        message = AIMessage(
            reply.text,
            tool_calls=[{"name": reply.tool, "args": {}, "id": reply.call_id}]
            if calls_tool
            else [],
            usage_metadata={
                "input_tokens": INPUT_TOKENS,
                "output_tokens": OUTPUT_TOKENS,
                "total_tokens": CALL_TOKENS,
            },
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


def agent_of(script: Script, name: str, **options: Any) -> Pregel:
    return create_agent(ScriptedModel(script=script, speaker=name), name=name, **options)


def lean_handoff_tool(receiver: str, **update: str) -> BaseTool:
    """A custom handoff tool that replaces the team's history with the last turn."""

    @tool(handoff_tool_name(receiver), description=f"Hand the work to {receiver}.")
    def hand_off(runtime: ToolRuntime) -> Command:
        messages = [
            RemoveMessage(id=REMOVE_ALL_MESSAGES),
            runtime.state["messages"][-1],
            ToolMessage("Handed over.", tool_call_id=runtime.tool_call_id),
        ]
        return Command(graph=Command.PARENT, goto=receiver, update={"messages": messages, **update})

    return hand_off


def run_rally(graph: StateGraph, setup: Setup) -> None:
    limit = {"recursion_limit": setup.most_turns} if setup.most_turns else {}
    if setup.db is None:
        graph.compile().invoke(OPENING, limit)
        return
    with SqliteSaver.from_conn_string(str(setup.db)) as saver:
        config = {"configurable": {"thread_id": "rally"}, **limit}
        graph.compile(checkpointer=saver).invoke(OPENING, config, durability="sync")


def shared_cap(tokens: int) -> AgentMiddleware:
    spent = 0

    @wrap_model_call
    async def check(request: ModelRequest, call_model: Any) -> Any:
        nonlocal spent
        if spent >= tokens:
            raise CapReached
        response = await call_model(request)
        spent += response.result[0].usage_metadata["total_tokens"]
        return response

    return check


def run_spenders(script: Script, names: Sequence[str], *middleware: AgentMiddleware) -> None:
    agents = [agent_of(script, name, tools=[take_step], middleware=middleware) for name in names]
    asyncio.run(at_once(agent.ainvoke(OPENING) for agent in agents))


# None of the three counts tokens, so a cap can only go in the LangChain agents that they all run.
langgraph_peer = partial(
    Peer,
    spend=lambda script, names, tokens: run_spenders(script, names),
    spend_setting="no token cap",
    spend_hooked=lambda script, names, tokens: run_spenders(script, names, shared_cap(tokens)),
    spend_hooked_setting="no token cap; our own check in LangChain middleware",
)
