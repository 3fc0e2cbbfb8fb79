import json
import sys

import pytest

from handrail import Goal, InputError, Limits, Task
from handrail.spec import Spec, load_spec
from tests.kit import write

DATA = {
    "goal_id": "repair",
    "constraints": ["Größe zählt"],
    "limits": {"max_children": 4, "max_usd": 2.5},
    "workspace": {"repo": "../code", "protected": ["tests/**"]},
    "roles": [{"agent_id": "fixer", "command": ["echo", "two words"]}],
    "tasks": [{"id": "1.10", "check": "true"}, {"id": "no", "after": ["1.10"]}],
}
TOML = """
goal_id = "repair"
constraints = ["Größe zählt"]
limits = { max_children = 4, max_usd = 2.5 }
workspace = { repo = "../code", protected = ["tests/**"] }
roles = [{ agent_id = "fixer", command = ["echo", "two words"] }]
tasks = [{ id = 1.10, check = "true" }, { id = "no", after = 1.10 }]
"""
YAML = """
goal_id: repair
objective:
constraints: Größe zählt
limits: {max_children: 4, max_usd: 2.5}
workspace:
  repo: ../code
  protected: tests/**
roles:
  - {agent_id: fixer, lane: Worker, command: echo "two words"}
tasks:
  - {id: 1.10, check: true}
  - {id: no, after: 1.10}
"""


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"), [("a.json", json.dumps(DATA)), ("a.TOML", TOML), ("a.yml", YAML)]
)
def test_every_format_gives_the_same_team_and_goal_also_once_stored(name, text, saved, tmp_path):
    write(tmp_path, {f"specs/{name}": saved(text)})
    loaded = load_spec(f"specs/{name}")
    for spec in (loaded, Spec.from_stored(json.loads(json.dumps(loaded.stored)))):
        tasks = [Task(id="1.10", check="true"), Task(id="no", after=["1.10"])]
        assert spec.goal == Goal(id="repair", constraints=["Größe zählt"], tasks=tasks)
        assert spec.team.limits == Limits(max_children=4, max_usd=2.5)
        assert spec.team.workspace.repo == tmp_path.resolve() / "code"
        assert [role.agent for role in spec.team.roles] == [["echo", "two words"]]


def test_a_spec_as_people_type_it_gives_the_clean_ones_plan():
    typed = """
        goal_id: 2026
        limits: {max_tokens: 1e6}
        orchestration: {mode: Multi_SubAgent, spawn_allowed: "True", max_children: "3"}
        roles:
          - {agent_id: no, cli: Claude, handoff_hints: go, splits: "false", lane: WORKER}
        tasks: {each: [1.10], approval: No}
    """
    clean = {
        "goal_id": "2026",
        "limits": {"max_tokens": 1_000_000},
        "orchestration": {"mode": "multi_subagent", "spawn_allowed": True, "max_children": 3},
        "roles": [{"agent_id": "no", "cli": "claude", "handoff_hints": ["go"]}],
        "tasks": [{"id": "1.10"}],
    }
    write(".", {"typed.YAML": typed, "clean.json": json.dumps(clean)})
    assert load_spec("typed.YAML").plan() == load_spec("clean.json").plan()


def changed(**keys):
    return json.dumps(DATA | keys)


