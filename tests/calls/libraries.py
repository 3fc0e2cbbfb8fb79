"""Each way to ask a model through a real library.

A way takes the provider's URL and returns a generator function, sync or async, which takes a prompt
and yields the reply's text in pieces. The imports are local because some take seconds.
"""

import inspect
import json
from functools import partial

import pytest

from tests.calls.kit import CHAT, KEY, events, opened, request_for, text_in


def user(prompt):
    return [{"role": "user", "content": prompt}]


def sdk_way(create, read_whole, read_event, how):
    """A way for an SDK whose `create` takes the prompt and `stream`."""

    def whole(prompt):
        yield read_whole(create(prompt, stream=False))

    def stream(prompt):
        yield from map(read_event, create(prompt, stream=True))

    async def awhole(prompt):
        yield read_whole(await create(prompt, stream=False))

    async def astream(prompt):
        async for event in await create(prompt, stream=True):
            yield read_event(event)

    return {"sync": whole, "stream": stream, "async": awhole, "async stream": astream}[how]


def openai_client(url, how="async"):
    import openai

    kind = openai.AsyncOpenAI if "async" in how else openai.OpenAI
    return kind(base_url=f"{url}/v1", api_key=KEY)


def completion_way(create, how):
    return sdk_way(
        lambda prompt, stream: create(messages=user(prompt), stream=stream),
        lambda reply: reply.choices[0].message.content,
        lambda chunk: chunk.choices[0].delta.content,  # a chunk of usage would have no choice
        how,
    )


def openai_chat(how, url):
    create = openai_client(url, how).chat.completions.create
    return completion_way(partial(create, model="gpt-4o"), how)


def openai_responses(how, url):
    create = openai_client(url, how).responses.create
    return sdk_way(
        lambda prompt, stream: create(model="gpt-4o", input=prompt, stream=stream),
        lambda reply: reply.output_text,
        lambda event: getattr(event, "delta", ""),
        how,
    )


def anthropic_messages(how, url):
    import anthropic

    kind = anthropic.AsyncAnthropic if "async" in how else anthropic.Anthropic
    create = partial(kind(base_url=url, api_key=KEY).messages.create, model="claude-haiku-4-5")
    return sdk_way(
        lambda prompt, stream: create(messages=user(prompt), max_tokens=4000, stream=stream),
        lambda reply: reply.content[0].text,
        lambda event: event.delta.text if event.type == "content_block_delta" else "",
        how,
    )


def stream_helpers(how, url):
    """These add a stream up themselves, and so are strict about its events."""
    import anthropic

    openai = openai_client(url, "sync")
    messages = anthropic.Anthropic(base_url=url, api_key=KEY).messages

    def of_chat(prompt):
        with openai.chat.completions.stream(model="gpt-4o", messages=user(prompt)) as stream:
            yield stream.get_final_completion().choices[0].message.content

    def of_responses(prompt):
        with openai.responses.stream(model="gpt-4o", input=prompt) as stream:
            yield stream.get_final_response().output_text

    def of_messages(prompt):
        with messages.stream(model="claude-haiku-4-5", messages=user(prompt), max_tokens=4000) as s:
            yield s.get_final_text()

    return {"chat": of_chat, "responses": of_responses, "messages": of_messages}[how]


def google_genai(how, url):
    from google import genai

    client = genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": url})

    def create(prompt, stream):
        models = client.aio.models if "async" in how else client.models
        generate = models.generate_content_stream if stream else models.generate_content
        return generate(model="gemini-2.5-flash", contents=prompt)

    return sdk_way(create, lambda reply: reply.text, lambda chunk: chunk.text, how)


def lite_llm(how, url):
    import litellm

    litellm.telemetry = False
    create = litellm.acompletion if "async" in how else litellm.completion
    return completion_way(partial(create, "openai/gpt-4o", api_base=f"{url}/v1", api_key=KEY), how)


