"""Where the meter meets LangChain: the methods of `BaseChatModel` that every request goes through.

A callback could reserve, but could not give the model its output limit, retry one call, or stop a
client's own retries. So these methods are wrapped, once. Outside a turn they are unchanged.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, BaseMessageChunk

from handrail.calls.meter import Call, Meter, TurnFailed, current_meter
from handrail.models import Usage
from handrail.threads import spawn

Method = Callable[..., Any]
_END = object()
_enclosing: ContextVar[Call | None] = ContextVar("handrail_call", default=None)
_installing = threading.Lock()


def install() -> None:
    wrappers: dict[str, Method] = {
        "_generate_with_cache": _generate,
        "_agenerate_with_cache": _agenerate,
        "stream": _stream,
        "astream": _astream,
        "_iter_v2_events": _stream,
        "_aiter_v2_events": _astream,
    }
    with _installing:
        for name, wrapper in wrappers.items():
            if not getattr(method := getattr(BaseChatModel, name), "is_metered", False):
                setattr(BaseChatModel, name, _metered(method, wrapper))


def _metered(method: Method, wrapper: Method) -> Method:
    @wraps(method)
    def call(model: BaseChatModel, *given: Any, **settings: Any) -> Any:
        meter = current_meter()
        if meter is None or _falls_back_to_invoke(method, model, settings):
            return method(model, *given, **settings)
        if enclosing := _enclosing.get():
            if type(model) is enclosing.model_type:  # one request, on its way through two methods
                return method(model, *given, **settings)
            enclosing.give_way()
        prompt = given[0] if given else settings.get("input", settings.get("messages", []))
        messages = model._convert_input(prompt).to_messages()

        def send(model: BaseChatModel, settings: dict[str, Any]) -> Any:
            return method(model, *given, **settings)

        return wrapper(meter, Call(meter, model, messages, settings), send)

    call.is_metered = True  # type: ignore[attr-defined]
    return call


def _falls_back_to_invoke(method: Method, model: BaseChatModel, settings: dict[str, Any]) -> bool:
    name = method.__name__
    return name in ("stream", "astream") and not model._should_stream(
        async_api=name == "astream", **{**settings, "stream": True}
    )


def _generate(meter: Meter, call: Call, send: Method) -> Any:
    while True:
        reservation = call.reservation().take()
        try:
            with _inside(call):
                result = send(*call.prepared())
        except Exception as error:
            meter.account.pause(call.failed(error))
        else:
            if call.succeeded(result.generations[0].message):
                return result
        finally:
            reservation.close()


async def _agenerate(meter: Meter, call: Call, send: Method) -> Any:
    while True:
        reservation = await call.reservation().atake()
        try:
            with _inside(call):
                result = await send(*call.prepared())
        except Exception as error:
            await _pause(meter, call.failed(error))
        else:
            if call.succeeded(result.generations[0].message):
                return result
        finally:
            reservation.close()


def _stream(meter: Meter, call: Call, send: Method) -> Iterator[Any]:
    """A stream can be tried again only until its first chunk has gone to the caller."""
    while True:
        reservation, reply = call.reservation(is_stream=True).take(), _Reply(call)
        try:
            stream = send(*call.prepared())
            while True:
                with _inside(call):
                    chunk = next(stream, _END)
                if not reply.take(chunk):
                    return
                yield chunk
        except Exception as error:
            meter.account.pause(call.failed(error, can_retry=not reply.chunks))
        finally:
            reservation.close()


async def _astream(meter: Meter, call: Call, send: Method) -> AsyncIterator[Any]:
    while True:
        reservation, reply = await call.reservation(is_stream=True).atake(), _Reply(call)
        try:
            stream = send(*call.prepared())
            while True:
                with _inside(call):
                    chunk = await anext(stream, _END)
                if not reply.take(chunk):
                    return
                yield chunk
        except Exception as error:
            await _pause(meter, call.failed(error, can_retry=not reply.chunks))
        finally:
            reservation.close()


class _Reply:
    """Gathers a stream, and settles as soon as it is whole."""

    def __init__(self, call: Call) -> None:
        self.chunks: list[Any] = []
        self._call = call

    def take(self, chunk: Any) -> bool:
        """False at the end."""
        if chunk is not _END:
            self.chunks.append(chunk)
        # A reader of protocol events stops at the last one, and never asks for the end.
        if isinstance(chunk, dict) and chunk.get("event") == "message-finish":
            self._settle(self._call.prepared()[1]["stream"].output_message)
        elif chunk is _END and self.chunks and isinstance(self.chunks[0], BaseMessageChunk):
            self._settle(self.chunks[0] + self.chunks[1:])
        return chunk is not _END

    def _settle(self, whole: BaseMessage | None) -> None:
        if not self._call.succeeded(whole):
            # This ends the turn, unless there is room now.
            self._call.reservation().take().close(Usage())
            self._call.meter.fail(TurnFailed("the budget cut a streamed reply short"))


@contextmanager
def _inside(call: Call) -> Iterator[None]:
    """Only while the model runs: between chunks, the caller may make calls of its own."""
    token = _enclosing.set(call)
    try:
        yield
    finally:
        _enclosing.reset(token)


async def _pause(meter: Meter, seconds: float) -> None:
    await asyncio.wrap_future(spawn(partial(meter.account.pause, seconds)))
