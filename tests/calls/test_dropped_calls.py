"""A call that does not reach its end is charged, can be read, and does not upset a rerun."""

import asyncio
import threading
from dataclasses import replace
from itertools import repeat

import pytest
from langchain_core.language_models import GenericFakeChatModel

from handrail import Limits
from tests.calls import libraries
from tests.calls.kit import ANSWER, PROMPT, post
from tests.kit import goal, team
from tests.provider import Silence

WAYS = [
    libraries.openai_chat,
    libraries.openai_responses,
    libraries.anthropic_messages,
    libraries.google_genai,
    libraries.langchain_openai,
    lambda how, url: libraries.langchain_way(
        GenericFakeChatModel(messages=repeat("Owls hunt at night")), how
    ),
]


@pytest.mark.parametrize("way", WAYS)
def test_a_stream_that_the_agent_leaves_is_recorded_as_far_as_it_was_read(way, served):
    served.script, ask = (
        [replace(ANSWER, content="Owls hunt at night", pieces=4)],
        way("stream", served.url),
    )
    run = team(lambda turn: next(filter(None, ask(PROMPT)))).start(goal())
    result = run.finish()
    [call] = run.steps[0].calls
    assert (call.ending, call.tokens) == ("dropped", result.spend.tokens)
    assert "Owl" in str(call) and "night" not in str(call)
    served.requests.clear()
    assert (run.rerun(), served.requests) == (result, [])


def test_a_resume_never_takes_a_part_of_a_stream_for_the_whole(served):
    ask, starts = libraries.openai_chat("stream", served.url), []

    def work(turn):
        starts.append(pieces := filter(None, ask(PROMPT)))
        text = next(pieces) if len(starts) == 1 else "".join(pieces)
        with turn.reserve(tokens=50_000):
            return text

    crew = team(work, max_tokens=40_000)
    result = crew.resume(crew.run(goal()).run_id, limits=Limits(max_tokens=200_000))
    assert result.tasks["t"].output == ANSWER.content


def test_a_call_that_the_agent_cancels_is_cancelled_in_a_rerun_too(served):
    has_arrived, ask = threading.Event(), libraries.openai_chat("async", served.url)
    served.script = lambda request: has_arrived.set() or Silence

    async def work(turn):
        call = asyncio.ensure_future(anext(ask(PROMPT)))
        await asyncio.to_thread(has_arrived.wait)
        await asyncio.wait([call], timeout=0.3)
        was_waiting = call.cancel()
        await asyncio.wait([call])
        return was_waiting

    result = (run := team(work).start(goal())).finish()
    assert [call.ending for call in run.steps[0].calls] == ["cancelled"]
    assert (run.rerun().tasks["t"].output, result.tasks["t"].output) == (True, True)


def test_a_try_that_was_charged_and_made_again_can_be_read(served):
    served.script = [replace(ANSWER, breaks="drop"), ANSWER]
    result = (run := team(lambda turn: post(served)["choices"]).start(goal())).finish()
    calls = run.steps[0].calls
    assert [call.ending for call in calls] == ["failed", "whole"]
    assert (sum(call.tokens for call in calls), run.rerun()) == (result.spend.tokens, result)
