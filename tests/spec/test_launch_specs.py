"""Launch specs: their keys, their skills, and what the command line adds to them."""

import json
import sys
from pathlib import Path

import pytest

from handrail import CodingCli, Divergence, InputError
from handrail.spec import Spec, load_spec
from tests.kit import entries, launch_spec, write


def planned(*roles, **keys):
    return load_spec(launch_spec(*roles, **keys)).plan().roles


def test_a_role_needs_only_its_agent_id():
    spec = load_spec(launch_spec({"agent_id": "solo"}, goal_id="Two Words/7"))
    [role] = spec.plan().roles
    assert (role.role_id, role.lane_id, role.lane) == ("solo", "solo", "worker")
    assert (role.scope, role.hints, role.skill, role.agent) == ("", [], None, None)
    assert spec.goal.id == "Two Words/7"


@pytest.mark.parametrize(
    ("keys", "role_id", "lane_id"),
    [
        ({"role_id": "job"}, "job", "job"),
        ({"lane_id": "left"}, "left", "left"),
        ({"role_id": "job", "lane_id": "left"}, "job", "left"),
        ({"role_id": " ", "lane_id": None}, "x", "x"),
    ],
)
def test_the_ids_stand_in_for_each_other(keys, role_id, lane_id):
    [role] = planned({"agent_id": "x", **keys})
    assert (role.agent_id, role.role_id, role.lane_id) == ("x", role_id, lane_id)


@pytest.mark.parametrize(
    ("keys", "scope"),
    [
        ({"scope": "one", "agent_scope": "two", "responsibility": "three"}, "one"),
        ({"scope": " ", "agent_scope": "two", "responsibility": "three"}, "two"),
        ({"responsibility": "three"}, "three"),
    ],
)
def test_the_first_scope_that_is_given_counts(keys, scope):
    assert planned({"agent_id": "x", **keys})[0].scope == scope


@pytest.mark.parametrize(
    ("keys", "hints"),
    [
        ({"handoff": "a, b", "handoff_hints": ["c"], "interaction_hints": ["d"]}, ["a, b"]),
        ({"handoff": [], "handoff_hints": ["c"], "interaction_hints": ["d"]}, ["c"]),
        ({"handoff": "", "interaction_hints": "d"}, ["d"]),
        ({"handoff": " \t", "handoff_hints": ["c"]}, ["c"]),
        ({"handoff": [" ", None], "handoff_hints": [" c ", "", 4]}, ["c", "4"]),
    ],
)
def test_hints_come_from_the_first_key_that_is_not_blank(keys, hints):
    assert planned({"agent_id": "x", **keys})[0].hints == hints


@pytest.mark.parametrize(
    ("keys", "read"),
    [
        ({"agents": ["a"]}, "a"),
        ({"roles": [], "agents": [], "lanes": ["b"]}, "b"),
        ({"roles": ["c"], "agents": ["a"]}, "c"),
    ],
)
def test_agents_or_lanes_stand_in_for_roles(keys, read):
    tables = {key: [{"agent_id": name} for name in names] for key, names in keys.items()}
    plan = load_spec(launch_spec(**tables)).plan()
    assert [role.agent_id for role in plan.roles] == [read]
    assert ("`agents` is not read, as there are `roles`" in plan.notes) == (read == "c")


@pytest.mark.parametrize("default", ["default_reasoning_effort", "reasoning_effort"])
def test_reasoning_effort_has_a_default(default):
    roles = planned("a", {"agent_id": "b", "reasoning_effort": "LOW"}, **{default: "Medium"})
    assert [role.reasoning_effort for role in roles] == ["medium", "low"]


@pytest.mark.parametrize(
    ("keys", "lane"),
    [
        ({"agent_id": "Reviewer"}, "reviewer"),
        ({"agent_id": "r-1", "role_id": "reviewer"}, "reviewer"),
        ({"agent_id": "reviewer", "lane": "worker"}, "worker"),
        ({"agent_id": "reviewer-of-books"}, "worker"),
    ],
)
def test_a_role_called_reviewer_reviews_unless_it_says_otherwise(keys, lane):
    assert planned("writer", keys)[1].lane == lane


