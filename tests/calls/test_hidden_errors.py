"""Errors that have no status to go by, and those of clients other than OpenAI's and Anthropic's."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from botocore.exceptions import ClientError

from handrail.testing import ScriptedModel
from tests.calls.kit import A_CALL, ANSWER, PROMPT, RESPONSES, post
from tests.calls.libraries import (
    anthropic_messages,
    asking,
    google_genai,
    openai_chat,
    openai_responses,
    plain_requests,
    plain_urllib,
)
from tests.kit import goal, said, team, until
from tests.provider import Error

BUSY = {
    openai_chat: Error(200, code="rate_limit_exceeded"),
    openai_responses: Error(200, code="rate_limit_exceeded"),
    anthropic_messages: Error(200, code="overloaded_error"),
    google_genai: Error(200, code="RESOURCE_EXHAUSTED"),
}


def run(library, how, url):
    return team(asking(library(how, url), [PROMPT]), max_attempts=1).run(goal())


@pytest.mark.parametrize("how", ["sync", "async stream"])
@pytest.mark.parametrize("library", BUSY)
def test_an_error_inside_a_200_is_a_pause_and_costs_nothing(library, how, served, pauses):
    served.script = [BUSY[library], ANSWER]
    result = run(library, how, served.url)
    assert (result.tasks["t"].output, result.spend.tokens) == ([ANSWER.content], A_CALL)
    assert len(pauses) == 1


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("library", [*BUSY, plain_requests, plain_urllib])
def test_a_stream_that_fails_after_its_first_piece_is_charged_and_costs_no_attempt(
    library, is_dropped, served, pauses
):
    trouble = "drop" if is_dropped else BUSY.get(library, BUSY[openai_chat])
    served.script = [replace(ANSWER, breaks=trouble), ANSWER]
    result = run(library, "stream", served.url)
    assert (result.tasks["t"].output, result.spend.steps) == ([ANSWER.content], 1)
    assert result.spend.tokens >= served.billed == 2 * A_CALL


@pytest.mark.parametrize("library", [google_genai, plain_requests, plain_urllib])
def test_an_address_that_nothing_answers_stops_the_run_and_costs_nothing(library, served, pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run(library, "sync", f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert (result.reason, result.spend.tokens) == ("provider", 0)


def test_a_broken_stream_costs_no_attempt_though_a_call_beside_it_succeeds(served, pauses):
    gate = threading.Event()
    served.script = [replace(ANSWER, gate=gate), replace(ANSWER, breaks="drop"), ANSWER]

    def work(turn):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(post, served)
            until(lambda: served.requests)
            try:
                return "".join(filter(None, plain_urllib("stream", served.url)("Go")))
            finally:
                gate.set()

    assert team(work, max_attempts=1).run(goal()).tasks["t"].output == ANSWER.content


def gemini_quota(period):
    details = [{"violations": [{"quotaId": f"RequestsPer{period}"}]}, {"retryDelay": "40s"}]
    error = {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": details}
    return Error(429, body={"error": error | {"message": "You exceeded your current quota"}})


def test_geminis_limit_for_a_minute_is_sat_out(served, pauses):
    served.script = [gemini_quota("Minute"), Error(503, code="UNAVAILABLE"), ANSWER]
    result = run(google_genai, "async", served.url)
    assert (result.status, result.spend.tokens, 40 <= pauses[0] < 41) == ("done", A_CALL, True)


@pytest.mark.parametrize(
    ("library", "error"),
    [
        (google_genai, gemini_quota("Day")),
        (google_genai, Error(400, "API key not valid.", "INVALID_ARGUMENT")),
        (openai_chat, Error(400, "Budget has been exceeded! Max budget: 5", "budget_exceeded")),
        (openai_responses, Error(200, "You exceeded your current quota", "insufficient_quota")),
    ],
)
def test_an_error_that_waiting_cannot_mend_stops_the_run_and_it_resumes(library, error, served):
    served.script = [error, ANSWER]
    crew = team(asking(library("stream", served.url), [PROMPT]), max_attempts=1)
    stopped = crew.run(goal())
    assert (stopped.reason, stopped.spend.tokens) == ("provider", 0)
    assert crew.resume(stopped.run_id).status == "done"


def bedrock(code, status):
    reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(reply, "Converse")


class ResponseError(Exception):
    """Has the name and the field of Ollama's error."""

    def __init__(self, status_code):
        self.status_code = status_code


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (bedrock("ThrottlingException", 429), None),
        (bedrock("ModelNotReadyException", 429), None),
        (bedrock("ExpiredTokenException", 400), "provider"),
        (ResponseError(503), None),
        (ResponseError(404), "provider"),
    ],
)
def test_a_langchain_models_error_costs_no_attempt_and_no_money(error, reason, pauses):
    crew = team(ScriptedModel([error, "Hi"]), max_attempts=1)
    first = crew.run(goal())
    assert (first.reason == "provider", len(pauses)) == ((True, 0) if reason else (False, 1))
    result, untroubled = crew.resume(first.run_id), team(ScriptedModel("Hi")).run(goal())
    assert (result.status, result.spend.tokens) == ("done", untroubled.spend.tokens)


def claudes_limit(reset):
    prefix = "anthropic-ratelimit-unified"
    return Error(429, headers={f"{prefix}-status": "rejected", f"{prefix}-reset": reset})


def chatgpts_limit(reset):
    return Error(429, body={"error": {"type": "usage_limit_reached", "resets_at": reset}})


@pytest.mark.parametrize("limit", [claudes_limit, chatgpts_limit])
def test_the_run_waits_until_a_subscriptions_limit_resets_and_says_so(limit, served, pauses):
    reset = (datetime.now() + timedelta(hours=3)).replace(second=30, microsecond=0)
    served.script = [limit(int(reset.timestamp())), ANSWER]
    crew = team(lambda turn: post(served, RESPONSES), max_attempts=1, turn_seconds=600)
    result = crew.run(goal())
    assert (result.status, result.spend.tokens) == ("done", A_CALL)
    assert pauses == [pytest.approx(reset.timestamp() - time.time(), abs=60)]
    assert any(f"waits until {reset:%Y-%m-%d %H:%M}" in each for each in said(result, "notice"))
