"""A call from any library is inside the cap, and is paid for once."""

import threading
from dataclasses import replace

import pytest

from handrail import Limits
from tests.calls.kit import A_CALL, ANSWER, KEY, PROMPT
from tests.calls.libraries import STREAMS, WAYS, asking, openai_client
from tests.kit import entries, goal, numbered, team
from tests.provider import VECTOR, Reply


@pytest.mark.parametrize("way", WAYS)
def test_eight_lanes_keep_the_cap_and_the_spend_is_the_bill(way, served):
    crew = team(asking(way(served.url), [PROMPT]), max_children=8, max_tokens=2000)
    result = crew.run(numbered(8))
    assert (result.reason, result.spend.unmeasured) == ("max_tokens", [])
    assert 1600 <= served.billed == result.spend.tokens <= 2000
    assert entries(result, "failed") == []


@pytest.mark.parametrize("way", WAYS)
def test_a_turn_that_the_cap_ended_gets_its_replies_back_for_nothing(way, served):
    replies = ["One owl.", "Two owls.", "Three owls."]
    served.script = [replace(ANSWER, content=text, read=900) for text in replies]
    crew = team(asking(way(served.url), [PROMPT] * 3), max_tokens=2500, max_attempts=1)
    stopped = crew.run(goal())
    assert (stopped.reason, len(served.requests)) == ("max_tokens", 2)
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=5000))
    assert result.tasks["t"].output == replies
    assert served.billed == result.spend.tokens == 3000


@pytest.mark.parametrize("way", STREAMS)
def test_a_stream_arrives_piece_by_piece_under_a_cap(way, served):
    gate, pieces = threading.Event(), []
    served.script = [replace(ANSWER, gate=gate)]

    def on_piece(piece):
        pieces.append((piece, served.gates_passed))
        gate.set()

    result = team(asking(way(served.url), [PROMPT], on_piece), max_tokens=5000).run(goal())
    assert (pieces, result.spend.tokens) == ([("Owls ", 0), ("hunt.", 1)], A_CALL)


def test_embeddings_keep_the_cap_and_are_paid_for_once(served):
    served.script = [Reply("", read=900)]
    create = openai_client(served.url, "sync").embeddings.create

    def work(turn):
        replies = [create(model="text-embedding-3-small", input=PROMPT) for _ in range(2)]
        return [reply.data[0].embedding for reply in replies]

    crew = team(work, max_children=8, max_tokens=5000)
    stopped = crew.run(numbered(8))
    assert (stopped.reason, stopped.spend.tokens, served.billed) == ("max_tokens", 4500, 4500)
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=20_000))
    assert [task.output for task in result.tasks.values()] == [[VECTOR, VECTOR]] * 8
    assert served.billed == result.spend.tokens == 16 * 900
    assert result.spend.usd == pytest.approx(16 * 900 * 0.02 / 1e6)


def test_geminis_embeddings_are_counted(served):
    from google import genai

    client = genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": served.url})

    def work(turn):
        reply = client.models.embed_content(model="gemini-embedding-001", contents=PROMPT)
        return reply.embeddings[0].values

    result = team(work, max_tokens=5000).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == (VECTOR, ANSWER.read)


@pytest.mark.parametrize("asks", [False, True])
def test_the_caller_sees_a_chunk_of_usage_only_if_it_asked_for_one(asks, served):
    create = openai_client(served.url, "sync").chat.completions.create
    options = {"stream_options": {"include_usage": True}} if asks else {}

    def work(turn):
        chunks = create(model="gpt-4o", messages=[], stream=True, **options)
        return [chunk.usage.total_tokens for chunk in chunks if chunk.usage]

    result = team(work).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == ([A_CALL] * asks, A_CALL)
