"""The arithmetic of budgets and accounts, tested without a graph."""

import asyncio

import pytest

from handrail import Limits, StorageError
from handrail.budget import Account, Budget, OutOfBudget, Reservation, Want, is_reserved
from handrail.budget.budget import LATE_NOTE
from handrail.models import Starved, Usage
from handrail.store import Payer, Store
from handrail.store.journal import Reserved
from handrail.threads import spawn
from tests.kit import PATIENCE, until


@pytest.fixture
def store():
    return Store()


def budget_of(store, outer=None, **limits):
    return Budget(store.journal("inner" if outer else "run"), Limits(**limits), outer)


def account_of(budget, task="a", role="writer"):
    return Account(budget, Payer(f"{task}/1", task, role))


def want(tokens=0, usd=0.0, **more):
    return Want(Usage(tokens=tokens, usd=usd), **more)


def spend(account, tokens=0, usd=0.0):
    account.settle(account.reserve(want(tokens, usd)), Usage(tokens=tokens, usd=usd))


def bill(store):
    return [(each.usage.tokens, each.basis, each.note) for each in store.journal("run").charges()]


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize(
    ("cap", "limit", "free"),
    [("max_usd", 10, 3), ("max_task_usd", 10, 7), ("max_role_usd", {"writer": 10}, 5)],
)
def test_each_dollar_cap_counts_what_its_own_have_spent(cap, limit, free, is_resumed, store):
    budget = budget_of(store, **{cap: limit})
    for task, role, usd in [("a", "writer", 1), ("a", "critic", 2), ("b", "writer", 4)]:
        spend(account_of(budget, task, role), usd=usd)
    account = account_of(budget_of(store, **{cap: limit}) if is_resumed else budget)
    assert account.free() == (None, free)
    spend(account, usd=free)
    with pytest.raises(OutOfBudget, match=cap):
        account.reserve(want(usd=0.5))
    assert account.ending == Starved(cap=cap, needs=Usage(usd=free + 0.5))


@pytest.mark.parametrize(
    ("limits", "units"),
    [({"max_usd": 10}, 6), ({"max_task_usd": 10}, 14), ({"max_role_usd": {"writer": 10}}, 10)],
)
def test_each_dollar_cap_counts_what_its_own_hold(limits, units, store):
    budget = budget_of(store, **limits)
    account = account_of(budget)
    spend(account, usd=0.5)
    for task, role, usd in [("a", "writer", 0.5), ("a", "critic", 2), ("b", "writer", 4)]:
        account_of(budget, task, role).reserve(want(usd=usd))
    hold = account.reserve(want(least=1, most=100, usd_per_unit=0.5), patient=False)
    assert hold.usage == Usage(tokens=units, usd=units / 2)


def test_a_turns_holds_and_charges_add_up(store):
    account = account_of(budget_of(store, max_tokens=100))
    for tokens in (10, 20):
        spend(account, tokens)
    for tokens in (30, 35):
        account.reserve(want(tokens))
    assert (account.free(), account.needed["max_tokens"]) == ((70, None), 95)
    with pytest.raises(OutOfBudget, match="max_tokens: the turn needs 101 tokens"):
        account.reserve(want(6))
    with pytest.raises(OutOfBudget, match="the turn is over"):
        account.reserve(want(1))


def test_what_a_turn_needed_is_the_most_that_it_ever_asked_for(store):
    account = account_of(budget_of(store))
    account.settle(account.reserve(want(90, 0.5)), Usage(tokens=10))
    spend(account, 5, 0.1)
    assert (account.needed["max_tokens"], account.needed["max_usd"]) == (90, 0.5)


@pytest.mark.parametrize("usd", [0.3, 0.39])
def test_noise_in_a_float_costs_no_unit_and_a_part_of_one_is_none(usd, store):
    account = account_of(budget_of(store, max_usd=usd))
    assert account.reserve(want(least=1, most=9, usd_per_unit=0.1)).units == 3


@pytest.mark.parametrize(("is_stuck", "waits"), [(False, True), (True, False)])
def test_what_other_processes_hold_is_waited_for_unless_it_is_stuck(is_stuck, waits, store):
    budget = budget_of(store, max_tokens=100)
    budget.held_elsewhere = [
        Reserved(Payer("b/1", "b", "writer", "ticket"), Usage(tokens=60), is_stuck)
    ]
    hold = account_of(budget).reserve(want(least=1, most=50))
    assert (hold and hold.units) == (None if waits else 40)
    account_of(budget).require_room()  # a command goes by what is spent


