"""How the providers' errors, and the exceptions of their clients, are classified."""

import socket
import time
from email.utils import formatdate
from typing import get_args

import aiohttp
import anthropic
import httpx
import httpx2
import pytest
import requests
from botocore.exceptions import (
    ClientError,
    EndpointConnectionError,
    EventStreamError,
    UnauthorizedSSOTokenError,
)
from google.auth.exceptions import RefreshError
from google.genai.errors import APIError
from langchain_core import exceptions
from openai.types import responses

from handrail.calls.errors import (
    ProviderError,
    error_in,
    from_exception,
    from_reply,
    highest_limit_in,
    is_limit_too_high,
)

QUOTA = "You exceeded your current quota, please check your plan and billing details."
REQUEST = httpx2.Request("POST", "http://localhost")


def error(message="", **fields):
    return {"error": {"message": message} | fields}


def gemini_quota(period):
    violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}
    details = [{"violations": [violation]}, {"retryDelay": "36.5s"}]
    return error(QUOTA, code=429, status="RESOURCE_EXHAUSTED", details=details)


def bedrock(code, status, kind=ClientError):
    return kind({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "Call")


def caused(outer, cause):
    outer.__cause__ = cause
    return outer


class ResponseError(Exception):
    """Has the name and the field of Ollama's error."""

    def __init__(self, status_code):
        self.status_code = status_code


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        *((status, "", "retry") for status in (408, 429, 500, 529)),
        *((status, "", "stop") for status in (401, 402, 403, 404)),
        *((status, "", "none") for status in (400, 413, 422)),
        (429, error(QUOTA, code="insufficient_quota"), "stop"),
        (429, error("Request too large for gpt-4o on tokens per min"), "none"),
        (429, gemini_quota("Minute"), "retry"),
        (429, gemini_quota("Day"), "stop"),
        (400, [error(details=[{"reason": "API_KEY_INVALID"}])], "stop"),
        (400, error("Budget has been exceeded! Current cost: 2", type="budget_exceeded"), "stop"),
        (429, error("ExceededBudget: User=a over budget"), "stop"),
        (400, error("Your credit balance is too low to access the Anthropic API."), "stop"),
        (400, error("You have reached your specified workspace API usage limits."), "stop"),
        (429, error(details={"error_code": "enforced_spend_limit_reached"}), "stop"),
        (429, error(code="organization_usage_limit_exceeded"), "stop"),
        (
            429,
            error("You exceeded your spend-based rate limit.", status="RESOURCE_EXHAUSTED"),
            "retry",
        ),
        (402, error(metadata={"limit_source": "openrouter_in_flight_budget"}), "retry"),
        (400, error("This organization has been disabled."), "stop"),
        (400, error("User location is not supported for the API use."), "stop"),
        (400, error("The provided model identifier is invalid."), "stop"),
        (400, error("a/b is not a valid model ID"), "stop"),
        (400, error("/chat/completions: Invalid model name passed in model=a"), "stop"),
        *((status, "", "reconnect") for status in (409, 499)),
        (400, error(code="content_filter"), "none"),
        (403, error('This model requires moderation. Your input was flagged for "x"'), "none"),
        (503, "<html>The billing_service is down</html>", "retry"),
    ],
)
def test_an_error_status_has_a_remedy_and_is_not_billed(status, body, remedy):
    found = from_reply(status, {}, body)
    assert (found.remedy, found.may_be_billed) == (remedy, False)
    assert str(status) in found.cause


def test_a_request_is_not_retried_for_ever_if_the_provider_advises_against_it():
    assert from_reply(429, {"x-should-retry": "false"}, "").remedy == "reconnect"


def test_of_openais_codes_for_a_failed_response_only_its_own_trouble_is_retried():
    codes = get_args(responses.ResponseError.model_fields["code"].annotation)
    remedies = {code: error_in(error(code=code)).remedy for code in codes}
    retried = dict.fromkeys(
        ("server_error", "rate_limit_exceeded", "vector_store_timeout"), "retry"
    )
    assert {code: remedy for code, remedy in remedies.items() if remedy != "none"} == retried


