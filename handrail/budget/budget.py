"""A run's budget, and each turn's account on it: may the turn spend now, wait, or must it end?"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from handrail.errors import StorageError
from handrail.models import Halt, Limits, RunReason, Starved, Usage
from handrail.models.spend import BudgetCap, dollars
from handrail.store import Journal, Payer
from handrail.store.journal import Reserved
from handrail.threads import Stopwatch, clock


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


class OutOfBudget(BaseException):
    """Ends the turn. It is no `Exception`, so that an agent's retry loop does not swallow it."""


@dataclass(frozen=True, eq=False)
class Hold:
    """A granted reservation."""

    usage: Usage
    units: int
    ids: list[int]
    """Its row in the journal of each level."""
    settles_itself: bool


class Account:
    """One turn's dealings with its run's budget, and with that of every run around it."""

    def __init__(self, budget: Budget, payer: Payer) -> None:
        self.budget, self._payer = budget, payer
        self.levels: list[Account] = [self, *(budget.outer.levels if budget.outer else ())]
        self._outermost = self.levels[-1].budget
        self.ending: Starved | Halt | None = None
        """Set once the turn has been ended, whatever its agent goes on to return."""
        self.on_close: list[Callable[[], None]] = []
        self.excused = Stopwatch()
        """Time spent waiting for refunds or for a provider, which is not the turn's own."""
        self._holds: set[Hold] = set()
        self._held = Usage()
        """The sum of the holds, which every other turn reads as it reserves."""
        self._given_up: set[Hold] = set()
        self.spent = Usage()
        self.needed: dict[str, float] = {}
        """The lowest of each cap that would have admitted all this."""
        self._waiting = 0
        self._closed = threading.Event()
        with budget.changed:
            for level in self.levels:
                level.budget.accounts[self] = level._payer

    def free(self) -> tuple[int | None, float | None]:
        """The tokens and dollars that are not spent, under the tightest caps. None is no cap."""
        tokens, usd = [], []
        with self._dealing(), self._outermost.books():
            for level in self.levels:
                spent = level.budget.totals(level._payer, ())
                for name, cap in level.budget.caps(level._payer).items():
                    if name == "max_tokens":
                        tokens.append(int(cap - spent[name]))
                    else:
                        usd.append(dollars(cap - spent[name]))
        return min(tokens, default=None), min(usd, default=None)

    def reserve(self, want: Want, *, patient: bool = True) -> Hold | None:
        """Reserve, or raise `OutOfBudget`. None means that a refund is worth waiting for."""
        with self._dealing():
            self._require_open()
            with self._outermost.books():
                if patient and self._should_wait(want):
                    return None
                units = self._grant(want, self._all_held(), of_all=True)
                self._note_need(self._held_for_good() + want.usage(want.least))
                usage = want.usage(units)
                outermost = self._outermost.reserve(self.levels[-1]._payer, usage)
            # Only now, as a nested run may be kept in the file that was locked.
            ids = [level.budget.reserve(level._payer, usage) for level in self.levels[:-1]]
            ids.append(outermost)
            self._holds.add(hold := Hold(usage, units, ids, want.settles_itself))
            self._held += usage
            return hold

    def wait(self, want: Want) -> None:
        """Block until `reserve` is worth another try."""
        with self.excused, self._dealing():
            self._count_waiting(1)
            self._outermost.wait_until(lambda: self._is_over() or not self._should_wait(want))
            self._count_waiting(-1)

    def pause(self, seconds: float) -> None:
        """Sleep, for no longer than the turn lasts."""
        with self.excused:
            clock.sleep(seconds, self._closed)

    def settle(self, hold: Hold, usage: Usage | None, note: str = "") -> None:
        """Charge what was used. With no figure, the reservation counts in full."""
        with self._dealing():
            if hold in self._holds:
                used = usage or hold.usage
                self._note_need(used.beyond(used.beyond(hold.usage)))  # an overrun needs no room
                self._charge(used, "settled" if usage else "estimated", note, hold)
            elif usage and hold in self._given_up:
                self._given_up.remove(hold)
                if (more := usage.beyond(hold.usage)) != Usage():
                    self._charge(more, "settled", LATE, None)

    def charge(self, usage: Usage) -> None:
        """For usage that is only known afterwards."""
        with self._dealing():
            self._charge(usage, "settled", "", None)

    def require_room(self) -> None:
        """For an agent that cannot reserve: end the turn unless something is left to spend."""
        with self._dealing(), self._outermost.books():
            self._require_open()
            self._grant(Want(Usage(tokens=1, usd=1e-9)), {}, of_all=False)

    def stop_run(self, detail: str) -> NoReturn:
        """For what no other turn would fare better with, such as a bad key."""
        self._halt(RunReason.PROVIDER, detail)
        raise OutOfBudget(detail)

    def close(self) -> None:
        """The turn is over, and all that is nested in it. What runs on can reserve no more."""
        with self.budget.changed:
            for account in [each for each in self.budget.accounts if self in each.levels]:
                account._given_up |= account._holds
                # What the journal cannot take stays reserved there, and counts as uncertain.
                with suppress(StorageError):
                    for hold in sorted(account._holds, key=lambda hold: hold.ids):
                        account.settle(hold, None)
                for level in account.levels:
                    del level.budget.accounts[account]
                account._closed.set()
            self.budget.changed.notify_all()
        for callback in self.on_close:
            callback()

    @contextmanager
    def _dealing(self) -> Iterator[None]:
        """A store's failure is not the agent's, whatever the agent makes of the error."""
        with self.budget.changed:
            try:
                yield
            except StorageError as error:
                self._halt(RunReason.STORAGE, str(error))
                raise

    def _halt(self, reason: RunReason, detail: str) -> None:
        for level in self.levels:
            level.ending = Halt(reason=reason, detail=detail)

    def _require_open(self) -> None:
        if self._is_over():
            raise OutOfBudget("the turn is over")

    def _count_waiting(self, more: int) -> None:
        self._waiting += more
        for hold in self._holds:
            if not hold.settles_itself:
                self._outermost.note_stuck(hold.ids[-1], is_stuck=bool(self._waiting))

    def _charge(self, usage: Usage, basis: str, note: str, hold: Hold | None) -> None:
        for place, level in enumerate(self.levels):
            closes = (hold.ids[place], hold.usage) if hold else None
            level.budget.charge(level._payer, usage, basis, note, closes)
            level.spent += usage
        self._holds.discard(hold)
        self._held = sum((each.usage for each in self._holds), Usage())
        self.budget.changed.notify_all()

    def _note_need(self, more: Usage) -> None:
        for level in self.levels:
            for name, total in level.budget.totals(level._payer, [(level._payer, more)]).items():
                if total > level.needed.get(name, 0):
                    level.needed[name] = total

    def _grant(self, want: Want, held: "dict[Account, Usage]", *, of_all: bool) -> int:
        fit, level = self._fit(want, held, of_all=of_all)
        if fit.short_of:
            needs = level.spent + self._held + want.usage(want.least)
            level.ending = Starved(cap=fit.short_of, needs=needs)
            raise OutOfBudget(f"{fit.short_of}: the turn needs {needs}")
        return fit.units

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def _is_over(self) -> bool:
        return any(level.ending or level.is_closed for level in self.levels)

    def _should_wait(self, want: Want) -> bool:
        held = self._all_held()
        # Turns that all wait on each other would never refund anything, nor would this one.
        here = (each._will_refund(is_waiting=each in self.levels) for each in held)
        if not any(here) and all(each.is_stuck for each in self._outermost.elsewhere):
            return False
        own = {each: each._held_for_good() for each in self.levels}
        now, at_best = self._fit(want, held, of_all=True), self._fit(want, own, of_all=False)
        return now[0].units < at_best[0].units

    def _will_refund(self, *, is_waiting: bool) -> bool:
        return not (is_waiting or self._waiting) or any(hold.settles_itself for hold in self._holds)

    def _held_for_good(self) -> Usage:
        return sum((hold.usage for hold in self._holds if not hold.settles_itself), Usage())

    def _all_held(self) -> "dict[Account, Usage]":
        return {each: each._held for each in self._outermost.accounts if each._holds}

    def _fit(
        self, want: Want, held: "dict[Account, Usage]", *, of_all: bool
    ) -> tuple[Fit, "Account"]:
        """The tightest fit, and the level that has it."""
        fits = [
            (each.budget.fit(want, each._payer, held, of_all=of_all), each) for each in self.levels
        ]
        return min(fits, key=lambda found: found[0].units)
