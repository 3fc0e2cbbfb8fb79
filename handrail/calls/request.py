"""A model request, in the form that is the same on the wire and in LangChain."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from handrail.calls.errors import ProviderError
from handrail.calls.protocols import Outcome, Part, Terms
from handrail.models import CallRecord, Json

_TOOLS = {"tools", "mcp_servers", "data_sources", "api_key"}
_CREDENTIAL = re.compile(r"authorization(_token)?|headers|authentication|api_?key(string)?", re.I)
_SCHEMA = re.compile(r"function(_?declarations)?|parameters|input_schema", re.I)


@dataclass(frozen=True)
class Reply:
    """What came back for one try at a request."""

    response: Json
    outcome: Outcome
    status: int = 200
    error: ProviderError | None = None
    is_free: bool = False
    """Whether nothing is owed for it, as for a hit in LangChain's cache."""
    retry_headers: dict[str, str] = field(default_factory=dict)


class NotSent(BaseException):
    """The caller went away while its call waited, so the call was not made."""


class ModelRequest(ABC):
    """One request, which `calls.call.metered` may send several times, or not at all."""

    protocol: str
    body: Json
    terms: Terms
    provider: str | None
    url: str | None = None
    operation = "chat"
    is_stream = False
    takes_limit = True
    """Whether the provider accepts an output limit that the caller did not set."""
    is_from_a_process = False
    """Whether it has come through the gateway."""
    has_own_login = False
    """Whether the caller signs in by itself, with a credential that it may be able to renew."""
    received = 0
    """How many bytes of content the latest try has received."""
    is_wrapper = False
    """Whether it has turned out to make other calls, which are metered in its place."""
    release: Callable[[], object] = staticmethod(lambda: None)
    """Gives up the reservation of the current try, at no charge."""

    @property
    def source(self) -> str:
        """The model and its address, as a message names them."""
        host = urlsplit(self.url or "").netloc.rpartition("@")[2]
        return f"{self.terms.model} at {host}" if host else self.terms.model

    @property
    def recorded_body(self) -> Json:
        """The request without the credentials that it gives the provider for other services."""
        tools = {name: self.body[name] for name in _TOOLS & self.body.keys()}
        return self.body | dict(_without_credentials(tools))

    @abstractmethod
    def send(self, limit: int | None) -> AsyncGenerator[tuple[Part, Any], None]:
        """Make one try, and yield the pieces of the reply. A `limit` replaces the caller's own."""

    @abstractmethod
    def reply(self) -> Reply:
        """Return the whole reply, once `send` has ended."""

    @abstractmethod
    def response_so_far(self) -> Json:
        """Return what the latest try has received of a reply that has not ended."""

    @abstractmethod
    def replay(self, recorded: CallRecord) -> AsyncGenerator[Any, None]:
        """Yield a recorded reply, in the pieces that `send` would give."""

    def beginning_of(self, recorded: CallRecord) -> Iterator[Any]:
        """Yield the pieces that the caller got before a recorded call raised its exception."""
        return iter(())

    @abstractmethod
    def outcome_of(self, response: Json) -> Outcome: ...

    def terms_of(self, recorded: CallRecord) -> Terms | None:
        """Read a recorded request to the same model. Return None if it cannot be compared."""
        return None

    async def count(self) -> int | None:
        """Ask the provider how many tokens the input has. Return None if it cannot say."""
        return None

    def adapt(self, message: str) -> bool:
        """Leave out an addition of ours that the provider refused. Return whether there was one."""
        return False


def _without_credentials(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    if not isinstance(value, dict):
        return value
    inner = {k: v if _SCHEMA.fullmatch(k) else _without_credentials(v) for k, v in value.items()}
    return inner | {k: "[hidden]" for k, v in value.items() if v and _CREDENTIAL.fullmatch(k)}
