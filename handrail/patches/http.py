"""A hook around the POST requests of the HTTP clients that providers' libraries use.

No client has a setting that reaches instances which other code has made. Each library is patched
only if the program imports it. The request is still sent by the client's own transport, so its
proxy, certificates and timeouts hold.

We rely on:

- httpx and httpx2 choosing each request's transport in the private `_transport_for_url`.
- requests sending through `HTTPAdapter.send`, and urllib through `AbstractHTTPHandler.do_open`.
- google-genai using httpx when its private `_use_aiohttp` is false, and setting `_retry` only after
  it has prepared aiohttp.
- aiohttp sending through the private `ClientSession._request`.
"""

import http.client
import io
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, closing
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol, cast

from wrapt import register_post_import_hook

from handrail.patches import once
from handrail.threads import iterate_now, setting

Pieces = AsyncGenerator[Any, None]
"""A reply: first its `Head`, and then the bytes of its body, already decompressed."""
Send = Callable[[str, bytes], Pieces]

_ABOUT_THE_BYTES = ("content-length", "content-encoding", "transfer-encoding")
_READ_BYTES = 65_536
_is_sending = ContextVar("handrail_is_sending", default=False)
"""True inside a transport, which may use another client to do its work."""


class Head(NamedTuple):
    status: int
    headers: list[tuple[str, str]]

    @classmethod
    def of(cls, status: int, headers: Any) -> "Head":
        return cls(status, [pair for pair in headers if pair[0].lower() not in _ABOUT_THE_BYTES])

    @property
    def reason(self) -> str:
        return http.client.responses.get(self.status, "")

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")


@dataclass(frozen=True)
class HttpRequest:
    """A POST that has not been sent yet."""

    url: str
    headers: dict[str, str]
    """By name, in lower case."""
    content: bytes
    """It is empty for an upload, such as a file or a generator."""
    send: Send
    """Sends a URL and a body with these headers. It suspends only if `is_async`."""
    is_async: bool = False


class Hook(Protocol):
    def on_request(self, request: HttpRequest) -> Pieces | None:
        """Return the reply, or None to let the client send the request as usual."""

    def on_unhooked_request(self, url: str, content: bytes) -> None:
        """Take note of a request that cannot be answered by the hook."""


Current = Callable[[], Hook | None]


@once
def hook_http(current: Current) -> None:
    """Show the current hook each POST. Where `current` returns None, nothing changes."""

    def outermost() -> Hook | None:
        return None if _is_sending.get() else current()

    for module, patch in _PATCHES.items():
        register_post_import_hook(partial(patch, outermost), module)


