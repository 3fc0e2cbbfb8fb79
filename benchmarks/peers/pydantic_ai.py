"""Pydantic AI: the application passes one conversation from agent to agent."""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from itertools import cycle
from typing import Any

from pydantic_ai import (
    Agent,
    Conversation,
    ModelMessage,
    ModelResponse,
    RequestUsage,
    RunUsage,
    TextPart,
    ToolCallPart,
    UsageLimitExceeded,
    UsageLimits,
)
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models import Model
from pydantic_ai_harness.conversation_store import SqliteConversationStore

from .in_code import SCHEDULE_SETTING, at_once, in_dependency_order
from .peer import Peer, Setup, Task
from .scripts import FIRST, GOAL, INPUT_TOKENS, OUTPUT_TOKENS, SECOND, Script, take_step


class ScriptedModel(Model):
    """Not a `FunctionModel`, which reads the whole history on every call."""

    model_name = system = "scripted"

    def __init__(self, script: Script, speaker: str, has_tools: bool) -> None:
        super().__init__()
        self.script, self.speaker, self.has_tools = script, speaker, has_tools

    async def request(
        self, messages: list[ModelMessage], *args: Any, **kwargs: Any
    ) -> ModelResponse:
        reply = await self.script.areply(self.speaker, messages)
        # A handoff is no tool call here: the agent answers, and the application moves on.
        calls = (
            [ToolCallPart(reply.tool, {}, reply.call_id)] if reply.tool and self.has_tools else []
        )
        usage = RequestUsage(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS)
        return ModelResponse([TextPart(reply.text), *calls], usage=usage)


def agent_of(script: Script, name: str, **options: Any) -> Agent:
    return Agent(ScriptedModel(script, name, "tools" in options), name=name, **options)


async def keep_last_turn(messages: list[ModelMessage]) -> list[ModelMessage]:
    """The last request and its response, and the request now being made."""
    return messages[-3:]


async def take_turns(script: Script, setup: Setup, store: SqliteConversationStore | None) -> None:
    capabilities = [ProcessHistory(keep_last_turn)] if setup.lean else []
    limits = UsageLimits(request_limit=setup.most_turns) if setup.most_turns else None
    conversation = Conversation()
    for agent in cycle(
        agent_of(script, name, capabilities=capabilities) for name in (FIRST, SECOND)
    ):
        result = await agent.run(GOAL, conversation=conversation, usage_limits=limits)
        conversation = result.conversation
        if store:
            await store.save(conversation)


def rally(script: Script, setup: Setup) -> None:
    if setup.db is None:
        asyncio.run(take_turns(script, setup, None))
        return
    # Given a path instead, the store would open a connection for every save.
    with closing(sqlite3.connect(setup.db, check_same_thread=False)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        asyncio.run(take_turns(script, setup, SqliteConversationStore(connection=connection)))


def schedule(script: Script, tasks: Sequence[Task], lanes: int) -> None:
    agents = {task["id"]: agent_of(script, task["id"]) for task in tasks}
    asyncio.run(in_dependency_order(tasks, lanes, lambda name: agents[name].run(GOAL)))


def spend(script: Script, names: Sequence[str], tokens: int) -> None:
    agents = [agent_of(script, name, tools=[take_step]) for name in names]
    shared, limits = RunUsage(), UsageLimits(total_tokens_limit=tokens)
    runs = (agent.run(GOAL, usage=shared, usage_limits=limits) for agent in agents)
    asyncio.run(at_once(runs, UsageLimitExceeded))


PEER = Peer(
    package="pydantic-ai-slim",
    rally=rally,
    default_setting="hand-off in code, SqliteConversationStore",
    lean_setting="hand-off in code with a history processor, SqliteConversationStore",
    schedule=schedule,
    schedule_setting=SCHEDULE_SETTING,
    spend=spend,
    spend_setting="UsageLimits on one shared RunUsage",
)
