"""Tests as they really are: flaky, or red before the run."""

import sys
from shlex import quote

import pytest

from handrail import InputError, Task
from handrail.views.text import cause_lines
from tests.kit import Spy, entries, goal, said, statuses, team, to_look_at, write

PYTEST = f"{quote(sys.executable)} -I -m pytest -q -p no:cacheprovider --junitxml=report.xml"
SUITE = """
def test_old(): assert False
def test_good(): assert open("value").read() == "good"
"""


def own_file(turn):
    write(turn.workdir, {turn.handoff.task_id: "done"})


def failing_at(folder, *runs):
    """A command that fails at the runs with these numbers, whatever the files are."""
    numbers = " | ".join(map(str, runs))
    return f"echo >> {folder}/runs; case $(($(wc -l < {folder}/runs))) in {numbers}) false;; esac"


@pytest.mark.conformance
@pytest.mark.parametrize("run", [1, 2], ids=["after the turn", "in the audit"])
def test_a_check_that_fails_once_costs_nothing_and_is_reported(run, repo, db, tmp_path):
    project, agent, notes = repo({"start": ""}), Spy(own_file), tmp_path / "notes"
    crew = team(agent, workspace=project.workspace(writable=[notes]))
    tasks = Task(id="a", writes="a", check=failing_at(notes, run)), Task(id="b", writes="b")
    result = crew.run(goal(tasks[0], tasks[1].model_copy(update={"after": ["a"]})), db)
    assert (result.status, agent.task_ids) == ("done", ["a", "b"])
    assert (project.landed(result), entries(result, "undone")) == (["a", "b"], [])
    [flake] = entries(result, "flaky", "a")
    assert "both passed and failed on the same files" in flake.reason
    assert crew.replay(result.run_id, db).ledger == result.ledger


def test_no_landing_is_undone_for_a_check_that_fails_twice_and_then_passes(repo, tmp_path):
    project, notes = repo({"start": ""}), tmp_path / "notes"
    flaky = Task(id="a", writes="a", check=failing_at(notes, 2, 3))
    crew = team(own_file, workspace=project.workspace(writable=[notes]))
    result = crew.run(goal(flaky, Task(id="b", writes="b", after="a")))
    assert (result.status, entries(result, "undone")) == ("done", [])
    assert entries(result, "flaky")


def test_a_flaky_guard_sends_no_work_back(repo, tmp_path):
    notes, agent = tmp_path / "notes", Spy(own_file)
    workspace = repo({"start": ""}).workspace(guard=failing_at(notes, 2), writable=[notes])
    result = team(agent, workspace=workspace).run(goal(Task(id="a", writes="a")))
    assert (result.status, len(agent.turns)) == ("done", 1)
    assert [entry.task_id for entry in entries(result, "flaky")] == [None]


def test_a_guard_that_broke_from_outside_blames_no_task_and_the_run_resumes(repo, db, tmp_path):
    def work(turn):
        own_file(turn)
        (tmp_path / "outage").touch()

    agent = Spy(work)
    workspace = repo({"start": ""}).workspace(guard=f"test ! -e {tmp_path}/outage", sandbox=False)
    crew = team(agent, workspace=workspace)
    stopped = crew.run(goal(Task(id="a", writes="a")), db)
    assert (stopped.reason, entries(stopped, "refused")) == ("workspace", [])
    (tmp_path / "outage").unlink()
    assert (crew.resume(stopped.run_id, db).status, len(agent.turns)) == ("done", 1)