def _patch_httpx(current: Current, httpx: Any) -> None:
    def copy_of(request: Any, url: str, content: bytes) -> Any:
        if (url, content) == (str(request.url), request.content):
            return request
        headers = Head.of(0, request.headers.multi_items()).headers
        extensions = request.extensions
        return httpx.Request("POST", url, headers=headers, content=content, extensions=extensions)

    class Body(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, pieces: Any) -> None:
            self._pieces = pieces

        def __iter__(self) -> Iterator[bytes]:
            yield from self._pieces

        def __aiter__(self) -> AsyncIterator[bytes]:
            return cast(AsyncIterator[bytes], self._pieces)

        def close(self) -> None:
            self._pieces.close()

        async def aclose(self) -> None:
            await self._pieces.aclose()

    class Transport:
        def __init__(self, inner: Any, hook: Hook) -> None:
            self._inner, self._hook = inner, hook

        def handle_request(self, request: Any) -> Any:
            if not (reply := self._reply(request, self._send, is_async=False)):
                return self._inner.handle_request(request)
            head = next(pieces := iterate_now(reply))
            return httpx.Response(head.status, headers=head.headers, stream=Body(pieces))

        async def handle_async_request(self, request: Any) -> Any:
            if not (reply := self._reply(request, self._asend, is_async=True)):
                return await self._inner.handle_async_request(request)
            head = await anext(reply)
            return httpx.Response(head.status, headers=head.headers, stream=Body(reply))

        def _reply(self, request: Any, send: Any, is_async: bool) -> Pieces | None:
            if request.method != "POST":
                return None
            is_read = isinstance(request.stream, httpx.ByteStream)  # an upload is not
            content, headers = request.read() if is_read else b"", dict(request.headers)
            asked = HttpRequest(
                str(request.url), headers, content, partial(send, request), is_async
            )
            return self._hook.on_request(asked)

        async def _send(self, request: Any, url: str, content: bytes) -> Pieces:
            with setting(_is_sending, True):
                response = self._inner.handle_request(copy_of(request, url, content))
            with closing(response):
                yield Head.of(response.status_code, response.headers.multi_items())
                for chunk in response.iter_bytes():
                    yield chunk

        async def _asend(self, request: Any, url: str, content: bytes) -> Pieces:
            with setting(_is_sending, True):
                response = await self._inner.handle_async_request(copy_of(request, url, content))
            async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
                yield Head.of(response.status_code, response.headers.multi_items())
                async for chunk in chunks:
                    yield chunk

    def hooked(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @wraps(choose)
        def transport_for_url(client: Any, url: Any) -> Any:
            transport = choose(client, url)
            return Transport(transport, hook) if (hook := current()) else transport

        return transport_for_url

    for client in (httpx.Client, httpx.AsyncClient):
        client._transport_for_url = hooked(client._transport_for_url)


class _File(io.RawIOBase):
    """The body of a reply, as a file. A read returns what has arrived, and waits for no more."""

    def __init__(self, pieces: Generator[bytes, None, None], start: bytes = b"") -> None:
        self._pieces, self._left = pieces, memoryview(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._pieces), b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size

    def stream(self, size: int | None, decode_content: bool = True) -> Iterator[bytes]:
        """Yield the body in pieces. This is how requests reads it."""
        return iter(partial(self.read, size or _READ_BYTES), b"")

    def close(self) -> None:
        self._pieces.close()
        super().close()


def _ask(
    hook: Hook, url: str, headers: Iterable[tuple[str, Any]], body: object, send: Send
) -> Generator[Any, None, None] | None:
    """Show the hook a sync POST. Return the pieces of its reply, or None if it gives none."""
    lower = {name.lower(): str(value) for name, value in headers}
    reply = hook.on_request(HttpRequest(url, lower, _bytes_of(body), send))
    return iterate_now(reply) if reply else None


def _bytes_of(body: object) -> bytes:
    """Return a body's bytes. An upload has none, because reading it would use it up."""
    if isinstance(body, str):
        return body.encode(errors="replace")
    return bytes(body) if isinstance(body, bytes | bytearray) else b""


def _patch_requests(current: Current, requests: Any) -> None:
    original = requests.adapters.HTTPAdapter.send

    @wraps(original)
    def hooked(adapter: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        async def send(url: str, content: bytes) -> Pieces:
            changed = request.copy()
            changed.url = url
            changed.prepare_body(content, None)
            with closing(original(adapter, changed, *arguments, **options)) as response:
                yield Head.of(response.status_code, response.headers.items())
                for chunk in response.iter_content(None):
                    yield chunk

        hook = current() if request.method == "POST" else None
        pieces = hook and _ask(hook, request.url, request.headers.items(), request.body, send)
        if not pieces:
            return original(adapter, request, *arguments, **options)
        head: Head = next(pieces)
        response = requests.Response()
        response.status_code, response.reason = head.status, head.reason
        response.headers.update(head.headers)
        response.raw = _File(pieces)
        response.url, response.request, response.connection = request.url, request, adapter
        response.encoding = requests.utils.get_encoding_from_headers(response.headers)
        return response

    requests.adapters.HTTPAdapter.send = hooked


def _patch_urllib(current: Current, urllib: Any) -> None:
    original = urllib.AbstractHTTPHandler.do_open

    @wraps(original)
    def hooked(handler: Any, connection: Any, request: Any, **options: Any) -> Any:
        async def send(url: str, content: bytes) -> Pieces:
            changed = copy(request)
            changed.unredirected_hdrs, changed.headers = {}, dict(request.header_items())
            changed.remove_header("Accept-encoding")  # urllib does not decompress
            changed.data = content
            changed.add_header("Content-length", str(len(content)))
            # Setting `full_url` would forget the proxy, so only the request line is changed.
            changed.selector = url if request.has_proxy() else urllib.Request(url).selector
            with original(handler, connection, changed, **options) as response:
                yield Head.of(response.status, response.headers.items())
                while chunk := response.read1(_READ_BYTES):
                    yield chunk

        hook = current() if request.get_method() == "POST" else None
        pieces = hook and _ask(hook, request.full_url, request.header_items(), request.data, send)
        if not pieces:
            return original(handler, connection, request, **options)
        response = _http_response(next(pieces), pieces)
        response.url, response.msg = request.full_url, response.reason  # as `do_open` does
        return response

    urllib.AbstractHTTPHandler.do_open = hooked


def _http_response(head: Head, pieces: Generator[bytes, None, None]) -> Any:
    """Return a response of `http.client`, which reads the reply as it would from a socket."""
    lines = [f"HTTP/1.1 {head.status} {head.reason}", *map(": ".join, head.headers), "", ""]
    start = "\r\n".join(lines).encode("latin-1", "replace")
    # The garbage collector closes older objects first, and a response needs its file to close.
    socket: Any = SimpleNamespace(makefile=lambda mode: io.BufferedReader(_File(pieces, start)))
    response = http.client.HTTPResponse(socket)
    response.begin()
    return response


def _patch_google(current: Current, module: Any) -> None:
    original = module.BaseApiClient._use_aiohttp

    @wraps(original)
    def use_aiohttp(client: Any) -> bool:
        # While a client is being made, it must prepare aiohttp for its calls outside a turn.
        is_made = hasattr(client, "_retry")
        if is_made and client._async_httpx_client and current():
            return False
        return bool(original(client))

    module.BaseApiClient._use_aiohttp = use_aiohttp


def _patch_aiohttp(current: Current, aiohttp: Any) -> None:
    original = aiohttp.ClientSession._request

    @wraps(original)
    def hooked(session: Any, method: str, url: Any, **options: Any) -> Any:
        if method.upper() == "POST" and (hook := current()):
            body = options.get("data") or json.dumps(options.get("json"), default=str)
            hook.on_unhooked_request(str(url), _bytes_of(body))
        return original(session, method, url, **options)

    aiohttp.ClientSession._request = hooked


_PATCHES: dict[str, Callable[[Current, ModuleType], None]] = {
    "httpx": _patch_httpx,
    "httpx2": _patch_httpx,
    "requests": _patch_requests,
    "urllib.request": _patch_urllib,
    "google.genai._api_client": _patch_google,
    "aiohttp": _patch_aiohttp,
}
