"""A scripted model provider on loopback, which keeps its own bill.

It speaks Chat Completions, Responses, Messages, Gemini's `generateContent` and embeddings. It
shares no code with handrail, so that its bill is a check on handrail's.
"""

import base64
import gzip
import itertools
import json
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.kit import PATIENCE

READ, WRITTEN = 1000, 100  # what a reply is billed as, unless it says otherwise
VECTOR = [0.25, 0.5, 0.75]  # every embedding


@dataclass
class Tool:
    name: str
    arguments: dict


@dataclass
class Error:
    """An error, which is not billed. With status 200 it comes inside a successful response."""

    status: int
    message: str = "trouble"
    code: str = "error"
    headers: dict = field(default_factory=dict)
    body: dict | None = None  # sent in place of the protocol's own form


@dataclass
class Reply:
    """A reply, billed as `read` and `written` tokens. Each further candidate is written again."""

    content: str | Tool | list[Tool]
    read: int = READ
    written: int = WRITTEN
    stop: str | None = None  # the provider's own stop reason
    usage: dict = field(default_factory=dict)  # merged into the usage; the bill does not change
    pieces: int = 1  # how many text deltas a stream has
    gate: threading.Event | None = None  # awaited after the first piece, or before a whole reply
    breaks: Error | str | None = None  # an error, or "drop", at that same place
    reports_usage: bool = True
    extra: dict = field(default_factory=dict)  # merged into the response


class Silence:
    """The request is taken, and never answered."""


class Provider(ThreadingHTTPServer):
    """`script` is a list, whose last reply repeats, or a function of the request.

    `requests`, `paths` and `headers` (with names in lower case) have an item for each model call.
    """

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.billed = ["Hi"], 0
        self.requests, self.paths, self.headers = [], [], []
        self.max_output = None  # the highest output limit that it accepts
        self.bills_silence = self.compresses = False
        self.gates_passed = 0  # by streams
        self.others = []  # the path and the body of each POST that is no model call
        self.count = None  # a function of the request, for the endpoints that count tokens
        self.ids, self.over = itertools.count(), threading.Event()
        self.connections, self._lock = set(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def receive(self, request, path, headers):
        """Record a request, and return how many there have been."""
        with self._lock:
            self.paths.append(path)
            self.headers.append({name.lower(): value for name, value in headers.items()})
            self.requests.append(request)
            return len(self.requests)

    def reply_to(self, request, number):
        if callable(self.script):
            return self.script(request)
        return self.script[min(number, len(self.script)) - 1]

    def bill(self, tokens):
        with self._lock:
            self.billed += tokens


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # so that the headers and the body leave in one packet

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError):  # the client may hang up at any time
            super().handle()
        self.server.connections.discard(self.connection)

    def finish(self):
        with suppress(OSError):
            super().finish()

    def do_GET(self):
        self._send(404, {"error": {"message": f"No such path: {self.path}"}})

    def do_POST(self):
        body, path = self._read_body(), self.path.partition("?")[0]
        if (name := _by_ending(_COUNTERS, path)) and self.server.count:
            self._send(200, {name: self.server.count(json.loads(body))})
        elif protocol := _by_ending(_PROTOCOLS, path):
            self._answer(protocol(json.loads(body), self.path, f"id_{next(self.server.ids)}"))
        else:
            self.server.others.append((self.path, body))
            self.do_GET()

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _answer(self, call):
        server = self.server
        number = server.receive(call.request, self.path, self.headers)
        reply = call.refusal(server.max_output) or server.reply_to(call.request, number)
        if reply is Silence:
            server.bill(call.accept(Reply("")) if server.bills_silence else 0)
            server.over.wait(PATIENCE)
            self.close_connection = True
        elif isinstance(reply, Error):
            self._send_error(call, reply)
        else:
            server.bill(call.accept(reply if isinstance(reply, Reply) else Reply(reply)))
            (self._send_stream if call.is_stream else self._send_whole)(call, call.reply)

    def _send_error(self, call, error):
        if error.status != 200:
            self._send(error.status, error.body or call.error(error), error.headers)
        elif call.is_stream:
            self._start_stream(error.headers)
            self._send_chunk(call.framed([error.body or call.error_event(error)]), is_last=True)
        else:
            self._send(200, error.body or call.error_reply(error), error.headers)

    def _send_whole(self, call, reply):
        if reply.gate:
            reply.gate.wait(PATIENCE)
        if reply.breaks == "drop":
            self.close_connection = True
        elif reply.breaks:
            self._send_error(call, replace(reply.breaks, status=200))
        else:
            self._send(200, call.whole())

    def _send_stream(self, call, reply):
        events = call.events()
        self._start_stream({})
        self._send_chunk(call.framed(itertools.takewhile(lambda e: e is not _PAUSE, events)))
        if reply.gate:
            reply.gate.wait(PATIENCE)
            self.server.gates_passed += 1
        if reply.breaks == "drop":
            self.close_connection = True
        elif error := reply.breaks:
            self._send_chunk(call.framed([error.body or call.error_event(error)]), is_last=True)
        else:
            self._send_chunk(call.framed(e for e in events if e is not _PAUSE), is_last=True)

    def _start_stream(self, headers):
        stream = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        self._send_head(200, stream | headers)

    def _send_chunk(self, text, is_last=False):
        if data := text.encode():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if is_last:
            self.wfile.write(b"0\r\n\r\n")
        self.wfile.flush()

    def _send(self, status, body, headers=None):
        data = json.dumps(body).encode()
        if self.server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            data, headers = gzip.compress(data), {"Content-Encoding": "gzip", **(headers or {})}
        usual = {"Content-Type": "application/json", "Content-Length": len(data)}
        self._send_head(status, usual | (headers or {}))
        self.wfile.write(data)

    def _send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


