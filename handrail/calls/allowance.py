"""Decide what one model call reserves, and which output limit it is sent with.

With no cap, or far from one, the request stays as it is. Near a cap, the call gets a share of what
is free, and an output limit that keeps it inside that share.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from handrail.budget import Want
from handrail.calls import errors, prices
from handrail.calls.bounds import LARGEST_WINDOW, Input
from handrail.calls.meter import Meter
from handrail.calls.protocols import Outcome
from handrail.calls.request import ModelRequest
from handrail.models import Usage
from handrail.models.spend import NO_USAGE

_ENOUGH_OUTPUT = 4_096
"""A call waits for other calls' refunds rather than accept a lower output limit than this."""
_LONGEST_REPLY = 128_000
"""What is reserved where no limit can be set. The models of ChatGPT's back end write no more."""
_MAX_UNSEEN_OUTPUT = 16_384
_TOKENS_PER_SECOND = 200
_STORED_CALLS = 8
_FIRST_TRY_PARTS = 4
"""A kill costs all that calls hold. So a call gets this part of its share, unless it needs more."""
_GROWTH_AFTER_A_CUT = 16


class _Free(NamedTuple):
    """What is unspent under the tightest caps. None means that there is no such cap."""

    tokens: int | None
    usd: float | None


class Allowance:
    """The budget of one call. Each try first asks for `want`, and then reports what is granted."""

    def __init__(
        self, meter: Meter, request: ModelRequest, given: Input, is_being_read: Callable[[], bool]
    ) -> None:
        self._meter, self._request, self._input = meter, request, given
        self._terms, self._history = request.terms, meter.run.history
        self._is_being_read = is_being_read
        limits = [request.terms.limit, meter.role.max_output_tokens if meter.role else None]
        self._users_limit = min((each for each in limits if each is not None), default=None)
        """The output limit that the user set, in the request or on the role."""
        self.limit: int | None = None
        """The output limit that this try sends, if it is not the request's own."""
        self._tariff, self._has_cap, self._granted_at = prices.FREE, False, 0.0
        self._worst_case = prices.WorstCase(self._tariff, self._terms)
        self._input_bound, self._spent_when_asked = 0, NO_USAGE
        self._input_count: int | None = None
        """The provider's count of the input, once it was asked. It is 0 if it could not say."""
        self.cut_at = 0
        """The limit of ours that cut off an earlier try."""
        self._highest_limit = LARGEST_WINDOW
        """The highest output limit that the provider is expected to let through."""
        self._refused: int | None = None
        """A limit of ours that is more than the model can write in this call."""
        self._is_limit_suspect = False
        """Whether a limit of ours may be why the provider refused a try."""

    @property
    def our_limit(self) -> int:
        """This try's output limit if the budget set it, and otherwise 0."""
        return self.limit if self.limit and self.limit != self._users_limit else 0

    async def want(self) -> Want:
        """Return what the next try should reserve."""
        self._spent_when_asked = self._meter.account.budget.spent
        free = _Free(*self._meter.account.free())
        self._has_cap = free != (None, None)
        self._tariff = self._tariff_under(free)
        self._worst_case = prices.WorstCase(self._tariff, self._terms)  # prices change by the hour
        self._input_bound = self._history.input_bound(self._input, self._tariff.window)
        if not self._has_cap:
            expected = _ENOUGH_OUTPUT if self._users_limit is None else self._users_limit
            return self._want(expected, expected, expected)
        least, enough = self._likely_output()
        shares = self._shares()
        await self._tighten_input_bound(free, _FIRST_TRY_PARTS * shares, least)
        # A reply that is cut off costs its input again, so a long input is worth more room.
        modest = max(self._output_that_fits(free, _FIRST_TRY_PARTS * shares), self._input_bound)
        # With at least two shares, a kill cannot cost all that is left.
        most = min(modest, self._output_that_fits(free, max(shares, 2)))
        if cut_at := self._highest_cut():  # it is known to be long, and should not be cut again
            most = max(most, min(_GROWTH_AFTER_A_CUT * cut_at, self._output_that_fits(free, 2)))
        return self._want(least, enough, max(min(most, self._highest_limit), enough))

    def grant(self, output_tokens: int) -> None:
        """Set this try's limit, given the output that was reserved for it."""
        is_short = self._has_cap and output_tokens < self._ceiling()
        limit = output_tokens if is_short else self._users_limit
        self.limit = limit if self._request.takes_limit and limit != self._terms.limit else None
        self._granted_at = time.monotonic()

    def has_cut_off(self, outcome: Outcome) -> bool:
        """Return whether our limit cut the reply off. If so, the next try asks for more."""
        if not (self.our_limit and outcome.stop == "length"):
            return False
        if outcome.counts and outcome.counts.get("output_tokens", 0) < self.our_limit // 2:
            return False  # it met a limit of the model's own, so more room would not help
        self.cut_at = self.our_limit
        if self._is_limit_suspect:
            self._highest_limit = LARGEST_WINDOW
        return True

    def adapt(self, message: str) -> bool:
        """Learn from a provider that refused our limit. Return whether it did."""
        if not (ours := self.our_limit):
            return False
        if self._users_limit is None and errors.is_limit_too_high(message):
            # The model cannot write more, so with no limit it stays within a reservation of that.
            # If it gives no maximum, the cause may be the window, which the input shares.
            most = errors.highest_limit_in(message) or ours + self._input_bound
            self._refused = min(ours, most)
            self._history.refused_limits[self._request.url, self._terms.model] = most
            return True
        if "Request too large" in message and _ENOUGH_OUTPUT < ours <= self._highest_limit:
            self._highest_limit = ours // 2  # OpenAI counts the limit towards its rate limit
            return True
        return False

    def suspect_limit(self) -> bool:
        """After a refusal in unknown words, return whether to try again with another limit.

        A low one comes first. Only if that is accepted is it safe to send none.
        """
        if self._users_limit is not None or self.our_limit <= _ENOUGH_OUTPUT:
            return False
        if self._is_limit_suspect:
            self._refused = self.our_limit
        else:
            self._is_limit_suspect, self._highest_limit = True, _ENOUGH_OUTPUT
        return True

    def _ceiling(self) -> int:
        """Return the most output that the call can have if we set no limit."""
        if not self._request.takes_limit:
            return _LONGEST_REPLY if self._terms.limit is None else self._terms.limit
        if self._users_limit is not None:
            return self._users_limit
        refused = self._history.refused_limits.get((self._request.url, self._terms.model))
        return self._refused or refused or self._tariff.window or LARGEST_WINDOW

    def _likely_output(self) -> tuple[int, int]:
        """Return the least output that is worth a try, and the output that is worth a wait."""
        ceiling, payer = self._ceiling(), self._meter.payer
        if not self._request.takes_limit:
            return ceiling, ceiling
        cut_at = self._highest_cut()
        # Another try pays for the input again, so after a long one it needs a fair chance.
        more = cut_at and max(cut_at // 4, min(self._input_bound // 8, _ENOUGH_OUTPUT))
        least = max(self._terms.least, self._history.usual_reply(payer.role), cut_at + more)
        longest = self._history.longest_reply(payer.role)
        enough = max(_ENOUGH_OUTPUT, 2 * least, 2 * longest, 4 * cut_at)
        return min(least, ceiling), min(enough, ceiling)

    def _highest_cut(self) -> int:
        """Return the limit of ours that has cut this reply off, also before a restart, or 0."""
        return max(self.cut_at, self._meter.run.cut_at.get(self._meter.payer.task_id, 0))

    def _shares(self) -> int:
        """Return into how many parts the free budget is split, of which this call gets one."""
        account = self._meter.account
        turns = max(self._meter.facts.lanes, account.rivals + 1)
        # A turn's parallel calls get ever smaller parts of its share, so they never use it up.
        return turns * (account.holds + 1) ** 2

    async def _tighten_input_bound(self, free: _Free, shares: int, least: int) -> None:
        """Bound the input more closely, by methods that take time, but only when that matters."""
        if self._output_that_fits(free, 2 * shares) < self._ceiling():
            tight = self._history.tight_bound(self._input, self._meter.payer.lease_id)
            self._input_bound = min(self._input_bound, tight or self._input_bound)
        if self._output_that_fits(free, 1) < least:
            stored = self._input.bound_by(self._stored_counts())
            self._input_bound = min(self._input_bound, stored or self._input_bound)
        if self._input_count is None and self._output_that_fits(free, 1) < least:
            self._input_count = await self._request.count() or 0
        if count := self._input_count:  # it is an estimate
            self._input_bound = min(self._input_bound, count + count // 50 + 16)

    def _stored_counts(self) -> list[tuple[Input, int]]:
        """Return the latest calls' counts, also those of other workers and from before a resume."""
        counted = []
        for call in self._meter.run.log.latest(_STORED_CALLS):
            if call.is_reusable and (terms := self._request.terms_of(call)):
                counts = self._request.outcome_of(call.response).counts or {}
                counted.append((Input(terms), counts.get("input_tokens", 0)))
        return [(given, tokens) for given, tokens in counted if tokens]

    def _is_outdated(self) -> bool:
        """Return whether a call has ended since `want`, which may bound this one better."""
        return self._has_cap and self._meter.account.budget.spent != self._spent_when_asked

    def _output_that_fits(self, free: _Free, shares: int) -> int:
        """Return the output that fits into one share beside the input, or -1 if that does not."""
        ceiling = self._ceiling()
        want = self._want(0, ceiling, ceiling)
        tokens = math.inf if free.tokens is None else free.tokens / shares - want.fixed.tokens
        usd = math.inf if free.usd is None else free.usd / shares - want.fixed.usd
        if min(tokens, usd) < 0:
            return -1
        by_usd = usd / want.usd_per_unit if want.usd_per_unit else math.inf
        return int(min(tokens / want.tokens_per_unit, by_usd, ceiling))

    def _want(self, least: int, enough: int, most: int) -> Want:
        terms = self._terms
        fixed_usd, per_token = self._worst_case.within(self._input_bound, most)
        return Want(
            Usage(tokens=self._input_bound, usd=fixed_usd),
            least,
            most,
            usd_per_unit=per_token * terms.choices,
            tokens_per_unit=terms.choices,
            settles_itself=not self._request.is_stream,
            is_being_read=self._is_being_read,
            is_outdated=self._is_outdated,
            enough=enough,
            model=terms.model,
            if_unsettled=self._unreported_output,
        )

    def _unreported_output(self) -> int:
        """Estimate generously the output of a call that reported none, as when it was dropped.

        The limit itself would do, but it can be a large share of the whole budget.
        """
        unseen = min(self._users_limit or _ENOUGH_OUTPUT, _MAX_UNSEEN_OUTPUT)
        seconds = int(time.monotonic() - self._granted_at) if self._granted_at else 0
        return self._request.received + unseen + seconds * _TOKENS_PER_SECOND

    def _tariff_under(self, free: _Free) -> prices.Tariff:
        meter, request = self._meter, self._request
        price = meter.role.price_of(self._terms.model) if meter.role else None
        if tariff := prices.tariff_for(self._terms.model, price, request.provider, request.url):
            return tariff
        if free.usd is not None:
            meter.stop_run(prices.no_price(self._terms.model, meter.role))
        return prices.FREE