def with_role(**keys):
    return changed(roles=[{"agent_id": "a", **keys}])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "", "must end in one of .json"),
        ("a.json", '{"goal_id": ', "line 1"),
        ("a.toml", "goal_id = ", "Invalid value"),
        ("a.yaml", "a: [1\nb: 2", "line 2"),
        ("a.toml", "\ngoal_id =\xa0'g'", "line 2 has a no-break space"),
        ("a.yaml", "goal_id: g\ntasks: [{each: a, writes: {path}}]", "brace needs quotes"),
        ("a.yaml", "goal_id: g\ntasks: [{id: a, writes: '{path}'}]", "it has no `each`"),
        ("a.yaml", "goal_id: g\nroles: [a]", r"roles\[0\]: must be a table"),
        ("a.yaml", "max_children: 2", r"belongs in the table `limits` \(at line 1\)"),
        ("a.json", with_role(skill=["a"]), r"roles\[0\]\.skill: must be a table"),
        ("a.yaml", "", "a spec is a table"),
        ("a.json", "\n", "it is empty"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "as a tag"),
        ("a.yaml", "goal_id: a\ngoal_id: b", "duplicate key"),
        ("a.json", '{"a": {"b": "}"},\n"b": 1, "a": 2}', "duplicate key 'a': line 2 column 9"),
        ("a.toml", "a = 1\na = [\n2]\nb = 3", r"duplicate key 'a' \(at line 3"),
        ("a.toml", "[limits]\n[limits]", "'limits'.* twice .at line 2"),
        ("a.toml", "goal_id = 'g'\n[limit]", r"mean 'limits'\? \(at line 2\)"),
        ("a.json", changed().encode("utf-16"), "save it as UTF-8"),
        ("a.json", changed(limit={}), "unknown key 'limit'; did you mean 'limits'"),
        ("a.json", changed(limits={"max_usd": 0}), r"limits\.max_usd: must be greater than 0"),
        ("a.json", changed(tasks=[{"id": "a", "write": []}]), r"tasks\[0\]: .* mean 'writes'"),
        ("a.json", changed(tasks=[{"brief": "a"}]), r"tasks\[0\]\.id: Field required"),
        ("a.json", changed(tasks=[{"id": "a", "after": "a"}]), "cycle: a after a"),
        ("a.json", changed(tasks=[{"id": "a", "role": "fixr"}]), "did you mean 'fixer'"),
        ("a.json", with_role(command="make && make test"), "no shell reads a command"),
        ("a.json", changed(roles=[{"id": "a"}]), "did you mean 'agent_id'"),
        ("a.json", with_role(command="a", cli="codex"), "only one of command, model, cli, python"),
        ("a.json", with_role(python="nowhere:work"), "cannot import 'nowhere:work'"),
    ],
)
def test_a_bad_spec_gives_one_line_that_names_the_file_and_the_cause(name, text, message, tmp_path):
    write(tmp_path, {name: text})
    with pytest.raises(InputError, match=rf"^{name}: .*{message}") as raised:
        load_spec(name)
    assert "\n" not in str(raised.value)


def test_agents_and_gates_are_imported_from_the_specs_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = "def work(turn): return 'draft'\ndef gate(handoff): return 'No ' + handoff.output"
    role = {"agent_id": "a", "python": "beside_spec:work", "gates": "beside_spec:gate"}
    text = json.dumps({"goal_id": "g", "roles": [role], "tasks": [{"id": "t"}]})
    write(tmp_path, {"sub/beside_spec.py": module, "sub/a.json": text})
    spec = load_spec("sub/a.json")
    assert spec.team.run(spec.goal).tasks["t"].feedback[0] == "No draft"
    assert not (tmp_path / "sub/__pycache__").exists()


def test_a_spec_with_a_coordinator_needs_no_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path, {"shapes.py": "import pydantic\nclass Count(pydantic.BaseModel):\n n: int"})
    plan = '{"kind": "split", "tasks": [{"id": "a", "brief": "Count", "writes": ["src/a"]}]}'
    roles = [
        {"agent_id": "lead", "lane": "orchestrator", "command": ["echo", plan]},
        {"agent_id": "counter", "command": ["echo", '{"n": 3}'], "output": "shapes:Count"},
    ]
    keys = {
        "goal_id": "g",
        "objective": "Count",
        "writes": "src",
        "check": "grep 3",
        "roles": roles,
    }
    write(tmp_path, {"a.json": json.dumps(keys)})
    spec = load_spec("a.json")
    result = spec.team.run(spec.goal)
    assert (result.status, result.tasks["a"].output.n) == ("done", 3)
