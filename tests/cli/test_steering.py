"""`tell`, `amend`, `--only` and `--wait` from the shell."""

import json
from pathlib import Path

import pytest

from handrail.spec import load_spec
from tests.kit import driving, launch_spec, spec, until, write

AGENT = """
from handrail import Ask

def work(turn):
    handoff = turn.handoff
    if handoff.task_id == "q" and not any(each.question for each in handoff.answers):
        return Ask("Which?")
    for name in handoff.writes:
        (turn.workdir / name).write_text(handoff.brief)
    return handoff.feedback

def better(turn):
    return "better"
"""


@pytest.fixture(autouse=True)
def agent():
    write(".", {"agent.py": AGENT})


def statuses(document):
    return {name: task["status"] for name, task in document["tasks"].items()}


def test_a_stopped_run_is_amended_and_told_and_then_resumes_with_the_new_spec(cli):
    typo = {"id": "a", "check": "false"}
    given = spec("agent:work", [typo, {"id": "q"}], limits={"max_attempts": 1})
    assert cli("run", given, "--run-id", "r").returncode == 3
    assert "handrail retry r a" in cli("tell", "r", "a", "--", "-x [bold]").stdout

    spec("agent:work", [{"id": "a", "check": "true"}, {"id": "b"}], limits={"max_attempts": 2})
    assert "To take up the change: handrail amend r" in cli("resume", "r").stdout
    assert cli("amend", "r").stdout.splitlines() == [
        "added      b: it is a new task",
        "restarted  a: it starts afresh, with a new check",
        "cancelled  q: it is not in the amended goal",
        "changed    limits.max_attempts",
        "The amendment is stored. To go on: handrail resume r",
    ]
    ran = cli("resume", "r", "--json")
    assert (ran.returncode, "has changed" in ran.stderr) == (0, False)
    assert json.loads(ran.stdout)["tasks"]["a"]["output"] == ["-x [bold]"]
    assert cli("replay", "r", "--save", "r.jsonl").returncode == 0

    spec("agent:better", [{"id": "a", "check": "true"}, {"id": "c"}], limits={"max_attempts": 2})
    cli("amend", "r")
    assert "To go on: handrail resume r" in cli("status", "r").stdout
    cli("clean", "--older-than", "0")
    assert json.loads(cli("resume", "r", "--json").stdout)["tasks"]["c"]["output"] == "better"
    for command in (["replay", "r"], ["show", "r", "q"], ["report", "r"], ["status", "r"]):
        assert cli(*command).returncode == 0


def test_a_resume_says_that_a_skill_has_changed(cli):
    write(".", {"SKILL.md": "Dig"})
    given = launch_spec({"agent_id": "a", "skill": "SKILL.md", "command": ["cat"]})
    cli("run", given, "--objective", "Find it", "--run-id", "r")
    assert "handrail amend r" not in cli("resume", "r").stdout
    write(".", {"SKILL.md": "Dig deep"})
    assert "To take up the change: handrail amend r" in cli("resume", "r").stdout


def test_a_resume_says_that_a_glob_matches_other_files(cli):
    write(".", {"a.txt": ""})
    cli("run", spec("agent:work", [{"id": "{stem}", "each": "*.txt"}]), "--run-id", "r")
    assert "handrail amend r" not in cli("resume", "r").stdout
    write(".", {"b.txt": ""})
    assert "To take up the change: handrail amend r" in cli("resume", "r").stdout


def test_a_persons_note_is_not_given_as_the_cause_of_a_failure(cli):
    given = spec(["sh", "-c", "echo No disk >&2; exit 1"], "a", limits={"max_attempts": 1})
    cli("run", given, "--run-id", "r")
    ran = cli("retry", "r", "a", "--note", "Take your time", "--json")
    feedback = json.loads(ran.stdout)["tasks"]["a"]["feedback"]
    assert feedback and all("No disk" in each for each in feedback)
    assert "Take your time" not in cli("status", "r").stdout


def test_a_task_whose_work_is_in_review_is_promised_no_turn(cli):
    roles = [{"agent_id": name, "python": "agent:work"} for name in ("a", "reviewer")]
    given = launch_spec(*roles, tasks=[{"id": "t"}, {"id": "u"}], limits={"max_steps": 1})
    cli("run", given, "--run-id", "r")
    assert "It will have none if its work is accepted" in cli("tell", "r", "t", "Hurry").stdout
    assert "It will have none" not in cli("tell", "r", "u", "Hurry").stdout


def test_an_amendment_cannot_change_how_work_is_routed(cli):
    cli("run", given := spec("agent:work", [{"id": "a"}]), "--run-id", "r")
    document = json.loads(Path(given).read_text())
    document["roles"][0]["splits"] = True
    Path(given).write_text(json.dumps(document))
    refused = cli("amend", "r")
    assert (refused.returncode, "its roles.fixer.splits" in refused.stderr) == (2, True)


def test_an_amendment_cannot_move_a_role_to_another_lane_by_default(cli):
    roles = [{"agent_id": name, "python": "agent:work"} for name in ("a", "reviewer")]
    given = launch_spec(roles[0], roles[1] | {"lane": "worker"}, tasks={"id": "t"})
    cli("run", given, "--run-id", "r")
    launch_spec(*roles, tasks={"id": "t"})
    assert "cannot change its roles.reviewer.lane" in cli("amend", "r").stderr


