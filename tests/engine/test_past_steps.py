"""`run.steps` gives again what `run.step()` gave."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from handrail import InputError, Limits, Role, Task
from handrail.store import Store
from handrail.testing import ScriptedModel
from tests.formats.runs import ARTICLE, newsroom
from tests.kit import Spy, approve, driving, goal, numbered, pids, spec, team, write

pytestmark = pytest.mark.replays_itself


def is_not_the_first(handoff):
    return "Again." if handoff.attempt == 1 else None


def reviewed():
    return team(ScriptedModel(lambda call: str(len(call.text))), approve, gates=[is_not_the_first])


@pytest.mark.conformance
def test_they_are_the_steps_that_were_taken_through_stops_questions_and_retries(db):
    crew = newsroom((turns := []).append)
    taken = list(run := crew.start(ARTICLE, db, "r"))
    for _ in range(4):
        result = run.finish()
        answers = {each.id: "yes" for each in result.questions}
        retry = any(task.status == "failed" for task in result.tasks.values())
        options = {"retry": {"cover": "Use blue"}} if retry else {}
        taken += (run := crew.open("r", db, Limits(max_tokens=10_000), answers, **options))
    assert run.finish().status == "done"
    called = len(turns)
    assert list(crew.open("r", db).steps) == taken
    assert [step.state.ledger for step in run.steps] == [step.state.ledger for step in taken]
    assert len(turns) == called > 20


def test_they_have_the_landings_and_the_handoffs_of_lanes_that_overlap(repo):
    work = Spy(lambda turn: write(turn.workdir, {turn.handoff.task_id: str(turn.handoff.attempt)}))
    crew = team(work, approve, workspace=repo({"a": ""}).workspace(), max_children=3)
    run = crew.start(goal(*(Task(id=name, writes=name, check=f"grep 2 {name}") for name in "abc")))
    steps = list(run)
    assert list(run.steps) == steps
    assert "landing" in [each.gate for each in steps[-1].gates]
    told = [step.handoff for step in steps if step.role == "worker"]
    assert sorted(map(repr, told)) == sorted(map(repr, work.handoffs))


def test_they_are_a_sequence_that_grows_with_the_run(db):
    steps = (run := reviewed().start(numbered(2), db)).steps
    assert (len(steps), list(steps)) == (0, [])
    taken = [run.step(), run.step()]
    assert list(steps) == taken
    run.close()
    taken += run
    assert (len(steps), steps[0], steps[-2]) == (6, taken[0], taken[-2])
    for part in (slice(2, None), slice(None, None, -2), slice(1, 5, 3), slice(9, None)):
        assert steps[part] == taken[part]
    assert (list(reversed(steps)), steps.index(taken[3])) == (taken[::-1], 3)
    with pytest.raises(IndexError, match="has 6 steps, so there is none at index -7"):
        steps[-7]


def test_a_run_that_was_not_stepped_has_them_too():
    (run := reviewed().start(goal())).finish()
    for past, taken in zip(run.steps, reviewed().start(goal()), strict=True):
        for name in ("number", "returned", "gates", "nodes", "changed", "entries", "state"):
            assert getattr(past, name) == getattr(taken, name)


def test_a_fork_and_a_loaded_run_have_the_steps_that_they_keep(db):
    taken = list(run := reviewed().start(numbered(2), db))
    assert list(reviewed().load(run.save("r.jsonl")).steps) == taken
    assert list(reviewed().load("r.jsonl", 2).steps) == taken[:2]
    fork = run.fork(4, [Role(id="worker", agent=ScriptedModel(lambda call: "other"))])
    assert list(fork.steps) == taken[:4]
    own = list(fork)
    assert list(fork.steps) == taken[:4] + own
    assert list(fork.fork(5).steps) == taken[:4] + own[:1]
    assert own[0].calls[0].response["content"] == "other"


def test_a_fork_whose_parent_is_gone_has_only_its_own_steps():
    (run := reviewed().start(goal(), "db", "parent")).finish()
    own = list(fork := run.fork(1))
    with closing(Store("db")) as store:
        store.remove_run("parent")
    team(lambda turn: "another run").run(goal(), "db", "parent")
    assert fork.steps[1:] == own
    with pytest.raises(InputError, match=r"step 1 is in the run that .* was forked from"):
        list(fork.steps)


def test_a_gate_that_has_changed_does_not_rewrite_the_past():
    reviewed().run(goal(), "db", "r")
    changed = team(print, approve, gates=[lambda handoff: "No." if handoff.attempt > 1 else None])
    decided = [step.gates for step in changed.open("r", "db").steps[:2]]
    assert [(each.gate, each.admitted) for [each] in decided] == [
        ("handoff", False),
        ("handoff", True),
    ]
    assert decided[0][0].reason == "Again."


def test_a_database_of_format_1_has_them():
    shutil.copy(Path(__file__).parents[1] / "formats/1/finished.db", ".")
    run = newsroom().open("article", "finished.db")
    steps = list(run.steps)
    assert [step.number for step in steps] == [*range(1, run.state.step + 1)]
    assert all(step.handoff.task_id == step.task_id and step.calls == [] for step in steps)
    assert ("_is_filled", False) in [(d.gate, d.admitted) for step in steps for d in step.gates]
    assert newsroom().open("fork", "finished.db").steps[:3] == steps[:3]


@pytest.mark.slow
def test_they_are_read_while_another_process_drives_the_run():
    script = "case $HANDRAIL_TURN_ID in */b/*) echo $$ > pids; exec sleep 60;; esac; echo first"
    with driving("run", spec(["sh", "-c", script]), "--run-id", "r", "--db", "db"):
        pids()
        [step] = team(print).open("r", "db").steps
    assert (step.task_id, step.returned.output) == ("a", "first")
