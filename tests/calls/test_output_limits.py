"""A cap changes nothing until it is near, and then it is used."""

import threading

import pytest
from langchain_anthropic import ChatAnthropic

from handrail import Limits, Role, Team, Workflow
from handrail.address import address_of
from handrail.store import StoreRef
from tests.calls.kit import (
    ANSWER,
    CHAT,
    MESSAGES,
    PROMPT,
    RESPONSES,
    events,
    gemini,
    opened,
    post,
    request_for,
    text_in,
)
from tests.kit import PATIENCE, entries, goal, numbered, team, until
from tests.provider import Error, Reply
from tests.workflow.kit import chain

PATHS = [CHAT, RESPONSES, MESSAGES, gemini()]
ESSAY = Reply("Owls hunt at night. " * 50, read=200, written=9000, pieces=2)


@pytest.mark.parametrize("path", PATHS)
def test_a_far_cap_changes_nothing_in_the_request(path, served):
    crew = team(lambda turn: post(served, path), max_children=8, max_tokens=10**8, max_usd=10_000)
    result = crew.run(numbered(8))
    assert (result.status, served.requests) == ("done", [request_for(path)] * 8)


@pytest.mark.parametrize(
    ("path", "cap"), [*zip(PATHS, [{"max_tokens": 50_000}, {"max_usd": 1}] * 2, strict=True)]
)
def test_a_long_reply_is_accepted_at_once(path, cap, served):
    served.script = [ESSAY]
    result = team(lambda turn: post(served, path), max_attempts=1, **cap).run(goal())
    assert (result.status, result.spend.tokens) == ("done", 9200)


@pytest.mark.parametrize(
    ("path", "thinking"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 10_000}}),
        (gemini(), {"generationConfig": {"thinkingConfig": {"thinkingBudget": 10_000}}}),
    ],
)
def test_a_call_waits_for_funds_rather_than_get_less_than_its_thinking_budget(
    path, thinking, served
):
    crew = team(lambda turn: post(served, path, **thinking), max_tokens=8000, max_attempts=1)
    stopped = crew.run(goal())
    assert (stopped.reason, served.requests) == ("max_tokens", [])
    assert crew.resume(stopped.run_id, limits=Limits(max_tokens=12_000)).status == "done"


def whole(served, seen):
    seen.append(text_in(post(served)))


def streamed(served, seen):
    with opened(served.url + CHAT, request_for(CHAT, stream=True)) as reply:
        deltas = [event["choices"][0]["delta"] for event in events(reply)]
    seen.append("".join(delta.get("content", "") for delta in deltas))


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_cut_reply_with_no_room_for_another_try_leaves_its_task_open(ask, served):
    served.script, seen = [Reply(ESSAY.content, read=200, written=30_000, pieces=2)], []
    result = team(lambda turn: ask(served, seen), max_tokens=30_000, max_attempts=1).run(goal())
    assert (result.reason, result.tasks["t"].status, seen) == ("max_tokens", "open", [])
    assert served.billed == result.spend.tokens <= 30_000


@pytest.mark.conformance
@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_cut_reply_never_reaches_the_agent_and_costs_no_attempt(ask, served):
    served.script, seen = [ESSAY], []
    together = threading.Barrier(8)

    def work(turn):
        if not served.requests:
            together.wait(PATIENCE)
        if turn.handoff.task_id == "t7":
            ask(served, seen)

    result = team(work, max_children=8, max_tokens=40_000, max_attempts=1).run(numbered(8))
    first, second = (request["max_completion_tokens"] for request in served.requests)
    assert first < ESSAY.written < second
    assert (result.status, seen, result.spend.steps) == ("done", [ESSAY.content], 8)
    assert served.billed == result.spend.tokens
    assert "the budget cut the reply off" in entries(result, "charged")[0].reason


