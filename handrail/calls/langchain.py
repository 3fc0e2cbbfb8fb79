"""Meter the LangChain chat models whose requests the wire hooks cannot see.

Such a model is scripted, runs in this process, or speaks another protocol, as Bedrock and Ollama
do. Its requests take the same path as all others, in a protocol of their own.
"""

import json
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakSet

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, BaseMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import BaseModel

from handrail.budget import is_reserved
from handrail.calls.call import metered
from handrail.calls.meter import IN_ANOTHER_THREAD, Meter, current_meter, turns_it_may_serve
from handrail.calls.protocols import Outcome, Part, Terms
from handrail.calls.protocols.prompt import Prompt
from handrail.calls.protocols.values import as_count, as_dict
from handrail.calls.request import ModelRequest, Reply
from handrail.models import CallRecord, Json
from handrail.patches.langchain import Request
from handrail.threads import TurnEnded, iterate_now, run_now, setting

_ON_THE_WIRE = {
    f"langchain_{name}"
    for name in (
        "openai",
        "anthropic",
        "google_genai",
        "litellm",
        "groq",
        "mistralai",
        "openrouter",
    )
}
_TOKENS_PER_REQUEST, _TOKENS_PER_MESSAGE = 64, 16
_TOKENS_FOR_TOOLS = 804  # the longest of Anthropic's preambles for tools
_READ_SETTINGS = ("tools", "functions", "response_format", "output_config", "system", "text")
_NOT_SENT = ("input", "messages", "config", "run_manager", "stream", "ls_structured_output_format")
_LIMIT_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_LIMIT_FIELDS = ("max_output_tokens", "num_predict")  # Vertex's and Ollama's
_EXTRA_SETTINGS = ("additional_model_request_fields", "model_kwargs")  # Bedrock's
_STOP_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_AT_THE_LIMIT = ("length", "max_tokens", "max_output_tokens")
# Any model may have its own word for a whole reply, so only the known reasons are unfinished.
_UNFINISHED = {
    # OpenAI, and the servers that imitate it
    *("content_filter", "max_messages", "steered", "reasoning_deadline_exceeded", "error"),
    *("model_length", "insufficient_system_resource", "aborted", "network_error", "sensitive"),
    # Anthropic
    *("refusal", "pause_turn", "model_context_window_exceeded", "server_timeout", "compaction"),
    "schema_enforcement_failed",
    # Gemini
    *("safety", "recitation", "blocklist", "prohibited_content", "spii", "language", "other"),
    *("image_safety", "image_prohibited_content", "image_recitation", "image_other", "no_image"),
    *("malformed_function_call", "unexpected_tool_call", "too_many_tool_calls", "model_armor"),
    *("missing_thought_signature", "malformed_response", "escalation", "pup_limited_disabled"),
    "continuation",
    # Bedrock
    *("content_filtered", "guardrail_intervened", "malformed_model_output", "malformed_tool_use"),
}
_REPEATED = re.compile(r"^(.+?)\1+$")  # LangChain joins a reason that comes in several chunks

_END = object()
_enclosing: ContextVar["LangChainRequest | None"] = ContextVar("handrail_call", default=None)
"""Set only while a model runs, because between chunks the caller may make other calls."""
_passes_limit_on: WeakSet[type[BaseChatModel]] = WeakSet()
"""The classes of models that hand their output limit to a call which is metered itself."""


class _LimitPassedOn(TurnEnded):
    """Unwinds a model before it sends our limit in a call, where it would pass for the user's."""


def stop_reason(reply: BaseMessage | None) -> str | None:
    """Return None for a whole reply, `length` at the output limit, or else the model's reason."""
    metadata = reply.response_metadata if reply else {}
    reasons = [metadata.get(key) for key in _STOP_KEYS]
    reasons.append((metadata.get("incomplete_details") or {}).get("reason"))
    reasons.append("refusal" if reply and reply.additional_kwargs.get("refusal") else None)
    for each in reasons:
        reason = _REPEATED.sub(r"\1", str(each).lower())
        if reason in _AT_THE_LIMIT or reason in _UNFINISHED:
            return "length" if reason in _AT_THE_LIMIT else reason
    return None


def is_in_a_call() -> bool:
    """Return whether this code runs inside a model that is metered here."""
    return _enclosing.get() is not None


def note_inner_call(inner: ModelRequest) -> None:
    """Charge nothing for the model that this code runs in: the calls that it makes are metered."""
    if enclosing := _enclosing.get():
        if enclosing.limit and enclosing.limit == inner.terms.limit and not enclosing.is_wrapper:
            raise _LimitPassedOn
        enclosing.is_wrapper = True
        enclosing.release()


