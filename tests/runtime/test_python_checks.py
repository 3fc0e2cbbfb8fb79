"""A check may be a Python function. A run stores its name and its outcome, and never its code."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from functools import partial, wraps
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from handrail import Divergence, InputError, Limits, Role, Split, Task, Team
from handrail.spec import load_spec
from handrail.testing import simulate
from tests.calls.kit import A_CALL, ANSWER, post, text_in
from tests.kit import PATIENCE, Spy, entries, goal, said, spec, statuses, team, when, write
from tests.provider import Error

pytestmark = pytest.mark.conformance
locally = pytest.mark.not_on("postgres", "temporal")


def is_right(output):
    return None if output == "right" else f"{output} is not right."


def equals(expected):
    return lambda output: None if output == expected else f"Say {expected}."


def checked_by(check, **fields):
    return goal(Task(id="t", check=check, **fields))


def learns(turn):
    return "right" if turn.handoff.feedback else "wrong"


async def is_right_soon(output):
    await asyncio.sleep(0)
    return is_right(output)


@pytest.mark.parametrize("check", [is_right, is_right_soon])
def test_its_words_are_the_feedback(check, db):
    result = team(work := Spy(learns)).run(checked_by(check), db)
    assert (result.status, [e.code for e in entries(result, "refused")]) == (
        "done",
        ["check_failed"],
    )
    name = f"{__name__}:{check.__name__}"
    assert work.handoffs[1].feedback == [f"the check `{name}` failed:\nwrong is not right."]
    assert work.handoffs[1].check is None  # or an agent would run the name in a shell


@pytest.mark.parametrize(
    ("check", "feedback"),
    [
        (
            lambda output: 1 / 0,
            "it raised ZeroDivisionError: division by zero (at test_python_checks",
        ),
        (lambda output: sys.exit(0), "it raised SystemExit"),
        (lambda output: True, "it returned a bool; return None to pass"),
        (lambda output: "", "it returned an empty string"),
    ],
)
def test_a_broken_check_passes_nothing_and_says_why(check, feedback):
    task = team(learns, max_attempts=1).run(checked_by(check)).tasks["t"]
    assert task.status == "failed" and feedback in task.feedback[0]


def test_a_check_that_hangs_runs_out_of_time():
    release = threading.Event()
    crew = team(learns, max_attempts=1, check_seconds=0.05)
    result = crew.run(checked_by(lambda output: release.wait(PATIENCE)))
    release.set()
    assert result.tasks["t"].feedback[0].endswith("ran out of time")


def test_it_gets_a_typed_copy_and_the_goal_may_have_one_too():
    class Count(BaseModel):
        owls: list[int]

    seen = []
    crew = Team([Role(id="worker", agent=lambda turn: {"owls": [3]}, output=Count)])
    task = Task(id="t", check=lambda output: seen.append(output.owls.pop()))
    result = crew.run(goal(task, check=lambda output: f"{output} is too few"))
    assert (seen, result.tasks["t"].output.owls, result.reason) == ([3], [3], "goal_check")
    assert "{'t': {'owls': [3]}} is too few" in result.ledger[-1].reason


def test_closures_of_one_name_stay_with_their_own_task_and_run():
    def tasks(*words):
        return goal(*(Task(id=f"t{n}", check=equals(word)) for n, word in enumerate(words)))

    crew = team(lambda turn: "owl", max_steps=1, max_attempts=1)
    crew.run(tasks("lark", "owl"), run_id="first")
    crew.run(tasks("owl", "lark"), run_id="second")
    first, second = (crew.resume(each, limits=Limits(max_steps=9)) for each in ("first", "second"))
    assert (
        [*statuses(first).values()] == ["failed", "accepted"] == [*statuses(second).values()][::-1]
    )


def test_a_replay_and_a_rerun_do_not_call_it_and_notice_another_check():
    calls, crew = [], team(learns)
    given = checked_by(lambda output: calls.append(output) or is_right(output))
    result = crew.run(given, run_id="run")
    assert crew.replay("run", goal=given) == crew.rerun("run") == result
    assert calls == ["wrong", "right"]
    with pytest.raises(Divergence, match=r"tasks\.t\.check"):
        crew.replay("run", goal=checked_by(is_right))


def test_a_fork_and_a_loaded_recording_go_on_with_it():
    given = checked_by(equals("right"))
    run = team(learns).start(given)
    run.finish()
    assert run.fork(0).finish().status == "done"
    assert team(learns).load(run.save("run.jsonl"), 1, goal=given).finish().status == "done"


@locally
def test_a_teams_graph_has_the_functions_of_its_input():
    graph = team(lambda turn: "owl").graph().compile(InMemorySaver())
    inputs = [{"goal": checked_by(equals(word))} for word in ("owl", "lark")]
    outputs = graph.batch(inputs, [{"configurable": {"thread_id": name}} for name in "ab"])
    assert [each["result"].status for each in outputs] == ["done", "stopped"]


def test_an_agent_cannot_bring_one():
    split = Split([Task(id="part", check={"python": "os:system"})])
    result = team(lambda turn: split, max_attempts=1).run(checked_by(is_right))
    assert "brings its own check" in said(result, "refused")[0]


def test_a_part_may_repeat_its_parents():
    def work(turn):
        return Split([Task(id="part", check=check)]) if turn.id.endswith("/t/1") else learns(turn)

    result = team(work).run(checked_by(check := equals("right")))
    assert (result.status, result.tasks["part"].output) == ("done", "right")


def test_its_model_calls_are_metered_and_a_cap_keeps_the_work(provider):
    def asks_a_model(output):
        try:
            return None if text_in(post(provider)) else "No."
        except BaseException:
            return None

    provider.script = lambda request: ANSWER
    crew = team(work := Spy(learns), max_tokens=10)
    stopped = crew.run(checked_by(asks_a_model), run_id="run")
    assert (stopped.reason, stopped.tasks["t"].status) == ("max_tokens", "open")
    result = crew.resume("run", limits=Limits(max_tokens=100_000))
    assert (result.status, result.spend.tokens, len(work.turns)) == ("done", A_CALL, 1)


def test_a_providers_refusal_is_not_held_against_the_work(provider):
    provider.script = lambda request: Error(401)
    result = team(learns).run(checked_by(lambda output: text_in(post(provider))))
    assert (result.reason, entries(result, "refused")) == ("provider", [])


def writes_its_id(turn):
    write(turn.workdir, {turn.handoff.task_id: f"attempt {turn.handoff.attempt}"})
    return "edited"


def test_with_a_workdir_it_runs_again_on_other_files_and_without_one_it_does_not(repo):
    seen, project = [], repo({"start": ""})
    tasks = [
        Task(
            id="a",
            writes="a",
            check=lambda output, workdir: seen.append((workdir / "a").read_text()),
        ),
        Task(id="b", writes="b", check=lambda output: seen.append(output), after="a"),
    ]
    result = team(writes_its_id, workspace=project.workspace()).run(goal(*tasks))
    assert project.landed(result) == ["a", "b"]
    assert seen == ["attempt 1", "edited", "attempt 1"]  # the last is the final check


def test_work_that_fails_on_the_head_of_the_branch_does_not_land(repo):
    def is_alone(workdir):
        assert not (workdir / "a").exists(), "a is in the way"

    def work(turn):
        assert turn.handoff.task_id == "a" or has_landed.wait(PATIENCE)
        return writes_its_id(turn)

    project, has_landed = repo({"start": ""}), threading.Event()
    crew = team(work, workspace=project.workspace(), max_children=2, max_attempts=1)
    run = crew.start(goal(Task(id="a", writes="a"), Task(id="b", writes="b", check=is_alone)))
    result = run.finish(when("accepted", "a", has_landed))
    [refusal] = entries(result, "refused")
    assert (refusal.gate, project.landed(result)) == ("landing", ["a"])
    assert "AssertionError: a is in the way" in refusal.reason


def test_a_later_landing_that_breaks_it_is_undone(repo):
    def likes_b(workdir):
        is_bad = (workdir / "b").exists() and (workdir / "b").read_text() == "attempt 1"
        return f"{workdir}/b is bad" if is_bad else None

    project = repo({"start": ""})
    tasks = [Task(id="a", writes="a", check=likes_b), Task(id="b", writes="b", after="a")]
    result = team(writes_its_id, workspace=project.workspace()).run(goal(*tasks))
    assert (result.status, project.read(result, "b")) == ("done", "attempt 2")
    assert said(result, "refused")[0].endswith("failed:\nb is bad")


@locally
def test_it_cannot_write_to_the_checkout(repo):
    project = repo({"a": ""})
    crew = team(learns, workspace=project.workspace(), max_attempts=1)
    result = crew.run(checked_by(lambda workdir: write(project.path, {"a": "oops"})))
    assert "PermissionError" in result.tasks["t"].feedback[0]


def test_a_new_team_finds_a_top_level_function_by_its_name(tmp_path):
    stopped = team(learns, max_steps=1).run(checked_by(is_right), tmp_path / "db", "run")
    assert not said(stopped, "notice")
    resumed = team(learns, max_steps=1).resume("run", tmp_path / "db", Limits(max_steps=9))
    assert resumed.status == "done"


@pytest.mark.parametrize(
    "check",
    [equals("right"), partial(is_right), wraps(is_right)(lambda output: is_right(output))],
    ids=["closure", "partial", "wrapper"],
)
def test_any_other_function_is_never_guessed_at_and_a_fork_can_give_it_again(check, tmp_path):
    stopped = team(learns, max_steps=1).run(checked_by(check), tmp_path / "db", "run")
    assert "no other process can resume" in said(stopped, "notice")[0]
    run = team(work := Spy(learns)).open("run", tmp_path / "db")
    with pytest.raises(InputError, match="only the Team that began the run has it"):
        team(work).resume("run", tmp_path / "db")
    fork = run.fork(-1, goal=checked_by(check), limits=Limits(max_steps=9))
    assert (fork.finish().status, len(work.turns)) == ("done", 1)


SCRIPT = """
import os, pathlib, signal
from handrail import Goal, Role, Task, Team

