"""Meter the requests of LangChain's chat models: reserve, send, settle, and retry if needed."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, BaseMessageChunk

from handrail.calls.meter import Call, Meter, TurnFailed, current_meter
from handrail.models import Usage
from handrail.patches.langchain import Request, hook_requests
from handrail.threads import in_thread, setting

_END = object()
_enclosing: ContextVar[Call | None] = ContextVar("handrail_call", default=None)
"""Set only while a model runs, because between chunks the caller may make other calls."""


def install() -> None:
    """Meter every chat model that is called in a turn. Calls outside a turn are unchanged."""
    hook_requests(_current_hook)


def _current_hook() -> Callable[[Request], Any] | None:
    return partial(_send_metered, meter) if (meter := current_meter()) else None


def _send_metered(meter: Meter, request: Request) -> Any:
    if enclosing := _enclosing.get():
        if type(request.model) is enclosing.model_type:  # one request that passes two methods
            return request.send(request.model, request.settings)
        enclosing.mark_as_wrapper()
    call = Call(meter, request)
    loops = {"generate": _generate, "agenerate": _agenerate, "stream": _stream, "astream": _astream}
    return loops[request.kind](call, request)


def _generate(call: Call, request: Request) -> Any:
    while True:
        reservation = call.reservation().take()
        try:
            with setting(_enclosing, call):
                result = request.send(*call.prepared())
        except Exception as error:
            call.meter.account.pause(call.failed(error))
        else:
            if call.succeeded(result.generations[0].message):
                return result
        finally:
            reservation.close()


async def _agenerate(call: Call, request: Request) -> Any:
    while True:
        reservation = await call.reservation().atake()
        try:
            with setting(_enclosing, call):
                result = await request.send(*call.prepared())
        except Exception as error:
            await in_thread(partial(call.meter.account.pause, call.failed(error)))
        else:
            if call.succeeded(result.generations[0].message):
                return result
        finally:
            reservation.close()


def _stream(call: Call, request: Request) -> Iterator[Any]:
    """Yield the reply's chunks. A failure is retried only if no chunk has been yielded yet."""
    while True:
        reservation, reply = call.reservation(is_stream=True).take(), _Reply(call)
        try:
            stream = request.send(*call.prepared())
            while True:
                with setting(_enclosing, call):
                    chunk = next(stream, _END)
                if not reply.add(chunk):
                    return
                yield chunk
        except Exception as error:
            call.meter.account.pause(call.failed(error, can_retry=not reply.chunks))
        finally:
            reservation.close()


async def _astream(call: Call, request: Request) -> AsyncIterator[Any]:
    while True:
        reservation, reply = await call.reservation(is_stream=True).atake(), _Reply(call)
        try:
            stream = request.send(*call.prepared())
            while True:
                with setting(_enclosing, call):
                    chunk = await anext(stream, _END)
                if not reply.add(chunk):
                    return
                yield chunk
        except Exception as error:
            seconds = call.failed(error, can_retry=not reply.chunks)
            await in_thread(partial(call.meter.account.pause, seconds))
        finally:
            reservation.close()


class _Reply:
    """Collects a stream's chunks, and settles the call as soon as the reply is complete."""

    def __init__(self, call: Call) -> None:
        self.chunks: list[Any] = []
        self._call = call

    def add(self, chunk: Any) -> bool:
        """Add a chunk. Return False at the end of the stream."""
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
            # If the budget still has no room, this ends the turn as out of budget, not as failed.
            self._call.reservation().take().close(Usage())
            self._call.meter.fail(TurnFailed("the budget cut a streamed reply short"))