def current_hook() -> Callable[[Request], Any] | None:
    if meter := current_meter():
        return partial(_send, meter)
    for meter in turns_it_may_serve():
        meter.unmeasured(f"it called a chat model {IN_ANOTHER_THREAD}")
    return None


def _send(meter: Meter, request: Request) -> Any:
    enclosing = _enclosing.get()
    is_second_method = enclosing and type(request.model) in (enclosing.model_type, _Recorded)
    if is_second_method or _is_on_the_wire(type(request.model)):
        return request.send(request.model, request.settings)
    note_inner_call(call := LangChainRequest(request))
    is_async, is_prepaid = request.kind.startswith("a"), is_reserved()
    pieces = metered(meter, call, is_async=is_async, is_prepaid=is_prepaid)
    if request.kind.endswith("stream"):
        return pieces if is_async else iterate_now(pieces)
    return _only(pieces) if is_async else run_now(_only(pieces))


async def _only(pieces: AsyncGenerator[Any, None]) -> Any:
    [result] = [piece async for piece in pieces]
    return result


def _is_on_the_wire(model: type[BaseChatModel]) -> bool:
    packages = {each.__module__.partition(".")[0] for each in model.__mro__}
    is_overridden = not model._generate.__module__.startswith("langchain")
    return bool(packages & _ON_THE_WIRE) and "langchain_aws" not in packages and not is_overridden


class LangChainRequest(ModelRequest):
    protocol = "langchain"
    limit: int | None = None
    """The output limit that handrail has set in the current try."""

    def __init__(self, request: Request) -> None:
        model, settings = request.model, request.settings
        self._request, self.model_type = request, type(model)
        self.is_stream = request.kind.endswith("stream")
        params = model._get_ls_params(**{"model": settings["model"]} if "model" in settings else {})
        self.provider = params.get("ls_provider")
        sent = {key: value for key, value in settings.items() if key not in _NOT_SENT}
        sent = {"temperature": params.get("ls_temperature"), **sent}
        messages = list(map(_message_json, request.messages()))
        given = {key: value for key, value in sent.items() if value is not None}
        self.body = as_json({"messages": messages, **given})
        tools = [self.body[name] for name in _READ_SETTINGS if self.body.get(name)]
        parts = [*tools, *(v for m in self.body["messages"] for k, v in m.items() if k != "role")]
        overhead = _TOKENS_PER_REQUEST + _TOKENS_PER_MESSAGE * len(messages)
        holders = [settings, as_dict(settings.get("options")), vars(model)]
        limits = (each.get(name) for each in holders for name in _LIMIT_SETTINGS)
        limit = min((each for each in limits if isinstance(each, int) and each > 0), default=None)
        blocks = Prompt(name := params.get("ls_model_name") or type(model).__name__)
        blocks.overhead = 0  # only for images and files, which may be larger than their text
        blocks.add_content([each["content"] for each in self.body["messages"]])
        self.terms = Terms(
            model=name,
            text="\n".join(
                p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts
            ),
            overhead=overhead + _TOKENS_FOR_TOOLS * bool(tools) + blocks.overhead,
            limit=limit,
            least=blocks.terms(limit, thinking=_thinking_budget(holders)).least,
            is_open_ended=blocks.is_open_ended,
            dearest_input="cache_write_1h_tokens",
        )

    async def send(self, limit: int | None) -> AsyncGenerator[tuple[Part, Any], None]:
        self.received, self._pieces = 0, []
        async with aclosing(self._run_with(limit)) as pieces:
            async for piece in pieces:
                self._pieces.append(piece)
                is_chunk = isinstance(piece, BaseMessageChunk)
                self.received += len(piece.text) if is_chunk else 1
                yield "ending" if _is_ending(piece) else "content", piece

    def reply(self) -> Reply:
        outcome = self.outcome_of(response := self.response_so_far())
        # This is how LangChain marks a hit in its cache.
        is_free = response.get("usage_metadata", {}).get("total_cost") == 0
        return Reply(response, outcome, is_free=is_free)

    def response_so_far(self) -> Json:
        fields = self._whole_message().model_dump(exclude={"id", "type"}, exclude_defaults=True)
        return dict(as_json(fields))

    def outcome_of(self, response: Json) -> Outcome:
        message, usage = AIMessage(**response), response.get("usage_metadata") or {}
        details = usage.get("input_token_details", {})
        for_an_hour = details.get("ephemeral_1h_input_tokens") or 0
        by_duration = for_an_hour + (details.get("ephemeral_5m_input_tokens") or 0)
        counts = {
            "input_tokens": (read := usage.get("input_tokens", 0)),
            "output_tokens": max(
                usage.get("output_tokens", 0), usage.get("total_tokens", 0) - read
            ),
            "cache_read_tokens": details.get("cache_read") or 0,
            "cache_write_tokens": details.get("cache_creation") or by_duration,
            "cache_write_1h_tokens": for_an_hour,
        }
        calls = tuple((call["name"], call["args"]) for call in message.tool_calls)
        reported = {name: count for name, count in counts.items() if count} or None
        return Outcome(reported, stop_reason(message), str(message.text), calls)

    def replay(self, recorded: CallRecord) -> AsyncGenerator[Any, None]:
        model = _Recorded(reply=recorded.response, cache=False)
        return self._run(model, self._request.settings)

    async def _run_with(self, limit: int | None) -> AsyncGenerator[Any, None]:
        given = self._request.model, self._request.settings
        if limit and self.model_type not in _passes_limit_on:
            self.limit = limit
            try:
                async with aclosing(self._run(*_with_limit(*given, limit))) as pieces:
                    async for piece in pieces:
                        yield piece
                return
            except _LimitPassedOn:
                _passes_limit_on.add(self.model_type)
        self.limit = None
        async with aclosing(self._run(*given)) as pieces:
            async for piece in pieces:
                yield piece

    async def _run(self, model: BaseChatModel, settings: Json) -> AsyncGenerator[Any, None]:
        is_async = self._request.kind.startswith("a")
        with setting(_enclosing, self):
            result = self._request.send(model, settings)
            result = await result if is_async and not self.is_stream else result
        while self.is_stream:
            with setting(_enclosing, self):
                chunk = await anext(result, _END) if is_async else next(result, _END)
            if chunk is _END:
                return
            yield chunk
        yield result

    def _whole_message(self) -> AIMessage:
        first, *others = self._pieces or [AIMessageChunk(content="")]
        if isinstance(first, ChatResult):
            whole = first.generations[0].message
        elif isinstance(first, BaseMessageChunk):
            whole = first + others if others else first
        else:
            whole = self._request.settings["stream"].output_message or AIMessage("")
        return AIMessage(**{k: v for k, v in whole if k in AIMessage.model_fields and k != "type"})


