import json
import sys
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

from handrail import CodingCli, InputError, Role, Task, Team
from handrail.reducers import append
from tests.kit import entries, goal, numbered, team, write


def sh(script):
    return ["sh", "-c", script]


def says(**returned):
    return ["printf", "thinking...\\n%s\\n", json.dumps(returned)]


def test_the_envelope_arrives_on_standard_input():
    class Notes(TypedDict):
        notes: Annotated[list[str], append]

    role = Role(id="echo", agent=["cat"], instructions="Be kind; $(never run this)")
    tasks = [Task(id="t", brief="Grüße"), *numbered(30).tasks]
    result = Team([role], shared=Notes).run(goal(*tasks), run_id="run")
    envelope = json.loads(result.tasks["t"].output)
    handoff, frontier = envelope.pop("handoff"), envelope.pop("frontier")
    assert envelope == {
        "run_id": "run",
        "turn_id": "run/t/1",
        "goal_id": "goal",
        "role": "echo",
        "lane": "worker",
        "instructions": "Be kind; $(never run this)",
        "hints": [],
        "skill": None,
        "skill_text": None,
        "role_id": "echo",
        "lane_id": "echo",
        "scope": "",
        "reasoning_effort": None,
        "contract": {
            "max_children": 1,
            "coordinator": None,
            "peer_lanes": [],
            "deferred": [],
            "must_attempt_work": False,
        },
        "phase": None,
        "inbox": [],
        "transfers_to": [],
        "shared": {"notes": []},
    }
    assert (handoff["brief"], handoff["attempt"]) == ("Grüße", 1)
    assert (frontier["counts"]["open"], len(frontier["tasks"])) == (31, 20)
    assert frontier["tasks"][0]["id"] == "t"


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (["echo", "plain text"], "plain text"),
        (sh("echo out; echo noise >&2"), "out"),
        (["printf", "caf\\351"], "caf\ufffd"),
        (says(kind="done", output={"a": 1}), {"a": 1}),
        (says(kind="poem"), 'thinking...\n{"kind": "poem"}'),
        (says(kind=["done"]), 'thinking...\n{"kind": ["done"]}'),
    ],
)
def test_what_a_command_prints_is_its_output(command, output):
    task = team(command).run(goal()).tasks["t"]
    assert (task.status, task.output) == ("accepted", output)


@pytest.mark.parametrize(
    ("command", "feedback"),
    [
        (sh("echo broken >&2; exit 3"), "the command exited 3: broken"),
        (says(kind="failed", reason="stuck"), "stuck"),
        (["echo", json.dumps({"kind": "failed", "reason": "indented"}, indent=1)], "indented"),
        (says(kind="done", outptu="typo"), "outptu"),
        (says(kind="transfer"), "to: must not be blank"),
        (says(kind="done", usage={"tokens": -1}), "usage is not valid"),
        (sh("head -c 17000000 /dev/zero"), "more than 16,000,000 bytes"),
    ],
)
def test_a_command_that_goes_wrong_fails_its_turn(command, feedback):
    task = team(command, max_attempts=1).run(goal()).tasks["t"]
    assert task.status == "failed"
    assert feedback in task.feedback[0]


def test_a_command_can_transfer():
    roles = [
        Role(id="a", agent=says(kind="transfer", to="b", brief="Yours"), transfers_to="b"),
        Role(id="b", agent=lambda turn: turn.handoff.brief),
    ]
    assert Team(roles).run(goal()).tasks["t"].output == "Yours"


@pytest.mark.parametrize(
    ("command", "status", "feedback"),
    [
        (["true"], "accepted", []),
        (sh("echo Too long.; exit 1"), "failed", ["Too long."]),
        (says(kind="verdict", approved=False, findings=["A", "B"]), "failed", ["A", "B"]),
        (says(kind="verdict", approved=True), "accepted", []),
    ],
)
def test_a_command_as_reviewer(command, status, feedback):
    task = team(lambda turn: "work", command, max_attempts=1).run(goal()).tasks["t"]
    assert (task.status, task.feedback) == (status, feedback)


