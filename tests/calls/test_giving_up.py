"""An agent may stop waiting for a call, or stop reading its reply. The provider still bills it."""

import asyncio
import threading

import pytest

from handrail.threads import clock
from tests.calls.kit import A_CALL, ANSWER, PROMPT
from tests.calls.libraries import openai_chat, openai_client, plain_requests, plain_urllib, user
from tests.kit import PATIENCE, entries, goal, team, until
from tests.provider import Error, Silence


@pytest.mark.parametrize("library", [openai_chat, plain_requests, plain_urllib])
def test_a_stream_that_is_left_half_read_is_charged_no_less_than_it_cost(library, served):
    ask = library("stream", served.url)

    def work(turn):
        return [next(filter(None, ask(PROMPT))) for _ in range(3)]

    result = team(work, max_tokens=100_000).run(goal())
    assert result.tasks["t"].output == ["Owls "] * 3
    assert served.billed <= result.spend.tokens < 20_000


def test_a_turn_can_read_several_streams_at_once_under_a_cap(served):
    create = openai_client(served.url, "sync").chat.completions.create

    def work(turn):
        streams = [create(model="gpt-4o", messages=user(PROMPT), stream=True) for _ in range(4)]
        return [len(list(stream)) for stream in streams]

    result = team(work, max_tokens=100_000).run(goal())
    assert (result.status, result.spend.tokens) == ("done", 4 * A_CALL)


@pytest.mark.slow
def test_a_turn_does_not_wait_for_ever_for_a_stream_that_it_has_left_unread(served):
    create = openai_client(served.url, "sync").chat.completions.create

    def work(turn):
        return [create(model="gpt-4o", messages=user(PROMPT), stream=True) for _ in range(2)]

    result = team(work, max_tokens=3000).run(goal())
    assert (result.reason, len(served.requests)) == ("max_tokens", 1)


def cancelling(served, is_time):
    """An agent that cancels its first call, and makes another."""
    create = openai_client(served.url).chat.completions.create

    async def work(turn):
        call = asyncio.ensure_future(create(model="gpt-4o", messages=user(PROMPT)))
        await asyncio.to_thread(until, is_time)
        call.cancel()
        return (await create(model="gpt-4o", messages=user(PROMPT))).choices[0].message.content

    return work


def test_a_call_that_is_cancelled_on_its_way_is_charged_an_estimate(served):
    served.script = [Silence, ANSWER]
    result = team(cancelling(served, lambda: served.requests), max_tokens=100_000).run(goal())
    assert [entry.code for entry in entries(result, "charged")] == ["estimated", "settled"]
    assert (result.status, result.spend.tokens < 10_000) == ("done", True)


def test_a_call_that_is_cancelled_while_we_back_off_costs_nothing(served, monkeypatch):
    served.script, is_waiting = [Error(429), ANSWER], threading.Event()
    monkeypatch.setattr(clock, "sleep", lambda _, over: (is_waiting.set(), over.wait(PATIENCE)))
    result = team(cancelling(served, is_waiting.is_set), max_tokens=100_000).run(goal())
    assert (result.status, result.spend.tokens, served.billed) == ("done", A_CALL, A_CALL)