def test_a_very_long_reply_is_cut_off_only_once(served):
    served.script = [Reply("Long", read=200, written=30_000)]

    def work(turn):
        return post(served) if turn.handoff.task_id == "t7" else until(lambda: served.requests)

    result = team(work, max_children=8, max_tokens=120_000).run(numbered(8))
    assert (result.status, len(served.requests)) == ("done", 2)


@pytest.mark.parametrize("where", ["the request", "the role"])
def test_a_reply_at_the_users_own_limit_reaches_the_agent(where, served):
    served.script = [ESSAY]
    fields = {"max_tokens": 500} if where == "the request" else {}

    def work(turn):
        return post(served, **fields)["choices"][0]["finish_reason"]

    role = Role(id="worker", agent=work, max_output_tokens=None if fields else 500)
    result = Team([role], Limits(max_tokens=50_000)).run(goal())
    assert (result.tasks["t"].output, served.billed) == ("length", 700)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, gemini()])
def test_a_limit_above_the_models_maximum_is_left_out_and_not_tried_again(path, served):
    served.max_output = 8192
    served.script = [Reply("Hi", read=200, written=5000)]
    crew = team(lambda turn: [post(served, path) for _ in range(3)], max_tokens=100_000)
    result = crew.run(goal())
    assert (result.status, result.spend.steps, result.spend.tokens) == ("done", 1, served.billed)
    assert served.requests[1:] == [request_for(path)] * 3


@pytest.mark.parametrize("written", [100, 6000])
def test_a_limit_that_is_refused_in_unknown_words_does_not_fail_the_call(written, served):
    def script(asked):
        is_too_high = asked.get("max_completion_tokens", 0) > 8192
        return Error(400, "Bad request") if is_too_high else Reply("Hi", read=200, written=written)

    served.script = script
    result = team(lambda turn: text_in(post(served)), max_tokens=50_000, max_attempts=1).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == ("Hi", served.billed)


def test_a_limit_that_the_window_refused_still_holds_for_a_shorter_prompt(served):
    window = "maximum context length is 30000 tokens: 9000 in the messages, 22000 in the completion"
    served.script = [Error(400, window), ANSWER]
    crew = team(lambda turn: [post(served, prompt=PROMPT * n) for n in (9, 1)], max_tokens=128_000)
    assert crew.run(goal()).status == "done"
    assert ["max_completion_tokens" in each for each in served.requests] == [True, False, True]


def test_a_deployment_that_wants_the_newer_field_gets_our_limit_there(served):
    refusal = Error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    served.script = lambda asked: refusal if "max_tokens" in asked else ANSWER
    result = team(lambda turn: post(served, model="ours"), max_tokens=5000).run(goal())
    assert (result.spend.steps, served.requests[-1]["max_completion_tokens"] < 5000) == (1, True)


def test_a_reply_at_a_limit_of_the_models_own_is_not_asked_for_again(served):
    served.script = [Reply("Owls", read=200, written=2048, stop="length")]
    crew = team(lambda turn: post(served)["choices"][0]["finish_reason"], max_tokens=50_000)
    assert (crew.run(goal()).tasks["t"].output, len(served.requests)) == ("length", 1)


def test_a_limit_of_ours_above_the_rate_limit_is_lowered(served):
    too_large = Error(429, "Request too large for gpt-4o on tokens per min")
    served.script = lambda asked: too_large if asked["max_completion_tokens"] > 30_000 else ANSWER
    result = team(lambda turn: post(served), max_tokens=200_000, max_attempts=1).run(goal())
    assert (result.status, len(served.requests), result.spend.tokens) == ("done", 2, served.billed)


def test_the_users_own_limit_above_the_models_maximum_is_their_error(served):
    served.max_output = 8192
    crew = team(lambda turn: post(served, MESSAGES), max_tokens=50_000, max_attempts=1)
    result = crew.run(goal())
    assert (result.tasks["t"].reason, result.spend.tokens) == ("max_attempts", 0)


