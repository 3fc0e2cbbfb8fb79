"""A run's totals, and how much of a request fits under its caps."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from handrail.state import Limits, Usage
from handrail.state.spend import BudgetCap, dollars
from handrail.store import Journal, Payer
from handrail.store.journal import Reserved

if TYPE_CHECKING:
    from handrail.budget.account import Account


@dataclass(frozen=True)
class Want:
    """A fixed amount, plus as many units as fit, from `least` up to `most`.

    For a model call, a unit is one token of output.
    """

    fixed: Usage
    least: int = 0
    most: int = 0
    usd_a_unit: float = 0.0
    tokens_a_unit: float = 1
    settles_itself: bool = False
    """True of a call that ends whatever else its turn is waiting for."""

    def usage(self, units: int) -> Usage:
        return self.fixed + Usage(
            tokens=int(units * self.tokens_a_unit), usd=units * self.usd_a_unit
        )


LATE = "after its turn had been given up"


class Fit(NamedTuple):
    units: int
    """Negative if not even the least fits."""
    short_of: BudgetCap | None = None


class Budget:
    """Each change is in the journal before it takes effect.

    The budget of a team that is nested in a turn has that turn's account as its `outer`.
    """

    def __init__(self, journal: Journal, limits: Limits, outer: "Account | None" = None) -> None:
        self.journal, self.limits, self.outer = journal, limits, outer
        self.changed: threading.Condition = outer.budget.changed if outer else threading.Condition()
        self.accounts: dict[Account, Payer] = {}
        """The open ones that draw on it, nested ones too, each with who pays."""
        self.spent = Usage()
        self.spent_on: defaultdict[str, Usage] = defaultdict(Usage)
        self.spent_by: defaultdict[str, Usage] = defaultdict(Usage)
        self.dearest: defaultdict[str, Usage] = defaultdict(Usage)
        """Each role's largest charge."""
        self.elsewhere: list[Reserved] = []
        """What the turns of other processes hold."""
        self._catch_up()

    def books(self) -> AbstractContextManager[object]:
        """Within it the totals are up to date, and nobody else changes them."""
        return self.changed

    def wait_until(self, holds: Callable[[], bool]) -> None:
        """With `changed` held."""
        self.changed.wait_for(holds)

    def reserve(self, payer: Payer, usage: Usage) -> int:
        return self.journal.reserve(payer, usage)

    def note_stuck(self, reservation: int, *, is_stuck: bool) -> None:
        """The accounts of one process see that for themselves."""

    def charge(
        self, payer: Payer, usage: Usage, basis: str, note: str, closes: tuple[int, Usage] | None
    ) -> None:
        """`closes` is its reservation, and what that was for."""
        with self.journal.alone():
            if closes and not self.journal.release(payer, closes[0]):
                usage, note = usage.beyond(closes[1]), LATE
                if usage == Usage():
                    return
            self.journal.charge(payer, usage, basis, note)
        self._count_own(payer, usage)

    def caps(self, payer: Payer) -> dict[BudgetCap, float]:
        """Those that bind this payer."""
        limits = self.limits
        caps: dict[BudgetCap, float | None] = {
            "max_tokens": limits.max_tokens,
            "max_usd": limits.max_usd,
            "max_task_usd": limits.max_task_usd,
            "max_role_usd": limits.max_role_usd.get(payer.role),
        }
        return {name: cap for name, cap in caps.items() if cap}

    def totals(self, payer: Payer, more: Iterable[tuple[Payer, Usage]]) -> dict[BudgetCap, float]:
        """What each cap is held against, once this much more is spent."""
        tokens, run = self.spent.tokens, self.spent.usd
        task, role = self.spent_on[payer.task_id].usd, self.spent_by[payer.role].usd
        for other, usage in more:  # in bare numbers, as there may be one for each of many lanes
            tokens += usage.tokens
            if usd := usage.usd:
                run += usd
                task += usd * (other.task_id == payer.task_id)
                role += usd * (other.role == payer.role)
        return {
            "max_tokens": tokens,
            "max_usd": dollars(run),
            "max_task_usd": dollars(task),
            "max_role_usd": dollars(role),
        }

    def fit(self, want: Want, payer: Payer, held: "dict[Account, Usage]", *, of_all: bool) -> Fit:
        """How many units fit, if the accounts keep hold of this much, and other processes too."""
        more = [(self.accounts[each], held[each]) for each in held if each in self.accounts]
        more += [(each.payer, each.usage) for each in self.elsewhere if of_all]
        used, units = self.totals(payer, more), want.most
        for name, cap in self.caps(payer).items():
            is_tokens = name == "max_tokens"
            fixed = want.fixed.tokens if is_tokens else want.fixed.usd
            room = dollars(cap - used[name] - fixed)
            if a_unit := want.tokens_a_unit if is_tokens else want.usd_a_unit:
                units = min(units, math.floor(round(room / a_unit, 6)))
            if room < 0 or units < want.least:
                return Fit(-1, name)
        return Fit(units)

    def _catch_up(self) -> None:
        self.journal.charge_abandoned()
        for charge in self.journal.charges():
            self._count(charge.task_id, charge.role, charge.usage)

    def _count_own(self, payer: Payer, usage: Usage) -> None:
        self._count(payer.task_id, payer.role, usage)

    def _count(self, task_id: str, role: str, usage: Usage) -> None:
        self.dearest[role] = max(
            self.dearest[role], usage, key=lambda each: (each.usd, each.tokens)
        )
        self.spent += usage
        self.spent_on[task_id] += usage
        self.spent_by[role] += usage
