"""The pytest plugin, as its users meet it."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from handrail import Divergence, Role, Task, Team
from handrail.testing import Recorded
from tests.engine.test_forks import NOTES, newsroom
from tests.kit import goal, team, write

TEST = """
import pytest
from handrail import Goal, Role, Task, Team

def work(turn):
    with open("calls", "a") as calls:
        calls.write("x")
    return "work"

@pytest.mark.parametrize("name", ["a/b", "a:b"])
def test_it(recorded, name):
    team = Team([Role(id="worker", agent=work, instructions={instructions!r})])
    assert recorded.run(team, Goal(id="goal", tasks=[Task(id=name)])).tasks[name].output == "work"
"""


def run_pytest(*flags, instructions="Work", **env):
    write(".", {"test_mine.py": TEST.format(instructions=instructions), "pytest.ini": ""})
    env = os.environ | {"CI": ""} | env
    only_ours = ["-p", "handrail"] * bool(env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"])  # others are slow
    argv = [sys.executable, "-B", "-m", "pytest", "-q", *only_ours, *flags]
    return subprocess.run(argv, env=env, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_fixture_records_on_request_and_replays_from_then_on():
    assert "there is no recording at" in run_pytest(CI="true", PYTEST_DISABLE_PLUGIN_AUTOLOAD="")
    assert "CI is set" in run_pytest("--handrail-record", CI="true")
    assert not Path("calls").exists()
    assert "2 passed" in run_pytest("--handrail-record")
    assert len(list(Path("recordings/test_mine").glob("test_it-a-b-*.jsonl"))) == 2
    assert "2 passed" in run_pytest(CI="true")
    output = run_pytest(instructions="Rest")
    assert "step 1, roles.worker.instructions: recorded 'Work'" in output
    assert "record it again" in output and "playback.py" not in output
    assert Path("calls").read_text() == "xx"


def test_the_plugin_costs_other_test_runs_no_heavy_import():
    program = "import sys, pytest_handrail; assert not {'handrail', 'pydantic'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def notes():
    Recorded(Path("notes.jsonl"), record=True).run(newsroom(), NOTES)
    return Recorded(Path("notes.jsonl"))


def test_a_test_replays_to_a_step_and_goes_on_with_one_agent(notes):
    crew = newsroom()
    state = notes.load(crew, NOTES, 2).state
    assert (state.tasks["research"].status, state.spend.tokens) == ("accepted", 100)
    same = Role(id="writer", agent=lambda turn: "Write: facts", instructions="New words")
    assert notes.go_on(crew, NOTES, 2, same).status == "done"
    assert notes.go_on(crew, NOTES, 0, "writer").spend.tokens == 10
    assert [len(role.agent.turns) for role in crew.roles] == [0, 1, 0]


def test_a_role_that_is_not_live_is_never_called(notes):
    crew, other = newsroom(), Role(id="writer", agent=lambda turn: "Other")
    with pytest.raises(Divergence, match=r"step 4, handoff\.output: .*'Other'\n.*'editor' has no"):
        notes.go_on(crew, NOTES, 2, other)
    assert crew.roles[2].agent.turns == []
    assert notes.go_on(crew, NOTES, 2, other, "editor").tasks["write"].output == "Other"


def test_a_recorded_return_does_not_stand_for_other_instructions(notes):
    researcher, writer, editor = newsroom().roles
    crew = Team([researcher, writer, editor.model_copy(update={"instructions": "Be harsh"})])
    with pytest.raises(Divergence, match=r"step 2, roles\.editor\.instructions"):
        notes.go_on(crew, NOTES, 1, "writer")


def test_a_recorded_approval_stands_only_for_the_same_work():
    crew, tasks = team(lambda turn: "work"), goal(Task(id="t", approval=True))
    (run := crew.start(tasks)).finish()
    run.answer({"t/1": "yes"})
    run.finish()
    recorded = Recorded(run.save("run.jsonl"))
    assert recorded.go_on(crew, tasks, 0, "worker").status == "done"
    other = Role(id="worker", agent=lambda turn: "other work")
    assert recorded.go_on(crew, tasks, 0, other).status == "waiting"


def test_code_that_differs_on_each_run_is_not_told_to_record_again():
    numbers = itertools.count()
    with pytest.raises(Divergence) as caught:
        Recorded(Path("run.jsonl"), record=True).rerun(team(lambda turn: next(numbers)), goal())
    [advice] = caught.value.__notes__
    assert "durable" in advice and "record it again" not in advice
