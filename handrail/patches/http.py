"""A hook around the POST requests of the HTTP clients that providers' libraries use.

No client has a setting that reaches instances which other code has made. Each library is patched
only if the program imports it. The request is still sent by the client's own transport, so its
proxy, certificates and timeouts hold.

We rely on:

- httpx and httpx2 choosing each request's transport in the private `_transport_for_url`.
- requests sending through `HTTPAdapter.send`, and urllib through `AbstractHTTPHandler.do_open`.
- google-genai using httpx when its private `_use_aiohttp` is false.
- aiohttp sending through the private `ClientSession._request`.
"""

import io
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple, Protocol, cast

from wrapt import register_post_import_hook

from handrail.patches import once
from handrail.threads import iterate_now, setting

Pieces = AsyncGenerator[Any, None]
"""A reply: first its `Head`, and then the bytes of its body, already decompressed."""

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

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")


@dataclass(frozen=True)
class HttpRequest:
    """A POST that has not been sent yet."""

    url: str
    headers: dict[str, str]
    """By name, in lower case."""
    content: bytes
    send: Callable[[str, bytes], Pieces]
    """Sends a URL and a body with these headers. It suspends only if `is_async`."""
    is_async: bool = False


class Hook(Protocol):
    def on_request(self, request: HttpRequest) -> Pieces | None:
        """Return the reply, or None to let the client send the request as usual."""

    def on_unhooked_request(self, request: HttpRequest) -> None:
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

    def __init__(self, pieces: Any) -> None:
        self._pieces, self._left = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._pieces), b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size

    def close(self) -> None:
        self._pieces.close()
        super().close()


def _ask(hook: Hook | None, method: str, url: str, headers: Any, body: Any, send: Any) -> Any:
    """Return the head and the file of the hook's reply, or None if the hook gives none."""
    content = body.encode() if isinstance(body, str) else body
    if not (hook and method == "POST" and isinstance(content, bytes)):
        return None
    lower = {name.lower(): str(value) for name, value in headers}
    if not (reply := hook.on_request(HttpRequest(url, lower, content, send))):
        return None
    return next(pieces := iterate_now(reply)), _File(pieces)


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

        asked = request.method, request.url, request.headers.items(), request.body
        if not (reply := _ask(current(), *asked, send)):
            return original(adapter, request, *arguments, **options)
        response = requests.Response()
        (response.status_code, headers), response.raw = reply
        response.headers.update(headers)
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
            if url != request.full_url:
                changed.full_url = url
            changed.data = content
            changed.add_header("Content-length", str(len(content)))
            with original(handler, connection, changed, **options) as response:
                yield Head.of(response.status, response.headers.items())
                while chunk := response.read1(_READ_BYTES):
                    yield chunk

        asked = request.get_method(), request.full_url, request.header_items(), request.data
        if not (reply := _ask(current(), *asked, send)):
            return original(handler, connection, request, **options)
        head, file = reply
        headers = urllib.http.client.HTTPMessage()
        for name, value in head.headers:
            headers[name] = value
        response = urllib.addinfourl(
            io.BufferedReader(file), headers, request.full_url, head.status
        )
        response.msg = response.reason = urllib.http.client.responses.get(head.status, "")
        return response

    urllib.AbstractHTTPHandler.do_open = hooked


def _patch_google(current: Current, module: Any) -> None:
    original = module.BaseApiClient._use_aiohttp

    @wraps(original)
    def use_aiohttp(client: Any) -> bool:
        is_made = hasattr(client, "_retry")  # while it is being made, it prepares for both
        return not (is_made and client._async_httpx_client and current()) and original(client)

    module.BaseApiClient._use_aiohttp = use_aiohttp


def _patch_aiohttp(current: Current, aiohttp: Any) -> None:
    original = aiohttp.ClientSession._request

    @wraps(original)
    def hooked(session: Any, method: str, url: Any, **options: Any) -> Any:
        if method.upper() == "POST" and (hook := current()):
            body = options.get("data") or json.dumps(options.get("json"), default=str)
            content = body.encode(errors="replace") if isinstance(body, str) else body
            unsent: Any = None
            content = content if isinstance(content, bytes) else b""
            hook.on_unhooked_request(HttpRequest(str(url), {}, content, unsent))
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
