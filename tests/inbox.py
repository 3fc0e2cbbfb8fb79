"""A server on loopback for Apprise's `json://` notices."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.kit import PATIENCE

TOKEN = "t0ken4bcdefghijklmnop"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        notice = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("hangs"):
            self.server.hanging.set()
            self.server.is_over.wait(PATIENCE)
            return
        if not (fails := self.path.endswith("fails")):
            self.server.notices.append(notice)
        self.send_response(500 if fails else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serving_notices(monkeypatch):
    """The server has its `url` and the `notices`. Below the URL, `/fails` and `/hangs` do so."""
    monkeypatch.setattr("handrail.secrets._remembered", {})
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.notices, server.hanging, server.is_over = [], threading.Event(), threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}/{TOKEN}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.is_over.set()
            server.shutdown()
