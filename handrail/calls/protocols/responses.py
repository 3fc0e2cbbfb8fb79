"""OpenAI's Responses API."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from handrail.calls.protocols import usage
from handrail.calls.protocols.chat_completions import model_of
from handrail.calls.protocols.prompt import ASSUMED_SEARCHES, Prompt
from handrail.calls.protocols.protocol import Outcome, Part, Protocol, Stream, Terms
from handrail.calls.protocols.streams import (
    OrderedStream,
    append_text,
    joined,
    list_at,
    named_event,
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

# The tools that the caller runs, and the most tokens of the definitions that the provider adds.
_CLIENT_TOOLS = {"function": 0, "custom": 0, "namespace": 0} | dict.fromkeys(
    ("local_shell", "shell", "apply_patch", "tool_search", "computer", "computer_use_preview"), 2000
)
_FEES = {"web_search": "web_searches", "file_search": "storage_searches"}
_COUNTED_FIELDS = (
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls"),
    *("conversation", "previous_response_id", "reasoning", "text", "truncation"),
)
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ANNOUNCEMENTS = ("response.created", "response.queued", "response.in_progress")

# For a type of item or part: the field that is streamed, and the name of its events.
_STREAMED = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
    "output_text": ("text", "response.output_text"),
    "refusal": ("refusal", "response.refusal"),
    "reasoning_text": ("text", "response.reasoning_text"),
    "summary_text": ("text", "response.reasoning_summary_text"),
}
_DELTAS = {f"{name}.delta": field for field, name in _STREAMED.values()}
_PART_LISTS = {"summary": "response.reasoning_summary_part", "content": "response.content_part"}


class Responses(Protocol):
    name = "responses"
    provider = "openai"
    transport_fields = (
        "stream",
        "stream_options",
        "user",
        "metadata",
        "client_metadata",
        "safety_identifier",
        "prompt_cache_key",
    )

    def matches(self, path: str, body: Json) -> bool:
        has_input = only(body, "input", "previous_response_id", "conversation", "instructions")
        is_call = ("model" in body and has_input) or "id" in as_dict(body.get("prompt"))
        return path.endswith("/responses") and bool(is_call)

    def terms(self, path: str, body: Json) -> Terms:
        prompt, tools = Prompt(model_of(path, body)), as_dicts(body.get("tools"))
        output_format = as_dict(as_dict(body.get("text")).get("format"))
        prompt.add_tools([*tools, output_format if "schema" in output_format else None])
        prompt.add_content([body.get("instructions"), body.get("input")])
        prompt.add_data(as_dict(body.get("prompt")).get("variables"))
        prompt.add_cache_mark(body.get("prompt_cache_options"))
        for kind in (as_text(tool.get("type")) for tool in _all_tools(body)):
            prompt.overhead += _CLIENT_TOOLS.get(kind, 0)
            for unit in (unit for name, unit in _FEES.items() if kind.startswith(name)):
                prompt.worst_counts[unit] = as_count(body.get("max_tool_calls")) or ASSUMED_SEARCHES
        prompt.is_open_ended |= _works_on_server(body) or _reads_stored_input(body)
        terms = prompt.terms(
            body.get("max_output_tokens"),
            thinking=as_dict(body.get("reasoning")).get("max_tokens"),
            continues=body.get("previous_response_id"),
            tier=body.get("service_tier"),
        )
        return replace(terms, accepts_limit=False) if _is_subscription(path) else terms

    def with_limit(self, body: Json, tokens: int) -> Json:
        return body | {"max_output_tokens": tokens}

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        if _works_on_server(body) or _is_subscription(path):
            return None
        path = path.rstrip("/").removesuffix("/compact")
        return f"{path}/input_tokens", only(body, *_COUNTED_FIELDS)

    def counted(self, response: Json) -> int | None:
        return as_count(response.get("input_tokens")) or None

    def outcome(self, response: Json) -> Outcome:
        items = as_dicts(response.get("output"))
        messages = [item for item in items if item.get("type") == "message"]
        parts = [
            part
            for message in messages
            if message.get("role") in (None, "assistant")
            for part in as_dicts(message.get("content"))
        ]
        counts = usage.extract_openai("responses", as_dict(response.get("usage")))
        return Outcome(
            counts=usage.reported(counts | _searches(items)),
            stop=_stop(response, parts),
            text="".join(as_text(part.get("text") or part.get("refusal")) for part in parts),
            tool_calls=tuple(_tool_call(i) for i in items if _type(i).endswith("_call")),
            model=as_text(response.get("model")) or None,
            tier=as_text(response.get("service_tier")) or None,
            id=as_text(response.get("id")) or None,
        )

    def stream(self, body: Json) -> Stream:
        return _Events()

    def events(self, body: Json, response: Json) -> Iterator[bytes]:
        for number, event in enumerate(_events(response)):
            yield named_event(event | {"sequence_number": number})


class Compaction(Responses):
    """A request to shorten a conversation. It is billed as a response, but takes no limit."""

    name = "responses_compact"

    def matches(self, path: str, body: Json) -> bool:
        return path.endswith("/responses/compact") and "model" in body

    def terms(self, path: str, body: Json) -> Terms:
        return replace(super().terms(path, body), accepts_limit=False)

    def with_limit(self, body: Json, tokens: int) -> Json:
        return dict(body)


class _Events(OrderedStream):
    def __init__(self) -> None:
        self._head: Json = {}
        self._items: dict[int, Json] = {}
        self._finished_items = 0

    def _read(self, event: Json) -> Part:
        kind = _type(event)
        index = as_count(event.get("output_index", self._finished_items))
        if kind == "error" or event.get("error"):
            error = event.get("error") or without(event, "type", "sequence_number")
            self._head |= {"status": "failed", "error": error}
            return "ending"
        if kind in _ENDINGS:
            self._head |= {"status": kind.removeprefix("response.")}
            self._head |= as_dict(event.get("response"))
            self.is_complete = kind != "response.failed"
            return "ending"
        if kind in _ANNOUNCEMENTS:
            self._head |= as_dict(event.get("response"))
            return "opening"
        if kind in ("response.output_item.added", "response.output_item.done"):
            item = self._items[index] = joined(as_dict(event.get("item")))
            self._finished_items += kind.endswith(".done")
            if item.get("status") == "incomplete":
                return "ending"
            is_empty = not (item.get("summary") or item.get("content"))
            return "opening" if is_empty and _type(item) in ("reasoning", "message") else "content"
        self._add_to_item(self._items.get(index, {}), event)
        return "content" if kind.startswith("response.") else "opening"

    def _add_to_item(self, item: Json, event: Json) -> None:
        """Keep the text of an unfinished item, in case the stream breaks."""
        kind, target = _type(event), item
        for field, name in _PART_LISTS.items():
            if kind == f"{name}.added":
                list_at(item, field).append(joined(as_dict(event.get("part"))))
            elif f"{field}_index" in event:
                target = as_dict((list_at(item, field) or [None])[-1])
        if kind in _DELTAS:
            append_text(target, _DELTAS[kind], as_text(event.get("delta")))

    def response(self) -> Json:
        # ChatGPT's back end leaves the output out of its last event.
        items = [joined(self._items[index]) for index in sorted(self._items)]
        return self._head | {"output": self._head.get("output") or items}


def _events(response: Json) -> Iterator[Json]:
    unknown_yet = dict.fromkeys(("usage", "error", "incomplete_details"))
    opening = response | unknown_yet | {"status": "in_progress", "output": []}
    yield {"type": "response.created", "response": opening}
    yield {"type": "response.in_progress", "response": opening}
    for index, item in enumerate(as_dicts(response.get("output"))):
        place = {"output_index": index, "item_id": item.get("id")}
        lists = [field for field in _PART_LISTS if isinstance(item.get(field), list)]
        empty: Json = _emptied(item) | {field: [] for field in lists}
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        yield from _text_events(item, place)
        for field in lists:
            for number, part in enumerate(as_dicts(item[field])):
                name, part_place = _PART_LISTS[field], place | {f"{field}_index": number}
                yield {"type": f"{name}.added", "part": _emptied(part)} | part_place
                yield from _text_events(part, part_place)
                yield {"type": f"{name}.done", "part": part} | part_place
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    ending = f"response.{response.get('status')}"
    yield {"type": ending if ending in _ENDINGS else "response.completed", "response": response}


def _emptied(value: Json) -> Json:
    """Return an item or a part as it is before its text arrives."""
    if _type(value) not in _STREAMED:
        return value
    field, _ = _STREAMED[_type(value)]
    return value | {field: ""} | {key: [] for key in only(value, "annotations", "logprobs")}


def _text_events(value: Json, place: Json) -> Iterator[Json]:
    if _type(value) not in _STREAMED:
        return
    field, name = _STREAMED[_type(value)]
    text = as_text(value.get(field))
    extra = {"logprobs": value.get("logprobs") or []} if _type(value) == "output_text" else {}
    yield {"type": f"{name}.delta", "delta": text} | place | extra
    for number, annotation in enumerate(as_dicts(value.get("annotations"))):
        added = {"type": f"{name}.annotation.added", "annotation_index": number}
        yield added | {"annotation": annotation} | place
    yield {"type": f"{name}.done", field: text} | only(value, "name") | place | extra


def _type(value: Json) -> str:
    return as_text(value.get("type"))


def _is_subscription(path: str) -> bool:
    return "/backend-api/" in path


def _all_tools(body: Json) -> list[Json]:
    """Return the request's tools, with those in its input, which is where Codex puts them."""
    holders = [body, *as_dicts(body.get("input"))]
    return [tool for holder in holders for tool in as_dicts(holder.get("tools"))]


