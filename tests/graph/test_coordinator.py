"""Splits, plans and the goal's own check: P1 and P5 where agents make the tasks."""

import pytest

from handrail import Failed, Goal, InputError, Limits, Role, Split, Task, Team, Transfer, Verdict
from tests.kit import Spy, approve, entries, goal, statuses, team, write


def led(lead, work, review=None, *, workspace=None, **limits):
    roles = [Role(id="lead", agent=lead, lane="orchestrator"), Role(id="worker", agent=work)]
    roles += [Role(id="critic", agent=review, lane="reviewer")] if review else []
    return Team(roles, Limits(**limits), workspace)


def aim(*tasks, **fields):
    return Goal(id="goal", objective="The aim", tasks=tasks, **fields)


def in_turn(*returns):
    """An agent that gives these, and then the names of its inputs."""
    pending = iter(returns)
    return Spy(lambda turn: next(pending, " ".join(turn.handoff.inputs)))


def plan(*names, **fields):
    return Split([Task(id=name, brief=f"Do {name}", **fields) for name in names])


def unless(*bad):
    return Spy(lambda turn: Failed("stuck") if turn.handoff.task_id in bad else "work")


def test_given_only_an_objective_it_plans_and_combines_and_the_constraints_travel(db):
    tasks = [Task(id="use", brief="Use it", after="pick"), Task(id="pick", brief="Pick a library")]
    lead, work, review = in_turn(Split(tasks)), unless(), Spy(approve)
    result = led(lead, work, review).run(aim(constraints=["open source only"]), db)
    assert (result.status, result.output, list(result.tasks)) == (
        "done",
        "pick use",
        ["pick", "use"],
    )
    assert (work.handoffs[1].inputs, len(review.turns)) == ({"pick": "work"}, 2)
    everyone = work.handoffs + review.handoffs
    assert {(h.objective, *h.constraints) for h in everyone} == {("The aim", "open source only")}


def test_with_the_users_own_tasks_it_only_combines():
    lead = in_turn()
    assert (led(lead, unless()).run(aim(Task(id="a"))).output, len(lead.turns)) == ("a", 1)


def test_an_answer_with_no_plan_is_refused():
    result = led(lambda turn: "It is all done.", unless()).run(aim())
    assert (result.status, result.reason, result.tasks) == ("stopped", "coordinator", {})


def test_a_task_that_splits_gets_its_parts_outputs_and_is_still_checked():
    def work(turn):
        if turn.handoff.task_id != "t":
            return turn.handoff.inputs["first"] + turn.handoff.task_id
        return (
            "+".join(turn.handoff.inputs.values()) if "x" in turn.handoff.inputs else plan("x", "y")
        )

    crew = Team([Role(id="worker", agent=work), Role(id="seed", agent=lambda turn: "1")])
    result = crew.run(
        goal(Task(id="first", role="seed"), Task(id="t", after="first", check="grep +"))
    )
    assert (result.status, result.tasks["t"].output) == ("done", "1+1x+1y")


def test_workers_that_always_split_never_pass_max_tasks_or_max_depth():
    work = Spy(lambda turn: plan(*"vwxyz"))
    result = team(work, max_depth=2, max_tasks=12, max_children=3).run(goal("a", "b"))
    assert len(result.tasks) == 12
    assert any("max_depth" in said for handoff in work.handoffs for said in handoff.feedback)
    result = team(work := Spy(work.agent), max_tasks=12).run(goal("a"))
    assert len(result.tasks) == 11
    assert ["max_tasks: there is room for 1 more task, not 5"] in [
        h.feedback for h in work.handoffs
    ]


def test_a_task_that_splits_again_and_again_ends():
    def work(turn):
        return plan(f"p{len(turn.handoff.inputs)}") if turn.handoff.task_id == "t" else "work"

    assert team(work).run(goal()).tasks["t"].reason == "max_handoffs"


def test_asking_again_for_finished_parts_hands_them_in():
    work = Spy(lambda turn: plan("x") if turn.handoff.task_id == "t" else "work")
    result = team(work).run(goal())
    assert (result.tasks["t"].output, work.task_ids) == ({"x": "work"}, ["t", "x", "t"])


@pytest.mark.parametrize(
    ("part", "said"),
    [
        ({"writes": "**"}, "asks to write **"),
        ({"writes": ["src/a.py", "setup.py"]}, "asks to write setup.py"),
        ({"check": "touch ran"}, "brings its own check"),
        ({"rubric": "Must rhyme"}, "brings its own rubric"),
        ({"reviewers": []}, "brings its own reviewers"),
        ({"role": "critic"}, "in the reviewer lane"),
        ({"role": "wroker"}, "did you mean 'worker'"),
        ({"after": "t"}, "not accepted"),
        ({"after": "part"}, "cycle"),
        ({"after": "ghost"}, "unknown task 'ghost'"),
    ],
)
@pytest.mark.parametrize("author", ["worker", "lead"])
def test_the_scope_gate_refuses_what_only_the_user_may_give(part, said, author, tmp_path):
    agent = in_turn(Split([Task(id="part", **part)]))
    if author == "worker":
        result = team(agent, approve).run(goal(Task(id="t", writes="src/*.py")))
    else:
        result = led(agent, unless("t"), approve).run(aim(Task(id="t"), writes="src/*.py"))
    assert said in agent.handoffs[1].feedback[-1]
    assert (list(result.tasks), (tmp_path / "ran").exists()) == (["t"], False)


