"""A reply that the provider did not finish is never taken for finished work."""

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from handrail import Verdict
from tests.calls.kit import KEY, MESSAGES, gemini, post
from tests.calls.libraries import anthropic_messages, asking, openai_chat
from tests.kit import goal, team
from tests.provider import Reply

HALF = "Owls hunt at night, and they"


def chat_model(url, is_openai):
    if is_openai:
        return ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key=KEY)
    return ChatAnthropic(model="claude-haiku-4-5", base_url=url, api_key=KEY, max_tokens=500)


def own_graph(url, is_openai):
    return create_agent(chat_model(url, is_openai))


def function(url, is_openai):
    return asking((openai_chat if is_openai else anthropic_messages)("stream", url), ["Go"])


@pytest.mark.parametrize("agent", [chat_model, own_graph, function])
@pytest.mark.parametrize("stop", ["content_filter", "refusal", "model_context_window_exceeded"])
def test_it_fails_the_attempt(stop, agent, served):
    served.script = [Reply(HALF, stop=stop)]
    result = team(agent(served.url, stop == "content_filter"), max_attempts=1).run(goal())
    assert (result.tasks["t"].status, result.spend.tokens) == ("failed", served.billed)
    assert stop in result.tasks["t"].feedback[0]


@pytest.mark.parametrize("agent", [chat_model, own_graph])
def test_a_paused_turn_is_continued(agent, served):
    served.script = [Reply(HALF, stop="pause_turn"), "They eat mice."]
    result = team(agent(served.url, False), max_attempts=1).run(goal())
    assert (result.status, result.tasks["t"].output) == ("done", "They eat mice.")
    assert served.requests[1]["messages"][-1]["role"] == "assistant"


@pytest.mark.parametrize(("calls", "status"), [(1, "failed"), (2, "accepted")])
def test_a_function_must_continue_a_paused_turn_itself(calls, status, served):
    served.script = [Reply(HALF, stop="pause_turn"), "They eat mice."]
    agent = asking(anthropic_messages("sync", served.url), ["Go"] * calls)
    assert team(agent, max_attempts=1).run(goal()).tasks["t"].status == status


@pytest.mark.parametrize(("kept", "status"), [(0, "failed"), (1, "accepted")])
def test_a_function_may_ask_again_but_not_hand_in_the_unfinished_text(kept, status, served):
    served.script = [Reply(HALF, stop="SAFETY"), "They eat mice."]
    crew = team(lambda turn: [post(served, gemini()) for _ in range(2)][kept], max_attempts=1)
    assert crew.run(goal()).tasks["t"].status == status


def test_an_approval_cannot_rest_on_it(served):
    served.script = [Reply("", stop="refusal")]

    def review(turn):
        return Verdict(approved="wrong" not in str(post(served, MESSAGES)["content"]))

    assert team(lambda turn: "work", review, max_attempts=1).run(goal()).status != "done"