def test_the_cause_never_quotes_the_provider():
    body = error("Incorrect API key provided: sk-secret", code="sk-secret")
    found = [from_reply(401, {}, body), error_in(body), from_exception(ValueError(body))]
    assert not any("sk-secret" in each.cause for each in found)


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "7"}, "", 7),
        ({"retry-after": "2", "retry-after-ms": "1500"}, "", 1.5),
        *(({"retry-after": odd}, "", 0) for odd in ("soon", "inf", "nan", "-3")),
        ({}, gemini_quota("Minute"), 36.5),
        ({}, error("Rate limit reached. Please try again in 250ms."), 0.25),
        ({}, error("Rate limit reached. Please try again in 1h39m33.5s. Need more?"), 5973.5),
        ({}, error(type="usage_limit_reached", resets_in_seconds=900), 900),
    ],
)
def test_the_providers_delay_is_read(headers, body, seconds):
    assert from_reply(429, headers, body).retry_after == seconds


def test_a_limit_that_resets_at_some_time_is_waited_for():
    reset = int(time.time()) + 7200
    claude = {"anthropic-ratelimit-unified-reset": str(reset)}
    for headers, body in (
        (claude | {"anthropic-ratelimit-unified-status": "rejected"}, ""),
        ({}, error(type="usage_limit_reached", resets_in_seconds=None, resets_at=reset)),
        ({"retry-after": formatdate(reset, usegmt=True)}, ""),
    ):
        found = from_reply(429, headers, body)
        assert (found.remedy, found.retry_after) == ("retry", pytest.approx(7200, abs=300))
    allowed = claude | {"anthropic-ratelimit-unified-status": "allowed"}
    assert from_reply(429, allowed, "").retry_after == 0


def test_pauses_double_up_to_a_minute_unless_the_provider_asks_for_more():
    found = ProviderError("retry", "", False)
    assert 0.5 <= found.pause(1) <= 1 and 4 <= found.pause(4) <= 8 and 30 <= found.pause(99) <= 60
    assert 900 <= ProviderError("retry", "", False, retry_after=900).pause(1) <= 901


@pytest.mark.parametrize(
    ("response", "remedy"),
    [
        (error(code=429), "retry"),
        (error(code=402), "stop"),
        (
            {"choices": [{"message": {"role": "assistant", "content": ""}} | error(code=502)]},
            "retry",
        ),
        (error(type="overloaded_error"), "retry"),
        (error(type="invalid_request_error"), "none"),
        (error(code="rate_limit_exceeded", type="invalid_request_error"), "retry"),
        (error(code="insufficient_quota"), "stop"),
        (error(code="credit_balance_exhausted"), "stop"),
        (error(code="project_spend_limit_exceeded"), "stop"),
        (error(code="organization_usage_limit_exceeded"), "stop"),
        ({"choices": [{"finish_reason": "insufficient_system_resource"}]}, "reconnect"),
        (error(code="context_length_exceeded"), "none"),
        (gemini_quota("Minute"), "retry"),
        ({"error": "something unheard of"}, "reconnect"),
        ({"status": "failed", "error": None}, "reconnect"),
    ],
)
def test_an_error_inside_a_200_is_read_like_its_status(response, remedy):
    found = error_in(response)
    assert (found.remedy, found.may_be_billed) == (remedy, False)


def test_a_reply_that_only_speaks_of_an_error_has_none():
    assert error_in({"error": None, "choices": [{"message": {"content": "error 429"}}]}) is None