_PAUSE = object()  # follows each piece among a stream's events


class _Call:
    """One request in one protocol. A subclass gives the reply as `whole()` and as `events()`."""

    limit = None
    candidates = 1

    def __init__(self, request, path, name):
        self.request, self.path, self.name = request, path, name
        self.is_stream = bool(request.get("stream"))

    def refusal(self, max_output):
        """Return the error that the real provider has for this request, if any."""
        if max_output and (self.limit or 0) > max_output:
            return self.too_high(max_output)
        if any(map(_has_ref_with_siblings, self.strict_schemas())):
            return _invalid("Invalid schema: $ref cannot have keywords.")
        return None

    def too_high(self, most):
        return _invalid(
            f"max_tokens is too large: {self.limit}. This model supports at most {most} "
            f"completion tokens, whereas you provided {self.limit}."
        )

    def strict_schemas(self):
        return []

    def accept(self, reply):
        """Fit the reply to the request's output limit, and return the tokens to bill."""
        content = [reply.content] if isinstance(reply.content, Tool) else reply.content
        self.text, self.tools = (content, []) if isinstance(content, str) else ("", content)
        self.is_cut = self.limit is not None and reply.written > self.limit
        if self.is_cut:
            self.text, self.tools = self.text[: len(self.text) * self.limit // reply.written], []
        self.reply, self.read = reply, reply.read
        self.written = (self.limit if self.is_cut else reply.written) * self.candidates
        self.total = self.read + self.written
        return self.total

    def stop(self, *, done, tools, length):
        return length if self.is_cut else self.reply.stop or (tools if self.tools else done)

    def pieces(self):
        count, size = self.reply.pieces, len(self.text)
        return [self.text[size * n // count : size * (n + 1) // count] for n in range(count)]

    def usage_as(self, key, **usage):
        return {key: usage | self.reply.usage} if self.reply.reports_usage else {}

    def call_id(self, index):
        return f"call_{self.name}_{index}"

    def error(self, error):
        return {"error": {"type": error.code, "code": error.code, "message": error.message}}

    def error_reply(self, error):
        return self.error(error)

    def error_event(self, error):
        return self.error(error)

    def framed(self, events):
        return "".join(map(self.frame, events))

    def frame(self, event):
        if isinstance(event, str):
            return f"data: {event}\n\n"
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"


class _ChatCompletion(_Call):
    def __init__(self, request, path, name):
        super().__init__(request, path, name)
        self.limit = request.get("max_completion_tokens") or request.get("max_tokens")
        self.candidates = request.get("n") or 1

    def strict_schemas(self):
        tools = [tool.get("function", {}) for tool in self.request.get("tools") or []]
        output = (self.request.get("response_format") or {}).get("json_schema", {})
        return [part for part in (*tools, output) if part.get("strict")]

    def whole(self):
        message = {"role": "assistant", "content": None if self.tools else self.text}
        if self.tools:
            message["tool_calls"] = self._tool_calls()
        choices = self._choices(message=message, finish_reason=self._finish_reason())
        return self._body("chat.completion", choices) | self._usage()

    def events(self):
        yield self._chunk({"role": "assistant", "content": ""})
        calls = [{"tool_calls": [{"index": n, **c}]} for n, c in enumerate(self._tool_calls())]
        for delta in calls or [{"content": piece} for piece in self.pieces()]:
            yield self._chunk(delta)
            yield _PAUSE
        yield self._chunk({}, self._finish_reason())
        if (self.request.get("stream_options") or {}).get("include_usage") and self._usage():
            yield self._body("chat.completion.chunk", []) | self._usage()
        yield "[DONE]"

    def _chunk(self, delta, reason=None):
        return self._body("chat.completion.chunk", self._choices(delta=delta, finish_reason=reason))

    def _body(self, kind, choices):
        head = {"id": self.name, "object": kind, "created": 1, "model": self.request["model"]}
        return {**head, "choices": choices, **self.reply.extra}

    def _choices(self, **choice):
        return [{"index": n, **choice} for n in range(self.candidates)]

    def _tool_calls(self):
        return [
            {"id": self.call_id(n), "type": "function", "function": _function(tool)}
            for n, tool in enumerate(self.tools)
        ]

    def _finish_reason(self):
        return self.stop(done="stop", tools="tool_calls", length="length")

    def _usage(self):
        return self.usage_as(
            "usage",
            prompt_tokens=self.read,
            completion_tokens=self.written,
            total_tokens=self.total,
        )


class _Response(_Call):
    """`Reply.stop` is the reason in `incomplete_details`. A tool "a.b" is b in the namespace a."""

    def __init__(self, request, path, name):
        super().__init__(request, path, name)
        self.limit, self._sequence = request.get("max_output_tokens"), itertools.count()

    def refusal(self, max_output):
        if self.limit is not None and self.limit < 16:
            return _invalid(
                "Invalid 'max_output_tokens': integer below minimum value. "
                f"Expected a value >= 16, but got {self.limit} instead."
            )
        return super().refusal(max_output)

    def strict_schemas(self):
        output = (self.request.get("text") or {}).get("format") or {}
        return [part for part in (*(self.request.get("tools") or []), output) if part.get("strict")]

    def whole(self):
        reason = self.stop(done=None, tools=None, length="max_output_tokens")
        usage = self.usage_as(
            "usage",
            input_tokens=self.read,
            input_tokens_details={"cached_tokens": 0, "cache_write_tokens": 0},
            output_tokens=self.written,
            output_tokens_details={"reasoning_tokens": 0},
            total_tokens=self.total,
        )
        ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        body = self._body("completed") | (ending if reason else {})
        return {**body, "output": self._items(), **usage, **self.reply.extra}

    def events(self):
        whole = self.whole()
        yield self._event("created", response=self._body("in_progress"))
        for index, item in enumerate(self._items()):
            place = {"item_id": item["id"], "output_index": index}
            empty = {"arguments": ""} if self.tools else {"content": []}
            opened = {**item, **empty, "status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=opened)
            yield from (self._call_events if self.tools else self._text_events)(item, place)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(whole["status"], response=whole)

    def _call_events(self, item, place):
        name, arguments = item["name"], item["arguments"]
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        yield _PAUSE
        yield self._event("function_call_arguments.done", **place, name=name, arguments=arguments)

    def _text_events(self, item, place):
        [part], place = item["content"], {**place, "content_index": 0}
        yield self._event("content_part.added", **place, part={**part, "text": ""})
        for piece in self.pieces():
            yield self._event("output_text.delta", **place, delta=piece, logprobs=[])
            yield _PAUSE
        yield self._event("output_text.done", **place, text=self.text, logprobs=[])
        yield self._event("content_part.done", **place, part=part)

    def _event(self, kind, **fields):
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _items(self):
        head = {"status": "incomplete" if self.is_cut else "completed"}
        text = {"type": "output_text", "text": self.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{self.name}", "role": "assistant"}
        calls = [head | self._function_call(n, tool) for n, tool in enumerate(self.tools)]
        return calls or [{**head, **message, "content": [text]}]

    def _function_call(self, index, tool):
        namespace, _, name = tool.name.rpartition(".")
        ids = {"id": f"fc_{self.name}_{index}", "call_id": self.call_id(index)}
        item = {"type": "function_call", **ids, **_function(tool), "name": name}
        return item | ({"namespace": namespace} if namespace else {})

    def _body(self, status):
        return {
            "id": f"resp_{self.name}",
            "object": "response",
            "created_at": 1,
            "model": self.request.get("model"),
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def error_reply(self, error):
        return self._body("failed") | {"error": {"code": error.code, "message": error.message}}

    def error_event(self, error):
        return self._event("failed", response=self.error_reply(error))


class _Message(_Call):
    def __init__(self, request, path, name):
        super().__init__(request, path, name)
        self.limit = request.get("max_tokens")

    def refusal(self, max_output):
        if self.limit is None:
            return _invalid("max_tokens: Field required")
        if self.limit <= (self.request.get("thinking") or {}).get("budget_tokens", -1):
            return _invalid("`max_tokens` must be greater than `thinking.budget_tokens`.")
        return super().refusal(max_output)

    def too_high(self, most):
        return _invalid(
            f"max_tokens: {self.limit} > {most}, which is the maximum allowed number of output "
            f"tokens for {self.request['model']}"
        )

    def whole(self):
        head = {"id": self.name, "type": "message", "role": "assistant"}
        body = {"model": self.request["model"], "content": self._blocks(), **self._ending()}
        return {**head, **body, **self._usage(), **self.reply.extra}

    def events(self):
        opening = self.whole() | {"content": [], "stop_reason": None}
        if "usage" in opening:
            opening["usage"] |= {"output_tokens": 1}
        yield {"type": "message_start", "message": opening}
        for index, block in enumerate(self._blocks()):
            empty = {"input": {}} if self.tools else {"text": ""}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for delta in self._deltas(block):
                yield {"type": "content_block_delta", "index": index, "delta": delta}
                yield _PAUSE
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": self._ending(), **self._usage()}
        yield {"type": "message_stop"}

    def _deltas(self, block):
        if self.tools:
            return [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        return [{"type": "text_delta", "text": piece} for piece in self.pieces()]

    def _blocks(self):
        return [
            {"type": "tool_use", "id": self.call_id(n), "name": tool.name, "input": tool.arguments}
            for n, tool in enumerate(self.tools)
        ] or [{"type": "text", "text": self.text}]

    def _ending(self):
        reason = self.stop(done="end_turn", tools="tool_use", length="max_tokens")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self):
        return self.usage_as("usage", input_tokens=self.read, output_tokens=self.written)

    def error(self, error):
        return {"type": "error", "error": {"type": error.code, "message": error.message}}


class _GeminiContent(_Call):
    def __init__(self, request, path, name):
        super().__init__(request, path, name)
        config = request.get("generationConfig") or request.get("generation_config") or {}
        self.limit = config.get("maxOutputTokens") or config.get("max_output_tokens")
        self.candidates = config.get("candidateCount") or config.get("candidate_count") or 1
        self.model, _, method = path.partition("?")[0].rpartition("/")[2].rpartition(":")
        self.is_stream = method == "streamGenerateContent"

    def too_high(self, most):
        message = (
            f"Unable to submit request because it has a maxOutputTokens value of {self.limit} but "
            f"the supported range is from 1 (inclusive) to {most + 1} (exclusive)."
        )
        return Error(400, message, "INVALID_ARGUMENT")

    def whole(self):
        return self._ending(self._function_calls() or [{"text": self.text}])

    def events(self):
        so_far = {"promptTokenCount": self.read, "totalTokenCount": self.read}
        usage = {"usageMetadata": so_far} if self.reply.reports_usage else {}
        for part in self._function_calls() or [{"text": piece} for piece in self.pieces()]:
            yield self._body([part]) | usage
            yield _PAUSE
        yield self._ending([{"text": ""}])

    def _ending(self, parts):
        reason = self.stop(done="STOP", tools="STOP", length="MAX_TOKENS")
        usage = self.usage_as(
            "usageMetadata",
            promptTokenCount=self.read,
            candidatesTokenCount=self.written,
            totalTokenCount=self.total,
        )
        return self._body(parts, finishReason=reason) | usage | self.reply.extra

    def _body(self, parts, **ending):
        candidate = {"content": {"role": "model", "parts": parts}, **ending}
        candidates = [{**candidate, "index": n} for n in range(self.candidates)]
        return {"candidates": candidates, "modelVersion": self.model, "responseId": self.name}

    def _function_calls(self):
        return [{"functionCall": {"name": t.name, "args": t.arguments}} for t in self.tools]

    def error(self, error):
        inside = {"RESOURCE_EXHAUSTED": 429, "UNAVAILABLE": 503}.get(error.code, 500)
        code = inside if error.status == 200 else error.status
        return {"error": {"code": code, "message": error.message, "status": error.code}}


class _Embedding(_Call):
    candidates = 0  # nothing is written

    def whole(self):
        given, vector = self.request["input"], VECTOR
        is_batch = isinstance(given, list) and not isinstance(given[0], int)
        if self.request.get("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(VECTOR)}f", *VECTOR)).decode()
        count = len(given) if is_batch else 1
        data = [{"object": "embedding", "index": n, "embedding": vector} for n in range(count)]
        usage = self.usage_as("usage", prompt_tokens=self.read, total_tokens=self.read)
        body = {"object": "list", "model": self.request["model"], "data": data}
        return body | usage | self.reply.extra


class _GeminiEmbedding(_GeminiContent):
    def __init__(self, request, path, name):
        super().__init__(request, path, name)
        self.candidates = 0  # nothing is written

    def whole(self):
        one, batch = {"values": VECTOR}, self.request.get("requests")
        body = {"embeddings": [one] * len(batch)} if batch else {"embedding": one}
        return body | self.usage_as("usageMetadata", promptTokenCount=self.read) | self.reply.extra


def _function(tool):
    return {"name": tool.name, "arguments": json.dumps(tool.arguments)}


def _invalid(message):
    return Error(400, message, "invalid_request_error")


def _has_ref_with_siblings(schema):
    if isinstance(schema, dict):
        is_one = isinstance(schema.get("$ref"), str) and len(schema) > 1
        return is_one or _has_ref_with_siblings(list(schema.values()))
    return isinstance(schema, list) and any(map(_has_ref_with_siblings, schema))


def _by_ending(table, path):
    return next((value for ending, value in table.items() if path.endswith(ending)), None)


_PROTOCOLS = {
    "/chat/completions": _ChatCompletion,
    "/responses": _Response,
    "/messages": _Message,
    ":generateContent": _GeminiContent,
    ":streamGenerateContent": _GeminiContent,
    "/embeddings": _Embedding,
    ":embedContent": _GeminiEmbedding,
    ":batchEmbedContents": _GeminiEmbedding,
}
_COUNTERS = {
    "/responses/input_tokens": "input_tokens",
    "/messages/count_tokens": "input_tokens",
    ":countTokens": "totalTokens",
}