@pytest.mark.parametrize(
    "fields", [{"approved": "true"}, {}, {"kind": "Verdict", "approved": False}]
)
def test_a_malformed_verdict_is_no_approval_though_the_command_exits_0(fields):
    result = team(lambda turn: "work", says(**{"kind": "verdict", **fields})).run(goal())
    assert result.tasks["t"].status == "failed"


def test_reported_usage_is_charged_and_the_overshoot_is_stated_first():
    result = team(says(kind="done", usage={"tokens": 7, "usd": 0.4}), max_usd=1).run(numbered(5))
    assert (result.reason, result.spend.usd, result.spend.tokens) == ("max_usd", 1.2, 21)
    assert result.ledger[1].kind == "notice"
    assert "a cap can be passed" in result.ledger[1].reason


@pytest.mark.parametrize(
    "command",
    [
        says(kind="done", wrong=True, usage={"usd": 0.5}),
        says(kind="done", usage={"usd": 0.5, "tokens": -1, "input_tokens": 2}),
    ],
)
def test_usage_is_charged_even_when_the_return_is_wrong(command):
    result = team(command, max_attempts=9, max_task_usd=1).run(goal())
    assert (result.tasks["t"].reason, result.spend.usd) == ("max_task_usd", 1)


def test_a_command_reviewer_does_not_start_on_an_empty_budget():
    result = team(says(kind="done", usage={"usd": 1}), ["true"], max_usd=1).run(goal())
    assert (result.reason, len(entries(result, "assigned"))) == ("max_usd", 1)


def test_a_script_beside_the_spec_is_found_from_a_clone(repo, tmp_path):
    project = repo({"a.txt": ""})
    write(tmp_path, {"agent.py": "open('a.txt', 'w').write('made')"})
    crew = team([sys.executable, "-B", "agent.py"], workspace=project.workspace())
    assert project.read(crew.run(goal(Task(id="t", writes="a.txt"))), "a.txt") == "made"


def test_a_check_reads_the_output_in_the_teams_folder(tmp_path):
    write(tmp_path, {"sub/expected": '{"text": "é; $(exit 1)"}'})
    crew = Team([Role(id="a", agent=lambda turn: {"text": "é; $(exit 1)"})], folder="sub")
    assert crew.run(goal(Task(id="t", check="cmp - expected"))).status == "done"


def test_an_ordinary_tool_is_given_the_tasks_files():
    write(".", dict.fromkeys(["src/b c.py", "src/a.py", "src/notes.txt"], ""))
    task = Task(id="t", writes=["src/*.py", "src/a.py", "-rf", "app/[id].tsx"])
    result = team(["printf", "%s|", "{writes}", "end"]).run(goal(task))
    assert result.tasks["t"].output == "src/a.py|src/b c.py|./-rf|app/[id].tsx|end|"


def test_in_a_clone_they_are_the_files_that_the_task_may_change(repo):
    files = dict.fromkeys(["a.py", "app/[id]/b.tsx", "app/i/c.txt", "tests/t.py"], "")
    workspace = repo(files).workspace(protected="tests", setup="touch left.py")
    task = Task(id="t", writes=["**/*.py", "app/[id]/*.tsx"], check="true")
    result = team(["printf", "%s|", "{writes}"], workspace=workspace).run(goal(task))
    assert result.tasks["t"].output == "a.py|app/[id]/b.tsx|"


def test_a_tool_is_not_run_with_no_file():
    result = team(["touch", "ran", "{writes}"]).run(goal(Task(id="t", writes="*.py")))
    assert result.tasks["t"].feedback == ["the task's writes name no file for {writes}"]
    assert result.spend.steps == 1 and not Path("ran").exists()


@pytest.mark.parametrize("command", [["cat", "{path}"], sh("cat {writes}"), sh("echo {prompt}")])
def test_a_placeholder_that_would_stay_unfilled_is_refused(command):
    with pytest.raises(
        InputError, match=r"would not be filled in.*\{prompt\}, each as an argument"
    ):
        team(command).run(goal())


@pytest.mark.parametrize("agent", [["~/agent"], CodingCli(name="claude", program="~/agent")])
def test_a_program_may_be_given_from_the_home_folder(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(".", {"agent": "#!/bin/sh\ntouch ~/ran\n"})
    (tmp_path / "agent").chmod(0o755)
    team(agent, max_attempts=1).run(goal())
    assert (tmp_path / "ran").exists()
