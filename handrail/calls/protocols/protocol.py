"""The interface of a protocol's adapter: how to read its requests, its replies and its streams."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from handrail.models import Json

Part = Literal["opening", "content", "ending", "hidden"]
"""An event's place in a stream.

An `opening` event tells the caller nothing of the reply, so the call can still be made again. An
`ending` event says why the reply stopped, or follows one that does. A `hidden` event is one that
only handrail asked for.
"""


@dataclass(frozen=True)
class Terms:
    """What a request says about its own cost."""

    model: str
    text: str
    """All that the model reads, as text, without the data of images and files."""
    overhead: int
    """The most tokens that the provider adds to `text`, for its formatting and for images."""
    limit: int | None = None
    """The caller's own output limit. It is 0 if the reply has no output, as with embeddings."""
    least: int = 16
    """The lowest output limit that the provider accepts, which is above any thinking budget."""
    choices: int = 1
    """How many replies it asks for. Each may use the whole output limit."""
    continues: str | None = None
    """The id of an earlier response, which the provider reads too."""
    is_open_ended: bool = False
    """Whether the provider may add input of any size, as a search tool or a stored file does."""
    worst_counts: Mapping[str, int] = field(default_factory=dict)
    """The most of each unit that has a fee of its own, such as `web_searches`."""
    dearest_input: str | None = None
    """The dearest unit that input may be billed as, such as `cache_write_1h_tokens`."""
    tier: str | None = None
    """The service tier that it asks for."""
    accepts_limit: bool = True
    """False if the provider refuses any output limit here, so `with_limit` must not be used."""


@dataclass(frozen=True)
class Outcome:
    """What a reply says about itself."""

    counts: Mapping[str, int] | None
    """The usage in genai-prices' units, or None if the reply reports none."""
    stop: str | None = None
    """None for a whole reply, `length` at the output limit, or else the provider's own reason.

    It is `pause_turn` for any reply that a further request can continue.
    """
    text: str = ""
    tool_calls: tuple[tuple[str, object], ...] = ()
    """The name and the arguments of each."""
    model: str | None = None
    tier: str | None = None
    """The service tier. The word `us` follows it if the model ran only in the United States."""
    id: str | None = None
    iterations: tuple[tuple[str | None, Mapping[str, int]], ...] = ()
    """If the provider sampled more than once: the model, if it is named, and the counts of each."""


class Stream(ABC):
    """Adds up the events of one streamed reply."""

    is_complete = False
    """Whether the reply has reached its proper end."""

    @abstractmethod
    def add(self, event: Json) -> Part: ...

    @abstractmethod
    def response(self) -> Json:
        """Return the reply so far, as it would be without streaming, or the stream's error."""


class Protocol(ABC):
    """One provider's API for model calls. An adapter keeps no state, and does no I/O."""

    name: ClassVar[str]
    """It is stored with each call, so it never changes."""
    provider: ClassVar[str]
    """The id in genai-prices of the provider that defined the protocol."""
    operation: ClassVar[str] = "chat"
    """The name of the operation in OpenTelemetry."""
    transport_fields: ClassVar[tuple[str, ...]] = ()
    """The request's fields that do not affect the reply, such as `stream` or a session's id."""

    def comparable(self, body: Json) -> Json:
        """Return a request in a form that is equal for two requests that ask the same."""
        return {key: value for key, value in body.items() if key not in self.transport_fields}

    @abstractmethod
    def matches(self, path: str, body: Json) -> bool:
        """Return whether a POST of `body` to this URL path is a model call."""

    @abstractmethod
    def terms(self, path: str, body: Json) -> Terms: ...

    @abstractmethod
    def with_limit(self, body: Json, tokens: int) -> Json:
        """Return a copy of the request with this output limit."""

    def with_usage(self, body: Json) -> Json:
        """Return the request, or a copy that asks for usage if the reply would lack it."""
        return body

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        """Return the path and the body of a free request that counts the input, if there is one.

        There is none if the provider may add input while it works. So a count bounds even an
        open-ended request, such as one with a PDF.
        """
        return None

    def counted(self, response: Json) -> int | None:
        """Read the reply to `count_request`."""
        return None

    @abstractmethod
    def outcome(self, response: Json) -> Outcome: ...

    @abstractmethod
    def stream(self, body: Json) -> Stream:
        """Return a reader for the reply to `body`, which is the request as the caller wrote it."""

    @abstractmethod
    def events(self, body: Json, response: Json) -> Iterator[bytes]:
        """Yield a whole reply as the server-sent events that `body` asks for."""
