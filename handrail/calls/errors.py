"""Classify a failed model call: whether to try it again, and whether it may be billed."""

import math
import random
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Literal

from handrail.calls.protocols.values import as_count, as_dict, as_dicts, as_text
from handrail.models import Json

Remedy = Literal["retry", "reconnect", "stop", "none"]

_LONGEST_PAUSE = 60
_LONGEST_PAUSE_IF_BILLED = 600  # or the tries alone would soon use up a budget


@dataclass(frozen=True)
class ProviderError:
    """Describes a failed request and what to do about it. It is not an exception."""

    remedy: Remedy
    """`reconnect` means a few retries and then a stop, since the address may simply be wrong."""
    cause: str
    """The cause in handrail's own words, because a provider's message can quote the API key."""
    may_be_billed: bool
    retry_after: float = 0
    """The seconds that the provider asked us to wait."""
    source: str = ""
    """The model that failed, with its address."""

    def __str__(self) -> str:
        return f"{self.cause} for {self.source}" if self.source else self.cause

    @property
    def is_timeout(self) -> bool:
        return self.cause == _TIMED_OUT.cause

    def pause(self, failures: int) -> float:
        """Return the seconds to wait: doubling, with jitter so that turns do not retry together."""
        longest = _LONGEST_PAUSE_IF_BILLED if self.may_be_billed else _LONGEST_PAUSE
        backoff: float = min(2 ** min(failures - 1, 10), longest) * random.uniform(0.5, 1)
        return max(backoff, self.retry_after + random.random() if self.retry_after else 0)


_BAD_KEY, _NO_CREDIT = "the provider refused the key", "the credit is gone"
_NO_MODEL = "the provider has no such model or address"
_ANSWERED = "the provider answered"

# What the text of a 4xx reply means, whatever its status. The first match decides.
_BY_TEXT: tuple[tuple[str, Remedy, str], ...] = (
    (r"in_flight_budget_exhausted|openrouter_in_flight_budget", "retry", _ANSWERED),
    (r"api_key_invalid|api key (not valid|expired)|incorrect api key", "stop", _BAD_KEY),
    (r"budget.{0,12}exceeded|exceeded.?budget", "stop", "the proxy's budget is used up"),
    (
        r"spend(ing)?[ _](limit|cap)|specified.{0,12} api usage limits|key limit exceeded"
        r"|organization_usage_limit",
        "stop",
        "the account's spending limit is reached",
    ),
    (
        r"insufficient[_ ](quota|credits|balance)|credit.balance|billing_|credits are depleted",
        "stop",
        _NO_CREDIT,
    ),
    (r"organization has been disabled", "stop", "the account is disabled"),
    (
        r"location is not supported|not available in your country",
        "stop",
        "the region is not served",
    ),
    (r"model identifier is invalid|not a valid model id\b|invalid model name", "stop", _NO_MODEL),
    (r"usage_not_included", "stop", "the subscription does not include this use"),
    (
        r"quota(id|_limit)\W+[\w-]*perday|quota exceeded.*limit: 0\b",
        "stop",
        "the key's quota is used up",
    ),
    # Gemini words its limit for one minute as OpenAI words a lack of credit.
    (
        r"(?s)^(?!.*(resource_exhausted|ai\.google\.dev)).*exceeded your current quota",
        "stop",
        _NO_CREDIT,
    ),
    (
        r"content[_ ](management )?(policy|filter)|policy_violation|requires moderation|flagged",
        "none",
        "the provider's content policy refused the request",
    ),
    # A request that is larger than the rate limit for a whole minute can never succeed.
    (r"request too large", "none", _ANSWERED),
)
_FATAL = {
    401: _BAD_KEY,
    402: _NO_CREDIT,
    403: "the key may not use this model",
    404: _NO_MODEL,
}
_PASSING = (408, 429, 498)  # with 498, Groq's flex tier is full
_MAYBE_PASSING = (409, 499)  # a conflict, and a request that the server cancelled

# The status that an error's code or type stands for, where there is no status or a misleading one.
_STATUS_BY_CODE = {
    r"rate.?limit|throttl|too.?many.?requests|quota|resource_exhausted|usage_|slow_down": 429,
    r"authenticat|invalid_api_key|expiredtoken|unrecognizedclient|invalidsignature": 401,
    r"billing|budget|credit|spend_limit": 402,
    r"permission|accessdenied": 403,
    r"^(model_|resource)?not_?found": 404,
    r"overloaded|unavailable|modelnotready|capacity": 503,
    r"server|internal|api_error|timeout|deadline|modelstreamerror": 500,
    r"invalid|validation|policy|filter|image|context_length|too_large|mismatch": 400,
}

_UNSENT = ProviderError("reconnect", "the provider cannot be reached", may_be_billed=False)
_LOST = replace(_UNSENT, may_be_billed=True)
_TIMED_OUT = ProviderError("retry", "the call timed out", may_be_billed=True)
_BROKEN = ProviderError("retry", "the provider failed in mid-reply", may_be_billed=True)
_UNKNOWN = replace(_BROKEN, remedy="reconnect")