@pytest.mark.parametrize(
    ("skill", "name", "text"),
    [
        ("digging", "digging", ""),
        ({"required_skill": "digging"}, "digging", ""),
        ("skills/dig deep/SKILL.md", "dig deep", "Größe\nzählt"),
        ("skills/dig deep", "dig deep", "Größe\nzählt"),
        ({"required_skill": "own", "source": "skills/dig deep/SKILL.md"}, "own", "Größe\nzählt"),
        ("", None, None),
    ],
)
def test_a_skill_reaches_the_agent_even_once_its_file_is_gone(skill, name, text, monkeypatch):
    write(".", {"skills/dig deep/SKILL.md": "\ufeffGröße\r\nzählt"})
    path = Path(launch_spec({"agent_id": "a", "skill": skill, "command": ["cat"]})).absolute()
    monkeypatch.chdir("skills")
    stored = json.loads(json.dumps(load_spec(path, objective="Dig").stored))
    Path("dig deep/SKILL.md").unlink()
    spec = Spec.from_stored(stored)
    envelope = json.loads(spec.team.run(spec.goal).tasks["a"].output)
    assert (spec.plan().roles[0].skill, envelope["skill"]) == (name, name)
    assert envelope["skill_text"] == text


@pytest.mark.parametrize(
    ("roles", "keys", "message"),
    [
        (["a", "b", "a"], {}, r"roles\[2\]\.agent_id: 'a' is already the id of roles\[0\]"),
        ([{"role_id": "job"}], {}, r"roles\[0\]\.agent_id: Field required"),
        (["a"], {"goal_id": " "}, "goal_id: must not be blank"),
        ([], {}, "roles: give at least one"),
        ([{"agent_id": "a", "skill": "gone/SKILL.md"}], {}, "skill of role 'a': .*gone/SKILL.md"),
        ([{"agent_id": "a", "skill": {"requires_skill": "x"}}], {}, "mean 'required_skill'"),
        ([{"agent_id": "a", "handof": "x"}], {}, r"roles\[0\]: .* mean 'handoff'\? \(at line 6\)"),
        ([{"agent_id": "a", "reasoning_effort": "hgih"}], {}, r"reasoning_effort: .*'high'"),
    ],
)
def test_a_bad_launch_spec_is_refused_by_name(roles, keys, message, cli):
    with pytest.raises(InputError, match=rf"^launch\.json: .*{message}"):
        load_spec(launch_spec(*roles, **keys))


def test_tasks_and_transfers_may_name_a_role_by_its_role_id():
    passes = ["echo", '{"kind": "transfer", "to": "Builder", "output": "notes"}']
    roles = [
        {"agent_id": "s-1", "role_id": "scout", "command": passes, "transfers_to": "builder"},
        {"agent_id": "b-1", "role_id": "builder", "command": ["echo", "built"]},
    ]
    spec = load_spec(launch_spec(*roles, tasks=[{"id": "t", "role": "scout"}]))
    result = spec.team.run(spec.goal)
    assert [entry.role for entry in entries(result, "assigned")] == ["s-1", "b-1"]


def test_with_no_tasks_each_worker_gets_one_and_the_reviewer_reviews():
    roles = [{"agent_id": "a", "scope": "The parser"}, "b", "reviewer"]
    spec = load_spec(launch_spec(*roles), agent="true", objective="Ship it")
    assert [(t.id, t.role, t.brief) for t in spec.goal.tasks] == [
        ("a", "a", "The parser"),
        ("b", "b", "Ship it"),
    ]
    result = spec.team.run(spec.goal)
    assert (result.status, len(entries(result, "approved"))) == ("done", 2)


