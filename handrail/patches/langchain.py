"""A hook around every request that a LangChain chat model sends.

A LangChain callback could reserve budget, but it could not set the model's output limit, retry one
call, or turn off a client's own retries. So handrail wraps methods of `BaseChatModel`.

We rely on:

- Every request passing through one of `METHODS`, which take the prompt first.
- The private methods `_convert_input` and `_should_stream`.
- A stream of protocol events ending in `message-finish`, at which point its `stream` argument holds
  the whole reply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from handrail.patches import once

Kind = Literal["generate", "agenerate", "stream", "astream"]

METHODS: dict[str, Kind] = {
    "_generate_with_cache": "generate",
    "_agenerate_with_cache": "agenerate",
    "stream": "stream",
    "astream": "astream",
    "_iter_v2_events": "stream",
    "_aiter_v2_events": "astream",
}


@dataclass(frozen=True)
class Request:
    """A call of one of `METHODS`, which has not been made yet."""

    kind: Kind
    model: BaseChatModel
    settings: dict[str, Any]
    _method: Callable[..., Any]
    _arguments: tuple[Any, ...]

    def messages(self) -> list[BaseMessage]:
        by_name = self.settings.get("input", self.settings.get("messages", []))
        prompt = self._arguments[0] if self._arguments else by_name
        return self.model._convert_input(prompt).to_messages()

    def send(self, model: BaseChatModel, settings: dict[str, Any]) -> Any:
        """Call the original method, with this model and these keyword arguments."""
        return self._method(model, *self._arguments, **settings)


CurrentHook = Callable[[], Callable[[Request], Any] | None]


@once
def hook_requests(current: CurrentHook) -> None:
    """Let the current hook make each request. If `current` returns None, nothing changes."""
    for name in METHODS:
        setattr(BaseChatModel, name, _hooked(name, current))


def _hooked(name: str, current: CurrentHook) -> Callable[..., Any]:
    method = getattr(BaseChatModel, name)

    @wraps(method)
    def hooked(model: BaseChatModel, *arguments: Any, **settings: Any) -> Any:
        if not (hook := current()) or _falls_back_to_invoke(name, model, settings):
            return method(model, *arguments, **settings)
        return hook(Request(METHODS[name], model, settings, method, arguments))

    return hooked


def _falls_back_to_invoke(name: str, model: BaseChatModel, settings: dict[str, Any]) -> bool:
    return name in ("stream", "astream") and not model._should_stream(
        async_api=name == "astream", **{**settings, "stream": True}
    )
