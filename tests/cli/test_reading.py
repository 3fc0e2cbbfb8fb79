"""`status`, `log`, `report` and `replay`."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.kit import HANDRAIL, driving, goal, spec, team, until, write

AGENT = """
import os, time
def work(turn):
    with turn.reserve(tokens=5):
        pass
    while turn.handoff.task_id == "b" and not os.path.exists("go"):
        open("waiting", "w").close()
        time.sleep(0.02)
    return "\\x1b[2J[bold]work"
"""


@pytest.mark.slow
def test_a_run_is_read_while_another_process_drives_it(cli):
    write(".", {"agent.py": AGENT})
    with driving("run", spec("agent:work"), "--run-id", "r") as driver:
        until(Path("waiting").exists)
        read = json.loads(cli("status", "r", "--json").stdout)
        assert (read["status"], read["spend"]["tokens"]) == ("running", 10)
        assert (read["counts"], read["leases"][0]["id"]) == ({"accepted": 1, "open": 1}, "b/1")
        with subprocess.Popen(
            [*HANDRAIL, "log", "r", "-f"], stdout=subprocess.PIPE, text=True
        ) as log:
            so_far = [next(log.stdout) for _ in range(7)]
            assert "assigned   b (fixer)" in so_far[-1]
            Path("go").touch()
            lines = [*so_far, *log.stdout]  # `communicate` would skip what is buffered already
        ledger = driver.result()["ledger"]
    assert [line.split()[3] for line in lines] == [entry["kind"] for entry in ledger]
    assert json.loads(cli("log", "r", "--json").stdout) == ledger
    shown = cli("status", "r").stdout
    assert "Run r: done" in shown and "\\x1b[2J[bold]work" in shown


@pytest.mark.slow
def test_a_killed_run_is_shown_as_interrupted(cli):
    write(".", {"agent.py": AGENT})
    with driving("run", spec("agent:work"), "--run-id", "r"):
        until(Path("waiting").exists)
    shown = cli("status", "r").stdout
    assert "Run r: interrupted" in shown and "To go on: handrail resume r" in shown
    assert cli("status").stdout == "interrupted r\n"
    assert "handrail resume r" in Path(cli("report", "r").stdout.strip()).read_text()
    assert cli("report", "r", "--output", ".handrail/runs.db").returncode == 2


@pytest.mark.parametrize(("agent", "check"), [("false", "true"), ("true", "echo red; false")])
def test_the_report_does_not_repeat_a_failure_as_the_reason_for_its_refusal(cli, agent, check):
    cli("run", spec([agent], [{"id": "a", "check": check}]), "--run-id", "r")
    page = Path(cli("report", "r").stdout.strip()).read_text()
    assert "sent back" in page and "<div>why</div>" not in page


def test_replay_holds_a_run_against_its_spec_as_that_is_now(cli):
    ran = cli("run", spec(["false"], [{"id": "a", "brief": "Old"}]), "--run-id", "r", "--json")
    replayed = cli("replay", "r", "--json", "--save", "r.jsonl")
    assert (replayed.returncode, replayed.stdout) == (0, ran.stdout)
    spec(["false"], [{"id": "a", "brief": "New"}])
    for arguments in (["r"], ["r.jsonl", "--spec", "spec.json"]):
        diverged = cli("replay", *arguments)
        assert diverged.returncode == 1
        assert "step 1, tasks.a.brief: recorded 'Old', replayed 'New'" in diverged.stderr
    Path("spec.json").unlink()
    ran = cli("replay", "r")
    assert (ran.returncode, "spec.json is gone" in ran.stdout) == (0, True)
    assert "no recording at other.jsonl" in cli("replay", "other.jsonl").stderr


def test_a_run_from_python_is_replayed_against_its_team(cli):
    team(lambda turn: "work").run(goal(), "db", "r")
    assert "--team module:name" in cli("replay", "r", "--db", "db").stderr
    write(".", {"mine.py": "from handrail import *\nteam = Team([Role(id='worker', agent=...)])"})
    assert "The replay agrees" in cli("replay", "r", "--db", "db", "--team", "mine:team").stdout
    with team(lambda turn: "work").start(goal("a", "b"), "db", "half") as run:
        run.step()
        assert "had not ended" in cli("replay", "half", "--db", "db", "--team", "mine:team").stdout
