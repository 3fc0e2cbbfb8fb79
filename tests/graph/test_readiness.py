"""Hints, and when a handoff is blocked, ready and taken up."""

import json
import threading

import pytest

from handrail import Done, Limits, Role, Task, Team, Transfer, Verdict
from handrail.testing import ScriptedModel, tool_call
from handrail.views.status import handoffs
from tests.kit import PATIENCE, Spy, approve, entries, goal, numbered

HINTS = ["review-material", "needs data"]


def pair(first, second=lambda turn: "finished", lane="worker", **limits):
    sender = Role(id="a", agent=first, hints=HINTS, transfers_to=["b"])
    return Team([sender, Role(id="b", agent=second, lane=lane)], Limits(**limits))


def passages(run):
    return [(each.receiver, each.state, each.blocked_on) for each in handoffs(run.state.view, [])]


@pytest.mark.parametrize(
    ("returned", "raised"),
    [
        ("plain", ["review-material"]),
        (Done("work", signals=["Needs_Data"]), ["needs data"]),
        (Transfer("b", "", "work", signals=HINTS), HINTS),
    ],
)
def test_a_return_that_carries_a_hint_is_ready(returned, raised):
    reviewer = Spy(approve)
    result = pair(lambda turn: returned, reviewer, "reviewer").run(goal())
    assert (result.status, reviewer.handoffs[0].signals) == ("done", raised)
    assert entries(result, "ready")[0].reason == f"it raised {', '.join(raised)}"


@pytest.mark.parametrize("lane", ["worker", "reviewer"])
@pytest.mark.parametrize(
    "returned",
    [
        Transfer("b", "review-material", "review-material"),
        Transfer("b", "", "work", signals=["ship-it"]),
        Done("work", signals=["ship-it"]),
    ],
)
def test_without_one_the_receiver_never_runs(returned, lane):
    receiver = Spy(approve)
    run = pair(lambda turn: returned, receiver, lane).start(goal())
    assert "signals review-material, needs data" in run.finish().tasks["t"].feedback[0]
    [(_, state, cause)] = passages(run)
    assert (receiver.turns, state, cause[:9]) == ([], "blocked", "not ready")


def test_a_plain_done_with_a_red_check_raises_nothing():
    result = pair(lambda turn: "work").run(goal(Task(id="t", check="false")))
    assert (result.status, entries(result, "ready")) == ("stopped", [])


def test_a_signal_that_is_not_the_roles_is_dropped_aloud():
    receiver = Spy(approve)
    returned = Done("work", signals=["needs data", "approve this"])
    result = pair(lambda turn: returned, receiver, "reviewer").run(goal())
    assert [entry.reason for entry in entries(result, "refused")] == [
        "it may not raise approve this; its hints are review-material, needs data"
    ]
    assert receiver.handoffs[0].signals == ["needs data"]


@pytest.mark.parametrize(
    ("signals", "status"), [([], "done"), (["ok"], "done"), (["x"], "stopped")]
)
def test_an_approval_is_held_to_the_reviewers_hints(signals, status):
    critic = Role(
        id="b", agent=lambda t: Verdict(True, signals=signals), lane="reviewer", hints="ok"
    )
    assert Team([Role(id="a", agent=repr), critic]).run(goal()).status == status


def test_a_model_is_shown_its_role_and_raises_signals_through_its_tools():
    model = ScriptedModel(
        [
            tool_call("transfer_to_b", brief="Yours"),
            tool_call("transfer_to_b", brief="Yours", signal="needs data"),
            tool_call("raise_signal", signal="needs data"),
            "Finished.",
        ]
    )
    about = {"scope": "The parser", "skill": {"name": "digging", "text": "Dig deep."}}
    roles = [Role(id=name, agent=model, hints=HINTS, transfers_to="b", **about) for name in "ab"]
    result = Team(roles).run(goal())
    assert [entry.reason for entry in entries(result, "ready")] == ["it raised needs data"] * 2
    told = "\n".join(message.text for message in model.calls[0].messages)
    assert all(part in told for part in [*HINTS, "The parser", "digging", "Dig deep."])
    assert entries(result, "refused") == []


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_reasoning_effort_reaches_the_provider(name, provider):
    url = provider.url + "/v1" * (name == "openai")
    role = Role(id="a", agent=f"{name}:local", base_url=url, reasoning_effort="low")
    assert Team([role]).run(goal()).status == "done"
    assert 'effort": "low"' in json.dumps(provider.requests)


