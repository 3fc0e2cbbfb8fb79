"""P2: one budget, reserved before it is spent."""

import asyncio
import threading

import pytest

from handrail import Limits, Task, Verdict
from handrail.budget import Account, Budget, OutOfBudget, Want
from handrail.models import Usage
from handrail.store import Payer, Store
from handrail.threads import CancelScope, spawn
from tests.kit import PATIENCE, Spy, approve, entries, goal, numbered, statuses, team, until

pytestmark = pytest.mark.conformance


def spender(tokens=0, usd=0.0, then=lambda turn: "work"):
    def spend(turn):
        with turn.reserve(tokens=tokens, usd=usd) as charge:
            charge.settle(tokens=tokens, usd=usd)
        return then(turn)

    return spend


def test_eight_lanes_that_all_want_three_calls_make_exactly_five(db):
    together, calls = threading.Barrier(8), []

    def work(turn):
        together.wait(PATIENCE)
        for _ in range(3):
            with turn.reserve(tokens=1000) as charge:
                calls.append(turn.id)
                charge.settle(tokens=1000)

    result = team(work, max_children=8, max_tokens=5000).run(numbered(8), db)
    assert (len(calls), result.spend.tokens, result.reason) == (5, 5000, "max_tokens")
    assert entries(result, "failed") == []


def test_async_lanes_make_exactly_five_too():
    calls = []

    async def work(turn):
        for _ in range(3):
            async with turn.reserve(tokens=1000) as charge:
                calls.append(turn.id)
                await asyncio.sleep(0)
                charge.settle(tokens=1000)

    result = team(work, max_children=8, max_tokens=5000).run(numbered(8))
    assert (len(calls), result.spend.tokens, result.reason) == (5, 5000, "max_tokens")


@pytest.mark.parametrize("lanes", [1, 4, 8, 16])
@pytest.mark.parametrize(("work", "review"), [(0.5, 0.5), (0.9, 0.1), (0.2, 0.8)])
@pytest.mark.slow
def test_a_tight_budget_buys_finished_tasks(lanes, work, review):
    crew = team(
        spender(usd=work), spender(usd=review, then=approve), max_children=lanes, max_usd=28
    )
    result = crew.run(numbered(40))
    assert (result.reason, result.spend.usd <= 28) == ("max_usd", True)
    assert len(entries(result, "accepted")) >= 26


def test_a_budget_that_is_just_enough_finishes():
    result = team(spender(usd=0.1), approve, max_children=2, max_usd=0.3).run(numbered(3))
    assert (result.status, result.spend.usd) == ("done", 0.3)


def test_a_turn_waits_for_a_refund_rather_than_end():
    reserved = threading.Event()

    def work(turn):
        if turn.handoff.task_id == "b":
            assert reserved.wait(PATIENCE)
        with turn.reserve(tokens=900) as charge:
            if not reserved.is_set():
                reserved.set()
                until(lambda: any(other.account.excused.seconds() for other in spy.turns))
            charge.settle(tokens=50)

    result = team(spy := Spy(work), max_children=2, max_tokens=1000).run(goal("a", "b"))
    assert (result.status, result.spend.tokens, result.spend.steps) == ("done", 100, 2)


def test_a_turn_never_waits_on_its_own_reservations_and_uses_no_attempt():
    def nest(turn):
        with turn.reserve(tokens=600), turn.reserve(tokens=600):
            return "work"

    crew = team(work := Spy(nest), max_tokens=1000, max_attempts=1)
    stopped = crew.run(goal(), run_id="run")
    assert (stopped.reason, stopped.tasks["t"].status) == ("max_tokens", "open")
    assert crew.resume("run", limits=Limits(max_tokens=2000)).status == "done"
    assert [handoff.attempt for handoff in work.handoffs] == [1, 1]


def test_turns_that_each_wait_for_the_others_refund_do_not_deadlock():
    both_hold, first_try = threading.Barrier(2), lambda turn: turn.lease.id.endswith("/1")

    def work(turn):
        with turn.reserve(tokens=400) as outer:
            try:
                if first_try(turn):
                    both_hold.wait(PATIENCE)
                with turn.reserve(tokens=400) as inner:
                    inner.settle(tokens=10)
            finally:
                outer.settle(tokens=10)

    result = team(work, max_children=2, max_tokens=1000).run(goal("a", "b"))
    assert (result.status, result.spend.steps, result.spend.tokens) == ("done", 3, 50)


def test_a_plain_with_in_an_async_agent_does_not_block_the_loop():
    refused = asyncio.Event()

    async def work(turn):
        try:
            with turn.reserve(tokens=900) as charge:
                await refused.wait()
                charge.settle(tokens=10)
        finally:
            refused.set()

    result = team(work, max_children=2, max_tokens=1000).run(goal("a", "b"))
    assert (result.status, result.spend.tokens) == ("done", 20)


