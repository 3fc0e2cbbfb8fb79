"""A run's budget, and each turn's account on it.

A turn reserves before it spends, and settles afterwards, which refunds the unused part. If a
reservation does not fit, the turn waits for other turns' refunds, or ends if none can help.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from handrail.errors import StorageError
from handrail.models import Halt, Limits, RunReason, Starved, Usage
from handrail.models.spend import NO_USAGE, BudgetCap, dollars
from handrail.store import Journal, Payer
from handrail.store.journal import Reserved
from handrail.threads import Stopwatch, TurnEnded, clock


@dataclass(frozen=True)
class Want:
    """A request to reserve a fixed amount, plus as many units as fit, from `least` up to `most`.

    For a model call, a unit is one token of output.
    """

    fixed: Usage
    least: int = 0
    most: int = 0
    usd_per_unit: float = 0.0
    tokens_per_unit: float = 1
    settles_itself: bool = False
    """Whether the call will finish and settle even while its turn waits for other budget."""
    is_being_read: Callable[[], bool] = lambda: False
    """For a stream, which settles only if its turn reads on: whether the turn is doing so."""
    is_outdated: Callable[[], bool] = lambda: False
    """Whether its caller could by now ask for less. If so, it must not end the turn."""
    enough: float = math.inf
    """It does not wait for refunds once this many units fit."""
    model: str = ""
    if_unsettled: Callable[[], int] | None = None
    """Gives the units to charge if no usage is reported. By default, all that were granted."""

    def usage(self, units: int) -> Usage:
        tokens, usd = int(units * self.tokens_per_unit), units * self.usd_per_unit
        return self.fixed + Usage(tokens=tokens, usd=usd)


_POLL_SECONDS = 0.5  # nothing tells a waiting turn that a stream is not being read
LATE_NOTE = "after its turn had been given up"

Amounts = Iterable[tuple[Payer, Usage]]


class Fit(NamedTuple):
    """How much of a `Want` fits under the caps."""

    units: int
    """Negative if not even `Want.least` fits. Then `short_of` names the cap."""
    short_of: BudgetCap | None = None


class Budget:
    """What a run has spent and may spend. Each change is in the journal before it takes effect.

    The budget of a team that is nested in a turn has that turn's account as its `outer`.
    """

    def __init__(self, journal: Journal, limits: Limits, outer: "Account | None" = None) -> None:
        self.journal, self.limits, self.outer = journal, limits, outer
        self.changed: threading.Condition = outer.budget.changed if outer else threading.Condition()
        self.accounts: dict[Account, Payer] = {}
        """The open accounts, including those of nested runs, each with its payer in this run."""
        self.spent = NO_USAGE
        self.spent_on: defaultdict[str, Usage] = defaultdict(Usage)
        self.spent_by: defaultdict[str, Usage] = defaultdict(Usage)
        self.held_elsewhere: list[Reserved] = []
        """What the turns of other processes hold."""
        self._catch_up()

    def up_to_date(self) -> AbstractContextManager[object]:
        """Return a lock under which the totals are current and nobody else changes them."""
        return self.changed

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Block until the condition is true. The caller must hold `changed`."""
        while not self.changed.wait_for(condition, _POLL_SECONDS):
            pass

    def reserve(self, payer: Payer, usage: Usage) -> int:
        return self.journal.reserve(payer, usage)

    def set_stuck(self, reservation: int, *, is_stuck: bool) -> None:
        """Tell other processes that a reservation's turn is waiting. Here there are none."""

    def charge(
        self, payer: Payer, usage: Usage, basis: str, note: str, closes: tuple[int, Usage] | None
    ) -> None:
        """Record a charge. `closes` is the id and amount of the reservation that it settles."""
        with self.journal.transaction():
            if closes and not self.journal.release(payer, closes[0]):
                # It was already charged in full as abandoned, so only an overrun is left.
                usage, note = usage.beyond(closes[1]), LATE_NOTE
                if usage == NO_USAGE:
                    return
            self.journal.charge(payer, usage, basis, note)
        self._count_own(payer, usage)

    def caps(self, payer: Payer) -> dict[BudgetCap, float]:
        """Return the caps that apply to this payer."""
        limits = self.limits
        caps: dict[BudgetCap, float | None] = {
            "max_tokens": limits.max_tokens,
            "max_usd": limits.max_usd,
            "max_task_usd": limits.max_task_usd,
            "max_role_usd": limits.max_role_usd.get(payer.role),
        }
        return {name: cap for name, cap in caps.items() if cap}

    def totals(self, payer: Payer, more: Amounts) -> dict[BudgetCap, float]:
        """Return the total that counts against each cap, if `more` were spent too."""
        tokens, run = self.spent.tokens, self.spent.usd
        task, role = self.spent_on[payer.task_id].usd, self.spent_by[payer.role].usd
        for other, usage in more:  # plain numbers are faster, and there may be many turns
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

    def held(self) -> Amounts:
        """Return what the turns of all processes have reserved."""
        here = [(payer, each.held) for each, payer in self.accounts.items()]
        return here + [(each.payer, each.usage) for each in self.held_elsewhere]

    def fit(self, want: Want, payer: Payer, held: Amounts) -> Fit:
        """Return how many units fit beside what is spent and `held`."""
        used, units = self.totals(payer, held), want.most
        for name, cap in self.caps(payer).items():
            is_tokens = name == "max_tokens"
            fixed = want.fixed.tokens if is_tokens else want.fixed.usd
            room = dollars(cap - used[name] - fixed)
            if per_unit := want.tokens_per_unit if is_tokens else want.usd_per_unit:
                units = min(units, math.floor(round(room / per_unit, 6)))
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
        self.spent += usage
        self.spent_on[task_id] += usage
        self.spent_by[role] += usage