# Exceptions are known by name, so that none of their libraries is imported.
_NEVER_SENT = {
    *("ConnectError", "ConnectTimeout", "ProxyError", "UnsupportedProtocol", "LocalProtocolError"),
    *("NewConnectionError", "ConnectTimeoutError", "EndpointConnectionError"),
    *("ClientConnectorError", "ConnectionTimeoutError", "ConnectionRefusedError", "gaierror"),
}
_STATUS_BY_CLASS = {
    "ModelAuthenticationError": 401,
    # From botocore and google-auth, which get a token before they send a request.
    **dict.fromkeys(("NoCredentialsError", "PartialCredentialsError", "NoAuthTokenError"), 401),
    **dict.fromkeys(("CredentialRetrievalError", "TokenRetrievalError", "SSOError"), 401),
    **dict.fromkeys(("DefaultCredentialsError", "RefreshError"), 401),
    "ModelPermissionDeniedError": 403,
    "ModelNotFoundError": 404,
    "ModelRateLimitError": 429,
    "ModelInvalidRequestError": 400,
    "ContextOverflowError": 400,
}
_BY_CLASS = (
    ({"PoolTimeout"}, replace(_TIMED_OUT, may_be_billed=False)),
    ({"TimeoutError", "TimeoutException", "Timeout", "ReadTimeoutError"}, _TIMED_OUT),
    ({"ModelTimeoutError", "APITimeoutError"}, _TIMED_OUT),
    ({"ConnectionError", "ModelConnectionError", "APIConnectionError"}, _LOST),
    ({"TransportError", "ClientConnectionError", "HTTPClientError"}, _LOST),
    ({"ChunkedEncodingError", "ClientPayloadError", "DecodingError", "ProtocolError"}, _LOST),
    ({"IncompleteRead"}, _LOST),
    ({"ResponseError"}, _UNKNOWN),  # Ollama's, in mid-stream
)

# The finish reasons with which OpenRouter, Mistral, DeepSeek and Z.ai report their own failure.
_FAILURES = ("failed", "error", "insufficient_system_resource", "aborted", "network_error")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}

_LIMIT = r"(max_?(completion_|output_?|new_)?tokens|maximum tokens you requested)"
_LIMIT_TOO_HIGH = re.compile(
    rf"{_LIMIT}.{{0,80}}(too large|above maximum|exceed|less than or equal|at most|must be <="
    r"|cannot be greater|valid range|supported range|maximum allowed|> \d|should be \[1,"
    r"|is limited to)",
    re.IGNORECASE | re.DOTALL,
)
_HIGHEST_LIMIT = re.compile(
    r"(?:at most|less than or equal to|<=|\d >|\(inclusive\) to|\[1,|model limit of|limited to)"
    r" `?(\d+)\b(?![,.]\d)"
)
_WINDOW = re.compile(r"(?:context length (?:is|of)(?: only)?|context limit: \d+ \+ \d+ >) (\d+)")
_INPUT_SHARE = re.compile(
    r"(\d+) (?:input tokens|in (?:the|your) (?:messages|prompt|functions)|tokens from the input"
    r"|of \w+ input|\+ \d+ >)"
)
_OUTPUT_SHARE = re.compile(r"completion|output|max_tokens")


def from_reply(status: int, headers: Mapping[str, str], body: object) -> ProviderError:
    """Classify a reply with an HTTP error status. Providers do not bill such a request.

    `body` is parsed JSON or text, and the names in `headers` are in lower case.
    """
    text = str(body).lower()
    if status == 429 and (reset := _seconds_to_reset(headers, text)) is not None:
        return ProviderError("retry", "the subscription's limit is reached", False, reset)
    remedy: Remedy = "reconnect" if status in _MAYBE_PASSING else "none"
    if status in _PASSING or status >= 500:
        remedy = "reconnect" if headers.get("x-should-retry") == "false" else "retry"
    remedy, cause = ("stop", _FATAL[status]) if status in _FATAL else (remedy, _ANSWERED)
    for pattern, meaning, words in _BY_TEXT if status < 500 else ():
        if re.search(pattern, text):
            remedy, cause = meaning, words
            break
    cause = f"{cause} {status}" if cause == _ANSWERED else f"{cause} ({status})"
    return ProviderError(remedy, cause, False, _retry_after(headers, text))


def error_in(response: Json) -> ProviderError | None:
    """Classify the error inside a reply whose status is 200. Return None if it has none."""
    choices = as_dicts(response.get("choices"))
    error = next((each["error"] for each in (response, *choices) if each.get("error")), None)
    reasons = [response.get("status"), *(choice.get("finish_reason") for choice in choices)]
    if not error and not any(reason in _FAILURES for reason in reasons):
        return None
    messages = [as_dict(choice.get("message")) for choice in choices]
    has_output = any(response.get(key) for key in ("content", "output", "candidates")) or any(
        value for message in messages for key, value in message.items() if key != "role"
    )
    fields = as_dict(error)
    codes = [fields.get(key) for key in ("code", "status", "type")]
    status = next(filter(None, map(_status_of, codes)), None)
    found = from_reply(status, {}, error) if status else _UNKNOWN
    return replace(found, may_be_billed=has_output)