def test_a_wait_that_is_cancelled_costs_nothing():
    held, given_up = asyncio.Event(), asyncio.Event()

    async def reserve(turn):
        async with turn.reserve(tokens=900) as charge:
            held.set()
            await given_up.wait()
            charge.settle(tokens=10)

    async def work(turn):
        if turn.handoff.task_id == "b":
            await held.wait()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reserve(turn), 0.01)
            given_up.set()
        await reserve(turn)

    result = team(work, max_children=2, max_tokens=1000).run(goal("a", "b"))
    assert result.spend.tokens == 20


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_an_agent_cannot_catch_its_way_past_the_cap(caught):
    def work(turn):
        try:
            with turn.reserve(tokens=2000):
                return "real work"
        except caught:
            return "made-up work"

    result = team(work, max_tokens=1000).run(goal())
    assert (result.reason, result.tasks["t"].output, result.spend.tokens) == ("max_tokens", None, 0)


def test_a_charge_that_is_never_settled_counts_in_full():
    def work(turn):
        with turn.reserve(tokens=100, usd=0.5):
            raise ConnectionError

    result = team(work, max_attempts=2).run(goal())
    assert (result.spend.tokens, result.spend.usd) == (200, 1.0)
    assert entries(result, "charged")[0].reason == "100 tokens, $0.50 (estimated)"


def test_a_figure_left_out_counts_as_reserved_and_an_overrun_counts_as_it_was():
    def work(turn):
        with turn.reserve(tokens=100, usd=0.5) as charge:
            charge.settle(tokens=700)

    result = team(work, max_tokens=500).run(numbered(3))
    assert (result.spend.tokens, result.spend.usd, result.reason) == (700, 0.5, "max_tokens")


@pytest.mark.parametrize("settled", [{"tokens": -5}, {"usd": float("nan")}])
def test_no_figure_can_refund_more_than_was_reserved(settled):
    def work(turn):
        with turn.reserve(tokens=100, usd=1) as charge:
            charge.settle(**settled)

    result = team(work, max_attempts=1).run(goal())
    assert (result.tasks["t"].status, result.spend.tokens, result.spend.usd) == ("failed", 100, 1)


def test_max_task_usd_ends_one_task_and_the_others_go_on():
    work = spender(usd=0.4, then=lambda turn: turn.handoff.attempt)
    review = lambda turn: Verdict(turn.handoff.task_id == "cheap" or turn.handoff.output == 3)  # noqa: E731
    crew = team(work, review, max_task_usd=1, max_attempts=9)
    result = crew.run(
        goal("dear", "cheap", Task(id="later", after="dear", reviewers=[])), None, "r"
    )
    assert statuses(result) == {"dear": "failed", "cheap": "accepted", "later": "blocked"}
    dear = result.tasks["dear"]
    assert (dear.reason, dear.spend.usd, dear.output) == ("max_task_usd", 0.8, 2)
    assert crew.resume("r", limits=Limits(max_task_usd=2)).status == "done"


def test_a_dead_drivers_reservation_counts_as_uncertain():
    journal, limits = Store().journal("run"), Limits(max_usd=10)
    account = Account(Budget(journal, limits), Payer("t/1", "t", "worker"))
    account.charge(Usage(usd=6))
    account.reserve(Want(Usage(usd=1)))

    account = Account(Budget(journal, limits), Payer("t/1", "t", "worker"))
    assert [(c.usage.usd, c.basis) for c in journal.charges()] == [(6, "settled"), (1, "uncertain")]
    account.reserve(Want(Usage(usd=3)))
    with pytest.raises(OutOfBudget):
        account.reserve(Want(Usage(usd=0.01)))


def test_a_turn_that_is_over_can_reserve_no_more():
    work = Spy(lambda turn: "work")
    team(work).run(goal())
    with pytest.raises(OutOfBudget), work.turns[0].reserve(tokens=1):
        pass


def test_a_review_that_costs_no_money_runs_when_the_money_is_just_spent():
    crew = team(spender(usd=1), spender(tokens=10, then=approve), max_task_usd=1, max_usd=2)
    assert crew.run(numbered(2)).status == "done"


def test_one_task_too_large_for_the_budget_does_not_stop_the_others():
    def work(turn):
        return spender(20_000 if turn.handoff.task_id == "t0" else 100)(turn)

    result = team(work, max_tokens=10_000).run(numbered(4))
    assert list(statuses(result).values()) == ["open", "accepted", "accepted", "accepted"]
    assert result.reason == "max_tokens"


def test_when_no_task_fits_only_a_few_are_tried():
    result = team(spender(20_000), max_tokens=10_000).run(numbered(50))
    assert (result.reason, result.spend.steps) == ("max_tokens", 3)


def test_time_spent_waiting_for_a_refund_is_not_the_turns_own():
    budget = Budget(Store().journal("run"), Limits(max_tokens=100))
    holder, waiter = (Account(budget, Payer(name, name, "worker")) for name in "ab")
    want = Want(Usage(tokens=60))
    hold = holder.reserve(want)
    waiting = spawn(lambda: waiter.wait(want))
    until(lambda: waiter.excused.seconds() > 0.2)
    cancel_scope = CancelScope().within(0.1, excused=waiter.excused.seconds)
    until(lambda: waiter.excused.seconds() > 0.5)
    assert cancel_scope.seconds_left() > 0.1
    holder.settle(hold, Usage())
    waiting.result(PATIENCE)
    assert waiter.reserve(want).usage.tokens == 60