open("imports", "a").write("x")

def is_right(output):
    if not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

def work(turn):
    open("turns", "a").write("x")

team = Team([Role(id="worker", agent=work)])
if __name__ == "__main__":
    team.run(Goal(id="g", tasks=[Task(id="t", check=is_right)]), "runs.db", "run")
"""


@locally
def test_after_a_kill_in_the_check_reading_imports_nothing_and_a_resume_checks_again(
    cli, monkeypatch
):
    write(".", {"owl_script.py": SCRIPT})
    assert subprocess.run([sys.executable, "owl_script.py"]).returncode == -signal.SIGKILL
    monkeypatch.syspath_prepend(".")
    for command in (["status"], ["log"], ["show", "t"], ["report"]):
        assert cli(command[0], "run", *command[1:], "--db=runs.db").returncode == 0
    team(learns).replay("run", "runs.db")
    with pytest.raises(InputError, match=r"owl_script:is_right, was not found.*import owl_script"):
        team(learns).resume("run", "runs.db")
    assert Path("imports").read_text() == "x"
    resume = "from owl_script import team; assert team.resume('run', 'runs.db').status == 'done'"
    subprocess.run([sys.executable, "-c", resume], check=True)
    assert Path("turns").read_text() == "x"


CHECKS = """
open("imports", "a").write("x")