@pytest.mark.parametrize(
    ("given", "agent"),
    [
        ("Codex", CodingCli(name="codex")),
        ("openai:o3", "openai:o3"),
        ("ollama:qwen3:8b", "ollama:qwen3:8b"),
        ("json:dumps", json.dumps),
        ("my-agent --fast 'two words'", ["my-agent", "--fast", "two words"]),
    ],
)
def test_the_agent_that_is_given_fills_only_the_roles_with_none(given, agent, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    spec = load_spec(launch_spec("a", {"agent_id": "b", "command": ["own"]}), agent=given)
    assert [role.agent for role in spec.team.roles] == [agent, ["own"]]


@pytest.mark.slow
def test_run_asks_for_what_is_left_out_and_keeps_it_for_a_resume_and_a_replay(cli):
    script = "import json; print(json.loads(input())['handoff']['objective'])"
    spec = json.dumps({"goal_id": "g", "agents": [{"agent_id": "a"}, {"agent_id": "b"}]})
    write(".", {"agent.py": script, "specs/s.json": spec[:-1] + ', "limits": {"max_steps": 1}}'})
    refused = cli("run", "specs/s.json")
    assert refused.returncode == 2 and not Path(".handrail").exists()
    assert "no agent for a, b: give --agent" in refused.stderr and "--objective" in refused.stderr
    given = ["--agent", "python agent.py", "--objective", "- Ship it", "--run-id", "r"]
    assert cli("run", "specs/s.json", *given).returncode == 1
    resumed = cli("resume", "r", "--max-steps", "2", "--json")
    assert json.loads(resumed.stdout)["tasks"]["b"]["output"] == "- Ship it"
    assert "has changed" not in resumed.stderr
    assert cli("replay", "r").returncode == 0


@pytest.mark.parametrize(
    "change", [{"scope": "more"}, {"skill": "new"}, {"reasoning_effort": "low"}, {"hints": ["go"]}]
)
def test_a_replay_notices_what_a_role_is_told(change):
    def loaded(**keys):
        return load_spec(launch_spec({"agent_id": "a", **keys}, tasks=[{"id": "t"}]), "true")

    loaded().team.run(loaded().goal, "db", "r")
    with pytest.raises(Divergence, match=rf"roles\.a\.{next(iter(change))}"):
        loaded(**change).team.replay("r", "db")


def test_a_loopx_spec_runs_and_each_key_is_honoured_or_said_to_have_no_effect():
    write(".", {"skills/dig/SKILL.md": "Dig deep"})
    idle = {
        "worker_turn_command": "touch ran",
        "worker_loop_command": "touch ran",
        "tick_rounds": 2,
        "tick_sleep_seconds": 1,
        "role_profile_ref": "digger_v0",
        "workspace": "elsewhere",
        "project": "elsewhere",
        "responsibility": "The garden",
    }
    profile = {"output_language": "de", "worker_skill_source": "skills/dig/SKILL.md", "depth": 3}
    roles = [
        {"agent_id": "a", "scope": "The hole", "role_profile": profile, **idle},
        {"agent_id": "b", "output_language": "zh-CN", "instructions": "Be brief"},
    ]
    path = launch_spec(*roles, schema_version="generic_multi_agent_launch_spec_v0")
    spec = load_spec(path, agent="cat", objective="Dig")
    assert {note.split("`")[1] for note in spec.plan().notes if "no effect" in note} == set(idle)
    stored = Spec.from_stored(json.loads(json.dumps(spec.stored)))
    a, b = (json.loads(task.output) for task in stored.team.run(stored.goal).tasks.values())
    assert json.dumps(profile) in a["instructions"] and a["instructions"].endswith("language: de")
    assert b["instructions"].startswith("Be brief") and b["instructions"].endswith("zh-CN")
    assert a["skill_text"] == "Dig deep" and not Path("ran").exists()


def test_another_kind_of_loopx_document_is_refused_by_its_version():
    with pytest.raises(InputError, match=r"schema_version: .*generic_multi_agent_launch_spec_v0"):
        load_spec(launch_spec("a", schema_version="multi_agent_visible_launcher_v0"))
