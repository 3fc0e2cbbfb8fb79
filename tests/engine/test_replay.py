"""P8 and P10: the ledger has no hole, and the recorded turns reproduce it."""

import itertools

import pytest

from handrail import Divergence, InputError, Task, Verdict
from tests.kit import Spy, entries, goal, numbered, team

pytestmark = pytest.mark.conformance


def draft(turn):
    with turn.reserve(tokens=20) as charge:
        charge.settle(tokens=10)
    return f"v{turn.handoff.attempt}"


def review(turn):
    return Verdict(turn.handoff.output == "v2", ["Again."] * (turn.handoff.output != "v2"))


def test_the_ledger_tells_the_whole_story():
    result = team(draft, review).run(goal())
    assert [(e.step, e.kind, e.task_id, e.role, e.reason) for e in result.ledger] == [
        (0, "opened", None, None, "goal goal, 1 task"),
        (0, "assigned", "t", "worker", "work, attempt 1"),
        (1, "charged", "t", "worker", "10 tokens, $0.00 (settled)"),
        (1, "returned", "t", "worker", "done"),
        (1, "handed_off", "t", "worker", "to critic for review"),
        (1, "assigned", "t", "critic", "review, attempt 1"),
        (2, "returned", "t", "critic", "not approved"),
        (2, "refused", "t", "critic", "Again."),
        (2, "assigned", "t", "worker", "work, attempt 2"),
        (3, "charged", "t", "worker", "10 tokens, $0.00 (settled)"),
        (3, "returned", "t", "worker", "done"),
        (3, "handed_off", "t", "worker", "to critic for review"),
        (3, "assigned", "t", "critic", "review, attempt 2"),
        (4, "returned", "t", "critic", "approved"),
        (4, "approved", "t", "critic", "no findings"),
        (4, "accepted", "t", "worker", "it passed every gate"),
        (4, "done", None, None, "every task is accepted"),
    ]
    assert sum(entry.usage.tokens for entry in entries(result, "charged")) == result.spend.tokens


def test_a_replay_calls_no_agent_and_no_check(tmp_path):
    tasks = [Task(id=name, check="echo ran >> checks") for name in "abcd"]
    result = team(draft, review, max_children=3).run(goal(*tasks), tmp_path / "db")
    (tmp_path / "checks").unlink()
    never = Spy(draft)
    assert team(never, never, max_children=3).replay(result.run_id, tmp_path / "db") == result
    assert never.turns == []
    assert not (tmp_path / "checks").exists()


@pytest.mark.parametrize(
    ("changed", "step", "recorded", "replayed"),
    [
        ({"gates": [lambda handoff: "No."]}, 1, "handed_off", "refused"),
        ({"max_attempts": 1}, 2, "assigned", "failed"),
        ({"max_steps": 3}, 3, "handed_off", "held"),
        ({"max_children": 2}, 0, "charged", "assigned"),
    ],
)
def test_a_changed_decision_is_named(changed, step, recorded, replayed, tmp_path):
    team(draft, review).run(numbered(2), tmp_path / "db", "run")
    with pytest.raises(Divergence, match=rf"step {step}, ledger\.kind") as raised:
        team(draft, review, **changed).replay("run", tmp_path / "db")
    assert (raised.value.recorded, raised.value.replayed) == (recorded, replayed)


def spend(turn):
    with turn.reserve(tokens=1000, usd=1) as charge:
        charge.settle(tokens=100)
    return "work"


@pytest.mark.parametrize(
    ("cap", "too_low", "enough", "step"),
    [("max_usd", 2.5, 3, 3), ("max_task_usd", 0.5, 1, 1), ("max_tokens", 1199, 1200, 3)],
)
def test_a_lower_budget_diverges_just_where_a_live_run_would_stop(cap, too_low, enough, step):
    result = team(spend).run(numbered(3), "db", "run")
    assert team(spend, **{cap: enough}).replay("run", "db") == result
    assert team(spend, **{cap: enough}).run(numbered(3)).status == "done"
    assert team(spend, **{cap: too_low}).run(numbered(3)).status == "stopped"
    path = team(spend).open("run", "db").save("run.jsonl")
    with pytest.raises(Divergence, match=rf"step {step}, limits\.{cap}: recorded None, replayed"):
        team(spend, **{cap: too_low}).replay(path)


@pytest.mark.parametrize("cap", ["turn_seconds", "check_seconds", "max_seconds"])
def test_more_time_diverges_where_time_had_run_out(cap):
    work = (lambda turn: "work") if cap == "check_seconds" else ["sleep", "60"]
    team(work, max_attempts=1, **{cap: 0.3}).run(goal(Task(id="t", check="sleep 60")), "db", "run")
    with pytest.raises(Divergence, match=rf"limits\.{cap}: recorded 0.3, replayed 99"):
        team(work, max_attempts=1, **{cap: 99}).replay("run", "db")


@pytest.mark.parametrize("cap", ["turn_seconds", "max_seconds"])
def test_less_time_diverges_where_a_turn_took_longer(cap):
    work = ["sleep", "0.2"]
    result = team(work).run(goal(), "db", "run")
    assert team(work, **{cap: 999}).replay("run", "db") == result
    with pytest.raises(Divergence, match=rf"step 1, limits\.{cap}: .*replayed 0.19"):
        team(work, **{cap: 0.19}).replay("run", "db")


@pytest.mark.replays_itself
def test_an_impure_gate_is_caught():
    calls = itertools.count()
    crew = team(draft, gates=[lambda handoff: f"call {next(calls)}"])
    with pytest.raises(Divergence, match=r"ledger\.reason: recorded 'call 0', replayed 'call 3'"):
        crew.replay(crew.run(goal()).run_id)


def test_an_unknown_run_is_answered_with_the_nearest(db):
    crew = team(draft)
    crew.run(goal(), db, run_id="night-1")
    for call in (crew.replay, crew.resume):
        with pytest.raises(InputError, match="unknown run 'nigt-1'; did you mean 'night-1'"):
            call("nigt-1", db)
