"""OpenAI's Chat Completions, which most other servers offer too."""

import re
from collections.abc import Iterator

from handrail.calls.protocols import usage
from handrail.calls.protocols.prompt import ASSUMED_SEARCHES, Prompt
from handrail.calls.protocols.protocol import Outcome, Part, Protocol, Stream, Terms
from handrail.calls.protocols.streams import (
    OrderedStream,
    append_text,
    data_event,
    dict_at,
    joined,
    list_at,
    update,
)
from handrail.calls.protocols.values import (
    as_count,
    as_dict,
    as_dicts,
    as_list,
    as_text,
    parsed,
    without,
)
from handrail.models import Json

_LIMITS = ("max_completion_tokens", "max_tokens")
# A proxy, or the name of a deployment on Azure, may put other words before the model's name.
_OPENAI_MODEL = re.compile(
    r"^(ft:)?(gpt-(?!oss)|chatgpt-|codex-)|gpt-?[5-9]|\bo\d\b", re.IGNORECASE
)
_SEARCHING_MODEL = re.compile(r"-search-|deep-research|(^|/)sonar|:online$|(^|/)compound")
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")
_FINISHED = {"", "stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn"}
_FINISHED |= {"stop_sequence", "tool_use"}  # from proxies that pass Anthropic's reasons on
_SENT_WHOLE = {"role", "id", "type", "name", "format", "channel"}  # servers may repeat these


def model_of(path: str, body: Json) -> str:
    """Return the model that a request names. Azure may name it only in the path."""
    deployment = _DEPLOYMENT.search(path)
    return as_text(body.get("model")) or (deployment[1] if deployment else "")


class ChatCompletions(Protocol):
    name = "chat_completions"
    provider = "openai"
    transport_fields = (
        "stream",
        "stream_options",
        "user",
        "metadata",
        "store",
        "safety_identifier",
        "prompt_cache_key",
    )

    def matches(self, path: str, body: Json) -> bool:
        return path.endswith("/chat/completions") and isinstance(body.get("messages"), list)

    def terms(self, path: str, body: Json) -> Terms:
        prompt = Prompt(model := model_of(path, body))
        tools, schema = as_dicts(body.get("tools")), as_dict(body.get("response_format"))
        prompt.add_tools([*tools, *as_dicts(body.get("functions")), schema.get("json_schema")])
        prompt.add_content(body.get("messages"))
        prompt.add_data(body.get("documents"))
        prompt.add_cache_mark(body.get("cache_control") or body.get("prompt_cache_options"))
        if (
            body.get("web_search_options") is not None
            or _SEARCHING_MODEL.search(model)
            or any(plugin.get("id") == "web" for plugin in as_dicts(body.get("plugins")))
            or any(tool.get("type") not in (None, "function", "custom") for tool in tools)
        ):
            prompt.is_open_ended = True
            prompt.worst_counts["web_searches"] = ASSUMED_SEARCHES
        return prompt.terms(
            *map(body.get, _LIMITS),
            thinking=as_dict(body.get("thinking")).get("budget_tokens")
            or as_dict(body.get("reasoning")).get("max_tokens"),
            choices=body.get("n"),
            tier=body.get("service_tier"),
        )

    def with_limit(self, body: Json, tokens: int) -> Json:
        # OpenAI's newer models refuse max_tokens, and many other servers know nothing else.
        is_openai = _OPENAI_MODEL.search(as_text(body.get("model")))
        default = "max_completion_tokens" if is_openai else "max_tokens"
        fields = [field for field in _LIMITS if body.get(field) is not None] or [default]
        return without(body, *_LIMITS) | dict.fromkeys(fields, tokens)

    def with_usage(self, body: Json) -> Json:
        if not body.get("stream") or _asks_for_usage(body):
            return body
        options = as_dict(body.get("stream_options")) | {"include_usage": True}
        return body | {"stream_options": options}

    def outcome(self, response: Json) -> Outcome:
        choices = as_dicts(response.get("choices"))
        stops = [stop for choice in choices if (stop := _stop(choice))]
        message = as_dict(choices[0].get("message")) if choices else {}
        calls = as_dicts(message.get("tool_calls")) + as_dicts(message.get("function_call"))
        return Outcome(
            counts=usage.reported(usage.extract_openai("chat", as_dict(response.get("usage")))),
            stop="length" if "length" in stops else next(iter(stops), None),
            text=_text(message.get("content")) or as_text(message.get("refusal")),
            tool_calls=tuple(map(_tool_call, calls)),
            model=as_text(response.get("model")) or None,
            tier=as_text(response.get("service_tier")) or None,
            id=as_text(response.get("id")) or None,
        )

    def stream(self, body: Json) -> Stream:
        return _Chunks(body)

    def events(self, body: Json, response: Json) -> Iterator[bytes]:
        head = without(response, "choices", "usage") | {"object": "chat.completion.chunk"}
        for index, choice in enumerate(as_dicts(response.get("choices"))):
            delta = without(as_dict(choice.get("message")), "role")
            if calls := as_dicts(delta.get("tool_calls")):
                delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(calls)]
            steps: tuple[Json, ...] = (
                {"delta": {"role": "assistant"}},
                {"delta": delta, "logprobs": choice.get("logprobs")},
                {"delta": {}} | without(choice, "message", "logprobs"),
            )
            for fields in steps:
                chunk = {"index": index, "finish_reason": None} | fields
                yield data_event(head | {"choices": [chunk]})
        if _asks_for_usage(body) and response.get("usage"):
            yield data_event(head | {"choices": [], "usage": response["usage"]})
        yield b"data: [DONE]\n\n"


