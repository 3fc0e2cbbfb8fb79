"""Read model calls as a conversation, in whichever protocol they were made.

The protocols differ in their names more than in their shapes, so one reader takes them all. It
accepts any JSON, and shows what it does not know as it is.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from handrail.errors import plural
from handrail.models import CallRecord, Json, Usage
from handrail.models.spend import NO_USAGE
from handrail.views.text import duration

RowKind = Literal["call", "note", "text", "thinking", "tools", "tool call", "tool result", "error"]

_ROLES = {"model": "assistant", "function": "tool"}
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_MESSAGE_KEYS = ("messages", "input", "contents", "content", "requests")
_STOP_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_MEDIA = ("image", "audio", "video", "document", "file", "screenshot")
_GEMINI_MEDIA = ("inlineData", "inline_data", "fileData", "file_data")
_MEDIA_TYPE = re.compile(r"\b(?:image|audio|video|application|text)/[\w.+-]{1,40}")
_ENCODED = re.compile(r"[\w+/=-]{1000,}")
_BOOKKEEPING = ("type", "id", "call_id", "tool_use_id", "status", "name", "cache_control")


class Row(NamedTuple):
    """A part of a message, or a line about the conversation: a `call` begins, or a `note`."""

    kind: RowKind
    text: str
    role: str = ""
    name: str = ""
    """The name of the tool, or those of all the tools that are offered."""
    call_id: str = ""

    @property
    def label(self) -> str:
        return self.role if self.kind == "text" else self.kind


def conversation(calls: Iterable[CallRecord]) -> Iterator[Row]:
    """Yield the calls' requests and replies. A message that an earlier call had is left out."""
    reader = _Reader()
    for number, call in enumerate(calls, 1):
        yield Row("call", call_line(call), name=f"call {number}")
        yield from reader.new_rows(call)


def message_rows(messages: Iterable[Json]) -> list[Row]:
    """Read messages that are in no call, such as those in a graph's state."""
    reader, rows = _Reader(), list[Row]()
    for message in messages:
        role, speaker = str(message.get("role") or "other"), str(message.get("name") or "")
        for row in [*_message_rows(role, message)] or [Row("text", "", role)]:
            rows.append(row._replace(name=speaker) if row.kind == "text" else reader.named(row))
    return rows


def call_line(call: CallRecord) -> str:
    """Describe a call in one line: its model, its cost and how it ended."""
    if call.kind == "function":
        ending = ", failed" if has_failed(call) else ""
        return f"{call.request.get('function')}(), {duration(call.seconds)}{ending}"
    usage = Usage(tokens=call.tokens, usd=call.usd)
    if has_failed(call):
        ending = "failed" if call.status == 200 else f"failed with status {call.status}"
    elif call.ending != "whole":
        ending = f"{call.ending} before its end"
    elif call.cut_at:
        ending = f"cut off by the budget at {call.cut_at:,} tokens"
    else:
        ending = _stop_reason(call.response)
    cost = str(usage) if usage != NO_USAGE else "" if has_failed(call) else "no usage reported"
    model = call.model + " (for a check)" * (call.kind == "check")
    return ", ".join(filter(None, [model, cost, duration(call.seconds), ending]))


def has_failed(call: CallRecord) -> bool:
    replies = [call.response, *_dicts(call.response.get("choices"))]
    return call.status >= 300 or any(each.get("error") for each in replies)


def reply_rows(call: CallRecord) -> Iterator[Row]:
    response = call.response
    if call.kind == "function" and "result" in response:
        yield Row("tool result", _text(response["result"]))
    choices = [*_dicts(response.get("choices")), *_dicts(response.get("candidates"))]
    for choice in choices:
        yield from _rows("assistant", choice.get("message") or choice.get("content"))
    yield from _rows("assistant", response.get("output"))
    if response.keys() & {"content", "tool_calls"}:
        yield from _message_rows("assistant", response)
    if has_failed(call):
        error = next((each["error"] for each in (response, *choices) if each.get("error")), None)
        yield Row("error", _text(_dict(error).get("message") or error or response))
    elif vectors := next(filter(None, map(response.get, ("data", "embeddings", "embedding"))), 0):
        yield Row("text", f"[{plural(len(_list(vectors)), 'embedding')}]", "assistant")


