"""Meter a model call that is an HTTP request, whether it comes from a hook or from the gateway."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import urlsplit

from handrail.calls import errors
from handrail.calls.call import metered
from handrail.calls.errors import ProviderError
from handrail.calls.meter import Meter
from handrail.calls.protocols import Outcome, Part, Protocol, Stream, Terms, protocol_for
from handrail.calls.request import ModelRequest, Reply
from handrail.models import CallRecord, Json
from handrail.patches.http import Head, HttpRequest, Pieces
from handrail.secrets import Secrets

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
_IS_FREE = re.compile(r"count_?tokens|input_tokens|tokenize|moderations", re.IGNORECASE)
_MAY_BE_BILLED = re.compile(
    r"/v1\w*/(images|audio|videos|batches|messages/batches|interactions)\b"
    r"|:predict|:batchGenerateContent|/model/[^/]+/(invoke|converse)"
)
_KNOWN_PATH = re.compile(r"(/completions|/v1/responses|/v1/messages|/embeddings|enerateContent)$")
_PROMPT_FIELDS = {"prompt", "input", "messages", "query"}
_NEW_FIELD = "Use 'max_completion_tokens' instead"
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_LONGEST_CLIENT_PAUSE = 60  # seconds; an SDK may give up if it is asked to wait for longer
_UNKNOWN = "in a form that handrail cannot read"
_BROKEN_OFF = ProviderError("retry", "the provider's reply broke off", may_be_billed=True)


def model_request(http: HttpRequest, *, takes_limit: bool = True) -> "WireRequest | None":
    """Return the request as a model call, or None if it is not in a protocol that we know."""
    body, path = _json_object(http.content), urlsplit(http.url).path
    protocol = protocol_for(path, body) if body else None
    # A signature covers the body, so the body of a signed request must stay as it is.
    is_signed = http.headers.get("authorization", "").startswith("AWS4")
    return WireRequest(http, protocol, body, takes_limit and not is_signed) if protocol else None


def note_if_unmeasured(meter: Meter, url: str, content: bytes, how: str = _UNKNOWN) -> None:
    """Say so in the ledger if a request that is not metered looks like a model call."""
    parts, body = urlsplit(url), _json_object(content)
    has_prompt = "contents" in body or ("model" in body and _PROMPT_FIELDS & body.keys())
    is_unread = not body and _KNOWN_PATH.search(parts.path)  # as when it is sent as an upload
    is_call = has_prompt or is_unread or _MAY_BE_BILLED.search(parts.path)
    if is_call and not _IS_FREE.search(parts.path):
        where = meter.run.secrets.redact(f"{parts.hostname}{parts.path}")
        meter.unmeasured(f"it called {where} {how}")


class WireRequest(ModelRequest):
    def __init__(
        self, http: HttpRequest, protocol: Protocol, body: Json, takes_limit: bool
    ) -> None:
        self._http, self._adapter, self._path = http, protocol, urlsplit(http.url).path
        self.url, self.body = http.url.partition("?")[0], body
        self.protocol, self.operation = protocol.name, protocol.operation
        self.provider, self.terms = protocol.provider, protocol.terms(self._path, body)
        self.is_stream = body.get("stream") is True or ":stream" in self._path
        self.takes_limit = self._asks_for_usage = takes_limit and self.terms.accepts_limit
        self._stream: Stream | None = None
        self._limit_field: Json = {}
        """The field that the server wants the output limit in, once it has said so."""

    def through(self, meter: Meter, *, is_prepaid: bool) -> Pieces:
        self._asks_for_usage &= not is_prepaid
        return metered(meter, self, is_async=self._http.is_async, is_prepaid=is_prepaid)

    async def send(self, limit: int | None) -> AsyncGenerator[tuple[Part, Any], None]:
        body = self._adapter.with_usage(self.body) if self._asks_for_usage else self.body
        body = self._adapter.with_limit(body | self._limit_field, limit) if limit else body
        content = self._http.content if body is self.body else json.dumps(body).encode()
        self.received, self._stream, self._has_our_limit = 0, None, bool(limit)
        async with aclosing(self._http.send(self._http.url, content)) as pieces:
            head: Head = await anext(pieces)
            yield "opening", head
            if head.status == 200 and "event-stream" in head.header("content-type"):
                stream = self._stream = self._adapter.stream(self.body)
                async for raw in _events(pieces):
                    part, event = _part_of(raw, stream)
                    if part == "content":
                        self.received += _text_size(event)
                    yield part, raw
                self._reply = self._reply_for(head, stream.response(), stream.is_complete)
            else:
                whole = b"".join([piece async for piece in pieces])
                self._reply = self._reply_for(head, self._parsed(whole), is_complete=True)
                self.received = len(self._reply.outcome.text.encode(errors="replace"))
                yield "ending", whole

    def reply(self) -> Reply:
        return self._reply

    def response_so_far(self) -> Json:
        return self._stream.response() if self._stream else {}

    def outcome_of(self, response: Json) -> Outcome:
        return self._adapter.outcome(response)

    def terms_of(self, recorded: CallRecord) -> Terms | None:
        is_alike = (recorded.protocol, recorded.model) == (self.protocol, self.terms.model)
        return self._adapter.terms(self._path, recorded.request) if is_alike else None

    async def replay(self, recorded: CallRecord) -> Pieces:
        is_events = self.is_stream and recorded.status == 200
        if is_events and ":streamGenerate" in self._path and "alt=sse" not in self._http.url:
            kind, pieces = "application/json", [json.dumps([recorded.response]).encode()]
        elif is_events:
            kind, pieces = (
                "text/event-stream",
                [*self._adapter.events(self.body, recorded.response)],
            )
        else:
            kind, pieces = "application/json", [json.dumps(recorded.response).encode()]
        headers = {"content-type": kind, **recorded.retry_headers}
        if recorded.status >= 400 and "retry-after" not in headers:
            headers.setdefault("retry-after-ms", "1")  # so that a client's retries take no time
        for piece in (Head(recorded.status, [*headers.items()]), *pieces):
            yield piece

    def beginning_of(self, recorded: CallRecord) -> Iterator[Head | bytes]:
        if "so_far" in recorded.response:
            yield Head(200, [("content-type", "text/event-stream")])
            stream = self._adapter.stream(self.body)
            for raw in self._adapter.events(self.body, recorded.response["so_far"]):
                if _part_of(raw, stream)[0] == "ending":
                    return
                yield raw

    async def count(self) -> int | None:
        if not (self.takes_limit and (asked := self._adapter.count_request(self._path, self.body))):
            return None
        url = urlsplit(self._http.url)
        url = url._replace(path=asked[0], query=re.sub(r"alt=sse&?", "", url.query))
        with suppress(Exception):  # the call can do without, and will meet the same error itself
            sent = self._http.send(url.geturl(), json.dumps(asked[1]).encode())
            head, *content = [piece async for piece in sent]
            if head.status == 200:
                return self._adapter.counted(_json_object(b"".join(content)))
        return None

    def adapt(self, message: str) -> bool:
        if self._has_our_limit and not self._limit_field and _NEW_FIELD in message:
            self._limit_field = {"max_completion_tokens": 1}  # a deployment's name hid the model
            return self.terms.limit is None
        is_refused = self._asks_for_usage and "stream_options" in message
        self._asks_for_usage &= not is_refused
        return is_refused

    def _parsed(self, content: bytes) -> Json:
        try:
            value = json.loads(content)
        except (ValueError, RecursionError):
            return {"text": content.decode(errors="replace")}
        if isinstance(value, list):  # Gemini's stream, where it was not asked for as events
            stream = self._adapter.stream(self.body)
            for item in filter(lambda each: isinstance(each, dict), value):
                stream.add(item)
            return stream.response()
        return value if isinstance(value, dict) else {"text": value}

    def _reply_for(self, head: Head, response: Json, is_complete: bool) -> Reply:
        if head.status >= 400:
            headers = {name.lower(): value for name, value in head.headers}
            error = errors.from_reply(head.status, headers, response)
            names = ["x-should-retry"]
            if error.retry_after > _LONGEST_CLIENT_PAUSE:
                names += ["retry-after", "retry-after-ms"]
            kept = {name: headers[name] for name in names if name in headers}
            response = self._without_key(response)
            return Reply(response, Outcome(None), head.status, error, retry_headers=kept)
        if head.status >= 300:  # the client follows a redirect with a request of its own
            error = ProviderError("none", f"the provider answered {head.status}", False)
            return Reply(response, Outcome(None), head.status, error)
        found = errors.error_in(response) or (None if is_complete else _BROKEN_OFF)
        outcome = self._adapter.outcome(response)
        return Reply(self._without_key(response) if found else response, outcome, error=found)

    def _without_key(self, response: Json) -> Json:
        """Hide the request's key in an error that quotes it. It may be in no variable."""
        keys = (self._http.headers.get(name, "").rpartition(" ")[2] for name in _KEY_HEADERS)
        return dict(Secrets(keys=keys).redact(response))


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Regroup a stream's bytes into whole server-sent events."""
    pending = bytearray()
    async for chunk in chunks:
        start = max(len(pending) - 3, 0)
        pending += chunk
        while found := _EVENT_END.search(pending, start):
            event, start = bytes(pending[: (end := found.end())]), 0
            del pending[:end]
            yield event
    if pending:
        yield bytes(pending)


def _part_of(raw: bytes, stream: Stream) -> tuple[Part, Json]:
    """Add a server-sent event to a stream. Return what part of the reply it is, and its data."""
    if event := _json_object(b"\n".join(_DATA.findall(raw))):
        return stream.add(event), event
    return "ending" if b"[DONE]" in raw else "opening", event  # the end's mark, or a comment


def _json_object(content: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(content), dict):
            return value
    return {}


def _text_size(value: Any) -> int:
    """Return the length of the longest text in an event, which is its piece of the reply."""
    if isinstance(value, dict | list):
        items = (v for k, v in value.items() if k != "id") if isinstance(value, dict) else value
        return max(map(_text_size, items), default=0)
    return len(value) if isinstance(value, str) else 0
