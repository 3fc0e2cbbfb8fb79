"""`clean` loses no work unless it is forced to, and recovers what a run with no database left."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from handrail import Ask, Failed, InputError, Task, Verdict
from handrail.store import Store
from tests.kit import driving, goal, is_running, spec, team, until, write

pytestmark = pytest.mark.usefixtures("temp")

DB = ".handrail/runs.db"
WITH_NO_DB = """
import sys
from handrail import *
repo, stuck_in, stuck = sys.argv[1:]
def at(stage):
    return f"test ! -e b || {{ {stuck}; }}" if stage == stuck_in else "true"
task_id = "$(echo $HANDRAIL_TURN_ID | cut -d/ -f2)"
roles = [
    Role(id="worker", agent=["sh", "-c", f"echo edited > {task_id}; {at('turn')}"]),
    Role(id="critic", agent=["sh", "-c", at("review")], lane="reviewer"),
]
tasks = [Task(id="a", writes="a"), Task(id="b", writes="b", after="a", check=at("check"))]
Team(roles, workspace=Workspace(repo=repo)).run(Goal(id="g", tasks=tasks), run_id="killed")
"""
WRITES = goal(Task(id="t", writes="a"))


def edit(turn):
    write(turn.workdir, {"a": "edited"})


def runs():
    return [run.run_id for run in Store(DB, read_only=True).runs()]


def sleeper(driver):
    """Waits until the driver has started `sleep 600`."""
    found = []

    def has_begun():
        with suppress(psutil.Error):
            below = psutil.Process(driver.pid).children(recursive=True)
            found.extend(each for each in below if each.cmdline() == ["sleep", "600"])
        return found

    until(has_begun)
    return found[0]


@contextmanager
def stuck_with_no_db(project, stage):
    """Yield the stuck command. On exit, kill the watchdog and then the driver."""
    argv = [sys.executable, "-c", WITH_NO_DB, project.path, stage, "sleep 600"]
    with subprocess.Popen(argv) as driver:
        try:
            yield sleeper(driver)
        finally:
            for child in psutil.Process(driver.pid).children():
                if "read -r _" in " ".join(child.cmdline()):
                    child.kill()
            driver.kill()


def assert_stays_until_forced(cli, why):
    refused = cli("clean", "r")
    assert (refused.returncode, why in refused.stderr, "--force" in refused.stderr) == (
        2,
        True,
        True,
    )
    assert "r" in runs()
    assert cli("clean", "r", "--force").returncode == 0 and "r" not in runs()


def test_a_run_that_waits_for_approval_stays_and_can_still_land(cli, repo):
    crew = team(edit, workspace=(project := repo({"a": ""})).workspace())
    waiting = crew.run(goal(Task(id="t", writes="a", approval=True)), DB, "r")
    assert "'t' is waiting for approval" in cli("clean", "r").stderr
    done = crew.resume("r", DB, answers={waiting.questions[0].id: "yes"})
    assert project.kept("a") == []
    assert (cli("clean", "r").returncode, project.read(done, "a")) == (0, "edited")


def test_a_done_run_with_the_edits_of_a_task_that_was_left_out_stays(cli, repo):
    crew = team(edit, workspace=repo({"a": ""}).workspace())
    crew.run(goal(Task(id="t", writes="a", approval=True)), DB, "r")
    crew.amend("r", goal(Task(id="u", writes="a")), DB)
    assert crew.resume("r", DB).status == "done"
    assert_stays_until_forced(cli, "'t' was left out")


@pytest.mark.parametrize(
    ("work", "review", "why"),
    [
        (lambda turn: Ask("Why?"), None, "'t' is waiting for an answer"),
        (edit, lambda turn: Verdict(False), "'t' has edits that did not land"),
        (lambda turn: edit(turn) or Failed(), None, "under refs/handrail/r/"),
    ],
)
def test_a_run_with_the_only_copy_of_work_stays_until_forced(cli, repo, work, review, why):
    team(work, review, workspace=repo({"a": ""}).workspace()).run(WRITES, DB, "r")
    assert_stays_until_forced(cli, why)


def test_a_stopped_runs_outputs_are_work_too(cli):
    team(lambda turn: "An essay", max_steps=1).run(goal("a", "b"), DB, "r")
    assert_stays_until_forced(cli, "only copy of the output of task 'a'")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["turn", "check"])
def test_a_killed_run_with_edits_stays_until_forced(cli, repo, stage):
    stuck = {name: "sleep 600" if name == stage else "true" for name in ("turn", "check")}
    task = {"id": "a", "writes": ["a"], "check": f"test ! -s a || {stuck['check']}"}
    agent = ["sh", "-c", f"echo edited > a; {stuck['turn']}"]
    given = spec(agent, [task], workspace={"repo": str(repo({"a": ""}).path)})
    with driving("run", given, "--run-id", "r") as driver:
        sleeper(driver)
        assert "being driven" in cli("clean", "r", "--force").stderr
    assert_stays_until_forced(cli, "edits that did not land")


def test_a_stopped_run_whose_work_has_all_landed_is_removed(cli, repo):
    def work(turn):
        return edit(turn) or "Edited." if turn.handoff.task_id == "t" else Failed()

    team(work, workspace=repo({"a": ""}).workspace()).run(goal(*WRITES.tasks, "u"), DB, "r")
    assert (cli("clean", "r").returncode, runs()) == (0, [])


def test_a_run_stays_for_as_long_as_a_fork_needs_it(cli):
    (run := team(lambda turn: "work").start(goal("a", "b", "c"), DB, "r")).finish()
    (fork := run.fork(2, run_id="fork")).finish()
    last = fork.fork(2, run_id="last")
    assert "its fork 'fork'" in cli("clean", "r").stderr
    swept = cli("clean", "--older-than", "0")
    assert (swept.returncode, "Run 'fork' stays, as its fork 'last'" in swept.stdout) == (0, True)
    assert (runs(), last.at(1)) == (["last", "fork", "r"], run.at(1))
    last.finish()
    assert (cli("clean", "r", "fork", "last").returncode, runs()) == (0, [])


def test_a_fork_never_takes_another_run_for_a_parent_that_was_removed_by_force(cli):
    (run := team(lambda turn: "work").start(goal("a", "b"), DB, "r")).finish()
    fork = run.fork(2)
    assert_stays_until_forced(cli, "its fork")
    team(lambda turn: "other").run(goal("x", "y"), DB, "r")
    with pytest.raises(InputError, match="step 1 is in run 'r', which is not here"):
        fork.at(1)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["turn", "check", "review"])
def test_clean_keeps_the_edits_of_a_killed_run_that_had_no_database(cli, repo, temp, stage):
    project = repo({"x": ""})
    with stuck_with_no_db(project, stage) as stuck:
        assert cli("clean").stdout == "There is nothing to clean.\n"
        assert Path(stuck.cwd(), "b").exists()
    assert is_running(stuck.pid)
    assert f"under refs/handrail/killed/ in {project.path}" in cli("clean").stdout
    assert (is_running(stuck.pid), project.kept("b"), [*temp.iterdir()]) == (False, ["edited"], [])
    assert len(project.git("for-each-ref", "refs/handrail").splitlines()) == 1


@pytest.mark.slow
def test_the_next_run_on_that_repository_keeps_them_and_spares_the_living(repo, temp, caplog):
    def run_on(project):
        assert team(edit, workspace=project.workspace()).run(WRITES).status == "done"

    project, other = repo({"x": ""}), repo({"x": ""})
    with stuck_with_no_db(project, "turn") as stuck:
        run_on(project)
    run_on(other)
    assert (is_running(stuck.pid), project.kept("b")) == (True, [])
    run_on(project)
    assert (is_running(stuck.pid), project.kept("b"), [*temp.iterdir()]) == (False, ["edited"], [])
    assert "killed run killed" in caplog.text


def test_a_run_with_no_database_that_is_left_between_steps_keeps_its_edits(repo, temp):
    project = repo({"a": ""})
    with team(edit, lambda turn: Verdict(True), workspace=project.workspace()).start(WRITES) as run:
        run.step()
    assert (project.kept("a"), [*temp.iterdir()]) == (["edited"], [])


@pytest.mark.slow
def test_edits_that_cannot_be_kept_now_stay_for_a_later_clean(cli, repo):
    with stuck_with_no_db(project := repo({"x": ""}), "turn"):
        pass
    project.path.rename("away")
    assert "could not be kept" in cli("clean").stdout
    Path("away").rename(project.path)
    cli("clean")
    assert project.kept("b") == ["edited"]


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("theirs", ["handrail-*.driver", "handrail-" + "?" * 16])
def test_another_users_leftovers_are_not_touched(cli, repo, temp, theirs):
    with stuck_with_no_db(project := repo({"x": ""}), "turn") as stuck:
        clone = Path(stuck.cwd())
    stuck.kill()
    os.chown(*temp.glob(theirs), 12345, 12345)
    assert cli("clean").stdout == "There is nothing to clean.\n"
    assert ((clone / "b").exists(), project.kept("b")) == (True, [])
