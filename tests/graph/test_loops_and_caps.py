"""P1: it ends."""

import itertools
import threading

import pytest

from handrail import Done, Failed, Limits, Role, Task, Team, Transfer, Verdict
from tests.kit import PATIENCE, Spy, approve, entries, goal, numbered, statuses, team

pytestmark = pytest.mark.conformance


def ring(size, agent, **limits):
    names = [f"r{number}" for number in range(size)]
    roles = [
        Role(id=name, agent=agent, transfers_to=names[(place + 1) % size])
        for place, name in enumerate(names)
    ]
    return Team(roles, Limits(**limits))


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("output", [None, "the same draft"])
def test_a_cycle_with_no_new_work_ends_as_a_repeat_and_is_named(size, output):
    words = itertools.count()

    def pass_on(turn):
        fresh = f"words {next(words)}"
        return Transfer(turn.role.transfers_to[0], fresh, output, tried=[fresh])

    result = ring(size, pass_on).run(goal())
    assert (result.status, result.reason) == ("stopped", "tasks_failed")
    assert (result.tasks["t"].status, result.tasks["t"].reason) == ("failed", "repeat")
    assert result.spend.steps == size + 1
    cycle = " → ".join(f"r{number % size}" for number in range(size + 1))
    assert cycle in entries(result, "failed")[0].reason


def test_the_same_route_with_new_work_ends_at_max_handoffs_with_the_last_work():
    def add_one(turn):
        return Transfer(turn.role.transfers_to[0], "Your turn", (turn.handoff.output or 0) + 1)

    task = ring(2, add_one).run(goal()).tasks["t"]
    assert (task.status, task.reason, task.output) == ("failed", "max_handoffs", 9)


def test_a_task_may_go_out_and_come_back_once():
    def consult(turn):
        return "done" if turn.handoff.sender == "r1" else Transfer(turn.role.transfers_to[0])

    assert ring(2, consult).run(goal()).status == "done"


NOISY = "date +%s%N; echo $$; exit 1"


@pytest.mark.parametrize("max_attempts", [2, 5])
def test_the_same_failing_work_twice_is_a_repeat_though_the_check_prints_new_things(max_attempts):
    result = team(lambda turn: "same", max_attempts=max_attempts).run(
        goal(Task(id="t", check=NOISY))
    )
    first, second = entries(result, "refused")
    assert first.reason != second.reason
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 2)


def test_a_change_of_one_character_is_no_repeat():
    result = team(lambda turn: f"v{turn.handoff.attempt}").run(goal(Task(id="t", check=NOISY)))
    assert (result.tasks["t"].reason, result.tasks["t"].output) == ("max_attempts", "v3")


def test_going_back_to_earlier_failing_work_is_a_repeat():
    crew = team(lambda turn: turn.handoff.attempt % 2, max_attempts=9)
    result = crew.run(goal(Task(id="t", check="false")))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)


def test_the_same_words_are_no_repeat_if_the_check_now_passes():
    def work(turn):
        if turn.handoff.feedback:
            (turn.workdir / "made").touch()
        return "Done."

    assert team(work).run(goal(Task(id="t", check="test -e made"))).status == "done"


def test_rejected_work_is_not_reviewed_until_it_gets_lucky():
    review = Spy(lambda turn: Verdict(turn.handoff.attempt > 1, ["Too short."]))
    task = team(lambda turn: "same", review).run(goal()).tasks["t"]
    assert (task.reason, task.feedback[0], len(review.turns)) == ("repeat", "Too short.", 1)


def test_two_tasks_may_do_the_same_work():
    crew = team(lambda turn: f"v{turn.handoff.attempt}")
    tasks = [Task(id=name, check="grep v2") for name in "ab"]
    assert crew.run(goal(*tasks)).status == "done"


def test_a_reviewer_who_always_finds_more_ends_at_max_attempts():
    work = Spy(lambda turn: f"draft {turn.handoff.attempt}")
    review = Spy(lambda turn: Verdict(False, [f"Also add {turn.handoff.attempt}."]))
    task = team(work, review).run(goal(Task(id="t", brief="Brief", rubric="Rubric"))).tasks["t"]
    assert (task.status, task.reason, task.output) == ("failed", "max_attempts", "draft 3")
    assert task.feedback == ["Also add 3."]
    assert [handoff.feedback for handoff in work.handoffs] == [[], ["Also add 1."], ["Also add 2."]]
    contracts = {(h.brief, h.rubric, *h.constraints) for h in work.handoffs + review.handoffs}
    assert contracts == {("Brief", "Rubric")}


@pytest.mark.parametrize(
    "review",
    [
        lambda turn: True,
        lambda turn: "approved",
        lambda turn: None,
        lambda turn: {"kind": "verdict", "approved": True},
        lambda turn: Done(True),
        lambda turn: Failed("no opinion"),
        lambda turn: Transfer("worker"),
        lambda turn: Verdict(approved="yes"),
        lambda turn: Verdict(approved=1),
        lambda turn: 1 / 0,
    ],
)
def test_an_invalid_verdict_never_becomes_an_approval(review):
    work = Spy(lambda turn: "draft")
    result = team(work, review).run(goal())
    task = result.tasks["t"]
    assert (task.status, task.reason, task.output) == ("failed", "max_attempts", "draft")
    assert (len(work.turns), result.spend.steps) == (1, 4)


