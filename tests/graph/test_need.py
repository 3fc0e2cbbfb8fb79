"""A task with a `need` goes on although some of the tasks before it have failed."""

import json

import pytest

from handrail import Ask, Failed, InputError, Limits, Split, Task
from tests.engine.test_recovery import Cut, cut_at
from tests.graph.test_coordinator import aim, in_turn, led
from tests.kit import Spy, approve, entries, goal, said, spec, statuses, team, write

pytestmark = pytest.mark.conformance


def failing(broken):
    """An agent that fails at the tasks in `broken`, and otherwise names its inputs."""

    def work(turn):
        return Failed("stuck") if turn.handoff.task_id in broken else [*turn.handoff.inputs]

    return Spy(work)


def survey(need, *more, sources="abc", **fields):
    return goal(*sources, Task(id="report", after=[*sources], need=need), *more, **fields)


@pytest.mark.parametrize("lanes", [1, 4])
def test_the_report_is_written_from_the_research_that_passed(lanes, db):
    crew = team(work := failing({"b"}), review := Spy(approve), max_children=lanes)
    result = crew.run(survey(3, sources="abcde"), db)
    assert (result.status, result.tasks["report"].output) == ("done", [*"acde"])
    assert (result.tasks["b"].status, [*review.handoffs[-1].inputs]) == ("failed", [*"acde"])
    assert "do without their outputs: b." in work.handoffs[-1].expects
    assert [(e.task_id, e.data) for e in entries(result, "notice")] == [
        ("report", {"tasks": ["b"]})
    ]
    assert result.ledger[-1].reason.startswith("b failed")


def test_it_waits_for_all_even_when_enough_have_passed():
    def work(turn):
        is_unsure = turn.handoff.task_id == "c" and not turn.handoff.answers
        return Ask("Which?") if is_unsure else [*turn.handoff.inputs]

    crew = team(work)
    assert crew.run(survey(1), run_id="run").tasks["report"].status == "open"
    assert crew.resume("run", answers={"c/1": "This"}).tasks["report"].output == [*"abc"]


def test_with_too_few_it_is_blocked_until_a_retry_brings_enough():
    crew = team(failing(broken := {"a", "b"}))
    result = crew.run(survey(2, Task(id="send", after="report")), run_id="run")
    assert (result.reason, [e.task_id for e in entries(result, "blocked")]) == (
        "tasks_failed",
        ["report", "send"],
    )
    assert "it needs 2 of the tasks before it, and 1 passed" in said(result, "blocked")[0]
    assert crew.resume("run").ledger == result.ledger
    broken.remove("a")
    result = crew.resume("run", retry="a")
    assert (result.status, result.tasks["report"].output) == ("done", ["a", "c"])


def test_a_need_of_0_runs_after_failed_and_blocked_tasks():
    tasks = ["a", Task(id="b", after="a"), Task(id="tidy", after="b", need=0)]
    result = team(failing({"a"})).run(goal(*tasks))
    assert statuses(result) == {"a": "failed", "b": "blocked", "tidy": "accepted"}


def test_the_run_is_not_done_while_another_task_needs_the_failed_one():
    result = team(failing({"a"})).run(survey(1, Task(id="strict", after="a")))
    assert (result.reason, result.tasks["report"].status) == ("tasks_failed", "accepted")


def test_the_goal_is_still_checked():
    result = team(failing({"a"})).run(survey(2, check="grep -q missing"))
    assert result.reason == "goal_check"


@pytest.mark.parametrize(("steps", "inputs"), [(5, "abc"), (6, "bc")], ids=["fresh", "begun"])
def test_a_retried_task_is_waited_for_only_by_what_has_not_begun(steps, inputs):
    review = Spy(approve)
    crew = team(failing(broken := {"a"}), review, max_attempts=1, max_steps=steps)
    assert crew.run(survey(2), run_id="run").reason == "max_steps"
    broken.clear()
    result = crew.resume("run", limits=Limits(max_steps=20, max_children=2), retry=True)
    assert {*statuses(result).values()} == {"accepted"}
    [reviewed] = [each for each in review.handoffs if each.task_id == "report"]
    assert result.tasks["report"].output == [*reviewed.inputs] == [*inputs]


def test_a_run_that_is_done_refuses_a_retry():
    crew = team(failing({"a"}))
    crew.run(survey(2), run_id="run")
    with pytest.raises(InputError, match="too late to retry"):
        crew.resume("run", retry=True)


def test_no_work_comes_in_behind_the_goals_check():
    crew = team(failing(broken := {"a"}), approve, max_attempts=1, max_steps=7)
    assert crew.run(survey(2, rubric="It is whole"), run_id="run").reason == "max_steps"
    broken.clear()
    result = crew.resume("run", limits=Limits(max_steps=20, max_attempts=2))
    assert (result.status, result.tasks["a"].status) == ("done", "failed")


def test_a_task_that_is_retried_with_its_inputs_gets_them_all():
    crew = team(failing(broken := {"a", "report"}))
    crew.run(survey(2), run_id="run")
    broken.clear()
    assert crew.resume("run", retry=True).tasks["report"].output == [*"abc"]


