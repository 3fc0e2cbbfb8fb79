"""Each spec in docs/coding-agents.md, with the real coding agent."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from handrail import InputError, Limits, Role, Team
from handrail.calls.routes import Route
from handrail.spec import load_spec
from tests.kit import goal, write
from tests.pages import ROOT, blocks
from tests.provider import Reply, Tool

pytestmark = pytest.mark.usefixtures("no_other_host")

ROLES = [
    tomllib.loads(code)["roles"][0]
    for kind, code in blocks(ROOT / "docs/coding-agents.md")
    if kind == "toml"
]
STEPS, CAP = 8, 100_000


def program_of(role):
    return role.get("cli") or role["command"][0]


def runs(program, command):
    return {
        "codex": Tool("exec_command", {"cmd": command}),
        "claude": Tool("Bash", {"command": command}),
        "gemini": Tool("run_shell_command", {"command": command}),
        "opencode": Tool("bash", {"command": command, "description": "Work"}),
    }[program]


@pytest.fixture(autouse=True)
def addresses(programs, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", provider.url)
    monkeypatch.setenv("GEMINI_API_KEY", "dummy-key")


@pytest.mark.parametrize(
    "role", ROLES, ids=lambda role: "cli-" * ("cli" in role) + program_of(role)
)
def test_it_edits_its_clone_under_a_hard_cap_and_is_resumed_without_paying_again(
    role, provider, repo
):
    def model(request):
        text = json.dumps(request)
        # As real models do, it names each file by its full path, which changes with the clone.
        clone = re.findall(r"(?<!\(was )(?<![\w/-])/[\w/.-]*/work/repo 0", text)[-1]
        step = next((n for n in range(STEPS) if f"/made{n}'" not in text), None)
        command = f"touch '{clone}/made{step}'"
        said = "Finished." if step is None else runs(program_of(role), command)
        return Reply(said, read=15_000)

    provider.script, project = model, repo({"start": ""})
    keys = {
        "goal_id": "g",
        "roles": [role],
        "tasks": [{"id": "t", "brief": "Make the files", "writes": "made*"}],
        "workspace": {"repo": str(project.path)},
        "limits": {"max_tokens": CAP, "max_attempts": 1},
    }
    write(".", {"spec.json": json.dumps(keys)})
    spec = load_spec("spec.json")
    stopped = spec.team.run(spec.goal, run_id="run")
    assert stopped.reason == "max_tokens"
    assert 0.8 * CAP < provider.billed == stopped.spend.tokens <= CAP

    result = spec.team.resume("run", limits=Limits(max_tokens=10 * CAP))
    assert (result.status, result.tasks["t"].output) == ("done", "Finished.")
    assert [project.read(result, f"made{n}") for n in range(STEPS)] == [""] * STEPS
    assert (len(provider.requests), result.spend.tokens) == (STEPS + 1, provider.billed)

    recording = spec.team.open("run").save("run.jsonl")
    assert spec.team.rerun(recording).tasks == result.tasks
    assert len(provider.requests) == STEPS + 1


@pytest.mark.parametrize(
    ("program", "settings", "advice"),
    [
        ("codex", {}, "Use `cli: codex`"),
        ("claude", {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1"}}, "Use `cli: claude`"),
        ("gemini", {"security": {"auth": {"selectedType": "oauth-personal"}}}, "gemini-api-key"),
        ("opencode", {}, "--model openai/"),
        ("gemini", {}, "does not start with the gateway's address"),
    ],
)
def test_a_command_that_would_not_use_the_gateway_is_refused(program, settings, advice):
    files = ("settings.json", ".gemini/settings.json")
    write(Path.home(), dict.fromkeys(files, json.dumps(settings)))
    with pytest.raises(InputError, match=advice):
        Team([Role(id="coder", agent=[program, "{prompt}"])], Limits(max_usd=1)).run(goal())


def test_opencodes_path_for_anthropic_gets_its_version():
    route = Route("https://api.anthropic.com", {}, takes_limit=True, reservations=())
    urls = {route.url_of(path) for path in ("/messages", "/v1/messages")}
    assert urls == {"https://api.anthropic.com/v1/messages"}