def test_a_server_that_refuses_our_request_for_usage_is_asked_without_it(served):
    served.script, seen = [Error(400, "Unknown field: stream_options"), ANSWER], []
    result = team(lambda turn: streamed(served, seen), max_attempts=1).run(goal())
    assert (seen, served.requests[1]) == ([ANSWER.content], request_for(CHAT, stream=True))
    assert result.spend.tokens >= served.billed


def test_eight_lanes_run_at_once_though_each_may_write_more_than_the_cap(served):
    together = threading.Barrier(8)
    served.script = lambda request: (together.wait(PATIENCE), ANSWER)[1]
    model = ChatAnthropic(model="claude-opus-4-6", base_url=served.url, api_key="dummy-key")
    assert model.max_tokens == 128_000
    result = team(model, max_children=8, max_tokens=100_000).run(numbered(8))
    assert (result.status, len(served.requests)) == ("done", 8)
    assert sum(request["max_tokens"] for request in served.requests) < 100_000


@pytest.mark.parametrize("lanes", [1, 4])
def test_calls_with_no_limit_hold_a_small_part_of_the_cap_together(lanes, served, tmp_path):
    db, held = tmp_path / "runs.db", []

    def note_what_a_kill_would_cost():
        with StoreRef(address_of(db)).open(read_only=True) as store:
            held.append(sum(each.usage.usd for each in store.journal("run").reserved()))

    together = threading.Barrier(lanes, note_what_a_kill_would_cost, PATIENCE)
    served.script = lambda request: (together.wait(), ANSWER)[1]
    team(lambda turn: post(served), max_children=lanes, max_usd=1).run(numbered(lanes), db, "run")
    assert 0.2 < held[0] < 0.35


@pytest.mark.parametrize(("path", "lanes"), [(CHAT, 1), (CHAT, 8), (MESSAGES, 8)])
def test_most_of_a_tight_cap_is_used(path, lanes, served):
    served.script = [Reply("Hi", read=900, written=100)]

    def work(turn):
        return post(served, path, f"Task {turn.handoff.task_id}: " + "word " * 890)

    result = team(work, max_children=lanes, max_tokens=5000).run(numbered(8))
    assert 4000 <= served.billed == result.spend.tokens <= 5000


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, gemini()])
def test_a_prompt_with_more_bytes_than_the_cap_has_tokens_is_counted_first(path, served):
    served.script, served.count = [Reply("Hi", read=2000)], lambda request: 2000
    result = team(lambda turn: post(served, path, PROMPT * 10), max_tokens=5000).run(goal())
    assert (result.status, result.spend.tokens, result.spend.unmeasured) == ("done", 2100, [])


@pytest.mark.conformance
def test_a_resume_does_not_pay_for_less_room_than_a_cut_reply_had(served, db):
    served.script = [Reply("Long.", read=10, written=3_000)]
    graph = chain(a=lambda state: {"log": [text_in(post(served, prompt="Hi"))]})
    flow = Workflow(graph, Limits(max_tokens=2_000))
    assert flow.run({}, db, "r").reason == "max_tokens"
    assert flow.resume("r", db, limits=Limits(max_tokens=3_500)).reason == "max_tokens"
    assert len(served.requests) == 1
    assert flow.resume("r", db, limits=Limits(max_tokens=6_000)).status == "done"
    assert len(served.requests) == 2


def test_a_long_prompt_is_not_paid_for_again_with_little_more_room(served, db):
    served.script = [Reply("Long.", read=16_000, written=3_000)]
    graph = chain(a=lambda state: {"log": [text_in(post(served, prompt="x" * 16_000))]})
    flow = Workflow(graph, Limits(max_tokens=17_000))
    spent = flow.run({}, db, "r").spend.tokens
    [cut_at] = (request["max_completion_tokens"] for request in served.requests)
    with_twice_the_room = Limits(max_tokens=spent + 17_000 + cut_at)
    assert flow.resume("r", db, limits=with_twice_the_room).reason == "max_tokens"
    assert len(served.requests) == 1
    assert flow.resume("r", db, limits=Limits(max_tokens=spent + 20_000)).status == "done"
