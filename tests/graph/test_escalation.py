"""The cheap role goes first, and the dear one gets only what the cheap one fails at."""

import json
from pathlib import Path

import pytest

from handrail import Failed, InputError, Limits, Role, Task, Team, Transfer, Verdict
from tests.engine.test_recovery import Cut, cut_at
from tests.kit import Spy, entries, goal, launch_spec, numbered, said, write

pytestmark = pytest.mark.conformance

HARD = Task(id="t", check="grep right")


def wrong(turn):
    return f"wrong in {turn.id}"


def right(turn):
    return "right"


def pair(cheap, dear, *others, after=None, workspace=None, **limits):
    first = Role(id="cheap", agent=cheap, escalate_to="dear", escalate_after=after)
    return Team([Role(id="dear", agent=dear), first, *others], Limits(**limits), workspace)


def workers(result):
    return [entry.role for entry in entries(result, "assigned") if entry.code == "work"]


def paid(usd, agent):
    def work(turn):
        with turn.reserve(usd=usd):
            return agent(turn)

    return work


def test_the_dear_role_is_paid_only_for_what_fails_its_check(db):
    crew = pair(paid(0.01, wrong), dear := Spy(paid(1, right)), after=1, max_children=4)
    result = crew.run(goal(*numbered(3).tasks, HARD), db)
    assert (result.status, dear.task_ids) == ("done", ["t"])
    assert {role: each.usd for role, each in result.spend.by_role.items()} == {
        "cheap": 0.04,
        "dear": 1,
    }
    [entry] = entries(result, "escalated")
    assert (entry.role, entry.data) == ("cheap", {"to": "dear", "attempts": 1})


def test_it_gets_the_work_the_feedback_and_fresh_attempts():
    crew = pair(wrong, dear := Spy(wrong))
    result = crew.run(goal(HARD), run_id="run")
    assert workers(result) == ["cheap"] * 3 + ["dear"] * 3
    handoff = dear.handoffs[0]
    assert (handoff.sender, handoff.attempt, handoff.output) == ("cheap", 1, "wrong in run/t/3")
    assert "grep right" in handoff.feedback[0] and result.tasks["t"].reason == "max_attempts"
    assert workers(crew.resume("run", retry=True))[6:] == ["dear"] * 3


def test_it_goes_on_from_the_edits_so_far(repo):
    def add(word):
        return lambda turn: write(turn.workdir, {"a": (turn.workdir / "a").read_text() + word})

    project = repo({"a": ""})
    crew = pair(add("half "), add("right"), after=1, workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes="a", check="grep right a")))
    assert project.read(result, "a") == "half right"


def test_a_repeat_escalates_and_is_not_held_against_the_dear_role():
    result = pair(lambda turn: "same", lambda turn: "same", max_attempts=5).run(goal(HARD))
    assert workers(result) == ["cheap", "cheap", "dear", "dear"]
    assert [entry.code for entry in entries(result, "escalated")] == ["repeat"]


def test_a_rejection_and_an_exception_count_and_a_broken_reviewer_does_not():
    def cheap(turn):
        return "wrong" if turn.handoff.attempt == 1 else 1 / 0

    def reviewed_by(review):
        critic = Role(id="critic", agent=review, lane="reviewer")
        return workers(pair(cheap, right, critic, after=2).run(goal()))

    assert reviewed_by(lambda turn: Verdict(turn.handoff.output == "right")) == ["cheap"] * 2 + [
        "dear"
    ]
    assert reviewed_by(lambda turn: "no verdict") == ["cheap"]


def test_a_task_that_no_attempt_could_help_is_not_escalated():
    result = pair(lambda turn: Failed("No such file", retry=False), right, after=1).run(goal())
    assert (workers(result), result.tasks["t"].reason) == (["cheap"], "gave_up")


def test_a_long_chain_fits_the_default_max_steps():
    roles = [Role(id=a, agent=wrong, escalate_to=b) for a, b in zip("abcd", "bcde", strict=True)]
    result = Team([*roles, Role(id="e", agent=right)], Limits(max_handoffs=1)).run(goal(HARD))
    assert (result.status, "".join(workers(result))) == ("done", "aaabbbcccddde")