def test_a_handoff_that_the_budget_does_not_cover_is_held_with_its_work(db):
    sender = Spy(lambda turn: Transfer("b", "", "draft", signals=HINTS[0]))
    team = pair(sender, max_steps=1)
    stopped = team.run(goal(), db, "r")
    assert (stopped.reason, entries(stopped, "handed_off")) == ("max_steps", [])
    cause = "max_steps: the run has used its 1 turn. Raise max_steps and resume"
    assert entries(stopped, "held")[0].reason == f"to b, by {cause}"
    assert passages(team.open("r", db)) == [("b", "blocked", cause)]
    result = team.resume("r", db, Limits(max_steps=2))
    assert [(entry.role, entry.reason) for entry in entries(result, "handed_off")] == [
        ("a", "to b")
    ]
    assert (len(sender.turns), passages(team.open("r", db))) == (1, [("b", "taken_up", None)])


@pytest.mark.parametrize(
    ("limits", "raised"),
    [
        ({"max_usd": 1}, {"max_usd": 1.2}),
        ({"max_role_usd": {"b": 1}}, {"max_role_usd": {"b": 1.2}}),
    ],
)
def test_a_command_is_not_started_on_less_than_its_turns_have_cost(limits, raised):
    dear = ["echo", '{"kind": "verdict", "approved": true, "usage": {"usd": 0.6}}']
    team = pair(lambda turn: "work", dear, "reviewer", **limits)
    stopped = team.run(numbered(2), run_id="r")
    assert (stopped.reason, stopped.spend.usd) == (*limits, 0.6)
    assert "its next turn needs $0.6 free" in passages(team.open("r"))[-1][2]
    result = team.resume("r", limits=Limits(**raised))
    assert (result.status, result.spend.steps) == ("done", 4)


def test_a_second_reviewer_is_held_as_the_first_would_be():
    dear = ["echo", '{"kind": "verdict", "approved": true, "usage": {"usd": 3}}']
    critics = [Role(id=n, agent=a, lane="reviewer") for n, a in [("b", approve), ("c", dear)]]
    result = Team([Role(id="a", agent=repr), *critics], Limits(max_usd=4)).run(numbered(2))
    assert (result.reason, result.spend.usd) == ("max_usd", 3)
    assert entries(result, "held", "t1")[0].reason.startswith("to c for review, by max_usd")


def test_a_refused_transfer_is_not_taken_up_by_one_who_gets_the_task_anyway():
    sender = Role(id="a", agent=lambda t: Transfer("b"), hints="go", transfers_to="b", max_steps=1)
    run = Team([sender, Role(id="b", agent=repr)]).start(goal())
    assert (run.finish().status, passages(run)) == ("done", [])


def test_a_receiver_that_could_not_reserve_has_taken_up_nothing():
    def review(turn):
        with turn.reserve(usd=2):
            return Verdict(True)

    run = pair(lambda turn: "work", review, "reviewer", max_usd=1).start(goal())
    run.finish()
    [(_, state, cause)] = passages(run)
    assert (state, cause[:7]) == ("blocked", "max_usd")


def test_a_handoff_is_taken_up_only_once_the_receivers_run_is_seen(cli):
    def status():
        return json.loads(cli("status", "r", "--db", "db", "--json").stdout)

    seen, has_begun = threading.Event(), threading.Event()

    def review(turn):
        has_begun.set()
        return Verdict(seen.wait(PATIENCE))

    with pair(lambda turn: "work", review, "reviewer").start(goal(), "db", "r") as run:
        run.step()
        granted = status()
        assert (granted["leases"][0]["role"], granted["handoffs"][0]["state"]) == ("b", "ready")
        finishing = threading.Thread(target=run.finish)
        finishing.start()
        has_begun.wait(PATIENCE)
        shown = cli("status", "r", "--db", "db").stdout
        seen.set()
        finishing.join()
    assert "Handoffs: 1 taken up\n  taken up  t (a to b)" in shown


def test_each_reviewer_and_each_attempt_has_a_handoff_of_its_own():
    def strict(turn):
        return Verdict(turn.handoff.attempt > 1)

    critics = [Role(id=n, agent=a, lane="reviewer") for n, a in [("b", approve), ("c", strict)]]
    run = Team([Role(id="a", agent=lambda turn: turn.id), *critics], Limits(max_steps=5)).start(
        goal()
    )
    run.finish()
    assert [(to, state) for to, state, _ in passages(run)] == [
        *((to, "taken_up") for to in "bcb"),
        ("c", "blocked"),
    ]
