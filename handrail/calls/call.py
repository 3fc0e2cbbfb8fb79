"""The one path of every model call: recorded? → reserve → send → settle → record.

It is written once, as a coroutine. For a sync caller nothing in it ever suspends, so
`threads.run_now` runs it with no event loop.
"""

import json
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.exceptions import ContextOverflowError

from handrail import live_output, tracing
from handrail.budget import Reservation, Want
from handrail.calls import errors, prices
from handrail.calls.bounds import LARGEST_WINDOW, Input
from handrail.calls.errors import ProviderError
from handrail.calls.meter import Meter
from handrail.calls.protocols import Outcome
from handrail.calls.request import ModelRequest, NotSent, Reply
from handrail.models import CallRecord, Usage
from handrail.threads import TurnEnded, in_thread

_ENOUGH_OUTPUT = 4_096
"""A call waits for other calls' refunds rather than accept a lower output limit than this."""
_LONGEST_REPLY = 128_000
"""What is reserved where no limit can be set. The models of ChatGPT's back end write no more."""
_MAX_UNSEEN_OUTPUT = 16_384
_TOKENS_PER_SECOND = 200
_SECONDS_TO_READ_ON = 1
"""If a stream is left unread for longer, the other calls of its turn stop waiting for it."""
# No tokenizer gets 32 bytes of real text into a token: a server that reports so cut the input.
_MAX_BYTES_PER_TOKEN = 32
_LARGE_INPUT = 100_000


async def metered(
    meter: Meter, request: ModelRequest, *, is_async: bool, is_prepaid: bool
) -> AsyncGenerator[Any, None]:
    """Yield the pieces of the reply. Raise `TurnEnded` if the turn cannot go on.

    A call that `is_prepaid` is inside the agent's own reservation, so it is only recorded.
    """
    try:
        call = Call(meter, request, is_async, is_prepaid)
        recorded = call.recorded()
        async with aclosing(request.replay(recorded) if recorded else call.make()) as pieces:
            async for piece in pieces:
                yield piece
    except TurnEnded:
        meter.end()
        raise