def test_a_review_that_breaks_once_costs_the_worker_nothing():
    answers = iter([Failed("timeout"), Verdict(True)])
    result = team(lambda turn: "draft", lambda turn: next(answers), max_attempts=2).run(goal())
    assert (result.status, result.spend.steps, result.tasks["t"].feedback) == ("done", 3, [])


def spend_100(turn):
    with turn.reserve(tokens=100, usd=0.1) as charge:
        charge.settle(tokens=100, usd=0.1)
    return turn.handoff.task_id


@pytest.mark.parametrize(
    ("cap", "low", "high"),
    [("max_steps", 3, 9), ("max_tokens", 300, 900), ("max_tokens", 350, 900), ("max_usd", 0.3, 1)],
)
def test_raising_a_cap_goes_on_and_not_raising_it_starts_nothing(cap, low, high, db):
    work = Spy(spend_100)
    crew = team(work, **{cap: low})
    stopped = crew.run(numbered(6), db, run_id="run")
    assert (stopped.status, stopped.reason, stopped.spend.tokens) == ("stopped", cap, 300)
    assert list(statuses(stopped).values()) == ["accepted"] * 3 + ["open"] * 3

    turns = len(work.turns)
    again = crew.resume("run", db)
    assert (again.reason, again.ledger, len(work.turns)) == (cap, stopped.ledger, turns)

    done = crew.resume("run", db, Limits(**{cap: high}))
    assert (done.status, done.spend.tokens) == ("done", 600)
    assert work.task_ids[turns:] == ["t3", "t4", "t5"]
    assert crew.resume("run", db) == done


def test_a_resume_changes_only_the_limits_that_it_names():
    crew = team(spend_100, max_steps=1, max_tokens=200)
    crew.run(numbered(4), run_id="run")
    assert crew.resume("run", limits=Limits(max_steps=9)).reason == "max_tokens"
    assert crew.resume("run", limits=Limits(max_tokens=None)).status == "done"


def test_raising_max_attempts_reopens_a_task_and_those_it_blocked():
    work = Spy(lambda turn: Failed("not yet") if turn.id.endswith("a/1") else "ok")
    crew = team(work, max_attempts=1)
    stopped = crew.run(goal("a", Task(id="b", after="a"), "c"), run_id="run")
    assert statuses(stopped) == {"a": "failed", "b": "blocked", "c": "accepted"}
    assert crew.resume("run", limits=Limits(max_attempts=2)).status == "done"
    assert work.task_ids == ["a", "c", "a", "b"]


def test_max_steps_holds_across_lanes_and_buys_finished_tasks():
    result = team(lambda turn: "work", approve, max_children=8, max_steps=10).run(numbered(20))
    assert (result.reason, result.spend.steps) == ("max_steps", 10)
    assert len(entries(result, "accepted")) == 5


def test_max_seconds_ends_a_stuck_turn_and_more_time_takes_it_up_again():
    release = threading.Event()
    work = Spy(lambda turn: release.wait(PATIENCE))
    crew = team(work, max_seconds=0.3)
    stopped = crew.run(goal(), run_id="run")
    assert (stopped.reason, stopped.tasks["t"].status) == ("max_seconds", "open")
    turns = len(work.turns)
    assert crew.resume("run").reason == "max_seconds"
    assert len(work.turns) == turns
    release.set()
    assert crew.resume("run", limits=Limits(max_seconds=PATIENCE)).status == "done"
    assert {(turn.id, turn.handoff.attempt) for turn in work.turns} == {("run/t/1", 1)}


def test_turn_seconds_fails_the_attempt():
    release = threading.Event()
    crew = team(lambda turn: release.wait(PATIENCE), turn_seconds=0.05, max_attempts=2)
    task = crew.run(goal()).tasks["t"]
    release.set()
    assert (task.reason, task.feedback) == ("max_attempts", ["turn_seconds: it took over 0.05 s"])


def test_check_seconds_refuses_the_work():
    crew = team(lambda turn: "work", max_attempts=1, check_seconds=1)
    result = crew.run(goal(Task(id="t", check="sleep 600")))
    assert result.tasks["t"].feedback == ["the check `sleep 600` ran out of time"]


def test_the_goals_own_check_decides_whether_the_run_is_done():
    crew = team(lambda turn: "good")
    assert crew.run(goal("a", check="""grep '"a": "good"'""")).status == "done"
    result = crew.run(goal("a", check="grep perfect"))
    assert (result.status, result.reason) == ("stopped", "goal_check")


def test_files_written_with_no_workspace_are_never_judged_a_repeat():
    def work(turn):
        (turn.workdir / "out").write_text(str(turn.handoff.attempt))

    assert team(work).run(goal(Task(id="t", writes="out", check="grep 3 out"))).status == "done"


@pytest.mark.parametrize(
    ("limits", "reason", "calls"),
    [
        ({"max_steps": 1}, "max_steps", 0),
        ({"max_steps": 2}, None, 1),
        ({"max_seconds": 1e-9}, "max_seconds", 0),
    ],
)
def test_a_turn_that_was_cut_short_runs_again_only_within_the_caps(limits, reason, calls):
    def work(turn):
        if turn.handoff.task_id == "t1":
            run.cancel()
            is_over.wait(PATIENCE)
        return "work"

    run, is_over = team(work).start(numbered(2), "db", "run"), threading.Event()
    assert run.finish().reason == "cancelled"
    is_over.set()
    again = Spy(lambda turn: "work")
    result = team(again).resume("run", "db", Limits(**limits))
    assert (result.reason, len(again.turns)) == (reason, calls)
