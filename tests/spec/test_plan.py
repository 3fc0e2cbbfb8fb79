import json
import pydoc
import subprocess
from importlib.resources import files
from itertools import combinations
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, strategies as st

from handrail import Split, Task
from handrail.models.globs import overlap, overlapping_pairs
from handrail.spec import load_spec
from handrail.spec.__main__ import json_schema
from handrail.spec.formats import read
from tests.kit import PEERS, launch_spec, write


def test_plan_shows_all_and_starts_nothing(cli, repo):
    project = repo({"src/a.py": ""})
    tasks = [
        {"id": "wide", "writes": "src/**", "check": "touch checked"},
        {"id": "narrow", "writes": "src/a.py"},
        {"id": "docs", "writes": "docs", "after": ["wide"]},
    ]
    path = launch_spec(
        {"agent_id": "a", "command": ["touch", "ran"], "handoff": "go\x1b[2J", "skill": "dig"},
        *("b", "c", "reviewer"),
        orchestration=PEERS,
        limits={"max_usd": 20, "max_steps": 30},
        workspace={"repo": str(project.path), "setup": "touch set-up"},
        tasks=tasks,
    )
    before = {*Path().iterdir()}
    shown, plan = cli("plan", path), json.loads(cli("plan", path, "--json").stdout)
    assert {*Path().iterdir()} == before and project.git("branch", "--list", "handrail/*") == ""
    assert plan["roles"][0].keys() >= {"agent_id", "role_id", "lane_id", "lane", "scope", "hints"}
    assert (len(plan["contract"]["peer_lanes"]), plan["contract"]["deferred"]) == (2, ["reviewer"])
    assert [task["wave"] for task in plan["tasks"]] == [1, 1, 2]
    assert plan["overlaps"] == [{"writes": ["src/**", "src/a.py"], "tasks": ["wide", "narrow"]}]
    bounds = plan["bounds"]
    assert (bounds["turns"], bounds["usd"], bounds["seconds"]) == (30, 20, 24 * 3600)
    words = " ".join(shown.stdout.split())
    assert shown.returncode == 0 and "\x1b" not in words
    for part in [
        "reviewer reviewer, deferred",
        "skill: dig",
        "wave 2 docs after: wide",
        "wide, narrow: src/** and src/a.py",
        "turns 30 by max_steps; 7 if all goes well dollars $20.00",
        "there is no agent for b, c, reviewer",
    ]:
        assert part in words


@pytest.mark.parametrize(
    ("role", "limits", "bounds"),
    [
        ({}, {}, {"turns": 2 * (3 + 8) * 102, "usd": None, "tokens": None, "seconds": 86400}),
        ({}, {"max_task_usd": 2, "max_tasks": 5, "max_usd": 11}, {"turns": 110, "usd": 10}),
        ({"max_steps": 4, "max_usd": 1.5}, {"max_usd": 2}, {"turns": 4, "usd": 1.5}),
        ({}, {"max_steps": 4, "turn_seconds": 10, "check_seconds": 5}, {"seconds": 60}),
        ({"command": None, "model": "openai:o3"}, {"max_steps": 1}, {"seconds": 86400}),
    ],
)
def test_the_worst_case_is_the_tightest_cap(role, limits, bounds):
    tasks = [{"id": "t", "check": "true"}, {"id": "u"}]
    path = launch_spec({"agent_id": "a", "command": "true", **role}, tasks=tasks, limits=limits)
    assert load_spec(path).plan().bounds.model_dump(include={*bounds}) == bounds


def test_only_max_seconds_bounds_a_run_that_may_repeat_its_guard_and_its_hooks(repo):
    workspace = {"repo": str(repo({"a": ""}).path), "guard": "true"}
    role, limits = {"agent_id": "a", "command": "true"}, {"max_steps": 1}
    path = launch_spec(role, tasks=[{"id": "t", "writes": "a"}], workspace=workspace, limits=limits)
    assert load_spec(path).plan().bounds.by["seconds"] == "max_seconds"


