"""A stored run is read without LangGraph, and must be what LangGraph would make of it."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from langgraph.channels import DeltaChannel

from handrail import Ask, Task
from handrail.graph import wire
from handrail.graph.replay import config_for
from handrail.state.stored import GROWING
from handrail.store import Store, checkpoints
from handrail.store.store import saved_state
from handrail.views.status import handoffs
from handrail.views.summary import Outcome
from tests.kit import Spy, approve, goal, team


def asking(turn):
    return Ask("Which?") if turn.handoff.task_id == "b" else "work"


def test_the_stored_state_is_the_one_that_the_graph_had():
    seen = []
    crew = team(asking, approve, max_children=2)
    crew.start(goal("a", "b", Task(id="c", after="b")), "db", "r").finish(seen.append)
    with closing(Store("db")) as store:
        stored = saved_state(store, "r").state
        graph = wire(crew.roster, None).compile(store.saver)
        loaded = graph.get_state(config_for("r")).values
    live = {
        key: value
        for key, value in seen[-1].state.items()
        if key not in ("result", "__interrupt__")
    }
    assert stored == live == loaded
    assert {key for key, each in graph.channels.items() if isinstance(each, DeltaChannel)} == {
        *GROWING
    }


def test_text_that_is_not_unicode_is_stored_with_a_question_mark():
    name = os.fsdecode(b"caf\xe9.txt")
    crew = team(lambda turn: "work", gates=[lambda handoff: f"{name} is missing"], max_attempts=1)
    result = crew.run(goal(Task(id="t", brief=f"Fix {name}")), "db", "r")
    assert "caf?.txt is missing" in result.tasks["t"].feedback[0]
    assert crew.open("r", "db").state.tasks["t"].brief == "Fix caf?.txt"


def test_what_a_watcher_does_to_its_records_does_not_reach_the_run():
    def meddle(view):
        view.goal.constraints.clear()
        view.task("b").after.clear()
        view.leases.clear()

    work = Spy(lambda turn: "work")
    given = goal("a", Task(id="b", after="a"), constraints=["Be brief"])
    assert team(work).start(given).finish(meddle).status == "done"
    assert (work.handoffs[1].constraints, work.handoffs[1].inputs) == (["Be brief"], {"a": "work"})


@pytest.mark.parametrize("command", ["status", "status r", "status r --json", "log r", "report r"])
@pytest.mark.slow
def test_reading_from_the_shell_imports_no_langgraph(command):
    team(asking).run(goal("a", "b"), ".handrail/runs.db", "r")
    argv = [sys.executable, "-X", "importtime", "-m", "handrail", *command.split()]
    ran = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "handrail.store" in ran.stderr
    assert "langgraph" not in ran.stderr and "langchain" not in ran.stderr


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(checkpoints, "SNAPSHOT_EVERY", 8)


@pytest.mark.conformance
def test_a_snapshot_changes_no_state_that_is_read(frequent_snapshots):
    crew, seen = team(asking, approve, max_children=2), {}
    run = crew.start(goal(*"abcdefg", Task(id="h", after="b")), "db", "r")
    run.finish(lambda view: seen.update({view.state["step"]: view.state}))
    for step, live in seen.items():
        stored = crew.open("r", "db").at(step).view.state
        assert {key: stored[key] for key in GROWING} == {key: live[key] for key in GROWING}
    assert crew.resume("r", "db", answers={"b/1": "Owls"}).tasks["b"].status == "waiting"


@pytest.mark.conformance
@pytest.mark.parametrize("every", [1, 8])
def test_a_brief_ledger_gives_the_same_status(monkeypatch, every):
    monkeypatch.setattr(checkpoints, "SNAPSHOT_EVERY", every)
    crew = team(lambda turn: "" if turn.handoff.task_id == "a" else "Owls", approve, max_attempts=1)
    (run := crew.start(goal(Task(id="a", check="false"), *"bcdefg"), "db", "r")).finish()
    db = run._driver.store_ref.where  # on the servers, that is not the file
    with closing(Store(db)) as store, closing(Store(db, brief=True)) as brief_store:
        whole, brief = saved_state(store, "r"), saved_state(brief_store, "r")

    assert len(brief.ledger()) < len(whole.ledger()) / 2
    assert Outcome.of(brief, "running") == Outcome.of(whole, "running")
    assert handoffs(brief, ()) == handoffs(whole, ())
    assert handoffs(brief, ())[-1].state == "blocked"


def test_a_long_run_is_read_from_its_one_snapshot(frequent_snapshots):
    team(asking, approve).run(goal(*"acdefg"), "db", "r")
    with closing(Store("db")) as store:
        [snapshot] = store.payloads("r").listed("snapshot")
        erase = (
            "UPDATE handrail_checkpoints SET writes = '{}' WHERE number <= ? AND writes NOT LIKE ?"
        )
        assert store.connection.write(erase, snapshot.label["number"], '%"arrivals":%') > 10
        assert {*map(saved_state(store, "r").status, "acdefg")} == {"accepted"}
