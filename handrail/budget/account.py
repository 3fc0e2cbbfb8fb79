"""Admission: whether a turn may spend now, must wait for refunds, or has to end."""

import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from handrail.state import Limits, Starved, Usage
from handrail.state.spend import BudgetCap, dollars
from handrail.store import Journal, Payer


class OutOfBudget(BaseException):
    """Ends the turn. It is no `Exception`, so that an agent's retry loop does not swallow it."""


@dataclass(frozen=True)
class Want:
    """A fixed amount, plus as many output tokens as fit, from `least` up to `most`."""

    fixed: Usage
    least: int = 0
    most: int = 0
    usd_a_token: float = 0.0

    def usage(self, output_tokens: int) -> Usage:
        return self.fixed + Usage(tokens=output_tokens, usd=output_tokens * self.usd_a_token)


class Hold(NamedTuple):
    """A granted reservation."""

    id: int
    usage: Usage
    output_tokens: int


class _Fit(NamedTuple):
    output_tokens: int
    """Negative if not even the least fits."""
    short_of: BudgetCap | None = None


class Budget:
    """A run's totals. Each change is in the journal before it takes effect."""

    def __init__(self, journal: Journal, limits: Limits) -> None:
        self.limits = limits
        self.journal = journal
        self.changed = threading.Condition()
        self.accounts: set[Account] = set()
        self.spent = Usage()
        self.spent_on: defaultdict[str, Usage] = defaultdict(Usage)
        journal.charge_abandoned()
        for charge in journal.charges():
            self.count(charge.task_id, charge.usage)

    def count(self, task_id: str, usage: Usage) -> None:
        self.spent += usage
        self.spent_on[task_id] += usage

    def open(self, payer: Payer) -> "Account":
        account = Account(self, payer)
        with self.changed:
            self.accounts.add(account)
        return account


@dataclass(eq=False)
class Account:
    """One turn's dealings with the budget."""

    _budget: Budget
    _payer: Payer
    starved: Starved | None = None
    """Set once the budget has ended the turn, whatever its agent goes on to return."""
    _holds: dict[int, Hold] = field(default_factory=dict)
    _spent: Usage = field(default_factory=Usage)
    _waiting: int = 0
    _waiting_since: float = 0.0
    _waited: float = 0.0

    def reserve(self, want: Want, *, patient: bool = True) -> Hold | None:
        """Reserve, or raise `OutOfBudget`. None means that a refund is worth waiting for."""
        budget = self._budget
        with budget.changed:
            if self._is_over():
                raise OutOfBudget("the turn is over")
            if patient and self._should_wait(want):
                return None
            fit = self._fit(want, sum((other._held() for other in self._others()), Usage()))
            if fit.short_of:
                needs = self._spent + self._held() + want.usage(want.least)
                self.starved = Starved(cap=fit.short_of, needs=needs)
                raise OutOfBudget(f"{fit.short_of}: the turn needs {needs}")
            usage = want.usage(fit.output_tokens)
            hold = Hold(budget.journal.reserve(self._payer, usage), usage, fit.output_tokens)
            self._holds[hold.id] = hold
            return hold

    def wait(self, want: Want) -> None:
        """Block until `reserve` is worth another try."""
        with self._budget.changed:
            if not self._waiting:
                self._waiting_since = time.monotonic()
            self._waiting += 1
            self._budget.changed.wait_for(lambda: self._is_over() or not self._should_wait(want))
            self._waiting -= 1
            if not self._waiting:
                self._waited += time.monotonic() - self._waiting_since

    def seconds_waited(self) -> float:
        """For other turns' refunds, which is no part of this turn's own time."""
        with self._budget.changed:
            return self._waited + (time.monotonic() - self._waiting_since if self._waiting else 0)

    def settle(self, hold: Hold, usage: Usage | None) -> None:
        """Charge what was used. With no figure, the reservation counts in full."""
        with self._budget.changed:
            if self._holds.get(hold.id) is hold:
                self._charge(usage or hold.usage, "settled" if usage else "estimated", hold.id)

    def charge(self, usage: Usage) -> None:
        """For usage that is only known afterwards."""
        with self._budget.changed:
            self._charge(usage, "settled", None)

    def close(self) -> None:
        """The turn is over. If its thread runs on, it can reserve no more."""
        with self._budget.changed:
            for hold in list(self._holds.values()):
                self.settle(hold, None)
            self._budget.accounts.discard(self)
            self._budget.changed.notify_all()

    def _charge(self, usage: Usage, basis: str, reservation: int | None) -> None:
        self._budget.journal.charge(self._payer, usage, basis, reservation)
        if reservation is not None:
            del self._holds[reservation]
        self._spent += usage
        self._budget.count(self._payer.task_id, usage)
        self._budget.changed.notify_all()

    def _is_over(self) -> bool:
        return self.starved is not None or self not in self._budget.accounts

    def _should_wait(self, want: Want) -> bool:
        others = self._others()
        # Turns that all wait on each other would never refund anything.
        if all(other._waiting for other in others):
            return False
        now = self._fit(want, sum((other._held() for other in others), Usage()))
        return now.output_tokens < self._fit(want, Usage()).output_tokens

    def _others(self) -> list["Account"]:
        """The other turns that hold reservations."""
        return [other for other in self._budget.accounts if other is not self and other._holds]

    def _held(self) -> Usage:
        return sum((hold.usage for hold in self._holds.values()), Usage())

    def _fit(self, want: Want, held_by_others: Usage) -> _Fit:
        """How many of the output tokens fit, if others keep hold of this much."""
        budget, own = self._budget, self._held()
        run = budget.spent + own + held_by_others
        task = budget.spent_on[self._payer.task_id] + own
        caps: list[tuple[BudgetCap, float, float, float]] = [
            ("max_tokens", run.tokens, want.fixed.tokens, 1),
            ("max_usd", run.usd, want.fixed.usd, want.usd_a_token),
            ("max_task_usd", task.usd, want.fixed.usd, want.usd_a_token),
        ]
        fitting = want.most
        for name, used, fixed, a_token in caps:
            if (cap := getattr(budget.limits, name)) is None:
                continue
            room = dollars(cap - used - fixed)
            if a_token:
                fitting = min(fitting, math.floor(round(room / a_token, 6)))
            if room < 0 or fitting < want.least:
                return _Fit(-1, name)
        return _Fit(fitting)
