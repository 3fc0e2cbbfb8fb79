"""The one path of every model call: recorded? → reserve → send → settle → record.

It is written once, as a coroutine. For a sync caller nothing in it ever suspends, so
`threads.run_now` runs it with no event loop.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from langchain_core.exceptions import ContextOverflowError

from handrail import live_output, tracing
from handrail.budget import Reservation
from handrail.calls import errors, prices, raised
from handrail.calls.allowance import Allowance
from handrail.calls.bounds import Input
from handrail.calls.errors import ProviderError
from handrail.calls.meter import Meter
from handrail.calls.protocols import Outcome
from handrail.calls.request import ModelRequest, NotSent, Reply
from handrail.models import CallRecord, Usage
from handrail.models.calls import Ending
from handrail.models.spend import NO_USAGE
from handrail.patches.langchain import has_fallback
from handrail.threads import TurnEnded, in_thread

_SECONDS_TO_READ_ON = 1
"""If a stream is left unread for longer, the other calls of its turn stop waiting for it."""
_SECONDS_TO_GIVE_UP = 10
# No tokenizer gets 32 bytes of real text into a token: a server that reports so cut the input.
_MAX_BYTES_PER_TOKEN = 32
_LARGE_INPUT = 100_000
_REFUSED, _BAD_GATEWAY = 403, 502  # clients retry only the latter


async def metered(
    meter: Meter, request: ModelRequest, *, is_async: bool, is_prepaid: bool
) -> AsyncGenerator[Any, None]:
    """Yield the pieces of the reply. Raise `TurnEnded` if the turn cannot go on.

    A call that `is_prepaid` is inside the agent's own reservation, so it is only recorded.
    """
    try:
        call = Call(meter, request, is_async, is_prepaid)
        recorded = call.recorded()
        if recorded and recorded.ending == "cancelled":  # in a rerun, the caller gives up again
            if is_async:
                await asyncio.sleep(recorded.seconds + _SECONDS_TO_GIVE_UP)
            raise TimeoutError("the recorded call was cancelled before its reply came")
        if recorded and recorded.ending == "raised":
            for piece in request.beginning_of(recorded):
                yield piece
            raise raised.as_exception(recorded.response)
        async with aclosing(request.replay(recorded) if recorded else call.make()) as pieces:
            async for piece in pieces:
                yield piece
    except TurnEnded:
        meter.end()
        raise


class _Reading:
    """Whether the caller is reading a stream. A reservation asks, and must not keep the call."""

    offered_at: float | None = None
    """When the caller was given a piece of the stream, if it has not asked for the next."""

    def goes_on(self) -> bool:
        since = self.offered_at
        return since is None or time.monotonic() - since < _SECONDS_TO_READ_ON


class Call:
    """One model call, which may take several tries."""

    def __init__(
        self, meter: Meter, request: ModelRequest, is_async: bool, is_prepaid: bool
    ) -> None:
        if not is_prepaid:
            meter.begin_call()
        self._meter, self._request = meter, request
        self._is_async, self._is_prepaid = is_async, is_prepaid
        self._terms, self._input = request.terms, Input(request.terms)
        asked = {"model": request.terms.model, "request": request.recorded_body}
        self._asked = meter.new_record("model", protocol=request.protocol, **asked)
        self._reading = _Reading()
        self._allowance = Allowance(meter, request, self._input, self._reading.goes_on)
        self._reservation: Reservation | None = None
        self._failures = 0
        self._charged, self._is_recorded = NO_USAGE, False
        """What the current try has been charged, and whether it has its record."""
        self._began, self._earlier_trouble = time.time(), meter.trouble
        self._passed_on_before, self._is_passed_on = meter.passed.latest, False
        self._is_fallback = bool(meter.trouble and meter.trouble.source != request.source)
        self._in_its_place: CallRecord | None = None
        """What the caller gets in place of the reply that came."""

    @property
    def _limit(self) -> int | None:
        return self._allowance.limit

    def recorded(self) -> CallRecord | None:
        found = self._meter.recorded(self._asked, may_reuse=not self._is_prepaid)
        if not found or found.runs_again:
            return None
        is_reused_error = found.is_error and not self._meter.facts.rerun
        if is_reused_error and not self._meter.passed.take_again(self._request.source):
            return None
        self._meter.used += Usage(tokens=found.tokens, usd=found.usd)
        if found.status < 400 and found.ending == "whole":
            outcome = self._request.outcome_of(found.response)
            self._learn(outcome)
            self._note(outcome)
        return found

    async def make(self) -> AsyncGenerator[Any, None]:
        self._allowance.cut_at = self._meter.earlier_cut(self._asked)
        while True:
            if not self._is_prepaid:
                await self._reserve()
            # The start is held back so that the call can be made again unseen. The end is held
            # back until the call is settled, and so that a reply that we cut off never gets one.
            held: list[Any] = []
            has_begun = is_ending = False
            self._began, self._earlier_trouble = time.time(), self._meter.trouble
            self._charged, self._is_recorded = NO_USAGE, False
            self._meter.count_sending(1)
            try:
                async with aclosing(self._request.send(self._limit)) as pieces:
                    async for part, piece in pieces:
                        if part != "hidden":
                            held.append(piece)
                        is_ending |= part == "ending"
                        has_begun |= part == "content" and not is_ending
                        if has_begun and not is_ending:
                            with self._offering():
                                while held:
                                    yield held.pop(0)
            except NotSent:
                self._request.release()
                raise
            except (GeneratorExit, asyncio.CancelledError) as error:
                self._record_unfinished("dropped" if type(error) is GeneratorExit else "cancelled")
                raise
            except Exception as error:
                pause = self._failed(errors.from_exception(error), str(error), has_begun)
                if pause is None:
                    if not self._request.is_wrapper:
                        so_far = {"so_far": self._request.response_so_far()} if has_begun else {}
                        reply = Reply(raised.as_response(error) | so_far, Outcome(None))
                        self._record(reply, self._charged, ending="raised")
                    raise
            else:
                pause = self._finished(self._request.reply(), has_begun)
            finally:
                self._close()
                self._request.release = lambda: None  # in a cycle, the request would stay in memory
                if self._charged != NO_USAGE or self._request.is_wrapper:
                    self._record_unfinished("failed")
                self._meter.count_sending(-1)
            if pause is None:
                break
            await self._pause(pause)
        if self._in_its_place:
            held = [piece async for piece in self._request.replay(self._in_its_place)]
        for piece in held:
            yield piece

    @contextmanager
    def _offering(self) -> Iterator[None]:
        """Note that the caller has a piece of the stream. It may never ask for the next."""
        self._reading.offered_at = time.monotonic()
        self._meter.count_sending(-1)
        self._meter.unread[self] = partial(self._record_unfinished, "dropped")
        try:
            yield
        finally:
            self._meter.unread.pop(self, None)
            self._reading.offered_at = None
            self._meter.count_sending(1)

    async def _pause(self, seconds: float) -> None:
        if seconds:
            with self._meter.waiting():
                pause = partial(self._meter.account.pause, seconds)
                if self._is_async:
                    await in_thread(pause)
                else:
                    pause()

    async def _reserve(self) -> None:
        is_taken = False
        while not is_taken:  # the calls that end during a wait may bound this one better
            reservation = Reservation(self._meter.account, await self._allowance.want())
            with self._meter.waiting():
                if self._is_async:
                    is_taken = await reservation.atake_or_wait()
                else:
                    is_taken = reservation.take_or_wait()
        self._reservation = reservation
        self._request.release = partial(
            reservation.close, NO_USAGE, "it was not sent to a provider"
        )
        self._allowance.grant(reservation.granted.units)

    def _failed(self, error: ProviderError, message: str, has_begun: bool) -> float | None:
        """Settle a try that failed. Return the seconds until the next, or None if there is none."""
        if self._request.is_wrapper:  # the call that failed inside it has been dealt with
            return None
        self._trace(None, error.cause)
        if not self._reservation:
            return None
        if not has_begun and self._allowance.adapt(message):
            self._close(NO_USAGE, error.cause)
            return 0
        self._close(None if error.may_be_billed or has_begun else NO_USAGE, error.cause)
        if error.remedy == "none":
            return 0 if not has_begun and self._request.adapt(message) else None
        self._failures += 1
        meter, error = self._meter, replace(error, source=self._request.source)
        meter.has_lost_a_stream = has_begun and not (error.is_timeout or has_fallback())
        if not (has_begun or self._request.is_from_a_process) and meter.passed.take(
            error, self._failures, self._terms.text, has_fallback=has_fallback()
        ):
            meter.trouble, self._is_passed_on = error, True
            return None
        pause = meter.back_off(error, self._failures)
        return None if has_begun else pause

    def _finished(self, reply: Reply, has_begun: bool) -> float | None:
        """Settle and record a try. Return the seconds until the next, or None if there is none."""
        if self._request.is_wrapper:  # the calls inside it have been settled and recorded
            return None
        if reply.error:
            return self._finished_with_error(reply, reply.error, has_begun)
        self._meter.run.outages.end(self._request.source)
        if self._allowance.has_cut_off(reply.outcome):
            self._finished_cut_off(reply, has_begun)
            return 0
        self._learn(reply.outcome)  # first, because the refund wakes the calls that wait
        usage = self._settle(reply, "from the cache" if reply.is_free else "", is_repeated=False)
        # The record of a reply that quotes a key is not the reply, so that one is asked for again.
        has_key = self._meter.run.secrets.found_in(reply.response)
        is_reusable = not (self._is_prepaid or has_key)
        self._record(reply, usage, is_reusable=is_reusable, is_fallback=self._is_fallback)
        self._trace(reply.outcome, None)
        self._meter.used += usage
        self._note(reply.outcome)
        return None

    def _finished_with_error(
        self, reply: Reply, error: ProviderError, has_begun: bool
    ) -> float | None:
        is_refused_login = reply.status == 401 and self._request.has_own_login
        if is_refused_login and self._reservation and self._meter.lets_login_be_renewed(error):
            self._close(NO_USAGE, error.cause)
            return None
        if has_begun and reply.outcome.counts and error.remedy == "none":
            self._settle(reply, error.cause)
        pause = self._failed(error, json.dumps(reply.response), has_begun)
        if pause is not None:
            return pause
        if (
            reply.status in (400, 422)
            and not self._is_passed_on
            and self._allowance.suspect_limit()
        ):
            return 0
        # For an error inside a 200, many clients raise nothing, and return the text so far.
        if reply.status == 200 and self._is_passed_on:
            status = _REFUSED if error.remedy == "stop" else _BAD_GATEWAY
            self._in_its_place = self._record(replace(reply, status=status), self._charged)
            return None
        self._record(reply, self._charged)
        if reply.status == 200:
            self._note_ending(replace(reply.outcome, stop=error.cause))
        return None

    def _finished_cut_off(self, reply: Reply, has_begun: bool) -> None:
        meter, limit = self._meter, self._allowance.our_limit
        usage = self._settle(reply, "the budget cut the reply off")
        self._record(reply, usage, cut_at=limit)
        self._trace(reply.outcome, None)
        if has_begun:  # the agent has read a part of it, so only a new start can undo that
            meter.run.cut_at[meter.payer.task_id], meter.was_cut_off = limit, True
            raise TurnEnded("the budget cut a streamed reply off, so the turn starts again")

    def _settle(self, reply: Reply, note: str, *, is_repeated: bool = True) -> Usage:
        """Charge for the reply, unless the call is prepaid, and return what it cost."""
        usage = NO_USAGE if reply.is_free else self._usage(reply.outcome)
        self._close(usage, note, is_repeated=is_repeated)
        return self._charged if self._reservation else usage or NO_USAGE

    def _close(
        self, usage: Usage | None = None, note: str = "", *, is_repeated: bool = True
    ) -> None:
        """Settle the try's reservation, if that is still open. With no `usage` it is estimated."""
        if self._reservation and not self._reservation.is_settled:
            self._charged = self._reservation.close(usage, note, is_repeated=is_repeated)

    def _record_unfinished(self, ending: Ending) -> None:
        """Record a try that has no record yet. However a wrapper ends, a rerun runs it again."""
        if self._is_recorded:
            return
        if self._request.is_wrapper:
            self._record(Reply({}, Outcome(None)), NO_USAGE, runs_again=True)
            return
        self._close()
        so_far = Reply(self._request.response_so_far(), Outcome(None))
        self._record(so_far, self._charged, ending=ending)

    def _usage(self, outcome: Outcome) -> Usage | None:
        if not (counts := outcome.counts):
            return None
        request, role = self._request, self._meter.role
        price = role.price_of(self._terms.model) if role else None
        find = partial(prices.tariff_for, price=price, provider=request.provider, url=request.url)
        tokens = counts.get("input_tokens", 0) + counts.get("output_tokens", 0)
        return Usage(tokens=tokens, usd=prices.cost_of(outcome, self._terms, find))

    def _record(self, reply: Reply, usage: Usage, **more: Any) -> CallRecord:
        seconds, self._is_recorded = round(time.time() - self._began, 3), True
        fields = {"response": reply.response, "status": reply.status, "seconds": seconds}
        fields |= {"retry_headers": reply.retry_headers, **dict(usage), **more}
        self._meter.record(record := self._asked.model_copy(update=fields))
        return record

    def _learn(self, outcome: Outcome) -> None:
        payer = self._meter.payer
        self._meter.run.history.add(self._input, outcome, payer.lease_id, payer.role)

    def _note(self, outcome: Outcome) -> None:
        """Take note of a reply that the agent gets."""
        meter = self._meter
        if meter.trouble is self._earlier_trouble:  # and not that of a call beside this one
            meter.trouble = None
        if self._passed_on_before:
            meter.passed.note_success_after(self._passed_on_before, self._request.source)
        if self._is_prepaid:
            return
        self._note_ending(outcome)
        if show := live_output.current():
            calls = (live_output.tool_use(*each) for each in outcome.tool_calls)
            show("".join([f"{outcome.text}\n" if outcome.text else "", *calls]))
        counts, task_id = outcome.counts or {}, meter.payer.task_id
        if counts.get("output_tokens", 0) > meter.run.cut_at.get(task_id, math.inf):
            meter.run.cut_at.pop(task_id, None)  # the long reply has come through
        if (read := counts.get("input_tokens")) and meter.role and meter.role.lane == "reviewer":
            self._require_all_read(read)

    def _require_all_read(self, tokens: int) -> None:
        """Fail the turn if the server has cut the input, as some do without an error."""
        size = len(" ".join(self._terms.text.split()))
        if size > max(_LARGE_INPUT, tokens * _MAX_BYTES_PER_TOKEN):
            problem = f"the model read only {tokens:,} tokens of {size:,} characters"
            self._meter.fail(ContextOverflowError(problem))

    def _note_ending(self, outcome: Outcome) -> None:
        """Keep what tells whether the agent's work rests on an unfinished reply."""
        if not self._is_prepaid:
            self._meter.latest = outcome
            if outcome.stop not in (None, "length"):
                self._meter.unfinished.append(outcome)

    def _trace(self, outcome: Outcome | None, error: str | None) -> None:
        if self._meter.trace is None:
            return
        request, terms, counts = self._request, self._terms, (outcome and outcome.counts) or {}
        url = urlsplit(request.url or "")
        # OpenTelemetry has its own names for some providers of the price list and of LangChain.
        providers = {
            "google": "gcp.gen_ai",
            "google_vertexai": "gcp.vertex_ai",
            "amazon_bedrock": "aws.bedrock",
            "azure": "azure.ai.openai",
            "ibm": "ibm.watsonx.ai",
            "mistral": "mistral_ai",
            "xai": "x_ai",
        }
        provider = request.provider or "unknown"
        stop = outcome and (outcome.stop or ("tool_call" if outcome.tool_calls else "stop"))
        has_reply = stop and request.operation != "embeddings"
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": request.operation,
            "gen_ai.provider.name": providers.get(provider, provider),
            "gen_ai.request.model": terms.model,
            "gen_ai.request.max_tokens": self._limit or terms.limit or None,
            "gen_ai.request.choice.count": terms.choices if terms.choices > 1 else None,
            "gen_ai.request.stream": request.is_stream or None,
            "gen_ai.response.id": outcome.id if outcome else None,
            "gen_ai.response.model": outcome.model if outcome else None,
            "gen_ai.response.finish_reasons": [stop] if has_reply else None,
            "gen_ai.usage.input_tokens": counts.get("input_tokens"),
            "gen_ai.usage.output_tokens": counts.get("output_tokens") if has_reply else None,
            "gen_ai.usage.cache_read.input_tokens": counts.get("cache_read_tokens"),
            "gen_ai.usage.cache_creation.input_tokens": counts.get("cache_write_tokens"),
            "server.address": url.hostname,
            "server.port": url.port or {"https": 443, "http": 80}.get(url.scheme),
            "error.type": error,
        }
        name = f"{request.operation} {self._terms.model}"
        tracing.add_client_span(name, attributes, self._began, self._meter.trace)
