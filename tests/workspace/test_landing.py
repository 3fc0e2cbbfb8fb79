"""P7: done means checked, on the tree that lands."""

import threading
from typing import Annotated, TypedDict

import pytest

from handrail import Done, InputError, Limits, Split, Task, Workspace
from handrail.reducers import append
from tests.kit import PATIENCE, Spy, approve, entries, git, goal, statuses, team, when, write

pytestmark = pytest.mark.conformance


def own_file(turn):
    write(turn.workdir, {turn.handoff.task_id: f"attempt {turn.handoff.attempt}"})


def owner(name, **fields):
    return Task(id=name, writes=name, **fields)


def test_each_task_is_one_commit_and_a_dirty_checkout_is_left_as_it_was(repo, db):
    project = repo({"kept": "committed"})
    write(project.path, {"kept": "stashed"})
    project.git("stash")
    write(project.path, {"kept": "staged", "untracked": ""})
    project.git("add", "kept")
    project.settle()
    tasks = [owner(name, brief="Make it\n\nwith care", check=f"test -e {name}") for name in "abcd"]
    crew = team(own_file, approve, workspace=project.workspace(), max_children=4)
    result = crew.run(goal(*tasks), db, "night")
    assert (result.status, result.branch) == ("done", "handrail/night")
    assert sorted(project.landed(result)) == list("abcd")
    for name, task in result.tasks.items():
        shown = project.git("show", "--name-only", "--format=%s", task.commit)
        assert shown == f"{name}: Make it\n\n{name}"
    assert project.read(result, "kept") == "committed"
    assert "uncommitted changes" in entries(result, "notice")[0].reason


def test_saying_done_over_a_red_check_is_refused_with_its_output(repo):
    work = Spy(lambda turn: "All fixed!")
    crew = team(work, workspace=repo({"a": ""}).workspace())
    result = crew.run(goal(owner("a", check='echo "$PWD/a: 1 failed"; false')))
    assert result.tasks["a"].status == "failed"
    assert work.handoffs[1].feedback[0].endswith("exited 1:\na: 1 failed")


@pytest.mark.parametrize("key", ["setup", "guard"])
def test_each_line_of_the_setup_and_the_guard_must_pass(key, repo):
    workspace = repo({"a": ""}).workspace(**{key: "test -e missing\ntest -e a"})
    with pytest.raises(InputError, match=f"(?s){key} .*exited 1"):
        team(own_file, workspace=workspace).run(goal(owner("a")))


def test_work_that_passes_only_thanks_to_an_ignored_file_is_refused(repo):
    def work(turn):
        write(turn.workdir, {"a": "changed", "local.cfg": ""})

    crew = team(work, workspace=repo({"a": "", ".gitignore": "*.cfg"}).workspace())
    result = crew.run(goal(Task(id="t", writes="**", check="cat local.cfg")))
    assert "local.cfg: No such file" in result.tasks["t"].feedback[0]


def test_no_diff_is_refused_unless_a_check_shows_that_none_was_needed(repo):
    project = repo({"a": "", "b": ""})
    crew = team(lambda turn: "Done.", workspace=project.workspace())
    result = crew.run(goal(owner("a"), owner("b", check="true")))
    assert (statuses(result), project.landed(result)) == ({"a": "failed", "b": "unchanged"}, [])
    assert "changed no file" in result.tasks["a"].feedback[0]


def test_idle_work_under_a_check_that_was_green_is_unchanged_and_blocks_nothing(repo, db):
    def work(turn):
        if turn.handoff.task_id == "fixes":
            write(turn.workdir, {"fixed": ""})
        return f"after {list(turn.handoff.inputs)}"

    tasks = [
        owner("idle", check="true"),
        Task(id="fixes", writes="fixed", after="idle"),
        owner("idle later", check="true", after="fixes"),
        owner("was red", check="test -e fixed", after="idle later"),
    ]
    result = team(work, approve, workspace=repo({"a": ""}).workspace()).run(goal(*tasks), db)
    assert list(statuses(result).values()) == ["unchanged", "accepted", "unchanged", "accepted"]
    assert (result.status, result.tasks["fixes"].output) == ("done", "after ['idle']")
    assert "2 of 4 tasks accepted" in str(result)
    assert [entry.task_id for entry in entries(result, "accepted")] == ["fixes", "was red"]
    assert result.ledger[-1].reason.startswith("2 tasks changed nothing")


@pytest.mark.parametrize(("writes", "status"), [(["a"], "accepted"), ([], "unchanged")])
def test_a_split_task_is_unchanged_only_if_no_part_has_landed(writes, status, repo):
    def work(turn):
        if turn.handoff.task_id == "part":
            return write(turn.workdir, dict.fromkeys(writes, "new"))
        return "Whole" if turn.handoff.inputs else Split([Task(id="part", writes=writes)])

    result = team(work, workspace=repo({"a": ""}).workspace()).run(goal(owner("a", check="true")))
    assert result.tasks["a"].status == status


