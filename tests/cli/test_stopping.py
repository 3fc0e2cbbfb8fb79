"""Real signals to a real driver, and the commands that reach it from another terminal."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from handrail.spec import load_spec
from tests.kit import HANDRAIL, PATIENCE, driving, entries, is_running, pids, spec, until, write

pytestmark = pytest.mark.slow

DB = ".handrail/runs.db"
# One child ignores SIGTERM, and one has left the session and lost its parent.
STUBBORN = """
test -e "$0/pids" && exec touch a
echo unsaved > a
sh -c 'trap "" TERM; exec sleep 600' & one=$!
two=$(setsid sh -c 'sleep 600 >/dev/null & echo $!')
echo $$ $one $two > "$0/pids"; wait
"""
PATIENT = "echo $$ >> pids; until test -e go; do sleep 0.02; done"


def is_stopping():
    return "Stopping" in Path("progress").read_text()


def resumed():
    return load_spec("spec.json").team.resume("r", DB)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_first_signal_starts_nothing_new_and_lets_running_turns_finish(number):
    given = spec(["sh", "-c", PATIENT], limits={"grace_seconds": PATIENCE})
    with driving("run", given, "--run-id", "r") as driver:
        pids()
        driver.send_signal(number)
        until(is_stopping)
        Path("go").touch()
        result = driver.result()
    assert (driver.returncode, result["reason"], result["spend"]["steps"]) == (1, "cancelled", 1)
    assert [task["status"] for task in result["tasks"].values()] == ["accepted", "open"]
    assert (resumed().status, len(pids())) == ("done", 2)


@pytest.mark.parametrize("how", ["two signals", "the grace ends", "stop --now", "stop, twice"])
def test_a_stop_ends_every_process_and_keeps_the_edits(how, repo, cli, tmp_path):
    project = repo({"a": "old", "mine": "old"})
    write(project.path, {"mine": "stashed"})
    project.git("stash")
    write(project.path, {"mine": "dirty", "new": "untracked"})
    project.settle()
    limits = {"grace_seconds": 0.1 if how == "the grace ends" else 600}
    agent = ["sh", "-c", STUBBORN, str(tmp_path)]
    given = spec(agent, "a", limits=limits, workspace={"repo": str(project.path), "sandbox": False})
    with driving("run", given, "--run-id", "r") as driver:
        started = pids()
        if how == "stop --now":
            assert "Run r has stopped" in cli("stop", "r", "--now").stdout
        elif how == "stop, twice":
            with subprocess.Popen([*HANDRAIL, "stop", "r"], stdout=subprocess.DEVNULL):
                cli("stop", "r")
        else:
            driver.send_signal(signal.SIGINT)
            until(is_stopping)
            how == "two signals" and driver.send_signal(signal.SIGINT)
        assert driver.result()["reason"] == "cancelled"
    assert (any(map(is_running, started)), project.kept("a")) == (False, ["unsaved"])
    assert "git for-each-ref refs/handrail/r/" in Path("progress").read_text()


@pytest.mark.parametrize("watchdog", ["lives", "is killed too"])
def test_what_a_killed_driver_left_is_ended_and_kept_before_its_turn_restarts(
    watchdog, repo, tmp_path
):
    project = repo({"a": "old"})
    has_strays = 'for p in $(cat "$0/pids"); do ps -o stat= -p $p | grep -v Z && exit 1; done'
    agent = ["sh", "-c", f"{has_strays}\n{STUBBORN}", str(tmp_path)]
    tasks = [{"id": "a", "writes": "a", "check": "true"}]
    with driving(
        "run",
        spec(agent, tasks, workspace={"repo": str(project.path), "sandbox": False}),
        "--run-id",
        "r",
    ) as driver:
        started = pids()
        home = Path(psutil.Process(int(started[0])).cwd()).parents[2]
        for child in psutil.Process(driver.pid).children() if watchdog != "lives" else ():
            "handrail" in child.cmdline() and child.kill()
    if watchdog == "lives":
        until(lambda: not any(map(is_running, started)))
    else:
        assert all(map(is_running, started))
    result = resumed()
    assert (result.status, result.spend.steps, entries(result, "refused")) == ("done", 1, [])
    assert (project.kept("a"), home.exists()) == (["unsaved"], False)


def test_a_kill_refunds_nothing_and_a_second_driver_is_told_who_holds_the_run(cli):
    agent = """