def test_a_transfer_back_does_not_renew_the_attempts_again():
    roles = [
        Role(id="cheap", agent=wrong, escalate_to="dear", escalate_after=1),
        Role(id="dear", agent=lambda turn: Transfer("cheap", "Yours"), transfers_to="cheap"),
    ]
    result = Team(roles).run(goal(HARD))
    assert workers(result) == ["cheap", "dear", "cheap", "cheap", "cheap"]


def test_another_roles_failures_are_not_counted():
    def triage(turn):
        return Transfer("cheap", "Yours") if turn.handoff.feedback else Failed()

    crew = pair(wrong, right, Role(id="triage", agent=triage, transfers_to="cheap"), after=1)
    result = crew.run(goal(HARD.model_copy(update={"role": "triage"})))
    assert workers(result) == ["triage", "triage", "cheap", "dear"]


def test_a_task_waits_for_the_dear_roles_share_and_does_not_go_back():
    crew = pair(wrong, right, after=1, max_role_steps={"dear": 1})
    result = crew.run(goal(HARD, HARD.model_copy(update={"id": "u"})), run_id="run")
    assert (result.reason, workers(result)) == ("max_role_steps", ["cheap", "dear", "cheap"])
    assert crew.resume("run", limits=Limits(max_role_steps={"dear": 2})).status == "done"


@pytest.mark.parametrize("node_number", range(3, 9))
def test_a_run_that_is_cut_short_escalates_once(node_number, tmp_path):
    cheap, dear = Spy(wrong), Spy(right)
    with pytest.raises(Cut):
        run = pair(cheap, dear, after=1).start(goal(HARD), tmp_path / "db", "run")
        run.finish(cut_at(node_number))
    result = pair(cheap, dear, after=1).resume("run", tmp_path / "db")
    assert (result.status, len(entries(result, "escalated"))) == ("done", 1)
    assert (len(cheap.turns), len(dear.turns)) == (1, 1)


def test_gates_that_the_dear_role_lacks_are_pointed_out():
    cheap = Role(id="cheap", agent=right, escalate_to="dear", gates=[lambda handoff: None])
    result = Team([cheap, Role(id="dear", agent=right)]).run(goal(Task(id="t", role="cheap")))
    [notice] = said(result, "notice")
    assert "need not pass the gates of cheap" in notice


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"escalate_to": "daer"}, "unknown worker 'daer'; did you mean 'dear'"),
        ({"escalate_to": "critic"}, "unknown worker 'critic'"),
        ({"escalate_to": "cheap"}, "in a circle, cheap to cheap"),
        ({"escalate_after": 1}, "give it escalate_to too"),
        ({"escalate_to": "dear", "lane": "reviewer"}, "only workers escalate"),
    ],
)
def test_an_escalation_that_cannot_work_is_refused(settings, problem):
    others = [Role(id="dear", agent=right), Role(id="critic", agent=right, lane="reviewer")]
    with pytest.raises(InputError, match=problem):
        Team([Role(id="cheap", agent=right, **settings), *others])


@pytest.mark.not_on("postgres", "temporal")  # the command is another process
def test_the_plan_and_the_report_show_it(cli):
    answer = json.dumps({"kind": "done", "output": "right", "usage": {"usd": 2}})
    path = launch_spec(
        {"agent_id": "cheap", "command": "echo wrong", "escalate_to": "Dear", "escalate_after": 1},
        {"agent_id": "dear", "command": ["echo", answer]},
        tasks=[
            {"id": "easy"},
            {"id": "hard", "check": "grep right"},
            {"id": "own", "role": "dear"},
        ],
    )
    words = " ".join(cli("plan", path).stdout.split())
    assert "attempts by dear 6 if cheap fails 1 time at 2 tasks; 0 if all goes well" in words
    assert json.loads(cli("plan", path, "--json").stdout)["bounds"]["turns"] == 2 * (6 + 8) * 103
    assert cli("run", path, "--run-id=run").returncode == 0
    cli("report", "run", "--output", "page.html")
    assert "1 task escalated to it</div><div>2 turns, 0 tokens, $4" in Path("page.html").read_text()
