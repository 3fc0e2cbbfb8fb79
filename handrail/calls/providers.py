"""Handle the differences between providers: output limits, retries, streamed usage and errors."""

import random
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel

_LIMIT_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_FORWARDED = ("model_kwargs", "extra_body")  # fields that a client copies into its request
_LIMIT_FIELDS = ("max_output_tokens", "num_predict")  # Google's and Ollama's


def user_output_limit(model: BaseChatModel, settings: dict[str, Any]) -> int | None:
    """Return the lowest output limit that the user's own code set for this call, if any."""
    places = [settings, settings.get("extra_body"), *(getattr(model, n, None) for n in _FORWARDED)]
    given = [each.get(name) for each in [*places, vars(model)] if each for name in _LIMIT_SETTINGS]
    return min((limit for limit in given if isinstance(limit, int) and limit > 0), default=None)


def choices(model: BaseChatModel, settings: dict[str, Any]) -> int:
    """Return how many replies one request asks for. Each may use the whole output limit."""
    asked = settings.get("n") or getattr(model, "n", None)
    return asked if isinstance(asked, int) and hasattr(model, "root_client") else 1


def with_output_limit(
    model: BaseChatModel, settings: dict[str, Any], tokens: int
) -> tuple[BaseChatModel, dict[str, Any]]:
    """Override every output limit in the model and settings, as clients differ in which wins."""

    def capped(given: dict[str, Any]) -> dict[str, Any]:
        return {name: tokens if name in _LIMIT_SETTINGS else v for name, v in given.items()}

    fields = type(model).model_fields
    changes = {name: capped(given) for name in _FORWARDED if (given := getattr(model, name, None))}
    settings = {name: value for name, value in settings.items() if name not in _LIMIT_SETTINGS}
    if settings.get("extra_body"):
        settings["extra_body"] = capped(settings["extra_body"])
    if hasattr(model, "root_client"):  # OpenAI's Responses API prefers the model's own field
        return model.model_copy(update={**changes, "max_tokens": tokens}), settings
    if field := next((name for name in _LIMIT_FIELDS if name in fields), None):
        return model.model_copy(update={**changes, field: tokens}), settings
    settings["max_tokens"] = tokens
    return model.model_copy(update=changes) if changes else model, settings


def without_retries(model: BaseChatModel) -> BaseChatModel:
    """Return a copy of the model that reports usage in streams and never retries by itself.

    A retry after a timeout is a second bill that nobody reserved. The user's object is not changed.
    """
    changes: dict[str, Any] = {}
    if "stream_usage" in type(model).model_fields:
        changes["stream_usage"] = True
    for root, leaf in (("root_client", "client"), ("root_async_client", "async_client")):  # OpenAI
        if getattr(client := getattr(model, root, None), "max_retries", 0):
            changes[root] = client.with_options(max_retries=0)  # type: ignore[union-attr]
            changes[leaf] = changes[root].chat.completions
    if hasattr(type(model), "_client_params"):  # Anthropic, whose clients are cached properties
        for name in ("_client", "_async_client"):
            changes[name] = getattr(model, name).with_options(max_retries=0)
    return model.model_copy(update=changes) if changes else model


_LONGEST_PAUSE = 60
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|billing_|exceeded your current quota")
_FATAL = {
    401: "the provider refused the key",
    402: "the credit is gone",
    403: "the key may not use this model",
    404: "the provider has no such model or address",
}


@dataclass(frozen=True)
class ProviderError:
    """Describes a failed request and what to do about it. It is not an exception."""

    remedy: Literal["retry", "reconnect", "stop", "none"]
    """`reconnect` means a few retries and then a stop, since the address may simply be wrong."""
    cause: str
    """The cause in handrail's own words, because a provider's message can quote the API key."""
    may_be_billed: bool
    retry_after: float = 0

    def pause(self, failures: int) -> float:
        """Return the seconds to wait: doubling, with jitter so that turns do not retry together."""
        backoff: float = min(2 ** min(failures - 1, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        return max(backoff, self.retry_after + random.random() if self.retry_after else 0)


def diagnose(error: BaseException) -> ProviderError:
    """Classify an exception that a model raised."""
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and status >= 400:
        headers = getattr(getattr(error, "response", None), "headers", {})
        return from_status(status, str(error), _parse_retry_after(headers.get("retry-after", "")))
    if isinstance(error, exceptions.ModelAuthenticationError):
        return from_status(401)
    if isinstance(error, exceptions.ModelRateLimitError):
        return from_status(429, str(error))
    if isinstance(error, exceptions.ModelTimeoutError | TimeoutError):
        return ProviderError("retry", "the call timed out", may_be_billed=True)
    if isinstance(error, exceptions.ModelConnectionError):
        was_sent = not _never_connected(error)
        return ProviderError("reconnect", "the provider cannot be reached", may_be_billed=was_sent)
    if isinstance(error, exceptions.ModelError) and error.is_retryable:
        return ProviderError("retry", "the provider failed in mid-reply", may_be_billed=True)
    return ProviderError("none", type(error).__name__, may_be_billed=True)


def from_status(status: int, message: str = "", retry_after: float = 0) -> ProviderError:
    """Classify an HTTP error status. Providers do not bill a request that gets one."""
    fatal = _FATAL[402] if status < 500 and _NO_CREDIT.search(message) else _FATAL.get(status)
    if fatal:
        return ProviderError("stop", f"{fatal} ({status})", may_be_billed=False)
    # A request that is larger than the rate limit for a whole minute can never succeed.
    is_temporary = (status in (408, 429) and "Request too large" not in message) or status >= 500
    cause = f"the provider answered {status}"
    return ProviderError("retry" if is_temporary else "none", cause, False, retry_after)


def _never_connected(error: BaseException | None) -> bool:
    # Compare by name, since providers' clients are built on more than one fork of httpx.
    return error is not None and (
        type(error).__name__ == "ConnectError" or _never_connected(error.__cause__)
    )


def _parse_retry_after(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError, TypeError):
        return max(0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return 0
