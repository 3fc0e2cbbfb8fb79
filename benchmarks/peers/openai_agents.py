"""The OpenAI Agents SDK: handoffs inside one run, and the rest orchestrated in code."""

import asyncio
from collections.abc import Sequence
from typing import Any, NoReturn

from agents import (
    Agent,
    HandoffInputData,
    Model,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
)
from agents.testing import assistant_message, function_call

from .in_code import SCHEDULE_SETTING, CapReached, at_once, in_dependency_order
from .peer import Peer, Setup, Task
from .scripts import (
    CALL_TOKENS,
    FIRST,
    GOAL,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    SECOND,
    Script,
    take_step,
)


class ScriptedModel(Model):
    def __init__(self, script: Script, speaker: str) -> None:
        self.script, self.speaker = script, speaker

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        reply = await self.script.areply(self.speaker, kwargs["input"])
        output = [assistant_message(reply.text, item_id=f"message_{reply.call_id}")]
        if reply.tool:
            output.append(function_call(reply.tool, "{}", call_id=reply.call_id))
        usage = Usage(
            requests=1,
            input_tokens=INPUT_TOKENS,
            output_tokens=OUTPUT_TOKENS,
            total_tokens=CALL_TOKENS,
        )
        return ModelResponse(output=output, usage=usage, response_id=None)

    def stream_response(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError


def agent_of(script: Script, name: str, **options: Any) -> Agent:
    return Agent(name=name, model=ScriptedModel(script, name), **options)


def keep_last_turn(handed: HandoffInputData) -> HandoffInputData:
    return handed.clone(pre_handoff_items=())


def rally(script: Script, setup: Setup) -> None:
    first = agent_of(script, FIRST)
    first.handoffs.append(agent_of(script, SECOND, handoffs=[first]))
    limit = {"max_turns": setup.most_turns} if setup.most_turns else {}
    config = RunConfig(handoff_input_filter=keep_last_turn) if setup.lean else None
    session = SQLiteSession("rally", setup.db) if setup.db else None
    try:
        asyncio.run(Runner.run(first, GOAL, session=session, run_config=config, **limit))
    finally:
        if session:
            session.close()


def schedule(script: Script, tasks: Sequence[Task], lanes: int) -> None:
    agents = {task["id"]: agent_of(script, task["id"]) for task in tasks}
    asyncio.run(in_dependency_order(tasks, lanes, lambda name: Runner.run(agents[name], GOAL)))


class SharedCap(RunHooks):
    def __init__(self, tokens: int) -> None:
        self.tokens_left = tokens

    async def on_llm_start(self, *args: Any, **kwargs: Any) -> None:
        if self.tokens_left <= 0:
            raise CapReached

    async def on_llm_end(
        self, context: RunContextWrapper, agent: Agent, response: ModelResponse
    ) -> None:
        self.tokens_left -= response.usage.total_tokens


def run_spenders(script: Script, names: Sequence[str], hooks: RunHooks | None) -> None:
    agents = [agent_of(script, name, tools=[function_tool(take_step)]) for name in names]
    asyncio.run(at_once(Runner.run(agent, GOAL, hooks=hooks) for agent in agents))


PEER = Peer(
    package="openai-agents",
    rally=rally,
    default_setting="handoffs, SQLiteSession",
    lean_setting="handoffs with an input filter that keeps the last turn, SQLiteSession",
    schedule=schedule,
    schedule_setting=SCHEDULE_SETTING,
    spend=lambda script, names, tokens: run_spenders(script, names, None),
    spend_setting="no token cap",
    spend_hooked=lambda script, names, tokens: run_spenders(script, names, SharedCap(tokens)),
    spend_hooked_setting="no token cap; our own check in RunHooks",
)
