"""What an agent can see of the run's other tasks."""

import json
import os
import shutil
from pathlib import Path

import pytest

from handrail import Failed, Limits, Role, Task, Team
from tests.kit import Spy, goal, numbered, team, write

ASK = ["sh", "-c", "handrail status --json"]


def test_a_lane_sees_what_it_owns_and_what_is_ready_blocked_and_done():
    spy = Spy(lambda turn: Failed("no", retry=False) if turn.handoff.task_id == "lost" else "work")
    tasks = [
        *(Task(id=name, role="b") for name in ("first", "lost")),
        Task(id="now", role="a"),
        Task(id="next", role="b"),
        Task(id="later", role="a", after=["now"]),
    ]
    Team([Role(id=name, agent=spy) for name in "ab"], Limits(max_usd=3)).run(goal(*tasks))
    seen = spy.turns[-1].frontier
    assert (seen.owns, seen.ready, seen.blocked) == (["later"], [], ["lost"])
    first = spy.turns[0].frontier
    assert (first.owns, first.blocked, first.done) == (["now", "later"], ["later"], [])
    assert (first.ready, first.budget.usd) == (["first", "lost", "next"], 3)
    assert seen.done == ["first", "now", "next"]
    with pytest.raises(TypeError):
        seen["now"] = None


def test_the_projection_does_not_grow_with_the_run():
    def size(count):
        sizes = []
        last = Task(id="last", after=[task.id for task in numbered(count).tasks])
        work = lambda turn: sizes.append(len(json.dumps(turn.frontier.projection())))  # noqa: E731
        team(work, max_steps=25).run(goal(*numbered(count).tasks, last))
        return max(sizes)

    assert size(1000) < 1.05 * size(60)


def test_a_command_asks_for_it_in_mid_turn_from_its_clone(repo, monkeypatch):
    ours = Path(shutil.which("handrail")).parent
    others = [place for place in os.environ["PATH"].split(os.pathsep) if Path(place) != ours]
    monkeypatch.setenv("PATH", os.pathsep.join(others))
    crew = team(ASK, workspace=repo({"file": ""}).workspace(), max_usd=2, max_steps=1)
    status = json.loads(crew.run(numbered(30), "my runs.db", "r").tasks["t0"].output)
    assert (status["run_id"], status["status"], status["role"]) == ("r", "running", "worker")
    frontier = status["frontier"]
    assert (frontier["owns"], len(frontier["ready"]), frontier["counts"]["open"]) == (
        ["t0"],
        20,
        30,
    )
    assert (frontier["budget"]["usd"], frontier["budget"]["steps"]) == (2, 0)


@pytest.mark.slow
def test_a_reviewer_that_asks_learns_nothing_of_the_workers_reasoning():
    asks = ["sh", "-c", "handrail status r --json > seen; handrail status >> seen"]
    result = team(lambda turn: "MARKER", asks).run(goal(), "db", "r")
    seen = Path("seen").read_text()
    assert (result.status, seen.count('"taken_up"'), "MARKER" in seen) == ("done", 2, False)


def test_in_a_run_with_no_database_it_is_told_so(monkeypatch):
    write(".", {"outer.db": ""})
    monkeypatch.setenv("HANDRAIL_DB", "outer.db")
    result = team(ASK, max_attempts=1).run(goal())
    assert "has no database" in result.tasks["t"].feedback[0]


def test_a_check_is_no_turn():
    assert (
        team(["true"]).run(goal(Task(id="t", check='test -z "$HANDRAIL_TURN_ID"'))).status == "done"
    )