def pydantic_ai(how, url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=openai_client(url))
    agent = Agent(OpenAIChatModel("gpt-4o", provider=provider))

    async def whole(prompt):
        yield (await agent.run(prompt)).output

    async def stream(prompt):
        async with agent.run_stream(prompt) as run:
            async for text in run.stream_text(delta=True, debounce_by=None):
                yield text

    return stream if "stream" in how else whole


def openai_agents(how, url):
    from agents import Agent, OpenAIResponsesModel, Runner

    agent = Agent(name="writer", model=OpenAIResponsesModel("gpt-4o", openai_client(url)))

    async def whole(prompt):
        yield (await Runner.run(agent, prompt)).final_output

    async def stream(prompt):
        async for event in Runner.run_streamed(agent, prompt).stream_events():
            yield getattr(event.data, "delta", "") if event.type == "raw_response_event" else ""

    return stream if "stream" in how else whole


def langchain_way(model, how):
    async def acreate(prompt, stream):
        return model.astream(prompt) if stream else await model.ainvoke(prompt)

    def create(prompt, stream):
        return model.stream(prompt) if stream else model.invoke(prompt)

    def text(message):
        return str(message.text)

    return sdk_way(acreate if "async" in how else create, text, text, how)


def langchain_openai(how, url):
    from langchain_openai import ChatOpenAI

    return langchain_way(ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key=KEY), how)


def langchain_anthropic(how, url):
    from langchain_anthropic import ChatAnthropic

    return langchain_way(ChatAnthropic(model="claude-haiku-4-5", base_url=url, api_key=KEY), how)


def langchain_google(how, url):
    from langchain_google_genai import ChatGoogleGenerativeAI

    model = ChatGoogleGenerativeAI(model="gemini-2.5-flash", base_url=url, api_key=KEY)
    return langchain_way(model, how)


def plain_way(send, how):
    """A way for a `send` that takes a request, and returns the reply's lines."""

    def create(prompt, stream):
        lines = send(request_for(CHAT, prompt, stream=stream))
        return events(lines) if stream else json.loads(b"".join(lines))

    return sdk_way(create, text_in, lambda chunk: chunk["choices"][0]["delta"].get("content"), how)


def plain_requests(how, url):
    import requests

    def send(body):
        return requests.post(url + CHAT, json=body, stream=body["stream"]).iter_lines()

    return plain_way(send, how)


def plain_urllib(how, url):
    return plain_way(partial(opened, url + CHAT), how)


SYNC, ASYNC = ("sync", "stream"), ("async", "async stream")
# Where a library shares its HTTP client with another, two ways cover sync, async, whole and stream.
LIBRARIES = {
    openai_chat: SYNC + ASYNC,
    openai_responses: ("sync", "async stream"),
    anthropic_messages: ("sync", "async stream"),
    stream_helpers: ("chat", "responses", "messages"),
    google_genai: SYNC + ASYNC,
    lite_llm: ("stream", "async"),
    pydantic_ai: ASYNC,
    openai_agents: ASYNC,
    langchain_openai: ("sync", "async stream"),
    langchain_anthropic: ("async", "stream"),
    langchain_google: ("sync", "async stream"),
    plain_requests: SYNC,
    plain_urllib: SYNC,
}
SLOW = (lite_llm, pydantic_ai, openai_agents, langchain_google)
WAYS = [
    pytest.param(
        partial(library, how),
        id=f"{library.__name__}, {how}",
        marks=[pytest.mark.slow] * (library in SLOW),
    )
    for library, hows in LIBRARIES.items()
    for how in hows
]
STREAMS = [way for way in WAYS if way.id.endswith("stream")]


def asking(ask, prompts, on_piece=lambda piece: None):
    """An agent that asks each prompt in turn, and returns the replies."""

    def keep(piece):
        if piece:
            on_piece(piece)
        return piece or ""

    def work(turn):
        return ["".join(map(keep, ask(prompt))) for prompt in prompts]

    async def awork(turn):
        replies = []
        for prompt in prompts:
            replies.append("".join([keep(piece) async for piece in ask(prompt)]))
        return replies

    return awork if inspect.isasyncgenfunction(ask) else work
