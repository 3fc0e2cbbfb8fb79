"""The `answer`, `retry` and `clean` commands."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from handrail import Failed
from handrail.store import Store
from tests.kit import HANDRAIL, driving, goal, is_running, pids, spec, team, until, write

pytestmark = pytest.mark.usefixtures("temp")

ASKER = """
import os, time
from handrail import Ask, Failed
open("imported", "w")
def work(turn):
    told = [answer.text for answer in turn.handoff.answers]
    while turn.handoff.task_id == "slow" and not os.path.exists("told"):
        time.sleep(0.02)
    if told:
        open("told", "w")
    returns = {"q": Ask("Which \\x1b[2J[bold]one?"), "bad": Failed("No")}
    return told or returns.get(turn.handoff.task_id)
"""
# Kills the run at the worst moment of its cleanup, when only `origin` has been removed.
DYING = """
import os, pathlib, sys
def die(event, arguments):
    if event == "shutil.rmtree" and (origin := pathlib.Path(arguments[0], "origin")).exists():
        origin.unlink()
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
def work(turn):
    return "Nothing to change."
"""


def test_a_waiting_run_exits_3_and_is_answered_and_retried_from_the_shell(cli):
    write(".", {"asker.py": ASKER})
    ran = cli("run", spec("asker:work", [{"id": "q"}, {"id": "bad"}]), "--run-id", "r")
    assert (ran.returncode, "To answer: handrail answer r QUESTION" in ran.stdout) == (3, True)
    Path("imported").unlink()
    assert "Question q/1\nWhich \\x1b[2J[bold]one?" in cli("answer", "r").stdout
    assert "To go on: handrail resume r" in cli("answer", "r", "q/1", "--", "--this [1]").stdout
    assert not Path("imported").exists()

    ran = cli("retry", "r", "--note", "-1, true", "--json")
    outputs = [task["output"] for task in json.loads(ran.stdout)["tasks"].values()]
    assert (ran.returncode, outputs) == (0, [["--this [1]"], ["-1, true"]])
    assert "has an answer already" in cli("answer", "r", "q/1", "that").stderr


@pytest.mark.slow
def test_a_run_goes_on_when_its_reader_has_gone(cli):
    argv = [*HANDRAIL, "run", spec(["true"]), "--run-id", "r"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as driver:
        driver.stdout.close()
    assert driver.returncode == 0


@pytest.mark.slow
def test_an_answer_from_another_terminal_reaches_a_run_that_is_being_driven(cli):
    write(".", {"asker.py": ASKER})
    given = spec("asker:work", [{"id": "q"}, {"id": "slow"}], limits={"max_children": 2})
    with driving("run", given, "--run-id", "r") as driver:
        until(lambda: "asked" in Path("progress").read_text())
        assert (
            cli("answer", "r", "q/1", "null").stdout == "Answered. The run will use your answer.\n"
        )
        assert driver.result()["tasks"]["q"]["output"] == ["null"]


@pytest.mark.slow
def test_clean_removes_a_killed_runs_clones_and_spares_a_live_ones(cli, repo, tmp_path):
    project = repo({"a": ""})
    agent = ["sh", "-c", f"echo unsaved > a; echo $$ > {tmp_path}/pids; sleep 600"]
    Path("pids").touch()
    given = spec(agent, "a", workspace={"repo": str(project.path), "writable": "pids"})
    with driving("run", given, "--run-id", "r"):
        [shell] = pids()
        clone = Path(psutil.Process(int(shell)).cwd())
        assert cli("clean", "r").returncode == 2
        shutil.copytree(".handrail", "copy")
        for db in (".handrail/runs.db", "copy/runs.db"):
            assert cli("clean", "--db", db).stdout == "There is nothing to clean.\n"
        assert is_running(shell) and clone.exists()
    assert "left of 1 killed run" in cli("clean").stdout
    assert (is_running(shell), clone.exists(), project.kept("a")) == (False, False, ["unsaved"])

    assert "Removed run r, with its edits that did not land" in cli("clean", "r", "--force").stdout
    assert (project.kept("a"), project.git("branch", "--list", "handrail/*")) == ([], "")


def test_clean_keeps_a_branch_that_has_work_on_it(cli, repo):
    project = repo({"a": ""})
    given = spec(["sh", "-c", "echo mended > a"], "a", workspace={"repo": str(project.path)})
    assert (cli("run", given, "--run-id", "r").returncode, cli("clean", "r").returncode) == (0, 0)
    assert project.git("show", "handrail/r:a") == "mended"


@pytest.mark.slow
def test_a_kill_while_the_clones_are_being_removed_leaves_none_for_good(cli, repo):
    write(".", {"dying.py": DYING})
    given = spec("dying:work", "a", workspace={"repo": str(repo({"a": ""}).path)})
    killed = subprocess.run([*HANDRAIL, "run", given], capture_output=True)
    assert killed.returncode == -9 and list(Path("temp").glob("handrail-*/*/work"))
    assert "left of 1 killed run" in cli("clean").stdout
    assert not list(Path("temp").glob("handrail-*"))


def test_clean_removes_only_runs_that_are_done_and_old(cli):
    crew = team(lambda turn: Failed() if turn.run_id == "failed" else "x" * 1_000_000)
    results = {name: crew.run(goal(), "db", name) for name in ("done", "failed")}
    assert cli("clean", "--db", "db").stdout == "There is nothing to clean.\n"
    assert cli("clean", "--db", "db", "--older-than", "0").stdout == "Removed run done.\n"
    assert Path("db").stat().st_size < 1_000_000
    assert [run.run_id for run in Store("db").runs()] == ["failed"]
    assert crew.resume("failed", "db").ledger == results["failed"].ledger
    assert crew.run(goal(), "db", "done").spend.steps == 1
