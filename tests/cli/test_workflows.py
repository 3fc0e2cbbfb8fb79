"""The commands, on a run of a `Workflow`."""

import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from langgraph.graph import START

from handrail import Limits, Workflow
from handrail.testing import ScriptedModel
from handrail.threads import spawn
from tests.kit import PATIENCE
from tests.views.graphs import FIRST, chain, count, essay

pytestmark = pytest.mark.replays_itself

HOSTILE = "\x1b[2J[bold]\u202e"


@pytest.fixture
def on_run(cli):
    return lambda verb, *more: cli(verb, "run", *more, "--db", "db")


def test_status_has_the_steps_the_nodes_the_state_and_how_to_go_on(on_run):
    Workflow(essay()).run(FIRST, "db", "run")
    assert on_run("status").stdout.splitlines()[2:] == [
        "Latest steps: writer (2 steps) → review/read",
        "Next: review, review/ask",
        "Nodes:",
        "  writer       2 visits",
        "  review/read  1 visit",
        "  review       0 visits",
        "State:",
        "  messages  3 messages, ending in assistant: Draft 2",
        "  count     2",
        "  notes     []",
        "Question review/ask/1: Publish it?",
        "To answer: handrail answer run --db db QUESTION ANSWER",
        "To go on, in Python: Workflow(graph).resume('run', db='db')",
    ]
    status = json.loads(on_run("status", "--json").stdout)
    assert (status["step"], status["visits"]["writer"], status["values"]["count"]) == (3, 2, 2)
    assert (status["limits"]["max_steps"], status["limits"]["max_children"]) == (1000, None)


def test_no_command_speaks_of_a_team(on_run, cli):
    Workflow(essay()).run(FIRST, "db", "run")
    assert cli("status", "--db", "db").stdout.split() == ["waiting", "run"]
    commands = (["status"], ["log"], ["show", "writer"], ["answer"], ["stop"], ["clean", "--force"])
    ran = [on_run(*command) for command in commands]
    assert [each.returncode for each in ran] == [0] * len(commands)
    assert re.search(r"3 asked +\[review/ask/1\] Publish it\?", ran[1].stdout)
    assert not re.findall(r"(?i)\b(task|role|lane|turn|graph:)", "".join(r.stdout for r in ran))


def test_the_call_that_status_gives_names_the_config_and_the_context(on_run):
    flow = Workflow(graph := chain(one=count, two=count), Limits(max_steps=1))
    flow.run(FIRST, "db", "run", config={"configurable": {"model": "hush"}}, context="hush")
    call = on_run("status").stdout.partition("To go on, in Python: ")[2]
    names = {"Workflow": Workflow, "Limits": Limits, "graph": graph, "MORE": 5}
    assert eval(call, names | {"VALUE": "x", "CONTEXT": "y"}).status == "done"
    assert "hush" not in flow.open("run", "db").save("run.jsonl").read_text()


def test_the_call_that_status_gives_for_a_cap_continues_the_run(on_run):
    Workflow(graph := chain(one=count, two=count), Limits(max_steps=1)).run(FIRST, "db", "run")
    call = on_run("status").stdout.partition("To go on, in Python: ")[2]
    names = {"Workflow": Workflow, "Limits": Limits, "graph": graph, "MORE": 5}
    assert eval(call, names).status == "done"
    assert "To go on" not in on_run("status").stdout


def test_a_run_can_be_watched_and_stopped_from_another_terminal(on_run):
    has_begun = threading.Event()

    def tick(state):
        has_begun.set()
        time.sleep(0.05)

    flow = Workflow(chain(tick=tick).add_edge("tick", "tick"))
    running = spawn(lambda: flow.run(FIRST, "db", "run"))
    assert has_begun.wait(PATIENCE)
    assert re.match(r"Run run: running", status := on_run("status").stdout)
    assert "To go on" not in status
    assert on_run("stop").stdout.endswith("Run run has stopped.\n")
    assert running.result(PATIENCE).reason == "cancelled"
    assert "Next: tick" in on_run("status").stdout


