"""A role's own share of the one budget."""

import json
import threading

import pytest

from handrail import Divergence, InputError, Limits, Role, Task, Team, Transfer, Verdict
from handrail.testing import ScriptedModel
from tests.kit import PATIENCE, Spy, entries, goal, launch_spec, numbered, statuses


def spend(turn):
    with turn.reserve(usd=1):
        return Verdict(True) if turn.role.lane == "reviewer" else "work"


def turns_of(result):
    return "".join(entry.role for entry in entries(result, "assigned"))


@pytest.mark.parametrize(
    ("share", "reason", "more"),
    [({"max_steps": 2}, "max_role_steps", 3), ({"max_usd": 2.5}, "max_role_usd", 3)],
)
def test_a_spent_share_holds_up_only_its_role_until_it_is_raised(share, reason, more, db):
    team = Team([Role(id="a", agent=spend, **share), Role(id="b", agent=spend, max_steps=9)])
    tasks = [Task(id=f"{role}{number}", role=role) for role in "ab" for number in range(3)]
    stopped = team.run(goal(*tasks), db, "r")
    assert (stopped.reason, stopped.spend.by_role["a"].usd) == (reason, 2)
    assert [name for name, status in statuses(stopped).items() if status == "open"] == ["a2"]
    assert team.resume("r", db).spend.steps == stopped.spend.steps
    assert team.resume("r", db, Limits(**{reason: {"a": more}})).status == "done"
    assert team.open("r", db).state.limits.max_role_steps["b"] == 9


def test_work_that_could_be_anyones_moves_on_from_a_spent_share():
    result = Team([Role(id="a", agent=spend, max_usd=1.5), Role(id="b", agent=spend)]).run(
        numbered(4)
    )
    assert "".join(entry.role for entry in entries(result, "accepted")) == "abbb"


def test_a_share_is_reserved_across_lanes():
    together = threading.Barrier(8, timeout=PATIENCE)

    def work(turn):
        if turn.lease.id.endswith("/1"):
            together.wait()
        return spend(turn)

    result = Team([Role(id="a", agent=work, max_usd=5)], Limits(max_children=8)).run(numbered(8))
    assert (result.reason, result.spend.usd) == ("max_role_usd", 5)


def test_a_share_lies_inside_the_one_budget_and_the_agent_is_told_the_lesser():
    spy = Spy(spend)
    result = Team([Role(id="a", agent=spy, max_usd=9, max_steps=4)], Limits(max_usd=2)).run(
        numbered(3)
    )
    assert (result.reason, result.spend.usd) == ("max_usd", 2)
    assert [(each.budget.usd, each.budget.steps) for each in spy.handoffs] == [(2, 3), (1, 2)]


def test_no_work_is_begun_that_its_reviewer_could_not_review():
    roles = [Role(id="a", agent=spend), Role(id="r", agent=spend, lane="reviewer", max_steps=2)]
    result = Team(roles).run(numbered(5))
    assert (result.reason, turns_of(result)) == ("max_role_steps", "arar")


def test_one_large_task_does_not_freeze_a_share_but_several_that_starve_do():
    def work(turn):
        with turn.reserve(usd=2 if turn.handoff.task_id == "t0" else 0.1):
            return "work"

    result = Team([Role(id="a", agent=work, max_usd=1)]).run(numbered(6))
    assert (result.reason, [*statuses(result).values()].count("accepted")) == ("max_role_usd", 5)
    assert turns_of(Team([Role(id="a", agent=spend, max_usd=0.5)]).run(numbered(20))) == "aaa"


def test_tasks_that_wait_for_a_spent_role_hold_back_no_steps_from_the_others():
    roles = [
        Role(id="a", agent=lambda turn: Transfer("b"), transfers_to="b"),
        Role(id="b", agent=repr, max_steps=1),
        Role(id="c", agent=repr),
    ]
    tasks = [Task(id=f"{role}{number}", role=role) for role in "ac" for number in range(5)]
    result = Team(roles, Limits(max_steps=11)).run(goal(*tasks))
    assert turns_of(result).count("c") == 5


@pytest.mark.replays_itself
def test_a_role_that_is_replaced_keeps_a_raised_share_and_one_that_has_gone_is_no_matter():
    team = Team(
        [Role(id="a", agent=spend, max_steps=1), Role(id="b", agent=spend, max_usd=1)],
        Limits(max_role_steps={"a": 5}, max_steps=1),
    )
    run = team.start(numbered(3), "db", "r")
    run.finish()
    fork = run.fork(1, [Role(id="a", agent=spend, max_steps=1, instructions="New")])
    assert fork.state.limits.max_role_steps == {"a": 5}
    alone = Team([Role(id="a", agent=spend)])
    assert alone.resume("r", "db", Limits(max_steps=3)).status == "done"


def test_only_the_role_with_a_share_of_dollars_needs_a_price():
    def team(**share):
        unpriced = Role(id="m", agent=ScriptedModel(["Done."]), **share)
        return Team([unpriced, Role(id="f", agent=spend, max_usd=1)])

    assert team().run(goal()).status == "done"
    with pytest.raises(InputError, match="price"):
        team(max_usd=1).run(goal())


def test_a_share_for_no_role_is_refused():
    with pytest.raises(InputError, match="unknown role 'fixr'; did you mean 'fixer'"):
        Team([Role(id="fixer", agent=spend)], Limits(max_role_usd={"fixr": 1}))


def test_a_fork_has_fresh_shares_and_a_new_role_brings_its_own():
    run = Team([Role(id="a", agent=spend, max_steps=1)]).start(numbered(4))
    run.finish()
    assert run.fork(1).finish().spend.steps == 1
    wider = run.fork(1, [Role(id="a", agent=spend, max_steps=2)])
    assert wider.finish().spend.steps == 2 and wider.replay().reason == "max_role_steps"
    assert run.fork(1, [Role(id="new", agent=spend)]).finish().status == "done"


def test_a_replay_notices_a_share_that_would_have_ended_a_turn():
    Team([Role(id="a", agent=spend)]).run(goal(), "db", "r")
    assert Team([Role(id="a", agent=spend, max_usd=1)]).replay("r", "db").status == "done"
    with pytest.raises(Divergence, match="max_role_usd"):
        Team([Role(id="a", agent=spend, max_usd=0.5)]).replay("r", "db")


def test_the_command_line_shows_a_share_and_raises_it(cli):
    role = {"agent_id": "a=b", "command": "true", "max_steps": 1}
    stopped = cli("run", launch_spec(role, tasks=[{"each": [1, 2]}]), "--run-id", "r")
    assert "To go on: handrail resume r --max-role-steps ROLE=MORE" in stopped.stdout
    assert "Share of a=b: turns 1 of 1" in cli("status", "r").stdout
    assert cli("resume", "r", "--max-role-steps", "2").returncode == 2
    resumed = cli("resume", "r", "--max-role-steps", "a=b=2", "--json")
    assert json.loads(resumed.stdout)["status"] == "done"