def in_order(crew_for, tasks):
    """All start on one base, and each returns only once the one before it is accepted."""
    accepted = {task.id: threading.Event() for task in tasks}
    before = dict(zip(list(accepted)[1:], accepted.values(), strict=False))
    watchers = [when("accepted", name, event) for name, event in accepted.items()]

    def wait(turn):
        assert turn.handoff.task_id not in before or before[turn.handoff.task_id].wait(PATIENCE)

    run = crew_for(wait).start(goal(*tasks))
    return run.finish(lambda view: [watch(view) for watch in watchers])


NOT_BOTH = "! grep -q 'attempt 1' a || ! grep -q 'attempt 1' b"


@pytest.mark.parametrize("holder", ["the earlier task", "the later task", "the guard"])
def test_of_two_patches_that_are_red_together_the_later_is_sent_back(holder, repo):
    project = repo({"a": "", "b": ""})
    check = {holder: NOT_BOTH}.get

    def crew_for(wait):
        workspace = project.workspace(guard=check("the guard"))
        return team(lambda turn: wait(turn) or own_file(turn), workspace=workspace, max_children=2)

    tasks = [owner("a", check=check("the earlier task")), owner("b", check=check("the later task"))]
    result = in_order(crew_for, tasks)
    assert (result.status, project.landed(result)) == ("done", ["a", "b"])
    assert [project.read(result, name) for name in "ab"] == ["attempt 1", "attempt 2"]
    assert [entry.task_id for entry in entries(result, "refused")] == ["b"]


class Secrets(TypedDict):
    made: Annotated[list[str], append]


def test_bisection_undoes_only_the_landing_that_broke_a_check(repo):
    project = repo({"start": ""})

    def work(turn):
        write(turn.workdir, {turn.handoff.task_id: "always the same"})
        return Done(shared={"made": [turn.handoff.task_id]})

    tasks = [
        owner("first", check="test ! -e bad"),
        owner("before", after="first"),
        owner("bad", after="before"),
        owner("needs-bad", after="bad"),
        owner("innocent", after="before", priority=-1),
    ]
    crew = team(spy := Spy(work), workspace=project.workspace(), shared=Secrets)
    result = crew.run(goal(*tasks))
    assert (result.status, project.landed(result)) == ("stopped", ["first", "before", "innocent"])
    assert (result.tasks["bad"].reason, result.tasks["needs-bad"].status) == ("repeat", "blocked")
    assert "task 'first' fails" in result.tasks["bad"].feedback[0]
    assert [spy.task_ids.count(name) for name in ("first", "before", "bad", "innocent")] == [
        1,
        1,
        2,
        1,
    ]
    assert result.tasks["innocent"].commit == project.git("rev-parse", result.branch)
    assert result.shared["made"] == ["first", "before", "innocent"]


def test_a_run_that_stops_at_a_cap_leaves_a_green_branch_too(repo):
    project = repo({"start": ""})
    tasks = [owner("a", check="! grep 1 b"), owner("b", after="a"), owner("c", after="b")]
    crew = team(own_file, workspace=project.workspace(), max_steps=2)
    stopped = crew.run(goal(*tasks), run_id="run")
    assert (stopped.reason, project.landed(stopped)) == ("max_steps", ["a"])
    result = crew.resume("run", limits=Limits(max_steps=9))
    assert (result.status, project.landed(result)) == ("done", ["a", "b", "c"])


def test_the_goals_check_runs_on_the_branch(repo):
    crew = team(own_file, workspace=repo({"start": ""}).workspace())
    assert crew.run(goal(owner("a"), owner("b"), check="cat a b")).status == "done"
    assert crew.run(goal(owner("a"), check="cat a b")).reason == "goal_check"


@pytest.mark.parametrize(
    ("meddle", "said"), [("checks out", "checked out"), ("commits", "was moved")]
)
def test_a_branch_that_the_user_has_taken_stops_the_run_and_loses_nothing(meddle, said, repo):
    project = repo({"start": ""})
    crew = team(work := Spy(own_file), workspace=project.workspace(), max_steps=1)
    first = crew.run(goal(owner("a"), owner("b")), run_id="run")
    project.git("switch", first.branch)
    if meddle == "commits":
        project.git("commit", "--allow-empty", "--message=mine")
        project.git("switch", "main")
    before = project.checkout(), project.git("rev-parse", first.branch)

    stopped = crew.resume("run", limits=Limits(max_steps=9))
    assert (stopped.reason, said in stopped.ledger[-1].reason) == ("workspace", True)
    assert (project.checkout(), project.git("rev-parse", first.branch)) == before

    project.git("switch", "main")
    project.git("branch", "--force", first.branch, first.tasks["a"].commit)
    project.settle()
    assert (project.landed(crew.resume("run")), work.task_ids) == (["a", "b"], ["a", "b"])