def from_exception(error: BaseException) -> ProviderError:
    """Classify an exception that an HTTP client, a provider's SDK or a LangChain model raised."""
    causes = list(causes_of(error))
    if found := next(filter(None, map(_from_reply_in, causes)), None):
        return found
    names = _class_names(causes)
    for name, status in _STATUS_BY_CLASS.items():
        if name in names:
            return from_reply(status, {}, str(error))
    found = next((found for classes, found in _BY_CLASS if classes & names), None)
    # requests and Ollama keep the first error only as the context of their own.
    if _NEVER_SENT & (_class_names(list(causes_of(error, with_context=True))) if found else names):
        return _UNSENT
    if not found and "ModelError" in names and getattr(error, "is_retryable", False):
        return _BROKEN
    return found or ProviderError("none", type(error).__name__, may_be_billed=True)


def is_limit_too_high(message: str) -> bool:
    """Return whether the text of a 400 says that the request would pass with less output."""
    window, inputs = _WINDOW.search(message), _INPUT_SHARE.findall(message)
    if window and inputs and _OUTPUT_SHARE.search(message):
        return sum(map(int, inputs)) < int(window[1])
    return bool(_LIMIT_TOO_HIGH.search(message))


def highest_limit_in(message: str) -> int | None:
    """Return the most output that the model can write, if a refusal of a limit says so."""
    return max(map(int, _HIGHEST_LIMIT.findall(message)), default=None)


def _status_of(code: object) -> int | None:
    if 400 <= as_count(code) < 600:
        return as_count(code)
    name = as_text(code).lower()
    return next(
        (status for codes, status in _STATUS_BY_CODE.items() if re.search(codes, name)), None
    )


def _from_reply_in(error: BaseException) -> ProviderError | None:
    """Classify the provider's reply that an exception carries, if it carries one."""
    response, body = getattr(error, "response", None), getattr(error, "body", None)
    if isinstance(response, dict):  # botocore, for which a stream's error has no status
        metadata = as_dict(response.get("ResponseMetadata"))
        code = as_dict(response.get("Error")).get("Code")
        status = _status_of(code) or _status_of(metadata.get("HTTPStatusCode"))
        headers = as_dict(metadata.get("HTTPHeaders"))
        found = from_reply(status, headers, str(error)) if status else _UNKNOWN
        is_in_a_stream = type(error).__name__ == "EventStreamError"
        return replace(found, may_be_billed=is_in_a_stream and status not in (400, 429))
    statuses = [getattr(error, name, None) for name in ("status_code", "code", "status")]
    for status in (*statuses, getattr(response, "status_code", None)):
        if isinstance(status, int) and 400 <= status < 600:
            given = getattr(response, "headers", None) or getattr(error, "headers", None) or {}
            headers = {name.lower(): value for name, value in given.items()}
            return from_reply(int(status), headers, f"{error} {body or ''}")
    if isinstance(body, dict) and (found_in := error_in({"error": body.get("error", body)})):
        return replace(found_in, may_be_billed=True)  # an SDK met it in mid-stream
    return None


def causes_of(
    error: BaseException | None, *, with_context: bool = False
) -> Iterator[BaseException]:
    """Yield the exception, and then each that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        reason = getattr(error, "reason", None)  # where urllib keeps the cause
        cause = error.__cause__ or (reason if isinstance(reason, BaseException) else None)
        error = cause or (error.__context__ if with_context else None)


def _class_names(errors: list[BaseException]) -> set[str]:
    return {each.__name__ for error in errors for each in type(error).__mro__}


def _seconds_to_reset(headers: Mapping[str, str], text: str) -> float | None:
    """Return the seconds until a subscription's limit is lifted, or None for another error."""
    if headers.get("anthropic-ratelimit-unified-status") == "rejected":
        reset = _number(headers.get("anthropic-ratelimit-unified-reset"))
    elif "usage_limit_reached" in text:
        if seconds := _field("resets_in_seconds", text):
            return seconds
        reset = _field("resets_at", text)
    else:
        return None
    return max(reset - time.time(), 0) if reset else _retry_after(headers, text)


def _retry_after(headers: Mapping[str, str], text: str) -> float:
    given = headers.get("retry-after", "")
    if seconds := _number(headers.get("retry-after-ms")) / 1000 or _number(given):
        return seconds
    with suppress(ValueError, TypeError, OverflowError):
        return max(parsedate_to_datetime(given).timestamp() - time.time(), 0)
    if advice := re.search(r"try again in ((?:[\d.]+ ?(?:ms|[hms]) ?)+)", text):
        parts = re.findall(r"([\d.]+) ?(ms|[hms])", advice[1])
        return sum(_number(number) * _SECONDS_IN[unit] for number, unit in parts)
    return _field("retry_?delay", text)


def _field(name: str, text: str) -> float:
    """Find a number by its field's name. A proxy may quote the provider's JSON as text."""
    found = re.search(rf"{name}\W+?([\d.]+)", text)
    return _number(found[1]) if found else 0


def _number(text: str | None) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text or 0)):
            return max(number, 0)
    return 0
