"""A step's calls can be read, and draw as a conversation in every protocol."""

import base64

import anthropic
import openai
import pytest
from google import genai
from hypothesis import given, strategies as st
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from handrail.models import CallRecord
from handrail.testing import ScriptedModel, tool_call
from handrail.views.calls import Calls
from handrail.views.conversation import conversation
from tests.kit import goal, team
from tests.provider import READ, WRITTEN, Error, Reply, Tool

PICTURE = base64.b64encode(bytes(range(256)) * 12).decode()
MODELS = {
    "chat_completions": lambda url: ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1"),
    "responses": lambda url: ChatOpenAI(
        model="gpt-4o", base_url=f"{url}/v1", use_responses_api=True
    ),
    "messages": lambda url: ChatAnthropic(model="claude-sonnet-4-5", base_url=url, max_tokens=500),
    "generate_content": lambda url: ChatGoogleGenerativeAI(
        model="gemini-2.5-flash", base_url=url, api_key="dummy-key"
    ),
    "langchain": lambda url: ScriptedModel([tool_call("look_up", bird="owl"), "An owl."]),
}


def look_up(bird: str) -> str:
    """Look a bird up."""
    return "It hoots."


def calls_of(work, **limits):
    with team(work, **limits).start(goal()) as run:
        return run.step().calls


def rows(calls):
    return [(row.label, row.name, row.text) for row in conversation(calls) if row.kind != "call"]


@pytest.mark.conformance
def test_a_step_has_its_calls_after_the_run_is_closed(provider, db):
    def work(turn):
        client = openai.OpenAI(base_url=f"{provider.url}/v1")
        for text in ("One", turn.handoff.task_id):
            client.chat.completions.create(
                model="gpt-4o", messages=[{"role": "user", "content": text}]
            )

    provider.script = ["Hi", "Ho\x1b[2J"]
    with team(work).start(goal("a", "b"), db) as run:
        first, second = run.step(), run.step()
    one, two = first.calls
    assert [one.request, two.request, *(call.request for call in second.calls)] == provider.requests
    assert (one.model, one.tokens, one.usd) == ("gpt-4o", READ + WRITTEN, first.spend.usd / 2)
    assert one.response["choices"][0]["message"]["content"] == "Hi" and one.seconds > 0
    assert repr(first.calls) == "<2 model calls, 2,200 tokens, $0.007>"
    assert repr(two).startswith("<Call to gpt-4o, 1,100 tokens, $0.0035, ")
    assert str(two).endswith("stop: Ho\\x1b[2J")
    assert all("Ho\\x1b[2J" in each._repr_html_() for each in (first, first.calls[1:], two))


@pytest.mark.parametrize("protocol", MODELS)
def test_each_protocol_reads_as_the_same_conversation(provider, protocol):
    provider.script = [Tool("look_up", {"bird": "owl"}), "An owl."]
    agent = create_agent(MODELS[protocol](provider.url), [look_up], system_prompt="Be brief.")
    picture = {"type": "image", "base64": PICTURE, "mime_type": "image/png"}
    asked = {"role": "user", "content": [{"type": "text", "text": "Which bird?"}, picture]}
    calls = calls_of(lambda turn: agent.invoke({"messages": [asked]})["messages"][-1].text)
    assert [call.protocol for call in calls] == [protocol] * 2
    tools, system, *asking, repeated, result, answer = rows(calls)
    assert [system, *asking, repeated, answer] == [
        ("system", "", "Be brief."),
        ("user", "", "Which bird?"),
        ("user", "", "[image/png, 3 kB]"),
        ("tool call", "look_up", '{"bird": "owl"}'),
        ("note", "", "5 messages from above"),
        ("assistant", "", "An owl."),
    ]
    assert tools[:2] == ("tools", "look_up") and "Look a bird up." in tools[2]
    assert result[:2] == ("tool result", "look_up") and "It hoots." in result[2]
    assert PICTURE[:40] not in calls._repr_html_()


def test_thinking_stop_reasons_embeddings_and_errors_are_shown(provider):
    def work(turn):
        said = [{"role": "user", "content": "Go"}]
        claude = anthropic.Anthropic(base_url=provider.url)
        claude.messages.create(model="claude-x", messages=said, max_tokens=500)
        client = openai.OpenAI(base_url=f"{provider.url}/v1")
        client.responses.create(model="gpt-5", input="Go")
        with genai.Client(api_key="dummy-key", http_options={"base_url": provider.url}) as gemini:
            gemini.models.generate_content(model="gemini-2.5-flash", contents="Go")
        client.embeddings.create(model="text-embedding-3-small", input=["Go", "Go"])
        client.chat.completions.create(model="gpt-4o", messages=said)

    summary = [{"type": "summary_text", "text": "Hm 2"}]
    thought = {"content": {"parts": [{"text": "Hm 3", "thought": True}]}, "finishReason": "STOP"}
    provider.script = [
        Reply("", extra={"content": [{"type": "thinking", "thinking": "Hm 1", "signature": "x"}]}),
        Reply("", extra={"output": [{"type": "reasoning", "id": "r", "summary": summary}]}),
        Reply("", extra={"candidates": [thought]}),
        "",
        Error(400, "No such thing"),
    ]
    calls = calls_of(work, max_attempts=1)
    assert [(label, text) for label, _, text in rows(calls) if label != "note"] == [
        ("user", "Go"),
        *(("thinking", f"Hm {number}") for number in (1, 2, 3)),
        ("user", "Go"),
        ("assistant", "[2 embeddings]"),
        ("error", "No such thing"),
    ]
    endings = [repr(calls[place]).rpartition(", ")[2] for place in (0, 1, 2, 4)]
    assert endings == ["end_turn>", "completed>", "STOP>", "failed with status 400>"]


def test_a_reply_that_the_budget_cut_off_says_so(provider):
    provider.script = [Reply("Long", written=9000)]
    model = MODELS["chat_completions"](provider.url)
    [cut] = calls_of(lambda turn: model.invoke("Go").text, max_tokens=9_000)
    assert f"cut off by the budget at {cut.cut_at:,} tokens" in str(cut)


def test_a_long_conversation_shows_each_message_once_though_its_system_prompt_changes():
    def work(turn):
        model, said = ScriptedModel(lambda call: f"Answer {len(call.messages)}."), []
        for number in range(200):
            said += [
                "Go on.",
                model.invoke([("system", f"It is {number} o'clock."), *said, "Go on."]),
            ]

    calls = calls_of(work)
    page = calls._repr_html_()
    assert (page.count("Answer 2."), page.count("Go on.")) == (1, 200)
    assert len(page) < 2.1 * len(calls[:100]._repr_html_())


KEYS = "role type content parts text tools function tool_calls choices message output error name id"
WORDS = st.sampled_from([*KEYS.split(), "tool", "tool_use", "reasoning", "image", "x_output"])
ANY_JSON = st.recursive(
    WORDS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=20,
)


@given(ANY_JSON)
def test_whatever_a_server_or_an_agent_sent_can_be_drawn(value):
    request = dict.fromkeys(("system", "tools", "messages"), value)
    response = dict.fromkeys(("choices", "output", "content", "data"), value)
    record = CallRecord(lease_id="t/1", task_id="t", role="r", request=request, response=response)
    [call] = Calls(lambda: [record])
    assert "call 1" in call._repr_html_() and str(call).isprintable()