class _Recorded(BaseChatModel):
    """Stands in for a model, so that a recorded reply reaches streams and callbacks as usual."""

    reply: Json

    @property
    def _llm_type(self) -> str:
        return "recorded"

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=AIMessage(**self.reply))])

    def _stream(self, *_: Any, **__: Any) -> Iterator[ChatGenerationChunk]:
        yield ChatGenerationChunk(message=AIMessageChunk(**self.reply))


def _with_limit(model: BaseChatModel, settings: Json, limit: int) -> tuple[BaseChatModel, Json]:
    """Set the output limit in the model's own field if it has one, or else in the settings."""
    # ChatBedrock prefers its field to a setting, and knows each model's own name only for that.
    is_bedrock = any(each.__module__.startswith("langchain_aws") for each in type(model).__mro__)
    fields = ("max_tokens",) if is_bedrock else _LIMIT_FIELDS
    if field := next((name for name in fields if name in type(model).model_fields), None):
        others = {name: value for name, value in settings.items() if name not in _LIMIT_SETTINGS}
        if isinstance(options := others.get("options"), dict):  # these replace all Ollama's fields
            others["options"] = options | {field: limit}
        return model.model_copy(update={field: limit}), others
    named = [name for name in _LIMIT_SETTINGS if name in settings] or ["max_tokens"]
    return model, settings | dict.fromkeys(named, limit)


def _thinking_budget(holders: list[Json]) -> int:
    extras = [as_dict(each.get(name)) for each in holders for name in _EXTRA_SETTINGS]
    settings = (as_dict(each.get("thinking")) for each in (*holders, *extras))
    return max(as_count(each.get("budget_tokens")) for each in settings)


def _is_ending(piece: Any) -> bool:
    if isinstance(piece, BaseMessageChunk):
        is_last = getattr(piece, "chunk_position", None) == "last"
        return is_last or any(map(piece.response_metadata.get, _STOP_KEYS))
    return not isinstance(piece, dict) or piece.get("event") == "message-finish"


def _message_json(message: BaseMessage) -> Json:
    role = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}.get(message.type)
    optional = ("name", "tool_call_id", "tool_calls", "invalid_tool_calls")
    fields = dict(message)  # pydantic is slow to find that an attribute is missing
    more = {name: fields[name] for name in optional if fields.get(name)}
    return {"role": role or message.type, "content": message.content, **more}


def as_json(value: Any) -> Any:
    """Return the value as JSON data. What has no such form is given as its text."""
    return json.loads(json.dumps(value, default=_plain, skipkeys=True))


def _plain(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return dict(value) if isinstance(value, BaseModel) else str(value)