def test_a_part_is_held_to_every_scope_above_it(repo):
    project = repo({"a/x": ""})

    def work(turn):
        if turn.handoff.task_id == "t":
            return plan("part", writes="**/x")
        return write(turn.workdir, {"a/deep/x": ""})

    result = team(work, workspace=project.workspace()).run(goal(Task(id="t", writes="*/x")))
    assert (statuses(result), project.landed(result)) == ({"t": "blocked", "part": "failed"}, [])


def test_a_failure_is_replanned_and_a_finished_task_is_not_run_again():
    lead, work = in_turn(plan("good", "bad"), plan("good", "other")), unless("bad")
    result = led(lead, work, max_attempts=1).run(aim())
    assert statuses(result) == {"good": "accepted", "bad": "replaced", "other": "accepted"}
    assert (result.status, result.output, work.task_ids) == (
        "done",
        "good other",
        ["good", "bad", "other"],
    )
    assert lead.handoffs[1].feedback == ["task 'bad' failed (max_attempts): stuck"]


@pytest.mark.parametrize(
    "replan", [lambda n: plan("good", "bad"), lambda n: plan(f"bad{n}"), lambda n: plan("good")]
)
def test_replans_have_their_own_cap(replan):
    lead = in_turn(plan("good", "bad"), *map(replan, range(9)))
    work = Spy(lambda turn: "work" if turn.handoff.task_id == "good" else Failed("stuck"))
    crew = led(lead, work, max_replans=2)
    result = crew.run(aim(), run_id="run")
    assert (result.reason, len(lead.turns), work.task_ids.count("good")) == ("tasks_failed", 3, 1)
    assert "max_replans" in result.ledger[-1].reason
    crew.resume("run", limits=Limits(max_replans=3))
    assert len(lead.turns) == 4


def test_the_users_failed_task_can_be_retried_under_its_own_check_but_not_replaced():
    def work(turn):
        return "green" if "lead asks: Do a" in turn.handoff.feedback else turn.handoff.attempt

    tasks = [Task(id="a", check="grep green"), Task(id="b", after="a")]
    assert led(in_turn(plan("a")), work).run(aim(*tasks)).status == "done"
    result = led(in_turn(plan("instead"), "Good enough."), work).run(aim(*tasks))
    assert (result.reason, result.output) == ("tasks_failed", "Good enough.")
    assert statuses(result) == {"a": "failed", "b": "blocked", "instead": "accepted"}


def test_the_run_is_done_only_once_the_goals_check_and_rubric_pass():
    def review(turn):
        return Verdict(not turn.handoff.rubric or "c" in turn.handoff.output, ["Cover c."])

    lead = in_turn(plan("a"), "a", plan("b"), "a b", plan("c"))
    result = led(lead, unless(), review).run(aim(check="grep b", rubric="Complete"))
    assert (result.status, result.output) == ("done", "a b c")
    assert ("`grep b` exited 1" in lead.handoffs[2].feedback[0], lead.handoffs[4].feedback) == (
        True,
        ["Cover c."],
    )
    assert led(in_turn(plan("a")), unless(), review).run(aim(check="grep b")).reason == "goal_check"
    assert (
        led(in_turn(plan("a")), unless(), review).run(aim(rubric="Complete")).reason
        == "goal_rubric"
    )


def test_in_a_repository_the_plan_lands_and_the_whole_diff_is_reviewed(repo):
    project, review = repo({"start": ""}), Spy(approve)
    lead = in_turn(plan("a", writes="src/a"), "Done.", plan("b", writes="src/b"))

    def work(turn):
        write(turn.workdir, {turn.handoff.writes[0]: f"made by {turn.handoff.task_id}"})

    crew = led(lead, work, review, workspace=project.workspace())
    result = crew.run(aim(writes="src", check="cat src/a src/b", rubric="Tidy"))
    assert (result.status, project.landed(result)) == ("done", ["a", "b"])
    assert all(f"+made by {name}" in review.handoffs[-1].diff for name in "ab")


def test_with_no_coordinator_the_reviewers_judge_the_outputs_together(repo):
    review = Spy(lambda turn: Verdict(turn.handoff.rubric != "Strict"))
    assert team(unless(), review).run(goal("a", "b", rubric="Strict")).reason == "goal_rubric"
    assert review.handoffs[-1].output == {"a": "work", "b": "work"}

    def work(turn):
        write(turn.workdir, {"a": "made"})
        return "MARKER"

    crew = team(work, review, workspace=repo({"a": ""}).workspace())
    result = crew.run(goal(Task(id="a", writes="a"), rubric="Kind"))
    assert (result.status, result.output, "+made" in review.handoffs[-1].output) == (
        "done",
        None,
        True,
    )
    assert "MARKER" not in repr(review.handoffs[-1])


