"""P8: each refusal and each stop says why, and costs what it should."""

from functools import partial
from itertools import count
from threading import Event
from typing import Annotated

import pytest
from typing_extensions import TypedDict

from handrail import (
    Ask,
    Done,
    Failed,
    Limits,
    Orchestration,
    Role,
    Split,
    Task,
    Team,
    Transfer,
    Verdict,
)
from handrail.reducers import append
from handrail.rules.caps import stop_reason, time_cap
from handrail.state import StateView
from handrail.threads import spawn
from tests.graph.test_coordinator import aim, in_turn, led, plan, unless
from tests.graph.test_rewording import SENTENCE
from tests.kit import PATIENCE, approve, entries, goal, numbered, said, team, until, when, write


class Secrets(TypedDict):
    notes: Annotated[list[str], append]
    title: str


def held_up_by(file, folder):
    """A guard that, once the file is there, makes `landing` in the folder and waits for `go`."""
    wait = "touch landing; until test -e go; do sleep 0.01; done"
    return f"test -e {file} || exit 0; cd {folder}; {wait}"


def ever_new(turn):
    return f"draft {turn.id}"


def spending(**figures):
    def work(turn):
        with turn.reserve(**figures):
            return "work"

    return work


def charged(**figures):
    """As a command's, its cost is known only afterwards."""

    def work(turn):
        with turn.reserve() as charge:
            charge.settle(**figures)
        return "work"

    return work


@pytest.mark.parametrize(
    ("crew", "failure"),
    [
        (
            team(lambda turn: Failed(), max_attempts=2),
            "max_attempts: task 't' has used its 2 attempts",
        ),
        (team(ever_new, ever_new, max_attempts=2), "max_attempts: task 't' has used its 2 review"),
        (team(lambda turn: Failed("No.", retry=False)), "gave_up: No."),
        (team(ever_new, lambda turn: Failed("No.", retry=False)), "gave_up: no verdict: No."),
        (team(spending(usd=3), max_task_usd=2), "max_task_usd: task 't' has spent $0 of its $2"),
    ],
)
def test_why_a_task_failed(crew, failure):
    result = crew.run(goal())
    assert said(result, "failed")[0].startswith(failure)
    assert said(result, "stopped") == ["tasks_failed: 1 failed: t"]


def test_a_task_that_is_passed_on_too_often():
    def onwards(turn):
        return Transfer("b" if turn.role.id == "a" else "a", "", turn.id)

    roles = [Role(id=name, agent=onwards, transfers_to=other) for name, other in ("ab", "ba")]
    result = Team(roles, Limits(max_handoffs=2, min_novelty=0)).run(goal())
    assert said(result, "failed")[0].startswith("max_handoffs: task 't' has used its 2 handoffs")


@pytest.mark.parametrize(
    ("work", "limits", "stop"),
    [
        (charged(tokens=9), {"max_tokens": 9}, "max_tokens: the run has spent 9 of its 9 tokens"),
        (charged(usd=2), {"max_usd": 2}, "max_usd: the run has spent $2 of its $2"),
        (
            spending(tokens=6),
            {"max_tokens": 9},
            "max_tokens: the run has spent 6 of its 9 tokens, and its next turn needs 6 free",
        ),
        (
            spending(usd=0.6),
            {"max_usd": 0.9},
            "max_usd: the run has spent $0.6 of its $0.9, and its next turn needs $0.6 free",
        ),
        (
            ever_new,
            {"max_role_steps": {"worker": 1}},
            "max_role_steps: role 'worker' has used its 1 turn",
        ),
        (
            charged(usd=2),
            {"max_role_usd": {"worker": 2}},
            "max_role_usd: role 'worker' has spent $2 of its $2",
        ),
    ],
)
def test_why_a_run_stopped(work, limits, stop):
    advice = f". Raise {next(iter(limits))} and resume"
    assert said(team(work, **limits).run(numbered(2)), "stopped") == [stop + advice]


@pytest.mark.parametrize(("tasks", "ending"), [(10, "t8, t9"), (11, "t8, t9, ...")])
def test_ten_failed_tasks_are_named(tasks, ending):
    [stop] = said(team(lambda turn: Failed(retry=False)).run(numbered(tasks)), "stopped")
    assert stop.startswith(f"tasks_failed: {tasks} failed: t0, t1, ") and stop.endswith(ending)


