"""A model server on loopback that speaks OpenAI's and Anthropic's protocols, from a script."""

import itertools
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.kit import PATIENCE

READ, WRITTEN = 1000, 100  # what each reply is billed as


@dataclass
class Tool:
    name: str
    arguments: dict


@dataclass
class Error:
    status: int
    message: str = "trouble"
    code: str = "error"
    headers: dict = field(default_factory=dict)


class Silence:
    """The request is taken, and never answered."""


class Provider(ThreadingHTTPServer):
    """`script` is a list, whose last reply repeats, or a function of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.billed = ["Hi"], [], 0
        self.ids, self.over = itertools.count(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.shutdown()
        self.server_close()

    def reply_to(self, request):
        self.requests.append(request)
        if callable(self.script):
            return self.script(request)
        return self.script[min(len(self.requests), len(self.script)) - 1]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        protocol = _PROTOCOLS.get(self.path.partition("?")[0])
        reply = self.server.reply_to(request) if protocol else Error(404)
        if reply is Silence:
            self.server.over.wait(PATIENCE)
        elif isinstance(reply, Error):
            error = {"type": reply.code, "code": reply.code, "message": reply.message}
            self._send(reply.status, json.dumps({"type": "error", "error": error}), reply.headers)
        else:
            self.server.billed += READ + WRITTEN
            whole, events = protocol(request, reply, f"id_{next(self.server.ids)}")
            if request.get("stream"):
                named = ((f"event: {e['type']}\n" if "type" in e else "", e) for e in events)
                body = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in named)
                self._send(200, body, {"Content-Type": "text/event-stream"})
            else:
                self._send(200, json.dumps(whole), {})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())


def _chat_completion(request, reply, name):
    message = {"role": "assistant", "content": reply}
    if isinstance(reply, Tool):
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        call = {"id": name, "type": "function", "function": function}
        message |= {"content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": READ, "completion_tokens": WRITTEN, "total_tokens": READ + WRITTEN}
    head = {"id": name, "model": request["model"]}
    events = [{**head, "choices": [{"index": 0, "delta": message, "finish_reason": "stop"}]}]
    if request.get("stream_options", {}).get("include_usage"):
        events.append({**head, "choices": [], "usage": usage})
    return {
        **head,
        "choices": [{"message": message, "finish_reason": "stop"}],
        "usage": usage,
    }, events


def _response(request, reply, name):
    if isinstance(reply, Tool):
        arguments = json.dumps(reply.arguments)
        item = {
            "type": "function_call",
            "call_id": name,
            "name": reply.name,
            "arguments": arguments,
        }
    else:
        content = [{"type": "output_text", "text": reply}]
        item = {"type": "message", "id": name, "role": "assistant", "content": content}
    usage = {"input_tokens": READ, "output_tokens": WRITTEN, "total_tokens": READ + WRITTEN}
    return None, [
        {"type": "response.created", "response": {"id": name}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": name, "usage": usage}},
    ]


def _message(request, reply, name):
    if isinstance(reply, Tool):
        block, stop = {"type": "tool_use", "id": name, "name": reply.name, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        block, stop = {"type": "text", "text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": reply}
    usage = {"input_tokens": READ, "output_tokens": WRITTEN}
    head = {"id": name, "type": "message", "role": "assistant", "model": request["model"]}
    opening = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
    return {**head, "content": [{**block, "text": reply}], "stop_reason": stop, "usage": usage}, [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


_PROTOCOLS = {
    "/v1/chat/completions": _chat_completion,
    "/v1/responses": _response,
    "/v1/messages": _message,
}