class _Chunks(OrderedStream):
    def __init__(self, body: Json) -> None:
        self._hides_usage = not _asks_for_usage(body)
        self._expected = as_count(body.get("n")) or 1
        self._head: Json = {}
        self._choices: dict[int, Json] = {}
        self._finished: set[int] = set()

    def _read(self, event: Json) -> Part:
        update(self._head, without(event, "choices", "obfuscation"))
        choices, has_content = as_dicts(event.get("choices")), False
        for chunk in choices:
            index, delta = as_count(chunk.get("index")), as_dict(chunk.get("delta"))
            message = {"role": "assistant", "content": None}
            choice = self._choices.setdefault(index, {"index": index, "message": message})
            _merge(choice, {"message": delta, "logprobs": chunk.get("logprobs")})
            update(choice, without(chunk, "index", "delta", "message", "logprobs"))
            has_content |= any(without(delta, "role").values())
            if chunk.get("finish_reason"):
                self._finished.add(index)
        has_failed = bool(self._head.get("error"))
        # A server that ignores `n` sends fewer choices, and then its usage marks the end.
        expected = len(self._choices) if event.get("usage") else self._expected
        self.is_complete |= len(self._finished) >= max(expected, 1)
        self.is_complete &= not has_failed
        if self._hides_usage and event.get("usage") and not choices and not has_failed:
            return "hidden"
        return "ending" if self._finished or has_failed else "content" if has_content else "opening"

    def response(self) -> Json:
        choices = [joined(self._choices[index]) for index in sorted(self._choices)]
        for choice in choices:
            for call in as_dicts(choice["message"].get("tool_calls")):
                call.pop("index", None)
        return self._head | {"object": "chat.completion", "choices": choices}


def _merge(target: Json, delta: Json) -> None:
    for key, value in delta.items():
        if isinstance(value, str) and key not in _SENT_WHOLE:
            append_text(target, key, value)
        elif isinstance(value, dict):
            _merge(dict_at(target, key), value)
        elif isinstance(value, list):
            items = list_at(target, key)
            for item in value:
                if isinstance(item, dict) and ("index" in item or key == "tool_calls"):
                    _merge(_continued(items, item), item)
                else:
                    items.append(item)
        else:
            update(target, {key: value})


def _continued(items: list[Json], delta: Json) -> Json:
    """Return the item that `delta` continues, or a new one."""
    index = delta.get("index")
    item = next((each for each in reversed(items) if as_dict(each).get("index") == index), None)
    # Some servers give every item the same index, or none.
    if not isinstance(item, dict) or any(
        item.get(key) and delta.get(key) and item[key] != delta[key] for key in ("id", "type")
    ):
        items.append(item := {})
    return item


def _asks_for_usage(body: Json) -> bool:
    return bool(as_dict(body.get("stream_options")).get("include_usage"))


def _stop(choice: Json) -> str | None:
    reason = as_text(choice.get("finish_reason")).lower()
    if reason in _FINISHED:
        return "refusal" if as_dict(choice.get("message")).get("refusal") else None
    return "length" if reason == "max_tokens" else reason


def _text(content: object) -> str:
    return "".join(as_text(part) or as_text(as_dict(part).get("text")) for part in as_list(content))


def _tool_call(call: Json) -> tuple[str, object]:
    tool = as_dict(call.get("function") or call.get("custom") or call)
    return as_text(tool.get("name")), tool.get("input", parsed(tool.get("arguments")))