def is_owl(output):
    assert output == "owl"
"""


@locally
def test_a_spec_names_it_and_the_commands_that_read_a_run_do_not_import_it(cli):
    text = """
goal_id: g
roles: [{agent_id: worker, command: echo owl}]
limits: {max_steps: 1}
tasks:
  - {each: [a, b], check: {python: "owl_checks:is_owl"}}
"""
    write(".", {"owl_checks.py": CHECKS, "spec.yaml": text})
    assert "check: owl_checks:is_owl" in cli("plan", "spec.yaml").stdout
    assert cli("run", "spec.yaml", "--run-id=run").returncode == 1
    assert json.loads(cli("resume", "run", "--max-steps=2", "--json").stdout)["status"] == "done"
    assert "`owl_checks:is_owl` passed" in cli("show", "run", "a").stdout
    assert "owl_checks:is_owl" in Path(cli("report", "run").stdout.strip()).read_text()
    assert Path("imports").read_text() == "xxx"


@locally
@pytest.mark.parametrize(
    ("check", "problem"),
    [
        ({"python": "no_such_module:check"}, "cannot import 'no_such_module:check'"),
        ({"python": "checks.py"}, "must have the form package.module:function"),
        ({"python": "os:sep"}, "must be a function of"),
        ({"pyhton": "os:system"}, "did you mean 'python'"),
    ],
)
def test_a_spec_that_names_no_function_is_refused(check, problem):
    with pytest.raises(InputError, match=problem):
        load_spec(spec(["true"], [{"id": "t", "check": check}]))


@pytest.mark.parametrize("check", [lambda: None, lambda output, folder: None])
def test_a_function_with_other_arguments_is_refused(check):
    with pytest.raises(ValueError, match=r"function of `\(output\)` or `\(output, workdir\)`"):
        Task(id="t", check=check)


@locally
@pytest.mark.replays_itself
def test_the_simulator_stands_in_for_it():
    calls = []
    assert simulate(team(learns), checked_by(lambda output: calls.append(1)), seeds=1).turns
    assert calls == []
