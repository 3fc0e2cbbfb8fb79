"""An agent's git reaches nothing but its own clone, and no edit is lost."""

import subprocess
import tempfile
import threading

import pytest

from handrail import Done, Failed, Limits, Role, Split, Task, Team, Transfer, Verdict
from handrail.workspace import changes
from tests.kit import PATIENCE, git, goal, team, write

pytestmark = pytest.mark.conformance

CARELESS = """
echo lost > b; git stash; git stash drop; git stash clear
git branch -D main feature; git tag -d v1; git checkout -b main; git commit --allow-empty -m x
git reset --hard HEAD~1; git push; git push --mirror origin; git gc --prune=now; git clean -fdx
echo committed > a; git commit -am "Fix a" && echo uncommitted > b
"""


def test_careless_git_reaches_neither_the_user_nor_another_lane(repo, tmp_path):
    project, edited, wrecked = repo({"a": "", "b": "", "c": ""}), *(threading.Event() for _ in "12")
    git(tmp_path, "clone", "--bare", project.path, "origin")
    project.git("remote", "add", "origin", tmp_path / "origin")
    for name in ("branch feature", "tag v1"):
        project.git(*name.split())
    write(project.path, {"a": "stashed"})
    project.git("stash")
    project.settle()
    pushed = git(tmp_path / "origin", "show-ref")

    def work(turn):
        if turn.handoff.task_id == "careless":
            edited.wait(PATIENCE)
            subprocess.run(CARELESS, shell=True, cwd=turn.workdir, capture_output=True)
            return wrecked.set()
        write(turn.workdir, {"c": "careful"})
        git(turn.workdir, "stash")
        edited.set()
        wrecked.wait(PATIENCE)
        return git(turn.workdir, "stash", "pop")

    tasks = goal(Task(id="careless", writes=["a", "b"]), Task(id="careful", writes="c"))
    result = team(work, workspace=project.workspace(), max_children=2).run(tasks)
    assert [project.read(result, path) for path in "abc"] == ["committed", "uncommitted", "careful"]
    assert (git(tmp_path / "origin", "show-ref"), project.kept("a")) == (pushed, [])


@pytest.mark.not_on("temporal")  # it looks before the workers have cleared up
def test_git_does_not_climb_out_of_a_clone_whose_own_is_gone(repo, monkeypatch):
    project = repo({"a": "old", ".gitignore": "tmp"})
    write(project.path, {"a": "dirty"})
    (project.path / "tmp").mkdir()
    project.settle()
    monkeypatch.setattr(tempfile, "tempdir", str(project.path / "tmp"))
    agent = ["sh", "-c", "rm -rf .git; git reset --hard; echo new > a"]
    result = team(agent, workspace=project.workspace()).run(goal(Task(id="t", writes="a")))
    assert project.read(result, "a") == "new"


def raises():
    raise RuntimeError


@pytest.mark.parametrize(
    "ending",
    [
        raises,
        lambda: Failed("No"),
        lambda: Split([Task(id="part", check="true")]),
        lambda: threading.Event().wait(3),
        lambda: "the check is red",
        lambda: "the reviewer says no",
    ],
)
def test_edits_that_do_not_land_stay_under_a_ref(ending, repo):
    def work(turn):
        write(turn.workdir, {"a": "first try" if turn.handoff.attempt == 1 else "second try"})
        said = ending() if turn.handoff.attempt == 1 else None
        if said == "the check is red":
            write(turn.workdir, {"red": ""})
        elif said is None:
            (turn.workdir / "red").unlink(missing_ok=True)
        return said

    project = repo({"a": ""})
    workspace = project.workspace(setup="touch made")
    crew = team(
        work,
        lambda turn: Verdict("second" in turn.handoff.output),
        workspace=workspace,
        turn_seconds=1,
    )
    result = crew.run(goal(Task(id="a task: é/..", writes=["a", "red"], check="! test -e red")))
    assert (project.read(result, "a"), project.kept("a")) == ("second try", ["first try"])
    assert project.kept("made") == []


def test_forbidden_edits_are_kept_too_and_a_resume_adds_no_ref(repo):
    project = repo({"a": "", "theirs": ""})
    agent = ["sh", "-c", "echo mine > a; echo strayed > theirs"]
    crew = team(agent, workspace=project.workspace(), max_attempts=1)
    crew.run(goal(Task(id="t", writes="a")), run_id="run")
    refs = project.git("for-each-ref")
    assert (sorted(project.kept("theirs")), project.kept("a")) == (["", "strayed"], ["mine"] * 2)
    assert (crew.resume("run").reason, project.git("for-each-ref")) == ("tasks_failed", refs)


def test_edits_past_the_limit_are_refused_by_name_and_the_rest_is_kept(repo, monkeypatch):
    monkeypatch.setattr(changes, "MAX_CHANGE_BYTES", 1000)
    project = repo({"start": ""})
    work = lambda turn: write(turn.workdir, {"small": "kept", "dump": "x" * 1001})  # noqa: E731
    result = team(work, workspace=project.workspace(), max_attempts=1).run(
        goal(Task(id="t", writes="**"))
    )
    assert "the limit is 1,000; the largest is dump" in result.tasks["t"].feedback[0]
    assert (project.kept("small"), project.kept("dump")) == (["kept"], [])


def test_the_wrapper_goes_around_agents_checks_the_guard_and_the_setup(repo):
    project, is_wrapped = repo({"a": ""}), 'test "$WRAPPED" = "in $PWD"'
    workspace = project.workspace(
        wrapper=["env", "WRAPPED=in {workdir}"], setup=is_wrapped, guard=is_wrapped
    )
    roles = [
        Role(id="worker", agent=["sh", "-c", f"{is_wrapped} && echo new > a"]),
        Role(id="critic", agent=lambda turn: Verdict(True), lane="reviewer"),
    ]
    result = Team(roles, Limits(), workspace).run(goal(Task(id="t", writes="a", check=is_wrapped)))
    assert result.status == "done"
    assert "the wrapper is not around critic" in result.ledger[1].reason


def test_edits_that_could_not_be_carried_on_stay_under_a_ref(repo):
    returns = [Done(), Split([Task(id="part", writes="a")]), Transfer("worker")]

    def work(turn):
        if turn.handoff.task_id == "part":
            return write(turn.workdir, {"a": "the part's"})
        write(turn.workdir, {"a": "mine", "b": "precious"} if len(returns) == 3 else {})
        return returns.pop()

    project = repo({"a": "old"})
    crew = Team([Role(id="worker", agent=work, transfers_to="worker")], None, project.workspace())
    assert crew.run(goal(Task(id="t", writes=["a", "b"]))).status == "done"
    assert project.kept("a") == ["mine"]
