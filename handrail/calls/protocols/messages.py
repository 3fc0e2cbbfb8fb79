"""Anthropic's Messages API, also as Vertex AI serves it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from handrail.calls.protocols import usage
from handrail.calls.protocols.prompt import ASSUMED_SEARCHES, Prompt
from handrail.calls.protocols.protocol import Outcome, Part, Protocol, Stream, Terms
from handrail.calls.protocols.streams import (
    OrderedStream,
    append_text,
    dict_at,
    joined,
    list_at,
    named_event,
    update,
)
from handrail.calls.protocols.values import (
    as_count,
    as_dict,
    as_dicts,
    as_text,
    only,
    parsed,
    without,
)
from handrail.models import Json

_VERTEX = re.compile(r"/models/(?!count-tokens)([^/:]+):(?:rawPredict|streamRawPredict)$")

# The tools that the caller runs, and the most tokens of the definitions that the provider adds.
_CLIENT_TOOLS = {
    "custom": 0,
    "bash": 400,
    "text_editor": 1_000,
    "computer": 2_000,
    "memory": 2_500,
    "computer_toolset": 8_000,
    "browser_toolset": 8_000,
}
_COUNTED_FIELDS = (
    *("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config"),
    *("output_format", "context_management", "anthropic_version"),
)
_STOPS: dict[str, str | None] = {
    **dict.fromkeys(("", "end_turn", "stop_sequence", "tool_use")),
    "max_tokens": "length",
    "server_timeout": "pause_turn",
}
_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")


class Messages(Protocol):
    name = "messages"
    provider = "anthropic"
    transport_fields = ("stream", "metadata")

    def matches(self, path: str, body: Json) -> bool:
        if not isinstance(body.get("messages"), list):
            return False
        if _VERTEX.search(path):
            return "anthropic_version" in body
        return path.endswith("/messages") and "model" in body and "max_tokens" in body

    def terms(self, path: str, body: Json) -> Terms:
        vertex, tools = _VERTEX.search(path), as_dicts(body.get("tools"))
        prompt = Prompt(vertex[1] if vertex else as_text(body.get("model")), caches_by_itself=False)
        output_format = as_dict(body.get("output_config")).get("format")
        prompt.add_tools([*tools, output_format, body.get("output_format")])
        prompt.add_content([body.get("system"), body.get("messages")])
        prompt.add_cache_mark(body.get("cache_control"))
        for tool in tools:
            prompt.overhead += _CLIENT_TOOLS.get(_tool_type(tool), 0)
            if _tool_type(tool) == "web_search":
                most = as_count(tool.get("max_uses")) or ASSUMED_SEARCHES
                prompt.worst_counts["web_searches"] = most
        prompt.is_open_ended |= _works_on_server(body)
        terms = prompt.terms(
            body.get("max_tokens"),
            thinking=as_dict(body.get("thinking")).get("budget_tokens"),
            continues=as_dict(body.get("thread")).get("previous_message_id"),
            tier=body.get("speed"),
        )
        # A limit of 0 asks only to fill the cache.
        return replace(terms, limit=0, least=0) if body.get("max_tokens") == 0 else terms

    def with_limit(self, body: Json, tokens: int) -> Json:
        return body | {"max_tokens": tokens}

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        if _works_on_server(body) or as_dict(body.get("thread")).get("previous_message_id"):
            return None
        counted = only(body, *_COUNTED_FIELDS)
        if vertex := _VERTEX.search(path):
            path = f"{path[: vertex.start()]}/models/count-tokens:rawPredict"
            return path, counted | {"model": vertex[1]}
        return f"{path.rstrip('/')}/count_tokens", counted

    def counted(self, response: Json) -> int | None:
        return as_count(response.get("input_tokens")) or None

    def outcome(self, response: Json) -> Outcome:
        blocks, used = as_dicts(response.get("content")), as_dict(response.get("usage"))
        iterations = tuple(
            (as_text(each.get("model")) or None, +_counts(each))
            for each in as_dicts(used.get("iterations"))
        )
        # The totals leave out some iterations, such as a compaction, and iterations have no fees.
        counts = _counts(used) | sum((each for _, each in iterations), Counter[str]())
        reason, speed = as_text(response.get("stop_reason")), as_text(used.get("speed"))
        is_in_the_us = used.get("inference_geo") == "us"
        return Outcome(
            counts=usage.reported(counts),
            stop=_STOPS.get(reason, reason),
            text="".join(as_text(block.get("text")) for block in blocks),
            tool_calls=tuple(
                (as_text(block.get("name")), block["input"]) for block in blocks if "input" in block
            ),
            model=as_text(response.get("model")) or None,
            tier=f"{speed or 'standard'} us" if is_in_the_us else speed or None,
            id=as_text(response.get("id")) or None,
            iterations=iterations,
        )

    def stream(self, body: Json) -> Stream:
        return _Events()

    def events(self, body: Json, response: Json) -> Iterator[bytes]:
        return map(named_event, _events(response))


class _Events(OrderedStream):
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}

    def _read(self, event: Json) -> Part:
        index, delta = as_count(event.get("index")), as_dict(event.get("delta"))
        match event.get("type"):
            case "message_start":
                self._message = joined(as_dict(event.get("message")))
                self._blocks = dict(enumerate(as_dicts(self._message.get("content"))))
                return "content" if self._blocks else "opening"
            case "content_block_start":
                block = self._blocks[index] = joined(as_dict(event.get("content_block")))
                if block.get("type") == "fallback":
                    update(self._message, only(as_dict(block.get("to")), "model"))
                return "content" if any(without(block, "type").values()) else "opening"
            case "content_block_delta":
                _add_delta(self._blocks.setdefault(index, {}), delta)
                return "content"
            case "content_block_stop" if event.get("incomplete"):
                self._message["incomplete_content"] = [_incomplete(self._blocks.pop(index, {}))]
                return "content"
            case "message_delta":
                update(self._message, delta | without(event, "type", "delta", "usage"))
                update(dict_at(self._message, "usage"), as_dict(event.get("usage")))
                return "ending"
            case "message_stop":
                self.is_complete = "error" not in self._message
                return "ending"
            case kind if kind == "error" or event.get("error"):
                self._message |= {"type": "error", "error": event.get("error") or event}
                return "ending"
        return "opening"

    def response(self) -> Json:
        blocks = [joined(self._blocks[index]) for index in sorted(self._blocks)]
        for block in blocks:
            if isinstance(arguments := parsed(block.pop("partial_json", None)), dict):
                block["input"] = arguments
        return self._message | {"content": blocks}


def _add_delta(block: Json, delta: Json) -> None:
    for key, value in without(delta, "type", "estimated_tokens").items():
        if key == "citation":
            list_at(block, "citations").append(value)
        elif key in ("text", "thinking", "partial_json"):
            append_text(block, key, as_text(value))
        else:
            block[key] = value


def _incomplete(block: Json) -> Json:
    """Return a block that the provider left unfinished, in the form of a reply without a stream."""
    fields: Json = joined(without(block, "id", "input", "signature"))
    if "id" in block:
        fields = {"tool_use_id": block["id"], "partial_json": ""} | fields
    return fields | {"type": f"incomplete_{block.get('type')}"}


def _events(response: Json) -> Iterator[Json]:
    used, stop = as_dict(response.get("usage")), only(response, *_STOP_FIELDS)
    opening = response | dict.fromkeys(stop) | {"content": [], "usage": used | {"output_tokens": 0}}
    yield {"type": "message_start", "message": without(opening, "error")}
    for index, block in enumerate(as_dicts(response.get("content"))):
        empty, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    if error := response.get("error"):
        yield {"type": "error", "error": error}
        return
    ending = {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 0} | used}
    yield ending | only(response, "context_management")
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[Json, list[Json]]:
    """Return the fields that are empty when a block starts, and the deltas that fill them."""
    match block:
        case {"type": "text", "text": text}:
            citations = as_dicts(block.get("citations"))
            deltas = [{"type": "citations_delta", "citation": each} for each in citations]
            empty: Json = {"text": "", "citations": []} if citations else {"text": ""}
            return empty, [*deltas, {"type": "text_delta", "text": text}]
        case {"type": "thinking", "thinking": thinking}:
            return {"thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": thinking},
                {"type": "signature_delta", "signature": block.get("signature", "")},
            ]
        case {"type": "compaction"}:
            fields = only(block, "content", "encrypted_content")
            return dict.fromkeys(fields), [{"type": "compaction_delta"} | fields]
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "input": arguments}:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
            return {"input": {}}, [delta]
    return {}, []


def _counts(used: Json) -> Counter[str]:
    return usage.extract("anthropic", "default", used)


def _tool_type(tool: Json) -> str:
    """Return the type of a tool, without the date of its version."""
    return as_text(tool.get("type")).rstrip("_0123456789") or "custom"


def _works_on_server(body: Json) -> bool:
    """Return whether the provider may run tools, or sample a model more than once."""
    edits = as_dicts(as_dict(body.get("context_management")).get("edits"))
    return (
        any(only(body, "mcp_servers", "container", "compaction", "fallbacks").values())
        or any(as_text(edit.get("type")).startswith("compact") for edit in edits)
        or any(_tool_type(tool) not in _CLIENT_TOOLS for tool in as_dicts(body.get("tools")))
    )
