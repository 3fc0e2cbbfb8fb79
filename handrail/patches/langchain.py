"""Hooks around every request of a LangChain chat model, and every call of a LangChain tool.

A LangChain callback could reserve budget, but it could not set the model's output limit, retry one
call, or answer from a recording. So handrail wraps methods of `BaseChatModel` and `BaseTool`.

We rely on:

- Every request passing through one of `METHODS`, which take the prompt first.
- The private methods `_convert_input` and `_should_stream`.
- A stream of protocol events ending in `message-finish`, at which point its `stream` argument holds
  the whole reply.
- Every call of a tool passing through its `run` or `arun`.
- `with_fallbacks` running each alternative in the context from its module's `set_config_context`.
- `ModelFallbackMiddleware` calling its model in the same thread or task.

`agenerate` turns an error that is no `Exception` into an `AttributeError`, which an agent's retry
loop would catch. So that is wrapped too.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig, fallbacks
from langchain_core.runnables.config import set_config_context
from langchain_core.tools import BaseTool

from handrail.patches import HookedCall, Method, inside_hook, once
from handrail.threads import TurnEnded, setting

Kind = Literal["generate", "agenerate", "stream", "astream"]

METHODS: dict[str, Kind] = {
    "_generate_with_cache": "generate",
    "_agenerate_with_cache": "agenerate",
    "stream": "stream",
    "astream": "astream",
    "_iter_v2_events": "stream",
    "_aiter_v2_events": "astream",
}
_FALLBACK_MIDDLEWARE = "langchain.agents.middleware.model_fallback"
_has_fallback = ContextVar("handrail_has_fallback", default=False)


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
    their_agenerate = BaseChatModel.agenerate

    @wraps(their_agenerate)
    async def agenerate(model: BaseChatModel, *arguments: Any, **settings: Any) -> Any:
        try:
            with setting(_has_fallback, has_fallback()):  # its tasks cannot see this stack
                return await their_agenerate(model, *arguments, **settings)
        except AttributeError as error:
            if isinstance(error.obj, TurnEnded):  # it took that for a result
                raise error.obj from None
            raise

    setattr(BaseChatModel, "agenerate", agenerate)  # noqa: B010
    setattr(fallbacks, "set_config_context", _context_with_fallback)  # noqa: B010


def has_fallback() -> bool:
    """Return whether this code runs inside `with_fallbacks` or `ModelFallbackMiddleware`."""
    # An agent binds its middleware's methods when it is made, so those cannot be wrapped later.
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__") for frame, _ in stack)
    return _has_fallback.get() or _FALLBACK_MIDDLEWARE in modules


@contextmanager
def _context_with_fallback(config: RunnableConfig) -> Iterator[Context]:
    with set_config_context(config) as context:
        context.run(_has_fallback.set, True)
        yield context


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


@dataclass
class ToolCall(HookedCall):
    tool: BaseTool
    given: Any
    id: str | None


@once
def hook_tools(hook: Callable[[ToolCall], AbstractContextManager[None]]) -> None:
    """Run each tool inside the hook."""

    def call_of(run: Method, tool: BaseTool, /, tool_input: Any, *_: Any, **named: Any) -> ToolCall:
        return ToolCall(run, tool, tool_input, named.get("tool_call_id"))

    for name in ("run", "arun"):
        setattr(BaseTool, name, inside_hook(getattr(BaseTool, name), hook, call_of))
