"""Canaries: these fail when LangChain changes something that `patches.langchain` relies on."""

import ast
import asyncio
import inspect
from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.tools import tool

from handrail.patches.langchain import METHODS, hook_requests, hook_tools
from handrail.testing import ScriptedModel, tool_call
from tests.patches.kit import hooked

REQUESTS = {
    "_generate",
    "_agenerate",
    "_stream",
    "_astream",
    "_stream_chat_model_events",
    "_astream_chat_model_events",
}
HOOK = ContextVar("hook", default=None)


@pytest.fixture
def model():
    hook_requests(HOOK.get)
    return FakeListChatModel(responses=["Hi"])


def requests_of(call):
    requests = []

    def record(request):
        requests.append(request)
        return request.send(request.model, request.settings)

    with hooked(HOOK, record):
        call()
    return requests


def test_every_method_that_sends_a_request_is_hooked():
    [model] = ast.parse(inspect.getsource(BaseChatModel)).body
    senders = {
        method.name
        for method in model.body
        for node in ast.walk(method)
        if isinstance(node, ast.Attribute) and ast.unparse(node).removeprefix("self.") in REQUESTS
    }
    assert senders - REQUESTS == set(METHODS)


@pytest.mark.parametrize(("name", "kind"), METHODS.items())
def test_each_method_takes_the_prompt_first_and_is_of_its_kind(name, kind):
    method = inspect.unwrap(getattr(BaseChatModel, name))
    is_of_kind = {
        "generate": lambda method: not inspect.iscoroutinefunction(method),
        "agenerate": inspect.iscoroutinefunction,
        "stream": inspect.isgeneratorfunction,
        "astream": inspect.isasyncgenfunction,
    }
    assert list(inspect.signature(method).parameters)[1] in ("input", "messages")
    assert is_of_kind[kind](method)


@pytest.mark.parametrize(("cannot_stream", "kind"), [(False, "stream"), (True, "generate")])
def test_a_stream_is_one_request_even_if_it_falls_back_to_invoke(cannot_stream, kind, model):
    model.disable_streaming = cannot_stream
    [request] = requests_of(lambda: list(model.stream(input="Hello")))
    assert (request.kind, [message.text for message in request.messages()]) == (kind, ["Hello"])


@pytest.mark.filterwarnings("ignore:.*beta")
def test_the_last_protocol_event_comes_with_the_whole_reply(model):
    seen = []

    def record(request):
        for event in request.send(request.model, request.settings):
            seen.append((event["event"], request.settings["stream"].output_message))
            yield event

    with hooked(HOOK, record):
        assert model.stream_events("Hello", version="v3").output.text == "Hi"
    name, reply = seen[-1]
    assert (name, reply.text) == ("message-finish", "Hi")


def test_with_no_hook_a_model_is_unchanged(model):
    assert model.invoke("Hello").text == "Hi"
    assert [chunk.text for chunk in model.stream("Hello")] == ["H", "i"]


TOOL_HOOK = ContextVar("tool_hook", default=None)


@contextmanager
def around_a_tool(call):
    if hook := TOOL_HOOK.get():
        hook(call)
    yield


@pytest.fixture
def double():
    @tool
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    hook_tools(around_a_tool)
    return double


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agents_call_of_a_tool_is_hooked_once_with_its_arguments_and_its_id(is_async, double):
    agent = create_agent(ScriptedModel([tool_call("double", number=2), "Four"]), [double])
    calls, given = [], {"messages": "Go"}
    with hooked(TOOL_HOOK, calls.append):
        state = asyncio.run(agent.ainvoke(given)) if is_async else agent.invoke(given)
    [call], answer = calls, state["messages"][2]
    assert (call.tool, call.given, call.id) == (double, {"number": 2}, answer.tool_call_id)
    assert (call.result, answer.text) == (answer, "4")


def test_a_tool_is_not_run_if_the_hook_sets_its_result(double):
    with hooked(TOOL_HOOK, lambda call: setattr(call, "result", 7)):
        assert double.invoke({"number": 2}) == asyncio.run(double.ainvoke({"number": 2})) == 7
    assert double.invoke({"number": 2}) == 4