import os, subprocess, time
def work(turn):
    open("turns", "a").write(f"{turn.id} {turn.handoff.budget.usd}\\n")
    if turn.handoff.task_id == "a":
        with turn.reserve(usd=6):
            return
    if not os.path.exists("pids"):
        with turn.reserve(usd=1):
            if not (fork := os.fork()):
                time.sleep(600)
            open("pids", "w").write(f"{fork} {subprocess.Popen(['sleep', '600']).pid}\\n")
            time.sleep(600)
"""
    write(".", {"agent.py": agent})
    with driving("run", spec("agent:work", limits={"max_usd": 10}), "--run-id", "r") as driver:
        fork, child = pids()
        second = cli("resume", "r", "--max-usd", "99")
        assert second.returncode == 2
        assert f"already being driven, by process {driver.pid} on " in second.stderr
    try:
        until(lambda: not is_running(child))
        result = resumed()  # though a fork of the dead driver lives on
    finally:
        with suppress(ProcessLookupError):
            os.kill(int(fork), signal.SIGKILL)
    assert (result.status, result.spend.usd, result.spend.uncertain.usd) == ("done", 7, 1)
    assert Path("turns").read_text().splitlines() == ["r/a/1 10.0", "r/b/1 4.0", "r/b/1 3.0"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_cut_short_in_its_setup_resumes(number, repo, tmp_path):
    setup = f"test -e {tmp_path}/pids || {{ echo $$ > {tmp_path}/pids; sleep 600; }}"
    workspace = {"repo": str(repo({"b": ""}).path), "setup": setup, "sandbox": False}
    given = spec(["touch", "a"], "a", workspace=workspace)
    with driving("run", given, "--run-id", "r") as driver:
        [shell] = pids()
        driver.send_signal(number)
        driver.wait()
    if number == signal.SIGINT:
        assert (driver.returncode, "can be resumed" in Path("progress").read_text()) == (1, True)
    assert (resumed().status, is_running(shell)) == ("done", False)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_at_a_landing_leaves_the_patch_on_the_branch_once(
    moment, repo, monkeypatch, tmp_path
):
    """A script in front of git holds the driver there, and leaves a lock as a kill can."""
    project, real = repo({"b": ""}), subprocess.getoutput("command -v git")
    stall = f'touch "{project.path}/.git/refs/heads/handrail/r.lock"; echo $$ > pids; sleep 600'
    first = f'{real} "$@"; ' if moment == "after" else ""
    write(
        "bin",
        {"git": f'#!/bin/sh\ncase "$*" in *fetch*heads*) {first}{stall};; esac\nexec {real} "$@"'},
    )
    Path("bin/git").chmod(0o755)
    given = spec(["touch", "a"], "a", workspace={"repo": str(project.path)})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        with driving("run", given, "--run-id", "r"):
            pids()
    result = resumed()
    assert (result.status, result.spend.steps, project.landed(result)) == ("done", 1, ["a"])
    assert result.tasks["a"].commit == project.git("rev-parse", "handrail/r")


@pytest.mark.replays_itself
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, -15)])
def test_in_a_program_a_signal_stops_the_run_and_then_has_its_usual_effect(number, code):
    program = f"""
import os, time
from handrail import Goal, Limits, Role, Task, Team
def work(turn):
    if turn.handoff.task_id == "stuck":
        time.sleep(600)
    os.kill(os.getpid(), {int(number)})
    return "in time"
team = Team([Role(id="fixer", agent=work)], Limits(max_children=2, grace_seconds=1))
team.run(Goal(id="g", tasks=[Task(id=name) for name in ("stuck", "a", "b")]), "{DB}", "r")
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert (ran.returncode, b"'r' can be resumed" in ran.stderr) == (code, number == signal.SIGINT)
    spec(["echo", "later"])
    result = resumed()
    assert [task.output for task in result.tasks.values()] == ["later", "in time", "later"]
    assert "cancelled" in entries(result, "stopped")[0].reason