@pytest.fixture
def red_project(repo, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return repo({"test_it.py": SUITE, "value": "good"})


def test_a_guard_that_is_red_at_the_start_is_refused_with_the_way_out(red_project):
    with pytest.raises(InputError, match=r"(?s)red before any work.*guard_report"):
        team(own_file, workspace=red_project.workspace(guard=PYTEST)).run(goal())


def test_an_error_that_keeps_all_tests_from_running_is_not_exempt(red_project):
    red_project.commit({"test_broken.py": "import missing"})
    workspace = red_project.workspace(guard=PYTEST, guard_report="report.xml")
    with pytest.raises(InputError, match=r"no test ran, after an error in test_broken.*--continue"):
        team(own_file, workspace=workspace).run(goal())


@pytest.mark.conformance
def test_with_a_report_only_a_newly_failing_or_vanished_test_is_red(red_project, db):
    edits = {
        "harmless": {"notes": "", "report.xml": "of the agent's own run of the guard"},
        "breaks": {"value": "bad"},
        "removes": {"test_it.py": SUITE.replace("test_good", "good")},
    }
    workspace = red_project.workspace(guard=PYTEST, guard_report="report.xml", shares="**")
    crew = team(
        lambda turn: write(turn.workdir, edits[turn.handoff.task_id]),
        workspace=workspace,
        max_attempts=1,
    )
    result = crew.run(goal(*edits), db)
    assert statuses(result) == {"harmless": "accepted", "breaks": "failed", "removes": "failed"}
    assert red_project.files(result) == ["notes", "test_it.py", "value"]
    assert "did not before the run: test_it.test_good" in result.tasks["breaks"].feedback[0]
    assert (
        "no longer run: test_it.test_good" in cause_lines(result.tasks["removes"].feedback[0])[-1]
    )
    assert "allows 1 test to fail, as before the run: test_it.test_old" in said(result, "notice")[0]


@pytest.mark.parametrize("red", [[], ["red"]], ids=["alone", "beside a red test"])
def test_a_test_that_flakes_at_the_start_is_named_and_is_not_exempt(red, repo, db, tmp_path):
    notes, always = tmp_path / "notes", '<testcase name="red"><failure/></testcase>' * len(red)
    guard = f"""
        if ! test -e {notes}/ran || test -e t; then outcome='<failure/>'; fi; touch {notes}/ran
        echo "<all><testcase name='msg'>$outcome</testcase>"'{always}</all>' > report.xml"""
    settings = {"guard": guard, "guard_report": "report.xml", "writable": [notes], "shares": "**"}
    crew = team(own_file, workspace=repo({"a": ""}).workspace(**settings), max_attempts=1)
    result = crew.run(goal(), db)
    assert "did not before the run: msg]" in result.tasks["t"].feedback[0]
    found = to_look_at(crew, result, db)
    assert found["flaky"] == [("", "msg both passed and failed on the same files")]
    assert found.get("exempt test", []) == [("", name) for name in red]
    assert crew.replay(result.run_id, db).ledger == result.ledger


@pytest.mark.parametrize(("failures", "is_green"), [(0, True), (1, True), (3, False)])
def test_red_subtests_exempt_no_others(failures, is_green, repo):
    def report(count):
        return {"outcomes": f"<all><testcase name='t'>{'<failure/>' * count}</testcase></all>"}

    settings = {"guard": "cp outcomes out.xml", "guard_report": "out.xml", "shares": "**"}
    workspace = repo(report(2)).workspace(**settings)
    crew = team(
        lambda turn: write(turn.workdir, report(failures)), workspace=workspace, max_attempts=1
    )
    assert (crew.run(goal()).status == "done") == is_green


@pytest.mark.parametrize(
    ("cases", "is_green"),
    [
        ("t[0]=pass t[2]=failure t[3]=pass", True),
        ("t[a]=pass t[b]=failure", True),
        ("t[a]=failure t[b]=failure", False),
        ("t[0]=failure t[1]=pass", False),
        ("t[1]=failure", False),
        ("t[0]=skipped t[1]=failure", False),
    ],
)
def test_the_cases_of_a_test_may_be_renamed_but_not_lost_or_broken(cases, is_green, repo):
    def report(cases):
        pairs = (case.split("=") for case in cases.split())
        lines = (f'<testcase name="{name}"><{outcome}/></testcase>' for name, outcome in pairs)
        return {"outcomes": f"<testsuite>{''.join(lines)}</testsuite>"}

    project = repo(report("t[0]=pass t[1]=failure"))
    workspace = project.workspace(guard="cp outcomes out.xml", guard_report="*.xml", shares="**")
    crew = team(
        lambda turn: write(turn.workdir, report(cases)), workspace=workspace, max_attempts=1
    )
    assert (crew.run(goal()).status == "done") == is_green


@pytest.mark.parametrize(
    ("guard", "fault"),
    [
        ("true", "wrote no report"),
        ("echo '<' > report.xml", "is not XML"),
        ("echo '<testsuite/>' > report.xml; false", "no test in its report did"),
    ],
)
def test_a_report_that_does_not_explain_the_guard_is_refused(guard, fault, repo):
    workspace = repo({"a": ""}).workspace(guard=guard, guard_report="report.xml")
    with pytest.raises(InputError, match=fault):
        team(own_file, workspace=workspace).run(goal())