def shortened(rows: list[Row], each: int, total: int) -> list[Row]:
    """Keep the first and the last rows, within `total` characters if each has at most `each`."""

    def fitting(ordered: Iterable[Row]) -> int:
        count = size = 0
        for row in ordered:
            if (size := size + row_size(row, each)) > total // 2:
                break
            count += 1
        return count

    start, end = fitting(rows), len(rows) - fitting(reversed(rows))
    if start >= end:
        return rows
    calls = sum(row.kind == "call" for row in rows[start:end])
    left_out = f"{plural(end - start - calls, 'message')} and the start of {plural(calls, 'call')}"
    return [*rows[:start], Row("note", f"Left out here: {left_out}."), *rows[end:]]


def row_size(row: Row, limit: int) -> int:
    """Estimate the characters that a row takes in a page, with its markup."""
    return min(len(row.text), limit) + min(len(row.name), limit) + 150


class _Reader:
    """Remembers what the calls so far have shown."""

    def __init__(self) -> None:
        self._shown: set[tuple[Row, int]] = set()
        self._tool_names: dict[str, str] = {}
        self._parsed: dict[int, tuple[object, list[Row]]] = {}
        """By `id`, since stored calls share the messages that they repeat."""

    def new_rows(self, call: CallRecord) -> Iterator[Row]:
        times = Counter[Row]()

        def is_repeated(row: Row) -> bool:
            # Some agents give a tool call a new id when they send it back.
            same = row._replace(call_id="") if row.kind == "tool call" else row
            times[same] += 1  # a message that is said twice in one conversation is shown twice
            was_shown = (same, times[same]) in self._shown
            self._shown.add((same, times[same]))
            return was_shown

        for were_shown, rows in groupby(self._request_rows(call.request), is_repeated):
            if were_shown:
                yield Row("note", f"{plural(len([*rows]), 'message')} from above")
            else:
                yield from map(self.named, rows)
        for row in reply_rows(call):
            is_repeated(row)
            yield self.named(row)

    def _request_rows(self, request: Json) -> Iterator[Row]:
        if "function" in request:
            yield Row("tool call", _text(request.get("arguments")), name=str(request["function"]))
        yield from _tools_row(request.get("tools") or request.get("functions"))
        for key in _SYSTEM_KEYS:
            yield from (row._replace(role="system") for row in _rows("system", request.get(key)))
        for key in _MESSAGE_KEYS:
            messages = _list(request.get(key))
            if messages and isinstance(messages[0], int):  # text to embed, given as tokens
                messages = [messages]
            for message in messages:
                if id(message) not in self._parsed:
                    self._parsed[id(message)] = message, [*_rows("user", message)]
                yield from self._parsed[id(message)][1]

    def named(self, row: Row) -> Row:
        """Give a tool's result the name of the tool, which most protocols leave out."""
        if row.kind == "tool call" and row.call_id:
            self._tool_names[row.call_id] = row.name
        return row._replace(name=row.name or self._tool_names.get(row.call_id, ""))


def _rows(role: str, value: object) -> Iterator[Row]:
    """Read a message, a part of one, or a list of either."""
    if isinstance(value, list) and value and isinstance(value[0], int):
        yield Row("text", f"[{plural(len(value), 'token')}]", role)
    elif isinstance(value, list):
        for item in value:
            yield from _rows(role, item)
    elif not isinstance(value, dict):
        yield from [Row("text", _text(value), role)] if value else ()
    elif value.get("type", "message") == "message" and value.keys() & {"role", "parts", "content"}:
        yield from _message_rows(role, value)
    elif "type" in value:
        yield from _typed_rows(role, str(value["type"]), value)
    else:
        yield from _untyped_rows(role, value)


def _message_rows(role: str, message: Json) -> Iterator[Row]:
    role = str(message.get("role") or role)
    role, content = _ROLES.get(role, role), message.get("content", message.get("parts"))
    if role == "tool" and "content" in message:
        yield _tool_result(message, content)
        return
    extra = _dict(message.get("additional_kwargs")) | message
    if thinking := extra.get("reasoning_content") or extra.get("reasoning"):
        yield Row("thinking", _text(thinking))
    rows = [*_rows(role, content), *_rows(role, extra.get("refusal"))]
    yield from rows
    # LangChain may have a tool call both in the content and beside it.
    in_content = {row.call_id for row in rows if row.call_id}
    for key in ("tool_calls", "invalid_tool_calls", "function_call"):
        calls = map(_tool_call, _dicts(message.get(key)))
        yield from (row for row in calls if row.call_id not in in_content)


