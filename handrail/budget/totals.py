"""A run's totals, and how much of a request fits under its caps."""

import math
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from handrail.state import Limits, Usage
from handrail.state.spend import BudgetCap, dollars
from handrail.store import Journal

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
        self.accounts: dict[Account, str] = {}
        """The open ones that draw on it, nested ones too, each with the task that pays."""
        self.spent = Usage()
        self.spent_on: defaultdict[str, Usage] = defaultdict(Usage)
        self.dearest: defaultdict[str, Usage] = defaultdict(Usage)
        """Each role's largest charge."""
        journal.charge_abandoned()
        for charge in journal.charges():
            self.count(charge.task_id, charge.role, charge.usage)

    def count(self, task_id: str, role: str, usage: Usage) -> None:
        self.dearest[role] = max(
            self.dearest[role], usage, key=lambda each: (each.usd, each.tokens)
        )
        self.spent += usage
        self.spent_on[task_id] += usage

    def totals(self, task_id: str, more: Usage) -> dict[BudgetCap, float]:
        """What each cap is held against, once this much more is spent."""
        run, task = self.spent + more, self.spent_on[task_id] + more
        return {"max_tokens": run.tokens, "max_usd": run.usd, "max_task_usd": task.usd}

    def fit(self, want: Want, task_id: str, held: "dict[Account, Usage]") -> Fit:
        """How many units fit, if the accounts keep hold of this much."""
        run, task = self.spent, self.spent_on[task_id]
        for holder, usage in held.items():
            if holder in self.accounts:
                run += usage
                task += usage if self.accounts[holder] == task_id else Usage()
        caps: list[tuple[BudgetCap, float, float, float]] = [
            ("max_tokens", run.tokens, want.fixed.tokens, want.tokens_a_unit),
            ("max_usd", run.usd, want.fixed.usd, want.usd_a_unit),
            ("max_task_usd", task.usd, want.fixed.usd, want.usd_a_unit),
        ]
        units = want.most
        for name, used, fixed, a_unit in caps:
            if (cap := getattr(self.limits, name)) is None:
                continue
            room = dollars(cap - used - fixed)
            if a_unit:
                units = min(units, math.floor(round(room / a_unit, 6)))
            if room < 0 or units < want.least:
                return Fit(-1, name)
        return Fit(units)