def test_the_plan_notes_a_setting_of_a_cli_that_the_role_does_not_use():
    path = launch_spec({"agent_id": "a", "command": "true", "cli_pays": "key"})
    assert load_spec(path).unused == ["`cli_pays` of a has no effect, as its agent is not a `cli`"]


def test_the_plan_notes_what_would_stop_a_run():
    roles = [{"agent_id": "a", "command": "pyhton x.py", "max_steps": 1}]
    notes = load_spec(launch_spec(*roles, tasks=[{"each": [1, 2], "role": "a"}])).plan().notes
    assert "a needs at least 2 turns, and its share is 1" in notes
    assert "a run would be refused: role 'a': no executable command 'pyhton' was found" in notes


def test_a_run_that_goes_well_takes_the_fewest_turns_that_were_planned():
    path = launch_spec("a", "b", "c", "reviewer", orchestration=PEERS, rubric="Fits")
    spec = load_spec(path, "true", "Ship")
    assert spec.team.run(spec.goal).spend.steps == spec.plan().bounds.fewest_turns == 6


GLOBS = st.lists(
    st.sampled_from(["a", "b", "*", "**", "*.py", "a.py", "a*", "[ab]"]), min_size=1, max_size=3
)


@given(st.sets(GLOBS.map("/".join), max_size=8))
def test_the_plan_finds_the_overlaps_that_the_scheduler_does(globs):
    slowly = {frozenset(pair) for pair in combinations(globs, 2) if overlap(pair[:1], pair[1:])}
    assert {*map(frozenset, overlapping_pairs(zip(globs)))} == slowly


def test_init_writes_a_spec_that_runs_and_overwrites_nothing(cli):
    assert cli("init").returncode == 0
    spec = load_spec("handrail.toml")
    assert spec.team.run(spec.goal).status == "done"
    write(".", {"handrail.toml": "mine"})
    again = cli("init")
    assert (again.returncode, Path("handrail.toml").read_text()) == (2, "mine")


def test_the_shipped_schema_is_current(cli):
    """To update schema.json, replace it with the output of `python -m handrail.spec`."""
    assert json.loads(cli("schema").stdout) == json_schema()


def test_help_lists_the_fields_and_the_schema_has_neither_that_list_nor_the_example():
    shown = pydoc.render_doc(Task)
    assert "priority: Tasks with a higher priority start first." in shown and ">>>" in shown
    schemas = json.dumps([json_schema(), Split.model_json_schema()])
    assert "Fields:" not in schemas and ">>>" not in schemas


def test_the_schema_takes_good_specs_and_marks_bad_ones():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    is_valid = jsonschema.Draft202012Validator(json_schema()).is_valid
    role = {"agent_id": "a", "handoff": "go", "skill": {"required_skill": "x"}, "command": "a b"}
    good = {"$schema": "s", "goal_id": "g", "agents": [role], "orchestration": PEERS}
    assert is_valid(read(Path(str(files("handrail.spec") / "starter.toml"))))
    assert is_valid(good | {"tasks": [{"each": "*.py", "writes": "{path}"}]})
    for bad in [{"task": []}, {"tasks": [{}]}, {"limits": {"max_usd": 0}}, {"agents": [{}]}]:
        assert not is_valid(good | bad)
    write(".", {"spec.json": json.dumps(good)})
    assert load_spec("spec.json").goal.id == "g"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("handrail pl", "plan"), ("handrail run spec.toml --tmux-s", "--tmux-socket")],
)
def test_bash_completes_commands_and_flags(typed, offered, cli):
    script = f"""{cli("completion", "bash").stdout}
        COMP_LINE="{typed}"; COMP_WORDS=($COMP_LINE); COMP_POINT=${{#COMP_LINE}}
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        $(complete -p handrail | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(
        ["bash"], input=script, capture_output=True, text=True
    ).stdout.split() == [offered]


@pytest.mark.slow
def test_zsh_takes_the_script_when_it_is_sourced(cli):
    script = cli("completion", "zsh").stdout
    given = f"autoload -U compinit; compinit -u -D\n{script}\nwhence -w $_comps[handrail]"
    ran = subprocess.run(["zsh", "-f"], input=given, capture_output=True, text=True)
    assert ran.stdout.endswith("handrail: function\n")