def test_a_new_default_effort_is_a_change_of_the_roles_that_have_none(cli):
    roles = [{"agent_id": name, "python": "agent:work"} for name in "ab"]
    roles[1]["reasoning_effort"] = "low"
    cli("run", launch_spec(*roles, tasks={"id": "t"}), "--run-id", "r")
    launch_spec(*roles, tasks={"id": "t"}, default_reasoning_effort="high")
    assert cli("amend", "r").stdout.splitlines()[:-1] == ["changed    roles.a"]


def test_an_amendment_adds_and_removes_shares_and_keeps_one_that_a_resume_raised(cli):
    def with_shares(**shares):
        roles = ({"agent_id": name, "python": "agent:work"} for name in "abc")
        tasks = [{"id": f"{name}{n}", "role": name} for name in "cab" for n in (1, 2)]
        return launch_spec(*roles, tasks=tasks, limits={"max_role_steps": shares})

    assert cli("run", with_shares(a=1, b=1), "--run-id", "r").returncode == 1
    assert cli("resume", "r", "--max-role-steps", "b=5").returncode == 1
    with_shares(b=1, c=1)
    cli("amend", "r")
    assert cli("resume", "r").returncode == 0
    limits = json.loads(cli("status", "r", "--json").stdout)["limits"]
    assert limits["max_role_steps"] == {"b": 5, "c": 1}
    assert cli("replay", "r").returncode == 0


def test_only_is_kept_until_all_tasks_are_asked_for(cli):
    given = spec("agent:work", [{"id": "a"}, {"id": "b", "after": "a"}, {"id": "c"}])
    assert cli("run", given, "--only", "x").returncode == 2
    ran = cli("run", given, "--run-id", "r", "--only", "b", "--json")
    assert (ran.returncode, statuses(json.loads(ran.stdout))["c"]) == (0, "cancelled")
    assert "No task changes." in cli("amend", "r").stdout
    assert "added      c" in cli("amend", "r", "--all").stdout
    assert statuses(json.loads(cli("resume", "r", "--json").stdout))["c"] == "accepted"
    assert cli("replay", "r").returncode == 0


@pytest.mark.slow
def test_a_run_that_waits_takes_a_new_guard_and_an_answer_from_another_terminal(cli, repo):
    project, question = repo({"a": ""}), {"id": "q"}
    workspace = {"repo": str(project.path), "guard": "test ! -s a"}
    tasks = [question, {"id": "a", "brief": "text", "writes": ["a"]}]
    given = spec("agent:work", tasks, workspace=workspace, limits={"max_attempts": 1})
    with driving("run", given, "--run-id", "r", "--wait") as driver:
        until(lambda: "To answer: handrail answer r" in Path("progress").read_text())
        keys = {"limits": {"max_attempts": 1}}
        spec("agent:work", [question, {"id": "b", "check": "nope"}], workspace=workspace, **keys)
        refused = cli("amend", "r")
        assert (refused.returncode, "'nope', which was not found" in refused.stderr) == (2, True)

        tasks[1]["brief"], keys["on_finish"] = "other text", "touch finished"
        spec("agent:work", tasks, workspace=workspace | {"guard": "true"}, **keys)
        said = cli("amend", "r").stdout
        assert said.endswith(
            "workspace.guard\nchanged    on_finish\nThe run has taken up the amendment.\n"
        )
        cli("answer", "r", "q/1", "This")
        assert statuses(driver.result()) == {"q": "accepted", "a": "accepted"}
    assert project.git("show", "handrail/r:a") == "other text"
    assert Path("finished").exists()
    assert cli("replay", "r").returncode == 0


def test_an_answered_question_is_gone_from_the_status(cli):
    cli("run", spec("agent:work", [{"id": "q"}]), "--run-id", "r")
    assert "Which?" in cli("status", "r").stdout
    cli("answer", "r", "q/1", "This")
    shown = cli("status", "r").stdout
    assert ("Which?" in shown, "To answer" in shown) == (False, False)
    assert "To go on: handrail resume r" in shown
    assert json.loads(cli("status", "r", "--json").stdout)["questions"] == []


def test_a_fork_of_a_specs_run_is_resumed_from_the_shell(cli):
    cli("run", given := spec(["echo", "hoot"], [{"id": "a"}, {"id": "b"}]), "--run-id", "r")
    load_spec(given).team.open("r", ".handrail/runs.db").fork(1, run_id="f")
    assert "To go on: handrail resume f" in cli("status", "f").stdout
    result = json.loads(cli("resume", "f", "--json").stdout)
    assert (result["status"], result["spend"]["steps"]) == ("done", 1)


def test_a_run_is_synced_with_a_branch_that_has_moved(cli, repo):
    project = repo({"start": ""})
    given = spec("agent:work", [{"id": "a", "writes": "a"}], workspace={"repo": str(project.path)})
    assert cli("run", given, "--run-id", "r").returncode == 0
    moved = project.git("commit-tree", "-p", "HEAD", "-m", "Meanwhile", "HEAD^{tree}")
    assert "no base called 'nowhere'" in cli("sync", "r", "--onto", "nowhere").stderr
    assert cli("sync", "r", "--onto", moved).returncode == 0
    assert project.git("rev-parse", "handrail/r^") == moved


def test_an_amended_guard_is_tried_before_the_run_goes_on(cli, repo):
    tasks, workspace = [{"id": "a", "writes": "a"}], {"repo": str(repo({"start": ""}).path)}
    assert (
        cli("run", spec("agent:work", tasks, workspace=workspace), "--run-id", "r").returncode == 0
    )
    for guard, exit_code in (("test ! -e a", 2), ("test -e a", 0)):
        spec("agent:work", tasks, workspace=workspace | {"guard": guard})
        assert cli("amend", "r").returncode == 0
        assert cli("resume", "r").returncode == exit_code
