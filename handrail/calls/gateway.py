"""The gateway: a server on loopback that meters the model calls of other processes.

A process gets a URL of the form `/TOKEN/ROUTE/path`, and the token in place of each API key. The
token is good for one turn. The gateway forwards a request only to the route's server, and puts the
real key in on the way. Any other credential, such as a CLI's login, passes through and is not kept.
"""

import json
import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import wait as ready
from typing import TYPE_CHECKING, Any

from handrail.calls.errors import ProviderError
from handrail.calls.meter import Meter
from handrail.calls.request import NotSent
from handrail.calls.routes import Route, Routes
from handrail.calls.wire import model_request, note_if_unmeasured
from handrail.errors import StorageError
from handrail.patches.http import Head, HttpRequest, Pieces
from handrail.threads import THREAD_NAME, TurnEnded, iterate_now, spawn

if TYPE_CHECKING:
    import httpx2

MAX_REQUEST_BYTES = 256_000_000

_PATH = re.compile(r"/([\w-]+)/(\d{1,6})((?:[/?].*)?)")
_HAS_ERROR = re.compile(rb'"error":\s*[{"]|"type":\s*"error"')
_FOR_ONE_HOP = {
    *("host", "connection", "keep-alive", "upgrade", "te", "trailer", "expect", "accept-encoding"),
    *("proxy-authorization", "proxy-connection", "content-length", "transfer-encoding"),
    "content-encoding",
}
_SECONDS_TO_CONNECT, _SECONDS_TO_READ = 30, 3600
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_GAVE_UP = ProviderError("retry", "the agent gave up while its call waited", may_be_billed=False)

_lock = threading.Lock()
_turns: dict[str, tuple[Meter, Routes]] = {}
"""The live turns, by token."""


def routes_for(meter: Meter) -> Routes:
    """Return a turn's routes. The gateway starts when the first route is opened."""

    def open_gateway(routes: Routes) -> str:
        _turns[routes.token] = meter, routes
        meter.account.on_close.append(partial(_close, routes.token))
        with _lock:
            return f"http://127.0.0.1:{_server(os.getpid()).server_port}"

    return Routes(open_gateway, is_gateway)


def is_gateway(url: str) -> bool:
    """Return whether the URL leads to this gateway, which will meter the call."""
    return any(part in _turns for part in url.split("/", 4)[3:4])


def _close(token: str) -> None:
    _turns.pop(token, None)


@cache
def _server(pid: int) -> "_Server":
    """Return the server of this process. A forked process has no threads, so it needs its own."""
    server = _Server(("127.0.0.1", 0), _Handler)
    spawn(partial(server.serve_forever, poll_interval=_SECONDS_TO_READ))
    return server


def _client() -> "httpx2.Client":
    """Return the client for providers. It is made anew if the settings for a proxy change."""
    names = [*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)]
    with _lock:
        return _client_for(os.getpid(), *map(os.environ.get, names))