class Call:
    """One model call, which may take several tries."""

    def __init__(
        self, meter: Meter, request: ModelRequest, is_async: bool, is_prepaid: bool
    ) -> None:
        if not is_prepaid:
            meter.begin_call()
        self._meter, self._request = meter, request
        self._is_async, self._is_prepaid = is_async, is_prepaid
        self._history, self._role = meter.run.history, meter.payer.role
        self._terms = terms = request.terms
        self._input = Input(terms)
        self._asked = meter.new_record(
            "model", protocol=request.protocol, model=terms.model, request=request.body
        )
        limits = [terms.limit, meter.role.max_output_tokens if meter.role else None]
        self._own_limit = min((each for each in limits if each is not None), default=None)
        """The limit that the user set, in the request or on the role."""
        self._cut_at = self._failures = 0
        self._most, self._offered_at = LARGEST_WINDOW, math.inf
        self._counted: int | None = None
        """The provider's count of the input, once it was asked. It is 0 if it could not say."""
        self._reservation: Reservation | None = None
        self._limit: int | None = None
        """The output limit that this try sends, if it is not the request's own."""
        self._began, self._earlier_trouble = time.time(), meter.trouble

    @property
    def _ours(self) -> int:
        """This try's output limit if the budget set it, and otherwise 0."""
        return self._limit if self._limit and self._limit != self._own_limit else 0

    def recorded(self) -> CallRecord | None:
        found = self._meter.recorded(self._asked, may_reuse=not self._is_prepaid)
        if not found or found.runs_again:
            return None
        self._meter.used += Usage(tokens=found.tokens, usd=found.usd)
        if found.status < 400:
            self._note(self._request.outcome_of(found.response))
        return found

    async def make(self) -> AsyncGenerator[Any, None]:
        while True:
            if not (self._is_prepaid or await self._reserve()):
                continue
            # The start is held back so that the call can be made again unseen. The end is held
            # back until the call is settled, and so that a reply that we cut off never gets one.
            held: list[Any] = []
            has_begun = is_ending = False
            self._began, self._earlier_trouble = time.time(), self._meter.trouble
            self._meter.count_sending(1)
            try:
                async with aclosing(self._request.send(self._limit)) as pieces:
                    async for part, piece in pieces:
                        held += [] if part == "hidden" else [piece]
                        is_ending |= part == "ending"
                        if not is_ending and (has_begun := has_begun or part == "content"):
                            with self._offering():
                                while held:
                                    yield held.pop(0)
            except NotSent:
                self._request.release()
                raise
            except Exception as error:
                pause = self._failed(errors.from_exception(error), str(error), has_begun)
                if pause is None:
                    raise
            else:
                pause = self._finished(self._request.reply(), has_begun)
            finally:
                if self._reservation:
                    self._reservation.close()
                self._meter.count_sending(-1)
            if pause is None:
                break
            await self._pause(pause)
        for piece in held:
            yield piece

    @contextmanager
    def _offering(self) -> Iterator[None]:
        """Note that the caller has a piece of the stream. It may never ask for the next."""
        self._offered_at = time.monotonic()
        self._meter.count_sending(-1)
        try:
            yield
        finally:
            self._offered_at = math.inf
            self._meter.count_sending(1)

    async def _pause(self, seconds: float) -> None:
        if seconds:
            with self._meter.waiting():
                pause = partial(self._meter.account.pause, seconds)
                await in_thread(pause) if self._is_async else pause()

    async def _reserve(self) -> bool:
        """Reserve, or wait and return False: the calls that ended may bound this one better."""
        meter, request = self._meter, self._request
        tokens, usd = meter.account.free()
        self._tariff = self._tariff_under(usd)
        self._bound = self._history.input_bound(self._input, self._tariff.window)
        if (tokens, usd) == (None, None):
            expected = _ENOUGH_OUTPUT if self._own_limit is None else self._own_limit
            want = self._want(expected, expected, expected)
        else:
            want = await self._want_under_cap(tokens, usd)
        reservation = Reservation(meter.account, want)
        with meter.waiting():
            if not (
                await reservation.atake_or_wait() if self._is_async else reservation.take_or_wait()
            ):
                return False
        self._reservation = reservation
        request.release = partial(reservation.close, Usage(), "it was not sent to a provider")
        granted = reservation.granted.units
        is_ours = (tokens, usd) != (None, None) and granted < self._ceiling()
        limit = granted if is_ours else self._own_limit
        self._limit = limit if request.takes_limit and limit != self._terms.limit else None
        return True

    async def _want_under_cap(self, tokens: int | None, usd: float | None) -> Want:
        """Ask for this call's share of what is free, but no less than a reply is likely to need."""
        meter, history, ceiling = self._meter, self._history, self._ceiling()
        # With at least two shares, a kill cannot cost all that is left. The turn's own parallel
        # calls get ever smaller parts of its share, so that they never use it up.
        shares = (
            max(meter.facts.lanes, meter.account.rivals + 1, 2) * (meter.account.holds + 1) ** 2
        )

        def room(parts: int) -> int:
            want = self._want(0, ceiling, ceiling)
            by_tokens = math.inf if tokens is None else tokens / parts - want.fixed.tokens
            by_usd = math.inf if usd is None else usd / parts - want.fixed.usd
            if min(by_tokens, by_usd) < 0:
                return -1
            fits = by_usd / want.usd_per_unit if want.usd_per_unit else math.inf
            return int(min(by_tokens / want.tokens_per_unit, fits, ceiling))

        cut_at = max(self._cut_at, meter.run.cut_at.get(meter.payer.task_id, 0))
        least = min(
            max(self._terms.least, history.usual_reply(self._role), cut_at * 5 // 4), ceiling
        )
        least = least if self._request.takes_limit else ceiling
        longest = history.longest_reply(self._role)
        enough = min(max(_ENOUGH_OUTPUT, 2 * least, 2 * longest, 4 * cut_at), ceiling)
        if room(2 * shares) < ceiling:
            tight = history.tight_bound(self._input, meter.payer.lease_id)
            self._bound = min(self._bound, tight or self._bound)
        if room(1) < least and self._counted is None:
            self._counted = await self._request.count() or 0
        if counted := self._counted:
            self._bound = min(self._bound, counted + counted // 50 + 16)  # it is an estimate
        return self._want(least, enough, max(min(room(shares), self._most), enough))

    def _want(self, least: int, enough: int, most: int) -> Want:
        terms, bound = self._terms, self._bound
        fixed, per_token = prices.worst_case(self._tariff, terms, bound, most)
        return Want(
            Usage(tokens=bound, usd=fixed),
            least,
            most,
            usd_per_unit=per_token * terms.choices,
            tokens_per_unit=terms.choices,
            settles_itself=not self._request.is_stream,
            is_being_read=lambda: time.monotonic() - self._offered_at < _SECONDS_TO_READ_ON,
            enough=enough,
            model=terms.model,
            if_unsettled=self._units_if_unsettled,
        )

    def _ceiling(self) -> int:
        """Return the most output that the call can have if we set no limit."""
        if not self._request.takes_limit:
            return _LONGEST_REPLY if self._terms.limit is None else self._terms.limit
        if self._own_limit is not None:
            return self._own_limit
        refused = self._history.refused_limits.get((self._request.url, self._terms.model))
        return refused or self._tariff.window or LARGEST_WINDOW

    def _units_if_unsettled(self) -> int:
        """Estimate generously the output of a call that reported none, as when it was dropped.

        The limit itself would do, but it can be a large share of the whole budget.
        """
        unseen = min(self._own_limit or _ENOUGH_OUTPUT, _MAX_UNSEEN_OUTPUT)
        seconds = int(time.time() - self._began)
        return self._request.received + unseen + seconds * _TOKENS_PER_SECOND

    def _tariff_under(self, usd: float | None) -> prices.Tariff:
        meter, request = self._meter, self._request
        price = meter.role.price if meter.role else None
        if tariff := prices.tariff_for(self._terms.model, price, request.provider, request.url):
            return tariff
        if usd is not None:
            meter.end()
            meter.account.stop_run(prices.NO_PRICE.format(role=self._role or "(checks)"))
        return prices.FREE

    def _failed(self, error: ProviderError, message: str, has_begun: bool) -> float | None:
        """Settle a try that failed. Return the seconds until the next, or None if there is none."""
        if self._request.is_wrapper:  # the call that failed inside it has been dealt with
            return None
        self._trace(None, error.cause)
        if not self._reservation:
            return None
        is_too_high = bool(self._ours) and errors.is_limit_too_high(message)
        is_billed = error.may_be_billed or has_begun
        self._reservation.close(None if is_billed and not is_too_high else Usage(), error.cause)
        if is_too_high and self._own_limit is None:
            # The model cannot write that much, so with no limit it stays within the reservation.
            self._history.refused_limits[self._request.url, self._terms.model] = self._ours
            return 0
        if "Request too large" in message and _ENOUGH_OUTPUT < self._ours <= self._most:
            self._most = self._ours // 2  # OpenAI counts the limit towards its rate limit
            return 0
        if error.remedy == "none":
            return 0 if not has_begun and self._request.adapt(message) else None
        self._failures += 1
        pause = self._meter.back_off(error, self._failures)
        return None if has_begun else pause

    def _finished(self, reply: Reply, has_begun: bool) -> float | None:
        """Settle and record a try. Return the seconds until the next, or None if there is none."""
        meter, outcome, reservation = self._meter, reply.outcome, self._reservation
        usage = Usage() if reply.is_free else self._usage(outcome)
        if reply.error:
            if reservation and outcome.counts and has_begun and reply.error.remedy == "none":
                reservation.close(usage, reply.error.cause)
            pause = self._failed(reply.error, json.dumps(reply.response), has_begun)
            if pause is None:
                self._record(reply, Usage())
                if reply.status == 200:  # many clients raise nothing, and return the text so far
                    self._note_reply(replace(outcome, stop=reply.error.cause))
            return pause
        is_cut, is_wrapper = bool(self._ours) and outcome.stop == "length", self._request.is_wrapper
        is_reusable = bool(reservation) and not is_cut
        if reservation:
            note = "the budget cut the reply off" if is_cut else "from the cache" * reply.is_free
            usage = reservation.close(usage, note, is_repeated=not is_reusable)
        if is_wrapper and not is_cut:
            meter.record(self._asked.model_copy(update={"runs_again": True}))
            return None
        if not is_wrapper:
            cut_at = self._ours if is_cut else None
            self._record(reply, usage or Usage(), cut_at=cut_at, is_reusable=is_reusable)
            self._trace(outcome, None)
        if not is_cut:
            meter.used += usage or Usage()
            self._note(outcome)
            return None
        self._cut_at = self._ours
        if has_begun:  # the agent has read a part of it, so only a new start can undo that
            meter.run.cut_at[meter.payer.task_id], meter.was_cut_off = self._cut_at, True
            raise TurnEnded("the budget cut a streamed reply off, so the turn starts again")
        return 0

    def _usage(self, outcome: Outcome) -> Usage | None:
        if not (counts := outcome.counts):
            return None
        request, role = self._request, self._meter.role
        price = role.price if role else None
        # The reply names the model that answered, which an alias or a deployment's name hides.
        names = filter(None, [outcome.model, self._terms.model])
        tariffs = (prices.tariff_for(name, price, request.provider, request.url) for name in names)
        tariff = next(filter(None, tariffs), prices.FREE)
        tokens = counts.get("input_tokens", 0) + counts.get("output_tokens", 0)
        return Usage(tokens=tokens, usd=tariff.cost(counts, outcome.tier or self._terms.tier))

    def _record(self, reply: Reply, usage: Usage, **more: Any) -> None:
        seconds = round(time.time() - self._began, 3)
        fields = {"response": reply.response, "status": reply.status, "seconds": seconds}
        self._meter.record(self._asked.model_copy(update=fields | dict(usage) | more))

    def _note(self, outcome: Outcome) -> None:
        """Take note of a reply that the agent gets."""
        meter = self._meter
        if meter.trouble is self._earlier_trouble:  # and not that of a call beside this one
            meter.trouble = None
        self._history.add(self._input, outcome, meter.payer.lease_id, self._role)
        if self._is_prepaid:
            return
        self._note_reply(outcome)
        if show := live_output.current():
            calls = (live_output.tool_use(*each) for each in outcome.tool_calls)
            show("".join([f"{outcome.text}\n" if outcome.text else "", *calls]))
        counts, task_id = outcome.counts or {}, meter.payer.task_id
        if counts.get("output_tokens", 0) > meter.run.cut_at.get(task_id, math.inf):
            meter.run.cut_at.pop(task_id, None)  # the long reply has come through
        read = counts.get("input_tokens")
        if read and meter.role and meter.role.lane == "reviewer":
            text = len(" ".join(self._terms.text.split()))
            if text > max(_LARGE_INPUT, read * _MAX_BYTES_PER_TOKEN):
                problem = f"the model read only {read:,} tokens of {text:,} characters"
                meter.fail(ContextOverflowError(problem))

    def _note_reply(self, outcome: Outcome) -> None:
        """Keep what tells whether the agent's work rests on an unfinished reply."""
        if not self._is_prepaid:
            self._meter.latest = outcome
            if outcome.stop not in (None, "length"):
                self._meter.unfinished.append(outcome)

    def _trace(self, outcome: Outcome | None, error: str | None) -> None:
        if self._meter.trace is None:
            return
        request, counts = self._request, (outcome and outcome.counts) or {}
        attributes: tracing.Attributes = {
            "gen_ai.operation.name": request.operation,
            "gen_ai.provider.name": request.provider,
            "gen_ai.request.model": self._terms.model,
            "gen_ai.request.max_tokens": self._limit or self._terms.limit or None,
            "gen_ai.response.model": outcome.model if outcome else None,
            "gen_ai.usage.input_tokens": counts.get("input_tokens"),
            "gen_ai.usage.output_tokens": counts.get("output_tokens"),
            "error.type": error,
        }
        name = f"{request.operation} {self._terms.model}"
        tracing.add_client_span(name, attributes, self._began, self._meter.trace)