def test_the_default_of_max_steps_is_twice_what_the_tasks_caps_allow():
    crew = team(lambda turn: Failed(retry=False), approve, max_attempts=3, max_handoffs=5)
    run_id = crew.run(numbered(2)).run_id
    assert crew.open(run_id).state.view.max_steps == 2 * (3 * 2 + 5) * 2
    crew.resume(run_id, retry=["t0"])
    assert crew.open(run_id).state.view.max_steps == 2 * (3 * 2 + 5) * 3


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        ("It is done.", "there are no tasks yet: plan them first"),
        (Transfer("worker"), "the coordinator cannot transfer the goal: plan it, or finish it"),
    ],
)
def test_a_coordinator_that_brings_no_plan_is_told_so_on_each_attempt(returned, reason):
    result = led(lambda turn: returned, unless(), max_attempts=3).run(aim())
    assert said(result, "refused") == [reason] * 3
    assert said(result, "stopped") == [f"coordinator: {reason}"]


def test_a_plan_past_max_replans_is_refused():
    lead = in_turn(plan("b"), plan("c"), plan("c"))
    result = led(lead, unless(), max_replans=1).run(aim(Task(id="a")))
    feedback = "the coordinator has made its 1 new plan; finish the goal"
    assert said(result, "refused") == [f"max_replans: {feedback}"] * 2
    assert (result.status, list(result.tasks)) == ("done", ["a", "b"])


def test_a_stop_says_when_the_replans_are_spent():
    result = led(in_turn(plan("b")), unless("b"), max_replans=1).run(aim(Task(id="a")))
    [stop] = said(result, "stopped")
    assert stop == "tasks_failed: 1 failed: b; max_replans allows no more than 1"


def test_with_no_coordinator_the_goals_check_is_tried_once_and_quoted():
    result = team(ever_new).run(goal(check="echo red; false"))
    assert said(result, "stopped") == ["goal_check: the check `echo red; false` exited 1:\nred"]
    [failure] = said(result, "failed")
    assert failure.startswith("gave_up: there is no coordinator to plan more work")


@pytest.mark.parametrize(
    ("lead", "review", "stop"),
    [
        (in_turn(), lambda turn: Verdict(False, ["Thin.", "Dull."]), "goal_rubric: Thin.\nDull."),
        (in_turn(), lambda turn: Failed("Down."), "goal_rubric: no verdict: Down."),
        (lambda turn: Failed("Down."), approve, "coordinator: Down."),
    ],
)
def test_whose_fault_it_is_that_the_whole_failed(lead, review, stop):
    whole = aim(Task(id="a", reviewers=[]), rubric="Rich")
    assert said(led(lead, unless(), review, max_attempts=1).run(whole), "stopped") == [stop]


@pytest.mark.parametrize(
    ("review", "reason"),
    [
        (ever_new, "no verdict: a reviewer must return Verdict(approved, findings)"),
        (lambda turn: Failed("Down."), "no verdict: Down."),
        (spending(tokens=11), "max_tokens: the turn needs 11 tokens, $0.00, and could not reserve"),
        (lambda turn: Verdict(True, signals=["other"]), "must carry one of the signals sound"),
    ],
)
def test_a_review_that_brings_no_verdict_says_why_and_costs_the_worker_nothing(review, reason):
    critic = Role(id="critic", agent=review, lane="reviewer", hints=["sound", "fair"])
    result = Team([Role(id="writer", agent=ever_new), critic], Limits(max_tokens=10)).run(goal())
    assert reason in said(result, "refused")[0]
    assert sum(entry.role == "writer" for entry in entries(result, "assigned")) == 1


def test_a_worker_that_cannot_reserve_is_told_what_it_needs():
    result = team(spending(tokens=11), max_tokens=10).run(goal())
    [refusal] = said(result, "refused")
    assert refusal == "max_tokens: the turn needs 11 tokens, $0.00, and could not reserve that"


@pytest.mark.parametrize(("names", "allowed"), [([], "as its transfers_to is"), ("b", "only to b")])
def test_a_transfer_that_is_not_allowed_says_which_are(names, allowed):
    first = Role(id="a", agent=lambda turn: Transfer("c"), transfers_to=names)
    result = Team([first, Role(id="b", agent=ever_new)]).run(goal(Task(id="t", role="a")))
    assert said(result, "refused")[0].startswith(f"a cannot transfer to 'c', {allowed}")


