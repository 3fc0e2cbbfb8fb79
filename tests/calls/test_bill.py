"""What a call costs: its list price, and all that the provider adds to it."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from handrail import Limits, Price, Role, Task, Team, Workflow
from handrail.calls import prices
from tests.calls.kit import A_CALL, CHAT, MESSAGES, RESPONSES, gemini, post, priced
from tests.kit import goal, numbered, team
from tests.provider import Reply
from tests.workflow.kit import chain

LONG = "word " * 20_000


@pytest.fixture(autouse=True)
def on_a_fixed_day(monkeypatch):
    """The list has prices by date."""
    day = datetime(2026, 11, 2, tzinfo=UTC)
    monkeypatch.setattr(prices, "datetime", SimpleNamespace(now=lambda zone: day))


def cached(five_minutes=0, an_hour=0, read=0):
    writes = {"ephemeral_5m_input_tokens": five_minutes, "ephemeral_1h_input_tokens": an_hour}
    usage = {"cache_creation_input_tokens": five_minutes + an_hour, "cache_read_input_tokens": read}
    return Reply("Hi", 1000, 1000, usage=usage | {"cache_creation": writes})


def in_tier(tier):
    return Reply("Hi", 10_000, 1000, extra={"service_tier": tier})


THINKING = {"candidatesTokenCount": 1000, "thoughtsTokenCount": 8000}
SEARCHES = {"server_tool_use": {"web_search_requests": 3}}


# A rate is in dollars for a million tokens, and so in thousandths of a dollar for a thousand.
@pytest.mark.parametrize(
    ("path", "reply", "tokens", "thousandths"),
    [
        (MESSAGES, cached(five_minutes=20_000), 22_000, 3 + 15 + 20 * 3.75),
        (MESSAGES, cached(an_hour=20_000), 22_000, 3 + 15 + 20 * 6),
        (MESSAGES, cached(read=20_000), 22_000, 3 + 15 + 20 * 0.3),
        (MESSAGES, Reply("Hi", 1000, 1000, usage=SEARCHES), 2000, 3 + 15 + 3 * 10),
        (gemini(), Reply("Hi", 1000, 9000, usage=THINKING), 10_000, 1.25 + 9 * 10),
        (RESPONSES, in_tier("default"), 11_000, 10 * 1.25 + 10),
        (RESPONSES, in_tier("priority"), 11_000, 10 * 2.5 + 20),
        (RESPONSES, in_tier("flex"), 11_000, 10 * 0.625 + 5),
    ],
)
def test_a_call_costs_its_list_price(path, reply, tokens, thousandths, served):
    served.script = [reply]
    spend = team(lambda turn: post(served, path, LONG), max_usd=100).run(goal()).spend
    assert (spend.tokens, spend.usd) == (tokens, pytest.approx(thousandths / 1000, rel=0.01))


def test_the_rate_for_a_long_context_goes_by_each_call_and_not_by_their_sum(served):
    served.script = [*[Reply("Hi", 100_000, 1000)] * 3, Reply("Hi", 300_000, 1000)]
    result = team(lambda turn: [post(served, gemini()) for _ in range(4)]).run(goal())
    assert result.spend.usd == pytest.approx(3 * (0.125 + 0.01) + 0.75 + 0.015, rel=0.01)


def test_thinking_stays_inside_a_dollar_cap(served):
    served.script = [Reply("Hi", 200, 60_000)]
    result = team(lambda turn: post(served, gemini()), max_usd=0.1).run(goal())
    assert (result.reason, served.billed) == ("max_usd", result.spend.tokens)
    assert result.spend.usd <= 0.1


def test_writes_to_the_cache_for_an_hour_stay_inside_a_dollar_cap(served):
    served.script = [cached(an_hour=90_000)]
    mark = {"type": "ephemeral", "ttl": "1h"}
    crew = team(lambda turn: post(served, MESSAGES, LONG, cache_control=mark), max_usd=0.5)
    assert (crew.run(goal()).reason, served.requests) == ("max_usd", [])


@pytest.mark.parametrize(
    ("path", "fields"), [(gemini(), {"generationConfig": {"candidateCount": 8}}), (CHAT, {"n": 8})]
)
def test_every_candidate_is_inside_the_cap(path, fields, served):
    served.script = [Reply("Hi", 200, 5000)]
    result = team(lambda turn: post(served, path, **fields), max_tokens=10_000).run(goal())
    assert 0 < served.billed == result.spend.tokens <= 10_000


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}]}),
        (RESPONSES, {"previous_response_id": "resp_of_another_program"}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        (gemini(), {"tools": [{"urlContext": {}}]}),
    ],
)
def test_input_that_the_provider_adds_is_bounded_by_the_models_window(path, fields, served):
    served.script = [Reply("Hi", read=150_000)]
    crew = team(lambda turn: post(served, path, **fields), max_tokens=10_000)
    stopped = crew.run(goal())
    assert (stopped.reason, served.billed) == ("max_tokens", 0)
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=2_000_000))
    assert (result.status, result.spend.tokens) == ("done", 150_100)


def test_a_continued_response_is_bounded_by_its_conversation(served):
    served.script = [Reply("Hi", read=1000 * n, written=500) for n in range(1, 11)]

    def work(turn):
        reply = post(served, RESPONSES)
        while True:
            reply = post(served, RESPONSES, previous_response_id=reply["id"])

    result = team(work, max_tokens=10_000).run(goal())
    assert (result.reason, len(served.requests)) == ("max_tokens", 3)
    assert served.billed == result.spend.tokens <= 10_000


def test_a_reply_with_no_usage_is_charged_no_less_than_it_cost(served):
    served.script = [Reply("Hi", 200, 100, reports_usage=False)]
    result = team(lambda turn: post(served), max_tokens=100_000).run(goal())
    assert served.billed <= result.spend.tokens < 10_000


@pytest.mark.conformance
def test_the_spend_is_given_by_model(served):
    def work(turn):
        with turn.reserve(tokens=7):
            pass
        return [post(served, path) for path in (CHAT, MESSAGES, gemini(), CHAT)]

    spend = team(work, max_children=2).run(numbered(2)).spend
    assert {model: usage.tokens for model, usage in spend.by_model.items()} == {
        "gpt-4o": 4 * A_CALL,
        "claude-sonnet-4-5": 2 * A_CALL,
        "gemini-2.5-pro": 2 * A_CALL,
    }
    assert sum(usage.usd for usage in spend.by_model.values()) == pytest.approx(spend.usd)


def test_a_model_with_no_price_stops_a_run_with_a_dollar_cap_unless_its_role_has_one(served):
    def work(turn):
        return post(served, model="home-made")

    stopped = team(work, max_usd=1).run(goal())
    assert (stopped.reason, served.requests) == ("provider", [])
    result = priced(work, Price(input=10, output=20), max_usd=1).run(goal())
    assert result.spend.usd == pytest.approx(0.004)


def test_a_workflow_takes_prices_by_model_and_an_output_limit(served):
    def ask(state):
        post(served, model="home-made"), post(served)

    graph, limits = chain(ask=ask), Limits(max_usd=1)
    stopped = Workflow(graph, limits).run({})
    assert (stopped.reason, served.requests) == ("provider", [])
    assert "Give the Workflow `prices={'home-made': Price(" in stopped.ledger[-1].reason
    prices = {"home-made": Price(input=10, output=20)}
    run = Workflow(graph, limits, prices=prices, max_output_tokens=300).start({}, context=1)
    for result in (run.finish(), run.fork(0).finish()):
        costs = {model: usage.usd for model, usage in result.spend.by_model.items()}
        assert costs == pytest.approx({"home-made": 0.004, "gpt-4o": 0.0015})
    assert served.requests[0]["max_tokens"] == 300


def reserving(turn):
    with turn.reserve(tokens=1_000_000) as charge:
        charge.settle(tokens=400_000)


def test_tokens_that_are_reserved_under_a_dollar_cap_are_priced():
    result = priced(reserving, Price(input=1, output=2), max_usd=3).run(numbered(4))
    assert (result.reason, result.spend.usd) == ("max_usd", pytest.approx(1.6))


def test_tokens_with_no_price_are_refused_under_a_dollar_cap_and_cost_no_attempt():
    crew = Team([Role(id="worker", agent=reserving)], Limits(max_usd=3, max_attempts=1))
    result = crew.run(goal(Task(id="t")))
    assert (result.reason, result.spend.tokens, result.tasks["t"].status) == ("provider", 0, "open")
    assert "give the role a `price`" in result.ledger[-1].reason
