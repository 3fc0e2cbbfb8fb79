"""What a provider's error means for the call, the bill and the run."""

import random
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

from langchain_core import exceptions

_LONGEST_PAUSE = 60
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|billing_|exceeded your current quota")
_FATAL = {
    401: "the provider refused the key",
    402: "the credit is gone",
    403: "the key may not use this model",
    404: "the provider has no such model or address",
}


@dataclass(frozen=True)
class Trouble:
    remedy: Literal["retry", "reconnect", "stop", "none"]
    """`reconnect` is a few retries and then a stop, since the address may simply be wrong."""
    cause: str
    """In our own words: a provider's message can quote the key."""
    may_be_billed: bool
    retry_after: float = 0

    def pause(self, failures: int) -> float:
        """Doubling, with jitter so that the lanes do not all come back at once."""
        backoff: float = min(2 ** min(failures - 1, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        return max(backoff, self.retry_after + random.random() if self.retry_after else 0)


def diagnose(error: BaseException) -> Trouble:
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and status >= 400:
        headers = getattr(getattr(error, "response", None), "headers", {})
        return from_status(status, str(error), _seconds(headers.get("retry-after", "")))
    if isinstance(error, exceptions.ModelAuthenticationError):
        return from_status(401)
    if isinstance(error, exceptions.ModelRateLimitError):
        return from_status(429, str(error))
    if isinstance(error, exceptions.ModelTimeoutError | TimeoutError):
        return Trouble("retry", "the call timed out", may_be_billed=True)
    if isinstance(error, exceptions.ModelConnectionError):
        was_sent = not _never_connected(error)
        return Trouble("reconnect", "the provider cannot be reached", may_be_billed=was_sent)
    if isinstance(error, exceptions.ModelError) and error.is_retryable:
        return Trouble("retry", "the provider failed in mid-reply", may_be_billed=True)
    return Trouble("none", type(error).__name__, may_be_billed=True)


def from_status(status: int, message: str = "", retry_after: float = 0) -> Trouble:
    """A request that is answered with an error is not billed."""
    fatal = _FATAL[402] if status < 500 and _NO_CREDIT.search(message) else _FATAL.get(status)
    if fatal:
        return Trouble("stop", f"{fatal} ({status})", may_be_billed=False)
    # One request that is larger than the limit for a minute will never get through.
    is_passing = (status in (408, 429) and "Request too large" not in message) or status >= 500
    cause = f"the provider answered {status}"
    return Trouble("retry" if is_passing else "none", cause, False, retry_after)


def _never_connected(error: BaseException | None) -> bool:
    """By name, since providers' clients are built on more than one fork of httpx."""
    return error is not None and (
        type(error).__name__ == "ConnectError" or _never_connected(error.__cause__)
    )


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError, TypeError):
        return max(0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return 0