@pytest.mark.parametrize("lane", ["worker", "reviewer"])
def test_under_a_contract_work_is_not_passed_on_untried(lane):
    first = Role(id="a", agent=lambda turn: Transfer("b"), transfers_to="b")
    roles = [first, Role(id="b", agent=approve, lane=lane), Role(id="c", agent=ever_new)]
    terms = Orchestration(mode="multi_subagent", spawn_allowed=True, max_children=2)
    crew = Team(roles, orchestration=terms)
    refusal = said(crew.run(goal(Task(id="t", role="a"))), "refused")[0]
    assert refusal.endswith("may pass it on: bring an output, edits, or what it `tried`")


def test_a_reviewer_that_a_transfer_adds_brings_its_gates():
    writer = Role(
        id="writer", agent=lambda turn: Transfer("critic", "", "x"), transfers_to="critic"
    )
    critic = Role(id="critic", agent=approve, lane="reviewer", gates=[lambda handoff: "Not yet."])
    result = Team([writer, critic]).run(goal(Task(id="t", reviewers=[])))
    assert said(result, "refused")[0] == "Not yet."


def test_a_step_shows_each_decision_with_its_reason():
    def broken(text, handoff):
        raise ValueError(text)

    role = Role(id="writer", agent=ever_new, hints=["ready"], gates=[partial(broken, "No.")])
    with Team([role]).start(goal(Task(id="t", check="test -e green"))) as run:
        first = run.step()
        write(".", {"green": ""})
        second = run.step()
    decisions = [(each.gate, each.admitted, each.reason) for each in first.gates + second.gates]
    assert decisions[0] == ("check", False, "`test -e green` exited 1")
    assert decisions[2:5] == [
        ("check", True, "`test -e green` exited 0"),
        ("readiness", True, "it raised ready"),
        ("partial", False, "the gate partial raised ValueError: No."),
    ]


def test_a_step_shows_a_handoff_that_is_not_ready():
    role = Role(id="writer", agent=lambda turn: Done(signals=["other"]), hints=["ready"])
    with Team([role]).start(goal()) as run:
        decision = run.step().gates[0]
    assert (decision.gate, decision.admitted) == ("readiness", False)
    assert decision.reason.startswith("not ready")


def test_a_splits_shared_updates_meet_the_gate_and_each_refusal_uses_an_attempt():
    crew = team(lambda turn: Split([Task(id="part")], shared={"notes": 1}), shared=Secrets)
    result = crew.run(goal())
    assert (list(result.tasks), result.tasks["t"].reason) == (["t"], "max_attempts")
    assert all("notes" in refusal for refusal in said(result, "refused"))


@pytest.mark.parametrize("returned", [Done, partial(Split, [Task(id="part")])])
def test_an_update_that_another_task_got_in_before_costs_no_attempt(returned):
    has_written, calls = Event(), count()

    def work(turn):
        if turn.handoff.task_id != "slow":
            return Done(shared={"title": "Quick"} if turn.handoff.task_id == "quick" else {})
        has_written.wait(PATIENCE)
        return "work" if next(calls) else returned(shared={"title": "Slow"})

    run = team(work, shared=Secrets, max_children=2, max_attempts=1).start(goal("slow", "quick"))
    result = run.finish(when("accepted", "quick", has_written))
    [refusal] = said(result, "refused")
    assert (result.status, result.shared["title"], "title" in refusal) == ("done", "Quick", True)


def test_an_update_that_is_overtaken_in_the_queue_to_land_costs_no_attempt(repo, tmp_path):
    def work(turn):
        write(turn.workdir, {(name := turn.handoff.task_id): ""})
        if name != "a":
            until((tmp_path / "landing").exists)
        return Done(shared={"title": name} if name != "a" else {})

    def let_a_land_once_all_wait(view):
        if sum(entry.kind == "returned" for entry in view.ledger()) == 3:
            write(tmp_path, {"go": ""})

    workspace = repo({"start": ""}).workspace(guard=held_up_by("a", tmp_path), sandbox=False)
    crew = team(work, workspace=workspace, shared=Secrets, max_children=3, max_attempts=1)
    run = crew.start(goal(*(Task(id=name, writes=name) for name in "abc")))
    result = run.finish(let_a_land_once_all_wait)
    [refusal] = entries(result, "refused")
    assert (result.status, refusal.gate, "title" in refusal.reason) == ("done", "landing", True)


