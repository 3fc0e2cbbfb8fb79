"""A chat model for tests, which gives scripted replies and reports usage like a real one."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr

_TOKEN_BYTES = 4


@dataclass(frozen=True)
class ModelCall:
    """One request that a `ScriptedModel` received.

    Args:
        messages: The messages that were sent.
        tools: The names of the tools that were offered.
        max_tokens: The limit on the reply's length, if any.
        tool_choice: The tool that the model had to call, or "any", if a call was forced.

    Example:
        >>> from handrail.testing import ScriptedModel
        >>> ScriptedModel(lambda call: call.text.upper()).invoke("owl").text
        'OWL'
    """

    messages: list[BaseMessage]
    tools: list[str]
    max_tokens: int | None
    tool_choice: str | None = None

    @property
    def text(self) -> str:
        """The text of all the messages, joined by newlines."""
        return "\n".join(message.text for message in self.messages)


Reply = str | AIMessage | Exception
Script = Sequence[Reply] | Callable[[ModelCall], Reply]


def tool_call(name: str, /, **arguments: Any) -> AIMessage:
    """Return a reply for a `ScriptedModel` that calls a tool.

    Args:
        name: The tool's name.
        **arguments: What the tool is called with.

    Example:
        >>> from handrail.testing import tool_call
        >>> tool_call("look_up", word="owl").tool_calls[0]["args"]
        {'word': 'owl'}
    """
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": None}])


class ScriptedModel(BaseChatModel):
    """A LangChain chat model that replies from a script, and supports tools.

    A reply is text, an `AIMessage`, or an exception to raise. Unless it has its own usage, it is
    counted at four bytes a token, and text past the call's `max_tokens` is cut off.

    Example:
        >>> from handrail.testing import ScriptedModel
        >>> model = ScriptedModel(["Owls hunt.", "Larks sing."])
        >>> model.invoke("Give a fact").text, model.calls[0].text
        ('Owls hunt.', 'Give a fact')
    """

    script: Any
    """The replies in order, or a function that takes a `ModelCall` and returns the reply."""
    model_name: str = "scripted"
    """Name a real model to be charged its listed price."""
    max_tokens: int | None = None
    """The limit on a reply's length, for calls that do not set one."""
    reports_usage: bool = True
    """Set it to False to act like a provider that reports no usage."""
    calls: list[ModelCall] = Field(default_factory=list)
    """Every request so far."""
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(self, script: Script, **settings: Any) -> None:
        super().__init__(script=[script] if isinstance(script, str) else script, **settings)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **settings: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        schemas = [convert_to_openai_tool(tool) for tool in tools]
        return self.bind(tools=schemas, tool_choice=tool_choice, **settings)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        tools = kwargs.get("tools", [])
        names = [tool["function"]["name"] for tool in tools]
        max_tokens = kwargs.get("max_tokens", self.max_tokens)
        call = ModelCall(messages, names, max_tokens, kwargs.get("tool_choice"))
        with self._lock:
            self.calls.append(call)
            number = len(self.calls)
        reply = self._reply(call, number)
        for index, each in enumerate(reply.tool_calls):
            each["id"] = each["id"] or f"call-{number}-{index}"
        if reply.usage_metadata is None:
            self._bill(reply, call, tools)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _reply(self, call: ModelCall, number: int) -> AIMessage:
        if not callable(self.script) and number > len(self.script):
            raise IndexError(f"the script has {len(self.script)} replies; this is call {number}")
        reply: Reply = self.script(call) if callable(self.script) else self.script[number - 1]
        if isinstance(reply, Exception):
            raise reply
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)

    def _bill(self, reply: AIMessage, call: ModelCall, tools: list[Any]) -> None:
        read, written = _tokens(call.text, tools), _tokens(reply.text, reply.tool_calls)
        if call.max_tokens is not None and written > call.max_tokens:
            written = call.max_tokens
            reply.content = reply.text.encode()[: written * _TOKEN_BYTES].decode(errors="ignore")
            reply.tool_calls = []
            reply.response_metadata["finish_reason"] = "length"
        if self.reports_usage:
            reply.response_metadata.setdefault("model_name", self.model_name)  # for callbacks
            reply.usage_metadata = {
                "input_tokens": read,
                "output_tokens": written,
                "total_tokens": read + written,
            }


def _tokens(text: str, attached: Sequence[Any]) -> int:
    return math.ceil(len((text + "".join(map(json.dumps, attached))).encode()) / _TOKEN_BYTES)
