"""A planner may find nothing to do, and its task goes on."""

import pytest

from handrail import Orchestration, Role, Split, Task, Team
from handrail.testing import ScriptedModel
from tests.graph.test_coordinator import aim, in_turn, led, plan, unless
from tests.kit import Spy, entries, goal, statuses, team

pytestmark = pytest.mark.conformance


def test_the_task_gets_its_next_turn_at_once_and_loses_no_attempt(db):
    planner = in_turn(Split([]), "Nothing is broken.")
    result = team(planner, max_attempts=1, max_depth=1).run(goal(), db)
    assert (result.status, result.tasks["t"].output) == ("done", "Nothing is broken.")
    assert "nothing to wait for" in planner.handoffs[1].expects and not entries(result, "refused")


def test_a_planner_that_finds_nothing_again_hands_in_no_outputs():
    def work(turn):
        return turn.handoff.inputs or Split([])

    result = team(work).run(goal("t", Task(id="next", after="t")))
    assert (result.status, result.tasks["next"].output) == ("done", {"t": {}})
    assert result.spend.steps == 3


def test_after_its_parts_it_hands_in_their_outputs():
    result = team(in_turn(plan("a"), "work", Split([]))).run(goal())
    assert (result.status, result.tasks["t"].output) == ("done", {"a": "work"})


def test_it_is_no_way_round_the_check():
    result = team(lambda turn: Split([])).run(goal(Task(id="t", check="false")))
    assert (result.tasks["t"].status, result.tasks["t"].reason) == ("failed", "repeat")


def test_a_model_that_coordinates_may_plan_nothing():
    lead, work = ScriptedModel(['{"tasks": []}', "The inbox is empty."]), unless()
    result = led(lead, work).run(aim())
    assert (result.status, result.output, work.turns) == ("done", "The inbox is empty.", [])


def test_empty_plans_do_not_make_up_for_a_failure():
    result = led(lead := Spy(lambda turn: Split([])), unless("a")).run(aim(Task(id="a")))
    assert (result.reason, len(lead.turns)) == ("tasks_failed", 2)
    assert "max_replans" in result.ledger[-1].reason


def test_under_a_contract_it_does_not_count_as_passing_the_task_on():
    crew = Team([Role(id="a", agent=in_turn(Split([])))], orchestration=Orchestration())
    assert not entries(crew.run(goal()), "refused")


def test_a_task_with_files_to_write_ends_unchanged(repo):
    crew = team(lambda turn: Split([]), workspace=repo({"a": ""}).workspace())
    assert statuses(crew.run(goal(Task(id="t", writes="a")))) == {"t": "unchanged"}