@lru_cache(maxsize=1)
def _client_for(*settings: object) -> "httpx2.Client":
    import httpx2

    timeout = httpx2.Timeout(_SECONDS_TO_READ, connect=_SECONDS_TO_CONNECT)
    return httpx2.Client(timeout=timeout, limits=httpx2.Limits(max_connections=None))


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self) -> None:
        """Bind without the look-up of the machine's name, which can take seconds."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because the path holds the token."""

    def handle(self) -> None:
        threading.current_thread().name = THREAD_NAME  # so that the hooks leave its requests alone
        with suppress(OSError, NotSent):
            super().handle()

    def forward(self) -> None:
        self._has_answered = False
        found = _PATH.fullmatch(self.path)
        meter, routes = _turns.get(found[1] if found else "", (None, None))
        if not (found and meter and routes and int(found[2]) < len(routes.routes)):
            return self._refuse(401, "this request has no token of a turn that is running")
        if self.headers.get("upgrade", "").lower() == "websocket":
            return self._refuse(426, "calls over a WebSocket cannot be metered; use HTTP")
        try:
            self._answer(self._reply(meter, routes.routes[int(found[2])], found[3]))
        except (TurnEnded, StorageError) as error:
            meter.end()
            self._refuse(402, f"the turn is over: {error}")
        except ValueError as error:
            self._refuse(400, f"this request cannot be read: {error}")
        except Exception as error:  # only its type is safe to show, since a URL may hold the key
            self._refuse(502, f"the provider cannot be reached ({type(error).__name__})")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = forward

    def _reply(self, meter: Meter, route: Route, path: str) -> Pieces:
        named = ((name.lower(), value) for name, value in self.headers.items())
        headers = {name: value for name, value in named if name not in _FOR_ONE_HOP}
        send = partial(self._send, meter, route, headers)
        http = HttpRequest(route.url_of(path), headers, self._content(), send)
        if self.command == "POST":
            if request := model_request(http, takes_limit=route.takes_limit):
                request.is_from_a_process = True
                # A check gets no second chance, because its failure would count against the work.
                request.has_own_login = bool(meter.role) and not route.keys
                return request.through(meter, is_prepaid=route.is_prepaid)
            if not route.is_prepaid:
                note_if_unmeasured(meter, http.url, http.content)
        if meter.facts.rerun:
            raise ConnectionRefusedError("a rerun uses no network")
        return http.send(http.url, http.content)

    async def _send(
        self, meter: Meter, route: Route, headers: dict[str, str], url: str, content: bytes
    ) -> Pieces:
        import httpx2

        if self._has_hung_up():
            meter.trouble = meter.trouble or _GAVE_UP
            raise NotSent
        url = route.with_keys(url)
        headers = {name: route.with_keys(value) for name, value in headers.items()}
        # Built without the client, which would add one turn's cookies to another's requests.
        request = httpx2.Request(self.command, url, headers=headers, content=content)
        client = _client()
        request.extensions["timeout"] = client.timeout.as_dict()
        with closing(client.send(request, stream=True)) as response:
            given = response.headers.multi_items()
            yield Head.of(response.status_code, [(k, route.without_keys(v)) for k, v in given])
            is_error = not response.is_success
            for chunk in [response.read()] if is_error else response.iter_bytes():
                if is_error or _HAS_ERROR.search(chunk):  # an error may quote the key
                    chunk = route.without_keys(chunk.decode("latin-1")).encode("latin-1")
                yield chunk

    def _answer(self, reply: Pieces) -> None:
        with closing(iterate_now(reply)) as pieces:
            head: Head = next(pieces)
            self._has_answered = True
            has_body = self.command != "HEAD" and head.status not in (204, 304)
            self.send_response_only(head.status)
            for name, value in head.headers:
                if name.lower() not in _FOR_ONE_HOP:
                    self.send_header(name, value)
            if has_body:
                self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            if has_body:
                for piece in filter(None, pieces):
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                self.wfile.write(b"0\r\n\r\n")

    def _refuse(self, status: int, message: str) -> None:
        """Answer with an error or, if the answer has begun, break it off before its end."""
        self.close_connection = True
        if self._has_answered:
            return
        error = {"type": "handrail_error", "code": status, "message": f"handrail: {message}"}
        content = json.dumps({"type": "error", "error": error}).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)
        # Closing on an unread body would reset the connection before the answer is read.
        self.connection.shutdown(socket.SHUT_WR)
        self.connection.settimeout(1)
        while self.connection.recv(65_536):
            pass

    def _content(self) -> bytes:
        import httpx2

        content = bytearray()
        for size in self._sizes():
            if size < 0 or len(content) + size > MAX_REQUEST_BYTES:
                raise ValueError(f"a request may have at most {MAX_REQUEST_BYTES:,} bytes")
            content += self.rfile.read(size)
        if encoding := self.headers.get("content-encoding"):
            packed = {"content-encoding": encoding}
            return httpx2.Response(200, headers=packed, content=bytes(content)).content
        return bytes(content)

    def _sizes(self) -> Iterator[int]:
        """Yield the size of each part of the body, which the caller then reads."""
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            yield int(self.headers.get("content-length", 0))
            return
        while size := int(self.rfile.readline(100).partition(b";")[0], 16):
            yield size
            self.rfile.readline(100)
        while self.rfile.readline(10_000).strip():  # trailers
            pass

    def _has_hung_up(self) -> bool:
        try:
            is_readable = bool(ready([self.connection], 0))
            return is_readable and self.connection.recv(1, socket.MSG_PEEK) == b""
        except OSError:
            return True
