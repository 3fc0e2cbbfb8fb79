"""Admission: whether a turn may spend now, must wait for refunds, or has to end."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from handrail.budget.totals import Budget, Fit, Want
from handrail.state import Halt, HaltReason, Starved, Usage
from handrail.state.spend import dollars
from handrail.store import Payer
from handrail.threads import Stopwatch, clock


class OutOfBudget(BaseException):
    """Ends the turn. It is no `Exception`, so that an agent's retry loop does not swallow it."""


@dataclass(frozen=True, eq=False)
class Hold:
    """A granted reservation."""

    usage: Usage
    units: int
    ids: list[int]
    """Its row in the journal of each level."""


class Account:
    """One turn's dealings with its run's budget, and with that of every run around it."""

    def __init__(self, budget: Budget, payer: Payer) -> None:
        self.budget, self._payer = budget, payer
        self.levels: list[Account] = [self, *(budget.outer.levels if budget.outer else ())]
        self.ending: Starved | Halt | None = None
        """Set once the turn has been ended, whatever its agent goes on to return."""
        self.on_close: list[Callable[[], None]] = []
        self.excused = Stopwatch()
        """Time spent waiting for refunds or for a provider, which is not the turn's own."""
        self._holds: set[Hold] = set()
        self._spent = Usage()
        self._waiting = 0
        self._closed = threading.Event()
        with budget.changed:
            for level in self.levels:
                level.budget.accounts[self] = level._payer.task_id

    def held(self) -> Usage:
        return sum((hold.usage for hold in self._holds), Usage())

    def free(self) -> tuple[int | None, float | None]:
        """The tokens and dollars that are not spent, under the tightest caps. None is no cap."""
        tokens, usd = [], []
        for level in self.levels:
            budget, limits = level.budget, level.budget.limits
            if limits.max_tokens:
                tokens.append(limits.max_tokens - budget.spent.tokens)
            if limits.max_usd:
                usd.append(dollars(limits.max_usd - budget.spent.usd))
            if limits.max_task_usd:
                usd.append(dollars(limits.max_task_usd - budget.spent_on[level._payer.task_id].usd))
        return min(tokens, default=None), min(usd, default=None)

    def reserve(self, want: Want, *, patient: bool = True) -> Hold | None:
        """Reserve, or raise `OutOfBudget`. None means that a refund is worth waiting for."""
        with self.budget.changed:
            if self._is_over():
                raise OutOfBudget("the turn is over")
            if patient and self._should_wait(want):
                return None
            units = self._grant(want, self._others())
            usage = want.usage(units)
            ids = [level.budget.journal.reserve(level._payer, usage) for level in self.levels]
            self._holds.add(hold := Hold(usage, units, ids))
            return hold

    def wait(self, want: Want) -> None:
        """Block until `reserve` is worth another try."""
        with self.excused, self.budget.changed:
            self._waiting += 1
            self.budget.changed.wait_for(lambda: self._is_over() or not self._should_wait(want))
            self._waiting -= 1

    def pause(self, seconds: float) -> None:
        """Sleep, for no longer than the turn lasts."""
        with self.excused:
            clock.sleep(seconds, self._closed)

    def settle(self, hold: Hold, usage: Usage | None, note: str = "") -> None:
        """Charge what was used. With no figure, the reservation counts in full."""
        with self.budget.changed:
            if hold in self._holds:
                self._charge(usage or hold.usage, "settled" if usage else "estimated", note, hold)

    def charge(self, usage: Usage) -> None:
        """For usage that is only known afterwards."""
        with self.budget.changed:
            self._charge(usage, "settled", "", None)

    def require_room(self) -> None:
        """For an agent that cannot reserve: end the turn unless something is left to spend."""
        with self.budget.changed:
            self._grant(Want(Usage(tokens=1, usd=1e-9)), [])

    def stop_run(self, detail: str) -> NoReturn:
        """For what no other turn would fare better with, such as a bad key."""
        for level in self.levels:
            level.ending = Halt(reason=HaltReason.PROVIDER, detail=detail)
        raise OutOfBudget(detail)

    def close(self) -> None:
        """The turn is over, and all that is nested in it. What runs on can reserve no more."""
        with self.budget.changed:
            for account in [each for each in self.budget.accounts if self in each.levels]:
                for hold in list(account._holds):
                    account.settle(hold, None)
                for level in account.levels:
                    del level.budget.accounts[account]
                account._closed.set()
            self.budget.changed.notify_all()
        for callback in self.on_close:
            callback()

    def _charge(self, usage: Usage, basis: str, note: str, hold: Hold | None) -> None:
        for place, level in enumerate(self.levels):
            reservation = hold.ids[place] if hold else None
            level.budget.journal.charge(level._payer, usage, basis, note, reservation)
            level.budget.count(level._payer.task_id, level._payer.role, usage)
            level._spent += usage
        self._holds.discard(hold)
        self.budget.changed.notify_all()

    def _grant(self, want: Want, others: list["Account"]) -> int:
        fit, level = self._fit(want, others)
        if fit.short_of:
            needs = level._spent + self.held() + want.usage(want.least)
            level.ending = Starved(cap=fit.short_of, needs=needs)
            raise OutOfBudget(f"{fit.short_of}: the turn needs {needs}")
        return fit.units

    def _is_over(self) -> bool:
        return any(level.ending or level._closed.is_set() for level in self.levels)

    def _should_wait(self, want: Want) -> bool:
        others = self._others()
        # Turns that all wait on each other would never refund anything.
        if all(other._waiting for other in others):
            return False
        return self._fit(want, others)[0].units < self._fit(want, [])[0].units

    def _others(self) -> list["Account"]:
        """The other turns that hold reservations."""
        everyone = self.levels[-1].budget.accounts
        return [other for other in everyone if other._holds and other not in self.levels]

    def _fit(self, want: Want, others: list["Account"]) -> tuple[Fit, "Account"]:
        """The tightest fit, and the level that has it."""
        holders = [*self.levels, *others]
        fits = [(each.budget.fit(want, each._payer.task_id, holders), each) for each in self.levels]
        return min(fits, key=lambda found: found[0].units)