def test_so_does_a_branch_that_is_checked_out_in_another_worktree(repo, tmp_path):
    project = repo({"start": ""})
    crew = team(own_file, workspace=project.workspace(), max_steps=1)
    first = crew.run(goal(owner("a"), owner("b")), run_id="run")
    project.git("worktree", "add", tmp_path / "other", first.branch)
    stopped = crew.resume("run", limits=Limits(max_steps=9))
    assert f"checked out in {tmp_path / 'other'}" in stopped.ledger[-1].reason
    assert project.landed(stopped) == ["a"]


@pytest.mark.parametrize("how", ["shallow", "worktree", "sha256"])
def test_other_kinds_of_checkout(how, repo, tmp_path, monkeypatch):
    if how == "sha256":
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    project, checkout = repo({"start": ""}), tmp_path / "checkout"
    monkeypatch.delenv("GIT_DEFAULT_HASH", raising=False)
    project.git("commit", "--allow-empty", "--message=Second")
    project.git("tag", "--annotate", "--message=One", "v1")
    if how == "worktree":
        project.git("worktree", "add", "--detach", checkout)
    else:
        git(tmp_path, "clone", "--depth=1", project.path.as_uri(), checkout)
    project.settle()
    crew = team(own_file, workspace=Workspace(repo=checkout))
    result = crew.run(goal(owner("a", check="git log && git describe"), owner("b", after="a")))
    assert (result.status, git(checkout, "show", f"{result.branch}:b")) == ("done", "attempt 1")


def test_a_run_started_from_a_git_hook_does_not_reach_the_users_index(repo, monkeypatch):
    project = repo({"a": ""})
    with monkeypatch.context() as hook:
        hook.setenv("GIT_DIR", str(project.path / ".git"))
        hook.setenv("GIT_INDEX_FILE", str(project.path / ".git/index"))
        crew = team(["sh", "-c", "echo new > a; git add a"], workspace=project.workspace())
        result = crew.run(goal(owner("a")))
    assert project.read(result, "a") == "new"


def test_a_workspace_that_cannot_work_is_refused_before_any_turn(repo, tmp_path):
    project, work = repo({"sub/a": ""}), Spy(own_file)
    write(tmp_path, {"plain/a": "", "unborn/a": ""})
    git(tmp_path / "unborn", "init")
    project.git("branch", "handrail/run")
    for workspace, message in [
        (Workspace(repo="plain"), "plain is not a git repository"),
        (Workspace(repo="missing"), "missing is not a git repository"),
        (Workspace(repo="unborn"), "has no commit"),
        (Workspace(repo=project.path / "sub"), "but is inside"),
        (project.workspace(setup="echo no network; false"), "setup .* exited 1:\nno network"),
        (project.workspace(guard="false"), "the guard is red before any work"),
    ]:
        with pytest.raises(InputError, match=message):
            team(work, workspace=workspace).run(goal())
    with pytest.raises(InputError, match="the branch handrail/run exists"):
        team(work, workspace=project.workspace()).run(goal(), run_id="run")
    assert (work.turns, project.git("branch", "--list", "handrail/*")) == ([], "handrail/run")


def test_work_that_was_built_on_an_undone_task_is_done_again(repo):
    def work(turn):
        own_file(turn)
        return f"{turn.handoff.inputs}, attempt {turn.handoff.attempt}"

    tasks = [owner("a", check="! grep 1 b"), owner("b", after="a"), owner("c", after="b")]
    result = team(work, workspace=repo({"start": ""}).workspace()).run(goal(*tasks))
    assert result.status == "done"
    assert result.tasks["c"].output == f"{ {'b': result.tasks['b'].output} }, attempt 1"


def test_a_patch_that_an_undo_leaves_without_its_base_is_redone_at_no_attempt(repo):
    def work(turn):
        with (turn.workdir / "log").open("a") as file:
            file.write(f"{turn.handoff.task_id}\n")

    tasks = [Task(id=name, writes="log") for name in ("bad", "good")]
    project = repo({"log": ""})
    crew = team(work, workspace=project.workspace(), max_attempts=1)
    result = crew.run(goal(Task(id="first", writes="log", check="! grep bad log"), *tasks))
    assert statuses(result) == {"first": "accepted", "bad": "failed", "good": "accepted"}
    assert project.read(result, "log") == "first\ngood"


def test_shared_updates_count_only_once_their_work_has_landed(repo):
    class Count(TypedDict):
        n: int

    def work(turn):
        own_file(turn)
        return Done(shared={"n": turn.shared.get("n", 0) + 1})

    workspace = repo({"a": ""}).workspace(guard="! grep 1 a")
    crew = team(work, workspace=workspace, shared=Count, max_children=2)
    result = crew.run(goal(*map(owner, "abcd")))
    assert (result.status, result.shared) == ("done", {"n": 4})


def test_a_branch_called_handrail_is_in_the_way_and_says_so(repo):
    project = repo({"a": ""})
    project.git("branch", "handrail")
    project.settle()
    with pytest.raises(InputError, match="beside the branch handrail"):
        team(own_file, workspace=project.workspace()).run(goal())
