"""One model call in each library: sync, async and streamed. The environment names the mock."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import agents
import anthropic
import litellm
import openai
import pydantic_ai
from google import genai
from langchain_openai import ChatOpenAI

from benchmarks.calls.provider import CLAUDE, GEMINI, GPT


class Sdk(NamedTuple):
    """Each function takes a prompt. `streamed` is async, if the library has no sync stream."""

    sync: Callable[[str], object]
    asynchronous: Callable[[str], Awaitable[object]]
    streamed: Callable[[str], object]


def _openai_chat() -> Sdk:
    create, acreate = (
        each().chat.completions.create for each in (openai.OpenAI, openai.AsyncOpenAI)
    )
    return _of_messages(create, acreate, model=GPT)


def _openai_responses() -> Sdk:
    create, acreate = (each().responses.create for each in (openai.OpenAI, openai.AsyncOpenAI))
    return Sdk(
        lambda prompt: create(model=GPT, input=prompt),
        lambda prompt: acreate(model=GPT, input=prompt),
        lambda prompt: list(create(model=GPT, input=prompt, stream=True)),
    )


def _anthropic() -> Sdk:
    clients = anthropic.Anthropic(), anthropic.AsyncAnthropic()
    return _of_messages(
        *(each.messages.create for each in clients), model=CLAUDE, max_tokens=16_000
    )


def _google_genai() -> Sdk:
    client = genai.Client()
    return Sdk(
        lambda prompt: client.models.generate_content(model=GEMINI, contents=prompt),
        lambda prompt: client.aio.models.generate_content(model=GEMINI, contents=prompt),
        lambda prompt: list(client.models.generate_content_stream(model=GEMINI, contents=prompt)),
    )


def _pydantic_ai() -> Sdk:
    # An async client belongs to one event loop, and `run_sync` has a loop for each thread.
    def agent() -> pydantic_ai.Agent:
        return pydantic_ai.Agent(f"openai-chat:{GPT}")

    async def streamed(prompt: str) -> object:
        async with agent().run_stream(prompt) as run:
            return await run.get_output()

    return Sdk(
        lambda prompt: agent().run_sync(prompt), lambda prompt: agent().run(prompt), streamed
    )


def _openai_agents() -> Sdk:
    def agent() -> agents.Agent:
        return agents.Agent("asker", model=agents.OpenAIResponsesModel(GPT, openai.AsyncOpenAI()))

    async def streamed(prompt: str) -> object:
        return [each async for each in agents.Runner.run_streamed(agent(), prompt).stream_events()]

    return Sdk(
        lambda prompt: agents.Runner.run_sync(agent(), prompt),
        lambda prompt: agents.Runner.run(agent(), prompt),
        streamed,
    )


def _litellm() -> Sdk:
    return _of_messages(litellm.completion, litellm.acompletion, model=f"anthropic/{CLAUDE}")


def _langchain() -> Sdk:
    model = ChatOpenAI(model=GPT)
    return Sdk(model.invoke, model.ainvoke, lambda prompt: list(model.stream(prompt)))


def _of_messages(create: Callable, acreate: Callable, **settings: object) -> Sdk:
    def asking(prompt: str) -> dict[str, object]:
        return {"messages": [{"role": "user", "content": prompt}], **settings}

    return Sdk(
        lambda prompt: create(**asking(prompt)),
        lambda prompt: acreate(**asking(prompt)),
        lambda prompt: list(create(**asking(prompt), stream=True)),
    )


SDKS = {
    "openai, Chat Completions": _openai_chat,
    "openai, Responses": _openai_responses,
    "anthropic": _anthropic,
    "google-genai": _google_genai,
    "pydantic-ai": _pydantic_ai,
    "openai-agents": _openai_agents,
    "LiteLLM": _litellm,
    "LangChain": _langchain,
}