@pytest.mark.parametrize(
    ("writes", "strays", "returned", "reason"),
    [
        ([], ["a"], Done(), "change: a. Its writes are empty, so it is read-only. Those"),
        (["b", "c"], ["a"], Ask("May I?"), "change: a. Its writes are b, c. Those"),
        (["tests"], ["tests/a"], Done(), "change: tests/a. They are protected, or lead out"),
        (["b"], [f"a{n:02}" for n in range(50)], Done(), "a48, a49. Its writes"),
        (["b"], [f"a{n:02}" for n in range(51)], Done(), "a48, a49 and 1 more. Its writes"),
    ],
)
def test_stray_edits_are_named_with_the_rule_that_they_broke(
    writes, strays, returned, reason, repo
):
    def work(turn):
        write(turn.workdir, dict.fromkeys(strays, "stray"))
        return returned

    workspace = repo({"tests/a": ""}).workspace(protected="tests")
    result = team(work, workspace=workspace, max_attempts=1).run(goal(Task(id="t", writes=writes)))
    assert reason in said(result, "refused")[0] and not result.questions


def test_a_stop_that_lets_the_last_turn_finish_is_still_a_stop():
    run = team(lambda turn: run.stop()).start(numbered(2))
    result = run.finish()
    assert said(result, "stopped") == ["cancelled: the run was told to stop"]
    assert (result.tasks["t0"].status, result.spend.steps) == ("accepted", 1)


def test_a_run_that_is_stopped_before_its_final_check_is_not_done(repo, tmp_path):
    def stop_in_the_last_landing():
        until((tmp_path / "landing").exists)
        run.stop()
        write(tmp_path, {"go": ""})

    workspace = repo({"start": ""}).workspace(guard=held_up_by("b", tmp_path), sandbox=False)
    crew = team(lambda turn: write(turn.workdir, {turn.handoff.task_id: ""}), workspace=workspace)
    tasks = Task(id="a", writes="a", check="test -e a"), Task(id="b", writes="b", after="a")
    run = crew.start(goal(*tasks))
    spawn(stop_in_the_last_landing)
    stopped = run.finish()
    assert (stopped.reason, stopped.tasks["b"].status) == ("cancelled", "accepted")
    assert crew.resume(run.run_id).status == "done"


def test_a_review_that_costs_nothing_runs_when_the_tasks_money_is_just_spent():
    assert team(spending(usd=2), approve, max_task_usd=2).run(goal()).status == "done"


def test_a_run_that_is_out_of_time_says_how_much_it_had():
    view = team(ever_new, max_seconds=1e-9).start(goal()).state.view
    spent = StateView({**view.state, "spend": {"seconds": 1e-9}})
    assert str(time_cap(spent)).startswith("max_seconds: the run has used its 1e-09 seconds.")


def test_a_graph_that_is_wired_to_finish_early_is_not_done():
    with team(ever_new).start(numbered(2)) as run:
        stopped = stop_reason(run.step().state.view)
    assert str(stopped) == "cancelled: the graph ended early"


def test_an_update_that_is_overtaken_in_review_is_sent_back_with_the_reason():
    has_written = Event()

    def review(turn):
        return Verdict(has_written.wait(PATIENCE))

    def work(turn):
        if turn.handoff.task_id == "quick":
            until(lambda: run.state.tasks["slow"].stage == "review")
        return Done(shared={"title": turn.handoff.task_id})

    crew = team(work, review, shared=Secrets, max_children=2, max_attempts=1)
    run = crew.start(goal("slow", Task(id="quick", reviewers=[])))
    result = run.finish(when("accepted", "quick", has_written))
    [refusal] = entries(result, "refused")
    assert (result.status, refusal.gate, "title" in refusal.reason) == ("done", "verdict", True)


@pytest.mark.parametrize(
    ("say", "failure"),
    [
        (
            lambda turn: SENTENCE,
            "repeat: its messages have twice brought almost nothing",
        ),
        (lambda turn: turn.id, "max_handoffs: task 't' has used its 8 handoffs"),
    ],
)
def test_why_two_roles_stop_answering_each_other(say, failure):
    def answer(turn):
        turn.send("b" if turn.role.id == "a" else "a", say(turn))

    novelty = 0 if failure.startswith("max") else 0.1
    crew = Team([Role(id=name, agent=answer) for name in "ab"], Limits(min_novelty=novelty))
    assert said(crew.run(goal()), "failed")[0].startswith(failure)


def test_an_elected_coordinators_gates_judge_its_work_and_not_the_whole():
    judged = []
    lead = Role(id="lead", agent=ever_new, gates=[lambda handoff: judged.append(handoff.task_id)])
    terms = Orchestration(coordinator="lead")
    result = Team([lead], orchestration=terms).run(aim(Task(id="a")))
    assert (result.status, {*judged}) == ("done", {"a"})