@pytest.mark.parametrize("cap", ["tokens", "usd"])
def test_a_command_starts_on_the_least_that_is_left_and_not_on_nothing(cap, store):
    budget = budget_of(store, **{f"max_{cap}": 10})
    account = account_of(budget)
    account.charge(Usage(**{cap: 9 if cap == "tokens" else 9.99}))
    budget.held_elsewhere = [Reserved(Payer("b/1", "b", "writer"), Usage(tokens=5, usd=5), False)]
    account.require_room()
    account.charge(Usage(**{cap: 1 if cap == "tokens" else 0.01}))
    with pytest.raises(OutOfBudget):
        account.require_room()


def test_a_turn_that_waits_tells_other_processes_which_of_its_holds_are_stuck(store, monkeypatch):
    budget, calls = budget_of(store, max_tokens=100), []
    monkeypatch.setattr(budget, "set_stuck", lambda *row, is_stuck: calls.append((*row, is_stuck)))
    ours, theirs = account_of(budget), account_of(budget, "b")
    stuck, _ = ours.reserve(want(10)), ours.reserve(want(10, settles_itself=True))
    refundable = theirs.reserve(want(70))
    waits = [spawn(lambda: ours.wait(want(50))) for _ in range(2)]
    until(lambda: len(calls) == 2)
    theirs.settle(refundable, Usage())
    for wait in waits:
        wait.result(PATIENCE)
    assert calls == [(*stuck.ids, is_stuck) for is_stuck in (True, True, True, False)]


def test_an_async_reservation_sleeps_until_the_refund(store, monkeypatch):
    budget = budget_of(store, max_tokens=100)
    ours, theirs = account_of(budget), account_of(budget, "b")
    hold, wait = theirs.reserve(want(70)), ours.wait
    monkeypatch.setattr(ours, "wait", lambda wanted: (theirs.settle(hold, Usage()), wait(wanted)))
    taken = asyncio.run(asyncio.wait_for(Reservation(ours, want(50)).atake(), PATIENCE))
    assert taken.granted.usage.tokens == 50


def test_a_pause_ends_with_its_turn(store):
    account = account_of(budget_of(store))
    paused = spawn(lambda: account.pause(10 * PATIENCE))
    account.close()
    assert paused.result(PATIENCE) is None


def test_holds_that_outlive_their_turn_count_in_full_and_an_overrun_on_top(store):
    account = account_of(budget_of(store))
    holds = [account.reserve(want(tokens)) for tokens in (10, 20, 30)]
    account.close()
    for hold, used in zip(holds * 2, [Usage(tokens=15), Usage(tokens=5), None] * 2, strict=True):
        account.settle(hold, used)
    assert bill(store) == [*((n, "estimated", "") for n in (10, 20, 30)), (5, "settled", LATE_NOTE)]
    assert store.journal("run").reserved() == []


def test_a_hold_that_another_process_has_charged_is_not_charged_again(store):
    account = account_of(budget_of(store))
    holds = [account.reserve(want(10)) for _ in range(2)]
    store.journal("run").charge_abandoned()
    for hold, used in zip(holds, (4, 13), strict=True):
        account.settle(hold, Usage(tokens=used))
    assert bill(store) == [(10, "uncertain", ""), (10, "uncertain", ""), (3, "settled", LATE_NOTE)]


def test_a_store_that_fails_stops_the_run_and_the_turn_can_still_close(store):
    account = account_of(budget_of(store))
    account.reserve(want(10))
    store.close()
    with pytest.raises(StorageError):
        account.reserve(want(10))
    assert (account.ending.reason, account.ending.detail) == ("storage", "the database is closed")
    account.close()
    assert account.is_closed


def test_a_nested_budget_shares_its_parents_lock_and_its_charges(store):
    outer = budget_of(store)
    inner = budget_of(store, account_of(outer))
    for tokens, usd in [(10, 2), (50, 1)]:
        spend(account_of(inner), tokens, usd)
    assert inner.changed is outer.changed
    assert outer.spent == inner.spent == Usage(tokens=60, usd=3)


def test_a_reservation_is_settled_once_inside_its_with(store):
    account = account_of(budget_of(store))
    reservation = Reservation(account, want(10, 1))
    with pytest.raises(RuntimeError, match="use it as `with"):
        reservation.settle(1)
    with reservation:
        with Reservation(account, want(7)) as inner:
            inner.close(Usage(), "from the cache")
        assert is_reserved()
        reservation.settle(usd=0.5)
        with pytest.raises(RuntimeError, match="settle it once"):
            reservation.settle(1)
    assert not is_reserved()
    assert bill(store) == [(0, "settled", "from the cache"), (10, "settled", "")]
