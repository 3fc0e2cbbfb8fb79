"""AutoGen AgentChat: Swarm for handoffs, GraphFlow for dependencies. It ships no store."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NoReturn

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import TerminationCondition
from autogen_agentchat.conditions import FunctionalTermination, TokenUsageTermination
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat, Swarm
from autogen_core import FunctionCall
from autogen_core.model_context import BufferedChatCompletionContext
from autogen_core.models import (
    ChatCompletionClient,
    CreateResult,
    LLMMessage,
    ModelInfo,
    RequestUsage,
)

from .in_code import at_once
from .peer import Peer, Setup, Task
from .scripts import GOAL, INPUT_TOKENS, OUTPUT_TOKENS, PARTNER, Script, Spenders, take_step

# The runtime logs the error that ends a rally, as well as raising it.
logging.getLogger("autogen_core").setLevel(logging.CRITICAL)

MESSAGES_IN_A_HANDOFF = 3
"""The tool call with the sender's text, its result, and the note of the transfer."""


class ScriptedClient(ChatCompletionClient):
    model_info = capabilities = ModelInfo(
        vision=False,
        function_calling=True,
        json_output=False,
        structured_output=False,
        family="unknown",
    )

    def __init__(
        self, script: Script, speaker: str, gate: AbstractAsyncContextManager | None = None
    ) -> None:
        self.script, self.speaker, self.gate = script, speaker, gate or nullcontext()
        self.calls = 0

    async def create(self, messages: Sequence[LLMMessage], **kwargs: Any) -> CreateResult:
        async with self.gate:
            reply = await self.script.areply(self.speaker, messages)
        self.calls += 1
        usage = RequestUsage(INPUT_TOKENS, OUTPUT_TOKENS)
        if reply.tool is None:
            return CreateResult(finish_reason="stop", content=reply.text, usage=usage, cached=False)
        return CreateResult(
            finish_reason="function_calls",
            content=[FunctionCall(id=reply.call_id, name=reply.tool, arguments="{}")],
            thought=reply.text,
            usage=usage,
            cached=False,
        )

    def total_usage(self) -> RequestUsage:
        return RequestUsage(self.calls * INPUT_TOKENS, self.calls * OUTPUT_TOKENS)

    def unused(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError

    actual_usage = close = count_tokens = create_stream = remaining_tokens = unused


def rally(script: Script, setup: Setup) -> None:
    agents = [
        AssistantAgent(
            name,
            ScriptedClient(script, name),
            handoffs=[partner],
            model_context=BufferedChatCompletionContext(MESSAGES_IN_A_HANDOFF)
            if setup.lean
            else None,
        )
        for name, partner in PARTNER.items()
    ]
    asyncio.run(Swarm(agents).run(task=GOAL))


def schedule(script: Script, tasks: Sequence[Task], lanes: int) -> None:
    # GraphFlow starts all that is ready, so the lanes are kept at the model.
    free_lanes = asyncio.Semaphore(lanes)
    # An agent's name must be an identifier, and a task's id need not be one.
    agents = {
        task["id"]: AssistantAgent(f"task_{n}", ScriptedClient(script, task["id"], free_lanes))
        for n, task in enumerate(tasks)
    }
    graph = DiGraphBuilder()
    for agent in agents.values():
        graph.add_node(agent)
    for task in tasks:
        for earlier in task["after"]:
            graph.add_edge(agents[earlier], agents[task["id"]])
    asyncio.run(GraphFlow(graph.get_participants(), graph.build()).run(task=GOAL))


def run_spenders(
    clients: Sequence[ScriptedClient], condition: Callable[[], TerminationCondition]
) -> None:
    # A team each, because GraphFlow shows its condition only the last of the replies made at once.
    teams = [
        RoundRobinGroupChat(
            [AssistantAgent(client.speaker, client, tools=[take_step])],
            termination_condition=condition(),
            max_turns=Spenders.CALLS_WANTED,
        )
        for client in clients
    ]
    asyncio.run(at_once(team.run(task=GOAL) for team in teams))


def spend(script: Script, names: Sequence[str], tokens: int) -> None:
    shared = TokenUsageTermination(max_total_token=tokens)
    run_spenders([ScriptedClient(script, name) for name in names], lambda: shared)


def spend_hooked(script: Script, names: Sequence[str], tokens: int) -> None:
    clients = [ScriptedClient(script, name) for name in names]

    def cap_reached(messages: object) -> bool:
        usages = [client.total_usage() for client in clients]
        return sum(usage.prompt_tokens + usage.completion_tokens for usage in usages) >= tokens

    run_spenders(clients, lambda: FunctionalTermination(cap_reached))


PEER = Peer(
    package="autogen-agentchat",
    rally=rally,
    default_setting="Swarm, no store",
    lean_setting="Swarm with BufferedChatCompletionContext, no store",
    schedule=schedule,
    schedule_setting="GraphFlow, with a semaphore in the model client",
    spend=spend,
    spend_setting="one TokenUsageTermination, shared by a team for each agent",
    spend_hooked=spend_hooked,
    spend_hooked_setting="our own check of the clients' usage, in FunctionalTermination",
)
