"""Provider errors, through the real OpenAI and Anthropic clients and a server on loopback."""

import socket
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from handrail import Limits, Role, Team
from handrail.runtime import session
from tests.kit import entries, goal, said, team
from tests.provider import READ, WRITTEN, Error, Silence

A_CALL = READ + WRITTEN


@pytest.fixture(params=["openai", "anthropic"])
def client(request, provider):
    """A model as a user makes it, so with its client's own retries on."""

    def make(url=provider.url, **settings):
        if request.param == "openai":
            return ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", max_tokens=500, **settings)
        return ChatAnthropic(model="claude-haiku-4-5", base_url=url, max_tokens=500, **settings)

    return make


@pytest.mark.parametrize(
    ("name", "path", "limit"),
    [
        ("openai:gpt-4o", "/v1", "max_completion_tokens"),
        ("anthropic:claude-haiku-4-5", "", "max_tokens"),
    ],
)
def test_a_model_by_name(name, path, limit, provider):
    role = Role(id="model", agent=name, base_url=provider.url + path, max_output_tokens=177)
    result = Team([role], Limits(max_usd=1)).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == ("Hi", A_CALL)
    assert (provider.requests[0][limit], result.spend.usd > 0) == (177, True)


def streaming(model):
    return lambda turn: "".join(chunk.text for chunk in model.stream("Hello"))


def awaiting(model):
    async def work(turn):
        return (await model.ainvoke("Hello")).text

    return work


@pytest.mark.parametrize("agent", [lambda model: model, create_agent, streaming, awaiting])
def test_a_temporary_error_backs_off_and_costs_no_attempt_and_no_money(
    agent, client, provider, pauses
):
    provider.script = [Error(429), Error(500), Error(529), "Hi"]
    result = team(agent(client()), max_attempts=1).run(goal())
    assert (result.tasks["t"].output, result.spend.steps, result.spend.tokens) == ("Hi", 1, A_CALL)
    assert len(provider.requests) == len(entries(result, "charged")) == 4
    assert "the provider answered 429" in entries(result, "charged")[0].reason
    assert all(top / 2 <= pause < top for pause, top in zip(pauses, [1, 2, 4], strict=True))


def test_retry_after_is_honoured_in_seconds_and_as_a_date(client, provider, pauses):
    later = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    provider.script = [*(Error(429, headers={"Retry-After": when}) for when in ("90", later)), "Hi"]
    assert team(client()).run(goal()).status == "done"
    assert (90 <= pauses[0] < 91, 3000 < pauses[1] < 3601) == (True, True)


def test_half_an_hour_of_429_is_sat_out_with_one_warning(client, provider, pauses, caplog):
    provider.script = lambda request: Error(429) if sum(pauses) < 1800 else "Hi"
    result = team(client(), max_attempts=1, turn_seconds=300).run(goal())
    assert (result.status, result.spend.steps, max(pauses) <= 60) == ("done", 1, True)
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert "the provider answered 429 for " in warning and said(result, "notice") == [warning]


def test_max_seconds_bounds_the_wait(client, provider, pauses, monkeypatch):
    monkeypatch.setattr(session, "_HEARTBEAT_SECONDS", 0.01)
    provider.script = [Error(429)]
    result = team(client(), max_seconds=600).run(goal())
    assert (result.reason, result.tasks["t"].status) == ("max_seconds", "open")
    assert "was waiting because the provider answered 429 for" in result.ledger[-1].reason
    assert provider.url.removeprefix("http://") in result.ledger[-1].reason


def test_each_try_that_timed_out_was_reserved_and_is_charged(client, provider, pauses):
    provider.script = [Silence]
    result = team(client(timeout=0.2), max_tokens=2000, max_attempts=1).run(goal())
    assert (result.reason, result.tasks["t"].status) == ("max_tokens", "open")
    assert 2 <= len(provider.requests) <= len(entries(result, "charged"))
    assert 1000 < result.spend.tokens <= 2000


@pytest.mark.parametrize(
    "error",
    [
        Error(401, "Incorrect API key provided: dummy-key"),
        Error(429, "You exceeded your current quota", "insufficient_quota"),
        Error(400, "Your credit balance is too low"),
        Error(404, "No such model"),
    ],
)
def test_a_bad_key_or_no_credit_stops_the_run_at_once_and_it_resumes(error, client, provider, db):
    provider.script = [error, "Hi"]
    crew = team(client(), max_attempts=1)
    stopped = crew.run(goal("a", "b"), db, "run")
    assert (stopped.reason, len(provider.requests), stopped.spend.tokens) == ("provider", 1, 0)
    assert "dummy-key" not in stopped.model_dump_json()
    assert crew.resume("run", db).status == "done"


def test_an_address_that_nothing_answers_stops_the_run_after_a_few_tries(client, pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = team(client(f"http://127.0.0.1:{unheard.getsockname()[1]}")).run(goal())
    assert (result.reason, len(pauses), result.spend.tokens) == ("provider", 4, 0)


@pytest.mark.parametrize("error", [Error(400, "Malformed"), Error(429, "Request too large for m")])
def test_a_request_that_is_wrong_fails_its_attempt(error, client, provider):
    provider.script = [error]
    result = team(client()).run(goal())
    assert (result.tasks["t"].reason, result.spend.tokens) == ("max_attempts", 0)


def test_the_users_model_keeps_its_own_retries(client, provider):
    team(model := client(), max_tokens=5000).run(goal())
    provider.requests.clear()
    provider.script = [Error(500, headers={"retry-after-ms": "1"}), "Hi"]
    assert model.invoke("Hello").text == "Hi"