def _works_on_server(body: Json) -> bool:
    """Return whether the provider may run tools, or sample the model more than once."""
    if body.get("prompt") or body.get("context_management"):
        return True
    is_pro = as_dict(body.get("reasoning")).get("mode") == "pro"
    return (
        is_pro
        or bool(as_dict(body.get("multi_agent")).get("enabled"))
        or any(
            _type(tool) not in _CLIENT_TOOLS
            or (_type(tool) == "tool_search" and tool.get("execution") != "client")
            or _type(as_dict(tool.get("environment"))).startswith("container")
            for tool in _all_tools(body)
        )
    )


def _reads_stored_input(body: Json) -> bool:
    # A reasoning item with only an id stands for reasoning that the provider has kept.
    return bool(body.get("conversation")) or any(
        item.get("id") and not (item.get("encrypted_content") or item.get("content"))
        for item in as_dicts(body.get("input"))
        if _type(item) in ("reasoning", "") and body.get("store") is not False
    )


def _searches(items: list[Json]) -> Counter[str]:
    # To open a page, or to look in one, has no fee.
    return Counter(
        unit
        for item in items
        for name, unit in _FEES.items()
        if _type(item) == f"{name}_call" and _type(as_dict(item.get("action"))) in ("search", "")
    )


def _stop(response: Json, parts: list[Json]) -> str | None:
    reason = as_text(as_dict(response.get("incomplete_details")).get("reason"))
    reason = reason or as_text(response.get("status"))
    if response.get("background") and reason in ("queued", "in_progress"):
        return None  # the caller will fetch the reply
    if reason in ("", "completed"):
        return "refusal" if any(_type(part) == "refusal" for part in parts) else None
    return "length" if reason in ("max_output_tokens", "max_tokens") else reason


def _tool_call(item: Json) -> tuple[str, object]:
    name = as_text(item.get("name")) or _type(item).removesuffix("_call")
    given = only(item, "input", "action", "operation", "queries", "code").values()
    return name, next(iter(given), parsed(item.get("arguments")))
