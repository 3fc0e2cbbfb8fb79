"""A check that takes its time gives its lane to the work that waits."""

import shlex
import threading
from pathlib import Path

import pytest

from handrail import Limits, Role, Task, Team
from handrail.models import Orchestration
from handrail.views.lanes import Lanes
from handrail.views.timeline import Timeline
from tests.kit import PEERS, Spy, entries, goal, statuses, team, until, write

pytestmark = pytest.mark.conformance

HELD = "touch checking-$$; until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def held(count, check=HELD):
    return [Task(id=f"slow{number}", check=check, priority=1) for number in range(count)]


def releasing(turn):
    if turn.handoff.task_id == "last":
        Path("go").touch()
    return f"attempt {turn.handoff.attempt}"


def test_work_goes_on_while_every_lane_has_a_slow_check():
    result = team(releasing, max_children=2).run(goal(*held(2), "last"))
    assert result.status == "done"
    kinds = [(entry.kind, entry.task_id) for entry in result.ledger]
    assert kinds[kinds.index(("assigned", "last")) - 1][0] == "checking"


def test_a_slow_check_that_is_red_still_refuses_the_work():
    tasks = held(2, f"{HELD}; grep -q 'attempt 2'")
    result = team(releasing, max_children=2).run(goal(*tasks, "last"))
    assert result.status == "done"
    assert entries(result, "checking")
    assert sorted(entry.task_id for entry in entries(result, "refused")) == ["slow0", "slow1"]


def test_under_a_contract_a_slow_check_frees_its_role():
    roles = [Role(id="only", agent=releasing)]
    crew = Team(roles, Limits(), orchestration=Orchestration(**PEERS))
    assert crew.run(goal(*held(1), "last")).status == "done"


def test_no_more_turns_are_out_of_their_lanes_than_there_are_lanes():
    widths = []

    def watch(view):
        widths.append(len(view.leases))
        if widths.count(4) == 1 and widths[-1] == 4:
            threading.Timer(0.6, Path("go").resolve().touch).start()

    result = team(releasing, max_children=2).start(goal(*held(6))).finish(watch)
    assert (result.status, max(widths)) == ("done", 4)


def test_one_lane_does_one_thing_at_a_time():
    result = team(releasing).run(goal(*held(1, "sleep 0.6"), "last"))
    assert (result.status, entries(result, "checking")) == ("done", [])


def test_a_resume_runs_the_check_again_and_not_the_agent():
    crew = team(agent := Spy(lambda turn: "work"), max_children=2)
    run = crew.start(goal(*held(2), "last"), "runs.db")
    stopped = run.finish(lambda view: view.status("last") == "accepted" and run.cancel())
    assert statuses(stopped) == {"slow0": "open", "slow1": "open", "last": "accepted"}
    Path("go").touch()
    outside = []
    resumed = crew.open(run.run_id, "runs.db").finish(
        lambda view: outside.append(any(lease.is_checking for lease in view.leases.values()))
    )
    assert resumed.status == "done"
    assert sorted(agent.task_ids) == ["last", "slow0", "slow1"]
    assert not any(outside[outside.index(False) :]) and outside.count(False) > 5


def test_the_views_show_no_more_lanes_than_there_are():
    crew = team(releasing, max_children=2)
    lanes, run = Lanes(Path("lanes"), crew.roster, 2), crew.start(goal(*held(2), "last"))
    run.finish(lanes.watch)
    assert "worker: work last" in "".join(file.read_text() for file in lanes.files)
    rows = Timeline(run.state.view).rows
    assert [name for name in rows if name.startswith("lane")] == ["lane 1", "lane 2"]
    assert rows["check 1"][0].task_id.startswith("slow")


def test_turns_go_on_while_a_landing_is_held_up_by_its_guard(repo, tmp_path):
    go, landing = (shlex.quote(str(tmp_path / name)) for name in ("go", "landing"))
    guard = f"if [ -e slow ]; then touch {landing}; until [ -e {go} ]; do sleep 0.02; done; fi"

    def work(turn):
        write(turn.workdir, {turn.handoff.task_id: ""})
        until(lambda: turn.handoff.task_id == "slow" or Path("landing").exists())
        return releasing(turn)

    project = repo({"kept": ""})
    others = [Task(id=name, writes=name) for name in ("a", "b", "last")]
    crew = team(work, workspace=project.workspace(guard=guard, sandbox=False), max_children=1)
    result = crew.run(goal(Task(id="slow", writes="slow", priority=1), *others))
    assert (result.status, project.landed(result)) == ("done", ["slow", "a", "b", "last"])