def _typed_rows(role: str, kind: str, part: Json) -> Iterator[Row]:
    """Read a part that names its type, as those of OpenAI, Anthropic and LangChain do."""
    if kind in ("text", "refusal") or kind.endswith("_text"):
        yield from _rows(role, part.get("text") or part.get("refusal"))
    elif "thinking" in kind or "reasoning" in kind:
        thoughts = [part.get(key) for key in ("thinking", "reasoning", "summary", "content")]
        yield Row("thinking", _joined(thoughts) or "[not shown by the provider]")
    elif kind.endswith(("_call", "tool_use")):
        yield _tool_call(part)
    elif kind.endswith(("_output", "tool_result")):
        yield _tool_result(part, part.get("output", part.get("content")))
    elif "tools" in part:
        yield from _tools_row(part["tools"])
    elif media := next((each for each in _MEDIA if each in kind.split("_")), None):
        yield Row("text", _media_label(media, part), role)
    else:
        yield Row("text", _text(part), role)


def _untyped_rows(role: str, part: Json) -> Iterator[Row]:
    """Read a part that is known by its keys, as those of Gemini are."""
    if "text" in part and part.get("thought"):
        yield Row("thinking", _text(part["text"]))
    elif "text" in part:
        yield from _rows(role, part["text"])
    elif call := _dict(part.get("functionCall") or part.get("function_call")):
        yield _tool_call(call)
    elif result := _dict(part.get("functionResponse") or part.get("function_response")):
        yield _tool_result(result, [_text(result.get("response")), result.get("parts")])
    elif part.keys() & _GEMINI_MEDIA:
        yield Row("text", _media_label("file", part), role)
    else:
        yield Row("text", _text(part), role)


def _tool_call(part: Json) -> Row:
    call = _dict(part.get("function") or part.get("custom")) or part
    given = (call[key] for key in ("arguments", "args", "input", "action") if key in call)
    arguments = next(given, {key: call[key] for key in call if key not in _BOOKKEEPING})
    if isinstance(arguments, str):
        try:  # so that it equals itself when it is sent back with other spacing
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = str(arguments)
    name, call_id = call.get("name") or part.get("type"), part.get("call_id") or part.get("id")
    return Row("tool call", _text(arguments), name=str(name or ""), call_id=str(call_id or ""))


def _tool_result(part: Json, content: object) -> Row:
    ids = map(part.get, ("tool_call_id", "tool_use_id", "call_id", "id"))
    name, call_id = str(part.get("name") or ""), str(next(filter(None, ids), ""))
    text = "[error] " * bool(part.get("is_error")) + _joined(content)
    return Row("tool result", text, name=name, call_id=call_id)


def _tools_row(tools: object) -> Iterator[Row]:
    if found := [*_tools(tools)]:
        names = (str(tool.get("name") or tool.get("type") or min(tool)) for tool in found)
        yield Row("tools", "\n".join(map(_text, found)), name=", ".join(names))


def _tools(tools: object) -> Iterator[Json]:
    for tool in filter(None, _dicts(tools)):
        keys = ("function", "custom", "functionDeclarations", "function_declarations", "tools")
        inner = next(filter(None, map(tool.get, keys)), None)
        yield from _tools(inner) if inner else [tool]


def _media_label(media: str, part: Json) -> str:
    """Name an image or a file, without its data."""
    text = json.dumps(part)
    found, encoded = _MEDIA_TYPE.search(text), sum(map(len, _ENCODED.findall(text)))
    address = re.search(r'"((?:https?|gs)://[^"]{1,200})', text)
    about = address[1] if address else f"{encoded * 3 / 4000:,.0f} kB" if encoded else ""
    return f"[{', '.join(filter(None, [found[0] if found else media, about]))}]"


def _stop_reason(response: Json) -> str:
    choices = [*_dicts(response.get("choices")), *_dicts(response.get("candidates"))]
    places = [response, _dict(response.get("response_metadata")), *choices]
    reasons = [
        *(place.get(key) for place in places for key in _STOP_KEYS),
        _dict(response.get("promptFeedback")).get("blockReason"),
        _dict(response.get("incomplete_details")).get("reason"),
        response.get("status"),
    ]
    return str(next(filter(None, reasons), ""))[:100]


def _joined(content: object) -> str:
    return "\n".join(row.text for row in _rows("", content))


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return _ENCODED.sub(lambda found: f"[{len(found[0]):,} characters of data]", text)


def _dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _dicts(value: object) -> list[Json]:
    return [item for item in _list(value) if isinstance(item, dict)]