def test_show_has_each_visit_of_a_node(on_run):
    Workflow(essay()).run(FIRST, "db", "run")
    _, first, second = re.split(r"Step \d", on_run("show", "writer", "--calls").stdout)
    assert "user: Write about owls" in first and "Led to writer" in first
    assert "count: 2" in second and "Led to review" in second
    [visit] = json.loads(on_run("show", "review/read", "--json").stdout)["visits"]
    assert (visit["step"], visit["writes"]) == (3, [{"key": "notes", "value": ["read"]}])
    assert "user: Write about owls" in on_run("show", START).stdout
    assert "unknown node 'writr'; did you mean 'writer'?" in on_run("show", "writr").stderr
    assert "handrail show run --db db NODE" in on_run("log", "--task", "writer").stderr


def test_show_has_the_calls_of_a_node_that_failed_and_the_update_of_one_beside_it(on_run):
    has_finished = threading.Event()

    def parse(state):
        has_finished.wait(PATIENCE)
        return json.loads(ScriptedModel(["Not JSON"]).invoke("Give JSON").text)

    graph = chain(parse=parse).add_node("beside", lambda state: has_finished.set() or {"count": 7})
    Workflow(graph.add_edge(START, "beside")).run(FIRST, "db", "run")
    assert "Next: parse\n" in on_run("status").stdout
    shown = on_run("show", "parse", "--calls").stdout
    assert "assistant: Not JSON" in shown and "JSONDecodeError" in shown
    beside = on_run("show", "beside").stdout
    assert "count: 7" in beside and "Not JSON" not in beside


@pytest.mark.parametrize(("given", "value"), [(["true"], "true"), (["true", "--json"], True)])
def test_an_answer_is_text_unless_it_is_given_as_json(given, value, on_run):
    (flow := Workflow(essay())).run(FIRST, "db", "run")
    for bad in ([], ["yes", "--json"]):
        assert on_run("answer", "review/ask/1", *bad).returncode == 2
    said = on_run("answer", "review/ask/1", *given).stdout
    assert said == "Answered. To go on, in Python: Workflow(graph).resume('run', db='db')\n"
    assert flow.resume("run", "db").output["notes"][-1] == value


def test_commands_that_need_the_graph_name_the_python_call(on_run, cli):
    (run := Workflow(essay()).start(FIRST, "db", "run")).finish()
    refusals = {
        "resume('run', db='db', limits=Limits(max_steps=9))": on_run("resume", "--max-steps", 9),
        "resume('run', db='db')": on_run("retry"),
        "replay('run', db='db')": on_run("replay"),
        "open('run', db='db').save('a.jsonl')": on_run("replay", "--save", "a.jsonl"),
        "replay('b.jsonl')": cli("replay", Path(run.save("b.jsonl")).name),
    }
    for call, ran in refusals.items():
        assert ran.returncode == 2
        assert ran.stderr.endswith(f"its graph. In Python, call Workflow(graph).{call}\n")


def test_names_and_state_cannot_control_the_terminal(on_run):
    update = {"messages": [("user", HOSTILE)], "notes": [{HOSTILE: HOSTILE}], "count": HOSTILE}
    graph = chain(
        **{HOSTILE: lambda state: update, f"{HOSTILE}?": essay().nodes["review"].runnable}
    )
    Workflow(graph).run(FIRST, "db", "run")
    for command in (["status"], ["log"], ["show", HOSTILE], ["answer"]):
        printed = on_run(*command).stdout
        assert "\\x1b[2J[bold]\\u202e" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.slow
def test_reading_imports_neither_langgraph_nor_the_classes_in_the_state():
    Workflow(essay()).run(FIRST, "db", "run")
    for command in (["status", "run"], ["show", "run", "writer"], ["report", "run"]):
        argv = [sys.executable, "-X", "importtime", "-m", "handrail", *command, "--db", "db"]
        imported = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
        assert "cyclopts" in imported and not re.search(r"\| +lang(graph|chain)", imported)