class OutOfBudget(TurnEnded):
    """Ends the turn. `Account.ending` says why."""


@dataclass(frozen=True, eq=False)
class Hold:
    """A granted reservation."""

    usage: Usage
    units: int
    ids: list[int]
    """The reservation's id in the journal of each of `Account.levels`."""
    want: Want

    @property
    def settles_itself(self) -> bool:
        return self.want.settles_itself or self.want.is_being_read()

    def estimate(self) -> Usage:
        """Return what to charge if no usage is reported."""
        likely = self.want.if_unsettled
        return self.want.usage(min(likely(), self.units)) if likely else self.usage


class Account:
    """One turn's reservations and charges, on its run's budget and on that of every outer run."""

    def __init__(self, budget: Budget, payer: Payer) -> None:
        self.budget, self._payer = budget, payer
        self._outer_levels = budget.outer.levels if budget.outer else []
        self._nested: dict[Account, None] = {}
        """The open accounts of the runs that are nested in this turn, at any depth."""
        self._outermost = self.levels[-1].budget
        self.ending: Starved | Halt | None = None
        """Why the budget ended the turn. It overrides whatever the agent returns."""
        self.on_close: list[Callable[[], None]] = []
        self.excused = Stopwatch()
        """Time spent waiting for refunds or for a provider, which `turn_seconds` leaves out."""
        self._holds: set[Hold] = set()
        self.held = NO_USAGE
        """The sum of the holds, which every other turn reads as it reserves."""
        self._abandoned_holds: dict[Hold, Usage] = {}
        """What was charged for each hold that was open when the turn ended."""
        self.spent = NO_USAGE
        self._repeated = NO_USAGE
        """The part of `spent` that the turn would spend again if it ran again."""
        self.needed: dict[str, float] = {}
        """The lowest of each cap that would have allowed all of this turn's reservations."""
        self._waiting = 0
        self._closed = threading.Event()
        with budget.changed:
            for level in self.levels:
                level.budget.accounts[self] = level._payer
            for level in self._outer_levels:
                level._nested[self] = None

    @property
    def levels(self) -> "list[Account]":
        """This account, then the account of each turn that this run is nested in."""
        return [self, *self._outer_levels]

    @property
    def holds(self) -> int:
        return len(self._holds)

    @property
    def rivals(self) -> int:
        """How many other turns hold a reservation, or wait for one."""
        with self.budget.changed:
            others = (each for each in self._outermost.accounts if each is not self)
            return sum(bool(each._holds or each._waiting) for each in others)

    def free(self) -> tuple[int | None, float | None]:
        """Return the unspent tokens and dollars under the tightest caps. None means no cap."""
        tokens, usd = [], []
        with self._locked(), self._outermost.up_to_date():
            for level in self.levels:
                spent = level.budget.totals(level._payer, ())
                for name, cap in level.budget.caps(level._payer).items():
                    if name == "max_tokens":
                        tokens.append(int(cap - spent[name]))
                    else:
                        usd.append(dollars(cap - spent[name]))
        return min(tokens, default=None), min(usd, default=None)

    def reserve(self, want: Want, *, patient: bool = True) -> Hold | None:
        """Reserve, or raise `OutOfBudget`. If `patient`, return None when a refund could help."""
        with self._locked():
            self._require_open()
            with self._outermost.up_to_date():
                fit, level = self._fit(want, Budget.held)
                if patient and self._is_worth_waiting(want, fit):
                    return None
                units = self._grant(want, fit, level)
                self._record_need(self._held_while_waiting() + want.usage(want.least))
                usage = want.usage(units)
                payers = [level._payer._replace(model=want.model) for level in self.levels]
                outermost = self._outermost.reserve(payers[-1], usage)
            # Outside the lock, since a nested run may be stored in the file that was locked.
            ids = [
                each.budget.reserve(p, usage)
                for each, p in zip(self.levels[:-1], payers, strict=False)
            ]
            ids.append(outermost)
            self._holds.add(hold := Hold(usage, units, ids, want))
            self.held += usage
            return hold

    def wait(self, want: Want) -> None:
        """Block until `reserve` is worth another try."""
        with self.excused, self._locked():
            self._count_waiting(1)
            self._outermost.wait_until(lambda: self._is_over() or not self._should_wait(want))
            self._count_waiting(-1)

    def pause(self, seconds: float) -> None:
        """Sleep, for no longer than the turn lasts."""
        with self.excused:
            clock.sleep(seconds, self._closed)

    def settle(
        self, hold: Hold, usage: Usage | None, note: str = "", *, is_repeated: bool = True
    ) -> Usage:
        """Charge what was used, or with no figure the hold's estimate, and return that amount.

        A charge `is_repeated` unless its call is recorded, and so is free if the turn runs again.
        """
        with self._locked():
            used = usage or hold.estimate()
            if hold in self._holds:
                self._record_need(used.beyond(used.beyond(hold.usage)))  # an overrun needs no room
                self._charge(used, "settled" if usage else "estimated", note, hold, is_repeated)
            elif usage and hold in self._abandoned_holds:
                more = usage.beyond(self._abandoned_holds.pop(hold))
                if more != NO_USAGE:
                    self._charge(more, "settled", LATE_NOTE, None)
            return used

    def charge(self, usage: Usage, basis: str = "settled", note: str = "") -> None:
        """Charge usage that was not reserved, because it is only known afterwards."""
        with self._locked():
            self._charge(usage, basis, note, None)

    def require_room(self) -> None:
        """End the turn if nothing is left to spend. This is for an agent that cannot reserve."""
        with self._locked(), self._outermost.up_to_date():
            self._require_open()
            least = Want(Usage(tokens=1, usd=1e-9))
            self._grant(least, *self._fit(least, lambda _: ()))

    def stop_run(self, detail: str) -> NoReturn:
        """Stop the run, for a problem that every turn would have, such as a bad API key."""
        self._halt(RunReason.PROVIDER, detail)
        raise OutOfBudget(detail)

    def close(self) -> None:
        """Close this account and those nested in it. Open reservations are charged as unsettled."""
        with self.budget.changed:
            for account in [each for each in (self, *self._nested) if not each.is_closed]:
                # If the journal fails, the rest stay reserved there and later count as uncertain.
                with suppress(StorageError):
                    for hold in sorted(account._holds, key=lambda hold: hold.ids):
                        account._abandoned_holds[hold] = account.settle(hold, None)
                for level in account.levels:
                    del level.budget.accounts[account]
                    level._nested.pop(account, None)
                account._closed.set()
            self.budget.changed.notify_all()
        callbacks, self.on_close = self.on_close, []  # they would keep the turn in a cycle
        for callback in callbacks:
            callback()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the budget's lock. A storage error stops the run, even if the agent catches it."""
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
            if not hold.want.settles_itself:
                self._outermost.set_stuck(hold.ids[-1], is_stuck=bool(self._waiting))

    def _charge(
        self, usage: Usage, basis: str, note: str, hold: Hold | None, is_repeated: bool = True
    ) -> None:
        for index, level in enumerate(self.levels):
            closes = (hold.ids[index], hold.usage) if hold else None
            payer = level._payer._replace(model=hold.want.model) if hold else level._payer
            level.budget.charge(payer, usage, basis, note, closes)
            level.spent += usage
            level._repeated += usage if is_repeated else NO_USAGE
        self._holds.discard(hold)
        self.held = sum((each.usage for each in self._holds), NO_USAGE)
        self.budget.changed.notify_all()

    def _record_need(self, more: Usage) -> None:
        for level in self.levels:
            for name, total in level.budget.totals(level._payer, [(level._payer, more)]).items():
                if total > level.needed.get(name, 0):
                    level.needed[name] = total

    def _grant(self, want: Want, fit: Fit, level: "Account") -> int:
        if fit.short_of:
            needs = level._repeated + self._held_while_waiting() + want.usage(want.least)
            level.ending = Starved(cap=fit.short_of, needs=needs)
            raise OutOfBudget(f"{fit.short_of}: the turn needs {needs}")
        return fit.units

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def _is_over(self) -> bool:
        return any(level.ending or level.is_closed for level in self.levels)

    def _should_wait(self, want: Want) -> bool:
        now, _ = self._fit(want, Budget.held)
        return self._may_gain(want, now)

    def _is_worth_waiting(self, want: Want, now: Fit) -> bool:
        if now.units < want.most and self._may_gain(want, now):
            return True
        return now.units < want.enough and want.is_outdated()

    def _may_gain(self, want: Want, now: Fit) -> bool:
        """Return whether refunds could make more fit than does now."""
        # Avoid a deadlock: if every turn that holds budget is waiting, no refund will come.
        holders = (each for each in self._outermost.accounts if each._holds)
        here = (each._will_refund(is_waiting=each in self.levels) for each in holders)
        if not any(here) and all(each.is_stuck for each in self._outermost.held_elsewhere):
            return False
        at_best, _ = self._fit(want, self._held_by_own_levels)
        return now.units < min(at_best.units, want.enough)

    def _will_refund(self, *, is_waiting: bool) -> bool:
        return not (is_waiting or self._waiting) or any(hold.settles_itself for hold in self._holds)

    def _held_while_waiting(self) -> Usage:
        return sum((hold.usage for hold in self._holds if not hold.settles_itself), NO_USAGE)

    def _held_by_own_levels(self, budget: Budget) -> Amounts:
        """Return what stays reserved on a budget for as long as this turn waits."""
        levels = (each for each in self.levels if each in budget.accounts)
        return [(budget.accounts[each], each._held_while_waiting()) for each in levels]

    def _fit(self, want: Want, held_on: Callable[[Budget], Amounts]) -> tuple[Fit, "Account"]:
        """Return the tightest fit of all the levels, and the level that has it."""
        fits = [
            (each.budget.fit(want, each._payer, held_on(each.budget)), each) for each in self.levels
        ]
        return min(fits, key=lambda found: found[0].units)
