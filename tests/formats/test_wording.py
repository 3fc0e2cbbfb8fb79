"""A replay compares codes and data, so our own sentences can change. Other people's cannot."""

import pytest

from handrail import Divergence, Failed, Role, Task, Team, Transfer, Verdict
from handrail.models import Entry, Reason
from handrail.testing import Recorded
from tests.kit import entries, goal, team

pytestmark = pytest.mark.replays_itself


@pytest.fixture
def reword(monkeypatch):
    """Call it, and every sentence of ours is another."""
    init = Reason.__init__

    def reworded(self, code, text, /, **data):
        init(self, code, text if code in ("custom", "gate") else text[::-1], **data)

    return lambda: monkeypatch.setattr(Reason, "__init__", reworded)


def stumbling(turn):
    ways = [Transfer("nobody"), "red", "rejected", Failed("No"), "fine"]
    return ways[turn.handoff.attempt - 1] if turn.handoff.task_id == "t" else "red"


def stumbling_team():
    return team(stumbling, lambda turn: Verdict(turn.handoff.output == "fine"), max_attempts=5)


def test_a_recording_outlives_a_change_of_every_sentence(reword, tmp_path):
    tasks = [Task(id=name, check="grep -qv red") for name in ("t", "loop")]
    recorded, given = Recorded(tmp_path / "run.jsonl", record=True), goal(*tasks)
    before = recorded.run(stumbling_team(), given)
    codes = [entry.code for entry in entries(before, "refused", "t")]
    assert codes == ["bad_receiver", "check_failed", "rejected", "failed"]
    reword()
    recorded = Recorded(recorded.path)
    after = recorded.run(stumbling_team(), given)
    assert after.ledger == before.ledger
    assert after.ledger[-1].reason == before.ledger[-1].reason[::-1]
    # The recorded worker is given our feedback in other words, and still knows its question.
    assert recorded.go_on(stumbling_team(), given, 1, "critic").tasks["t"].status == "accepted"


def test_a_gates_own_feedback_is_part_of_the_decision():
    def crew(feedback):
        return team(lambda turn: "work", gates=[lambda handoff: feedback], max_attempts=1)

    run = crew("Too short.").start(goal())
    run.finish()
    with pytest.raises(Divergence) as caught:
        crew("Too long.").replay(run.save("run.jsonl"))
    found = caught.value
    assert (found.field, found.recorded, found.replayed) == (
        "ledger.reason",
        "Too short.",
        "Too long.",
    )


def test_so_is_what_a_gate_raises():
    def crew(key):
        return team(lambda turn: "work", gates=[lambda handoff: {}[key]], max_attempts=1)

    run = crew("a").start(goal())
    run.finish()
    with pytest.raises(Divergence, match=r"ledger\.data.*'a'.*'b'"):
        crew("b").replay(run.save("run.jsonl"))


def test_the_same_kind_of_entry_for_another_cause_diverges():
    def crew(**fields):
        roles = [Role(id="a", agent=lambda turn: Transfer("b"), **fields), Role(id="b", agent=str)]
        return Team(roles, {"max_attempts": 1}, orchestration={})

    run = crew().start(goal(Task(id="t", role="a")))
    run.finish()
    with pytest.raises(Divergence) as caught:
        crew(transfers_to="b").replay(run.save("run.jsonl"))
    found = caught.value
    assert (found.field, found.recorded, found.replayed) == (
        "ledger.code",
        "bad_receiver",
        "not_attempted",
    )


def test_recorded_data_is_compared_and_more_may_be_added():
    def entry(**data):
        return Entry.of(1, "handed_off", Reason("to_review", "any words", **data))

    assert entry(to=["a"]).difference(entry(to=["b"])) == "data"
    assert entry(to=["a"]).difference(entry(to=["a"], more=1)) is None


@pytest.mark.parametrize(
    ("kind", "sentence", "code", "data"),
    [
        (
            "opened",
            "goal a, b, 1,200 tasks, on x from y",
            "started",
            {"goal": "a, b", "tasks": 1200},
        ),
        (
            "contract",
            "max_children 2; peer lanes a, b",
            "contract",
            {"max_children": 2, "coordinator": None, "peer_lanes": ["a", "b"], "deferred": []},
        ),
        ("refused", "the gate g raised KeyError: 'a'", "broken_gate", {"error": "KeyError: 'a'"}),
        ("assigned", "review, attempt 2", "review", {"attempt": 2}),
        ("charged", "1,000 tokens, $0.10 (estimated): it broke", "estimated", {}),
        ("held", "to b for review, by max_usd: $2 of $2 is spent", "max_usd", {}),
        ("refused", "the check `a\nb` exited 1:\nboom", "check_failed", {}),
        (
            "refused",
            "max_usd: the turn needs 0 tokens, $1.00, and could not reserve that",
            "starved",
            {},
        ),
        ("refused", "max_depth: tasks go only 3 levels deep", "max_depth", {}),
        ("refused", "It cites no sources.", "custom", {}),
        ("notice", "9 words", "custom", {}),
        ("stopped", "max_steps: the run has had its 3 turns", "max_steps", {}),
    ],
)
def test_an_entry_of_format_1_gets_a_code_and_keeps_its_sentence(kind, sentence, code, data):
    entry = Entry.model_validate({"step": 1, "kind": kind, "reason": sentence})
    assert (entry.code, entry.data, entry.reason) == (code, data, sentence)