def test_its_parts_go_on_without_the_same_tasks_and_may_have_a_need_too():
    parts = [Task(id="x"), Task(id="y"), Task(id="sum", after=["x", "y"], need=1)]

    def work(turn):
        return Split(parts) if turn.id.endswith("/report/1") else others(turn)

    others = failing({"a", "x"})
    result = team(work).run(survey(2))
    assert (result.status, result.tasks["sum"].output) == ("done", ["b", "c", "y"])
    assert result.tasks["report"].output == ["b", "c", "y", "sum"]
    others = failing({"x", "y"})  # the tasks that the parts inherit do not count
    assert team(work).run(survey(2)).tasks["report"].status == "blocked"


def test_a_coordinator_is_not_asked_to_plan_again_for_what_nothing_needs():
    lead = in_turn(Split(survey(2).tasks))
    result = led(lead, failing({"a"})).run(aim())
    assert (result.status, result.output, lead.handoffs[1].feedback) == ("done", "b c report", [])


def test_a_coordinators_need_does_not_excuse_a_task_that_the_user_listed():
    plan = Split([Task(id="a"), Task(id="anyway", after="a", need=0)])
    result = led(in_turn(plan), failing({"a"})).run(goal("a"))
    assert (result.status, statuses(result)) == ("stopped", {"a": "failed", "anyway": "accepted"})


def test_a_new_plan_replaces_a_failure_and_keeps_what_went_on_without_it():
    tasks = survey(2, Task(id="strict", after="a")).tasks
    result = led(in_turn(Split(tasks), Split([Task(id="other")])), failing({"a"})).run(aim())
    replaced = [name for name, status in statuses(result).items() if status != "accepted"]
    assert (result.status, replaced) == ("done", ["a", "strict"])


def test_undoing_a_retried_task_leaves_the_work_that_did_without_it(repo):
    def work(turn):
        if turn.handoff.task_id in broken:
            return Failed()
        write(turn.workdir, {turn.handoff.task_id: "fine" if turn.handoff.attempt > 1 else "bad"})
        return "edited"

    broken, project = {"a"}, repo({"start": ""})
    tasks = [
        Task(id="a", writes="a"),
        Task(id="strict", after="a", writes="strict"),
        Task(id="report", after="a", need=0, writes="report", check="! grep -s bad a"),
    ]
    crew = team(work, workspace=project.workspace())
    crew.run(goal(*tasks), run_id="run")
    broken.clear()
    result = crew.resume("run", retry=True)
    assert [entry.task_id for entry in entries(result, "undone")] == ["a", "strict"]
    assert (result.status, project.landed(result)) == ("done", ["report", "a", "strict"])


def test_a_fork_may_lower_a_need():
    run = team(failing({"a"})).start(survey(None))
    assert run.finish().tasks["report"].status == "blocked"
    assert run.fork(-1, goal=survey(2)).finish().tasks["report"].output == ["b", "c"]


@pytest.mark.parametrize("node_number", range(6, 16, 3))
def test_a_run_that_is_cut_short_goes_on_the_same(node_number, tmp_path):
    work = failing({"b"})
    with pytest.raises(Cut):
        run = team(work, max_attempts=1).start(survey(2), tmp_path / "db", "run")
        run.finish(cut_at(node_number))
    result = team(work, max_attempts=1).resume("run", tmp_path / "db")
    assert (result.tasks["report"].output, work.task_ids) == (["a", "c"], [*"abc", "report"])


def test_a_long_chain_of_needs_is_blocked_to_its_end():
    chain = [Task(id=str(number), after=str(number - 1), need=1) for number in range(1, 1200)]
    result = team(failing({"0"}), max_attempts=1).run(goal("0", *chain))
    assert len(entries(result, "blocked")) == len(chain)


@pytest.mark.parametrize(
    ("need", "problem"),
    [
        (4, "need=4, and comes after 3 tasks"),
        (-1, "greater than or equal to 0"),
        (True, "must be a number"),
        (["a"], "must be a number"),
    ],
)
def test_a_need_that_cannot_work_is_refused(need, problem):
    with pytest.raises(ValueError, match=problem):
        survey(need)


def test_a_split_with_a_need_that_cannot_be_met_is_refused():
    result = team(in_turn(Split([Task(id="part", need=1)]))).run(goal())
    assert [entry.code for entry in entries(result, "refused")] == ["invalid_split"]


@pytest.mark.not_on("postgres", "temporal")  # the command is another process
def test_a_spec_counts_the_tasks_that_each_gives(cli):
    tasks = [
        {"each": ["true", "false", "echo"], "check": "{item}"},
        {"id": "report", "after": "{item}", "need": "2"},
    ]
    path = spec(["echo", "work"], tasks)
    assert "after: true, false, echo; need: 2" in cli("plan", path).stdout
    ran = cli("run", path, "--run-id=run", "--json")
    assert (ran.returncode, json.loads(ran.stdout)["tasks"]["report"]["status"]) == (0, "accepted")
    assert "retry" not in ran.stderr + cli("status", "run").stdout