@pytest.mark.parametrize(
    ("raised", "remedy", "may_be_billed"),
    [
        (httpx2.ConnectTimeout(""), "reconnect", False),
        (httpx2.PoolTimeout(""), "retry", False),
        (httpx.ReadTimeout(""), "retry", True),
        (httpx2.RemoteProtocolError(""), "reconnect", True),
        (requests.ReadTimeout(), "retry", True),
        (requests.ConnectionError(), "reconnect", True),
        (aiohttp.ServerDisconnectedError(), "reconnect", True),
        (aiohttp.ConnectionTimeoutError(), "reconnect", False),
        (aiohttp.SocketTimeoutError(), "retry", True),
        (exceptions.ModelAuthenticationError(), "stop", False),
        (exceptions.ModelRateLimitError(), "retry", False),
        (exceptions.ModelRateLimitError("insufficient_quota"), "stop", False),
        (exceptions.ModelTimeoutError(), "retry", True),
        (exceptions.ModelAPIError(), "retry", True),
        (exceptions.ContextOverflowError(), "none", False),
        (caused(exceptions.ModelConnectionError(), httpx2.ConnectError("")), "reconnect", False),
        (bedrock("ThrottlingException", 400), "retry", False),
        (bedrock("ModelNotReadyException", 429), "retry", False),
        (bedrock("AccessDeniedException", 403), "stop", False),
        (bedrock("ExpiredTokenException", 400), "stop", False),
        (bedrock("ValidationException", 400), "none", False),
        (bedrock("modelStreamErrorException", 200, EventStreamError), "retry", True),
        (bedrock("throttlingException", 200, EventStreamError), "retry", False),
        (UnauthorizedSSOTokenError(), "stop", False),
        (RefreshError(), "stop", False),
        (EndpointConnectionError(endpoint_url="u"), "reconnect", False),
        (ResponseError(404), "stop", False),
        (ResponseError(-1), "reconnect", True),
        (caused(RuntimeError(), APIError(429, gemini_quota("Minute"))), "retry", False),
        (APIError(400, error("API key not valid.")), "stop", False),
        (anthropic.APIError("", REQUEST, body=error(type="overloaded_error")), "retry", True),
        (ValueError("429"), "none", True),
    ],
    ids=lambda each: type(each).__name__ if isinstance(each, Exception) else None,
)
def test_an_exception_has_a_remedy(raised, remedy, may_be_billed):
    found = from_exception(raised)
    assert (found.remedy, found.may_be_billed) == (remedy, may_be_billed)


def test_an_sdks_exception_keeps_the_providers_delay():
    response = httpx2.Response(429, headers={"Retry-After": "7"}, request=REQUEST)
    raised = anthropic.RateLimitError("", response=response, body=None)
    assert from_exception(raised).retry_after == 7


@pytest.mark.parametrize("kind", [httpx2.Client, requests.Session])
def test_a_refused_connection_is_not_billed(kind):
    with socket.socket() as closed, kind() as client:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises((httpx2.TransportError, requests.ConnectionError)) as raised:
            client.post(f"http://127.0.0.1:{closed.getsockname()[1]}")
    found = from_exception(raised.value)
    assert (found.remedy, found.may_be_billed) == ("reconnect", False)


WINDOW = "This model's maximum context length is 4096 tokens. However, "


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 8192. This model supports at most 4096 completion tokens",
        "Invalid 'max_output_tokens': integer above maximum value. Expected a value <= 16384",
        "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens",
        "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000",
        "it has a maxOutputTokens value of 99999 but the supported range is from 1 (inclusive)",
        "The maximum tokens you requested exceeds the model limit of 4096",
        "`max_completion_tokens` must be less than or equal to `8192`",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens=9000 cannot be greater than max_model_len=4096",
        f"{WINDOW}you requested 4118 tokens (3118 in the messages, 1000 in the completion).",
        f"{WINDOW}you requested 1000 output tokens and your prompt contains 3500 input tokens",
    ],
)
def test_a_limit_that_is_too_high_is_recognised(message):
    assert is_limit_too_high(message)


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 9000. This model supports at most 8192 completion tokens",
        "Invalid 'max_output_tokens': integer above maximum value. Expected a value <= 8192, but",
        "The maximum tokens you requested exceeds the model limit of 8192. Try again",
        "Range of max_tokens should be [1, 8192]",
        "max_completion_tokens is limited to 8192 for this model",
    ],
)
def test_the_highest_limit_is_read_from_the_refusal(message):
    assert (is_limit_too_high(message), highest_limit_in(message)) == (True, 8192)


@pytest.mark.parametrize(
    "message",
    [
        "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead",
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16",
        "`max_tokens` must be greater than `thinking.budget_tokens`",
        "prompt is too long: 210000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 200001 + 20000 > 200000",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        f"{WINDOW}your messages resulted in 5000 tokens.",
        f"{WINDOW}you requested 6000 tokens (5000 in the messages, 1000 in the completion).",
    ],
)
def test_other_refusals_are_not_about_the_limit(message):
    assert not is_limit_too_high(message)