def test_the_coordinator_takes_no_lane():
    def work(turn):
        if turn.handoff.task_id == "a":
            turn.send("lead", "Look at this.")

    held = []
    run = led(in_turn(), work, max_children=1).start(aim(Task(id="a"), Task(id="b")))
    result = run.finish(
        lambda view: held.append({lease.role for lease in view.leases.values() if lease.is_turn})
    )
    assert ({"lead", "worker"} in held, result.status) == (True, "done")


def test_a_resume_in_mid_plan_repeats_nothing(tmp_path):
    lead, work = in_turn(plan("a", "b")), unless()
    crew = led(lead, work, max_steps=2)
    assert crew.run(aim(), tmp_path / "db", "run").reason == "max_steps"
    assert crew.resume("run", tmp_path / "db", Limits(max_steps=3)).reason == "max_steps"
    result = crew.resume("run", tmp_path / "db", Limits(max_steps=4))
    assert (result.output, work.task_ids, len(entries(result, "planned"))) == ("a b", ["a", "b"], 2)


def test_a_goal_that_nobody_could_plan_or_judge_is_refused():
    with pytest.raises(InputError, match="planning them needs an objective"):
        led(approve, approve).run(Goal(id="g"))
    with pytest.raises(InputError, match="has a rubric, but the team has no reviewer"):
        team(approve).run(goal(rubric="Good"))


@pytest.mark.parametrize(
    "replan", [plan("part"), Split([Task(id="whole"), Task(id="next", after="whole")])]
)
def test_a_failed_part_is_retried_by_its_own_name_or_by_its_parents(replan):
    parts = iter([Failed("stuck"), "mended"])

    def work(turn):
        if turn.handoff.task_id == "whole":
            return turn.handoff.inputs or plan("part")
        return next(parts) if turn.handoff.task_id == "part" else "work"

    result = led(in_turn(plan("whole"), replan), work, max_attempts=1).run(aim())
    assert (result.status, result.tasks["whole"].output) == ("done", {"part": "mended"})
    assert set(statuses(result).values()) == {"accepted"}


def test_a_replan_can_give_a_failed_task_something_to_wait_for():
    def work(turn):
        return "work" if turn.handoff.inputs or turn.handoff.task_id == "setup" else Failed("stuck")

    lead = in_turn(plan("a"), Split([Task(id="setup"), Task(id="a", after="setup")]))
    result = led(lead, work).run(aim())
    assert statuses(result) == {"a": "replaced", "setup": "accepted", "a.2": "accepted"}


def test_a_worker_may_use_one_name_for_each_new_step():
    steps = in_turn(*(Split([Task(id="step", brief=brief)]) for brief in ("Research", "Write")))
    result = team(
        lambda turn: steps(turn) if turn.handoff.task_id == "t" else turn.handoff.brief
    ).run(goal())
    assert [task.output for task in result.tasks.values()] == ["step t.step", "Research", "Write"]


def test_a_coordinator_is_told_when_new_words_only_name_a_finished_task():
    lead, work = in_turn(plan("a"), Split([Task(id="a", brief="Do it better")])), unless()
    assert (led(lead, work).run(aim()).status, work.task_ids) == ("done", ["a"])
    assert "give new work a new id" in lead.handoffs[2].feedback[0]


@pytest.mark.parametrize("more", [{"check": "false"}, {"writes": "**"}, {"role": "nobody"}])
def test_asking_again_for_a_finished_task_cannot_bring_anything_with_it(more):
    def lead(turn):
        return Split([Task(id="t", **more)]) if turn.handoff.attempt == 1 else "whole"

    roles = [
        Role(id="worker", agent=lambda turn: "work"),
        Role(id="lead", agent=lead, lane="orchestrator"),
    ]
    result = Team(roles).run(goal())
    assert (result.output, len(entries(result, "refused"))) == ("whole", 1)


def test_a_task_that_failed_in_review_and_is_planned_again_waits_for_no_reviewer():
    def lead(turn):
        return Split([Task(id="t")]) if turn.handoff.feedback else "whole"

    def first(turn):
        return "draft" if turn.id.endswith("/1") else Transfer("second", output="more")

    def review(turn):
        return Verdict(True) if turn.handoff.output == "final" else Failed("No", retry=False)

    roles = [
        Role(id="first", agent=first, transfers_to="second"),
        Role(id="second", agent=lambda turn: "final"),
        Role(id="critic", agent=review, lane="reviewer"),
        Role(id="lead", agent=lead, lane="orchestrator"),
    ]
    result = Team(roles).run(goal(Task(id="t", role="first")))
    codes = [entry.code for entry in entries(result, "handed_off")]
    assert codes == ["to_review", "to_worker", "to_review"]
