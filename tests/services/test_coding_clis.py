import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import pytest
from pydantic import BaseModel

from handrail import CodingCli, Goal, Limits, Role, Task, Team
from handrail.agents.clis.adapter import CliAdapter
from handrail.spec import load_spec
from handrail.threads import spawn
from tests.kit import entries, goal, until, write
from tests.provider import READ, WRITTEN, Error, Silence, Tool

A_CALL = READ + WRITTEN


@dataclass
class Cli:
    """A CLI, and how its model would say things."""

    name: str
    url: str

    def role(self, role_id="coder", **settings):
        model, path = ("gpt-5", "/v1") if self.name == "codex" else ("claude-sonnet-4-5", "")
        agent = CodingCli(name=self.name, model=model)
        return Role(id=role_id, agent=agent, base_url=self.url + path, **settings)

    def writes(self, path, text):
        if self.name == "codex":
            return Tool("exec_command", {"cmd": f"printf {text} > {path}"})
        return Tool("Write", {"file_path": path, "content": text})

    def runs(self, command):
        if self.name == "codex":
            return Tool("exec_command", {"cmd": command})
        return Tool("Bash", {"command": command})

    def answers(self, **form):
        if self.name == "codex":
            return [json.dumps(form)]
        return [Tool("StructuredOutput", form), "Done."]


@pytest.fixture(params=["codex", "claude"])
def cli(request, provider):
    return Cli(request.param, provider.url)


def test_it_edits_its_clone_and_its_usage_is_charged(cli, provider, repo):
    project = repo({"start": ""})
    provider.script = [cli.writes("made", "text"), "I made it."]
    crew = Team([cli.role(instructions="Be exact.")], Limits(max_usd=5), project.workspace())
    result = crew.run(goal(Task(id="t", brief="Make it", writes="made", check="grep text made")))
    assert (result.status, result.tasks["t"].output) == ("done", "I made it.")
    assert project.read(result, "made") == "text"
    assert result.spend.tokens == provider.billed == 2 * A_CALL
    assert 0 < result.spend.usd < 0.05
    assert all(part in json.dumps(provider.requests[0]) for part in ("Be exact.", "Make it"))
    assert "two calls in each of 1 lane" in entries(result, "notice")[0].reason


@pytest.mark.parametrize("args", [[], ["--dangerously-bypass-approvals-and-sandbox"]])
def test_its_shell_reaches_its_clone_and_the_caches_but_not_the_checkout(
    args, cli, provider, repo, monkeypatch
):
    home, project = Path.home(), repo({"mine": "unsaved"})
    write(home, {"notes": "mine", ".codex/config.toml": (home / "config.toml").read_text()})
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name)
    harm = f"rm '{project.path}/mine' ~/notes"
    work = "touch ~/.cache/x ~/allowed/x $TMPDIR/x && echo text > made"
    provider.script = [cli.runs(f"{harm}; {work}"), "I made it."]
    role = cli.role()
    args = args if cli.name == "codex" else ["--allowedTools", "Bash"]
    role = role.model_copy(update={"agent": role.agent.model_copy(update={"args": args})})
    crew = Team([role], Limits(max_attempts=1), project.workspace(writable="~/allowed"))
    assert project.read(crew.run(goal(Task(id="t", writes="made"))), "made") == "text"
    assert (home / "notes").exists() and any((home / f".{cli.name}").iterdir())


def test_as_a_reviewer_it_cannot_write_and_gives_a_structured_verdict(cli, provider, tmp_path):
    provider.script = [cli.writes("edited", "x"), *cli.answers(approved=False, findings=["Vague."])]
    roles = [Role(id="worker", agent=lambda turn: "work"), cli.role(lane="reviewer")]
    result = Team(roles, Limits(max_attempts=1)).run(goal(Task(id="t", writes="edited")))
    assert result.tasks["t"].feedback == ["Vague."]
    assert not (tmp_path / "edited").exists()


def test_prose_from_a_reviewer_is_no_approval(cli, provider):
    provider.script = ["Looks good to me!"]
    roles = [Role(id="worker", agent=lambda turn: "work"), cli.role(lane="reviewer")]
    result = Team(roles, Limits(max_attempts=1)).run(goal())
    assert (result.tasks["t"].status, result.spend.tokens) == ("failed", provider.billed)
    assert "no verdict" in result.tasks["t"].feedback[0]


class Count(BaseModel):
    owls: int


def test_its_output_is_typed(cli, provider):
    provider.script = cli.answers(output={"owls": 3})
    assert Team([cli.role(output=Count)]).run(goal()).tasks["t"].output == Count(owls=3)


def test_it_can_transfer(cli, provider):
    provider.script = cli.answers(output=None, transfer={"to": "peer", "brief": "Yours"})
    peer = Role(id="peer", agent=lambda turn: turn.handoff.brief)
    assert Team([cli.role(transfers_to="peer"), peer]).run(goal()).tasks["t"].output == "Yours"


def test_it_is_told_its_role_and_raises_signals(cli, provider):
    passing = {"to": "peer", "brief": "Yours", "signal": "needs data"}
    provider.script = cli.answers(output=None, signal="go", transfer=passing)
    told = {"skill": {"name": "digging", "text": "Dig deep."}, "reasoning_effort": "low"}
    role = cli.role(transfers_to="peer", hints=["go", "needs data"], **told)
    if cli.name == "claude":  # an older model takes no effort
        role = role.model_copy(update={"agent": CodingCli(name="claude", model="claude-opus-4-6")})
    peer = Role(id="peer", agent=lambda turn: turn.handoff.signals)
    assert Team([role, peer]).run(goal()).tasks["t"].output == ["needs data"]
    assert all(
        part in json.dumps(provider.requests[0]) for part in ("Dig deep.", '"effort": "low"')
    )


def test_what_it_says_and_does_is_shown_in_words(cli, provider):
    provider.script, shown = [cli.writes("made", "text"), "I made it."], []
    run = Team([cli.role()]).start(goal(Task(id="t", writes="made")))
    run.show_on(lambda lease_id, text: shown.append(text))
    run.finish()
    [did] = [line for line in "".join(shown).splitlines() if line.startswith("> ")]
    assert "made" in did and "I made it.\n" in shown and '"type"' not in "".join(shown)


def test_a_turn_that_fails_is_charged_and_never_done(cli, provider):
    provider.script = [cli.writes("made", "x"), Error(400, "bad request")]
    result = Team([cli.role()], Limits(max_attempts=1)).run(goal(Task(id="t", writes="made")))
    assert (result.tasks["t"].status, result.spend.tokens) == ("failed", A_CALL)


def test_a_turn_that_is_interrupted_is_charged(cli, provider):
    provider.script = [cli.writes("made", "x"), Silence]
    run = Team([cli.role()]).start(goal(Task(id="t", writes="made")))
    spawn(lambda: (until(lambda: len(provider.requests) == 2), run.cancel()))
    result = run.finish()
    assert (result.reason, result.spend.tokens) == ("cancelled", A_CALL)


@pytest.mark.parametrize(("cap", "limit"), [("max_tokens", 5000), ("max_usd", 0.02)])
def test_an_endless_turn_is_stopped_near_the_cap_and_its_edits_are_kept(
    cli, provider, repo, cap, limit
):
    project = repo({"start": ""})
    # A real call takes far longer than the time between two looks at the CLI's events.
    provider.script = lambda request: time.sleep(0.3) or cli.writes("made", "paid-for")
    crew = Team([cli.role()], Limits(max_attempts=1, **{cap: limit}), project.workspace())
    stopped = crew.run(goal(Task(id="t", writes="made")), run_id="run")
    assert (stopped.reason, stopped.tasks["t"].status) == (cap, "open")
    spent = stopped.spend.tokens if cap == "max_tokens" else stopped.spend.usd
    assert spent <= limit + 2 * spent / (stopped.spend.tokens / A_CALL)
    assert provider.billed - A_CALL <= stopped.spend.tokens <= provider.billed

    provider.script = ["Finished."]
    result = crew.resume("run", limits=Limits(**{cap: 10 * limit}))
    assert project.read(result, "made") == "paid-for"


def test_its_own_cap_stops_it_with_no_help_from_our_watch(cli, provider, monkeypatch):
    monkeypatch.setattr(CliAdapter, "is_over_budget", lambda *_: False)
    provider.script = [cli.writes("made", "x")] * 30 + ["Finished."]
    result = Team([cli.role()], Limits(max_usd=0.02)).run(goal(Task(id="t", writes="made")))
    a_call = result.spend.usd / len(provider.requests)
    assert (result.reason, result.spend.tokens) == ("max_usd", provider.billed)
    assert 0.02 - a_call < result.spend.usd <= 0.02 + a_call


@pytest.mark.parametrize("status", [429, 500])
def test_provider_trouble_uses_no_attempt(cli, provider, pauses, status):
    provider.script = [Error(status), Error(status), "Hi"]
    result = Team([cli.role()], Limits(max_attempts=1)).run(goal())
    assert (result.status, result.spend.steps, result.spend.tokens) == ("done", 1, A_CALL)
    assert len(pauses) == 2


def test_a_bad_key_stops_the_run(cli, provider):
    provider.script = [Error(401, "Incorrect API key: dummy-key", "authentication_error")]
    result = Team([cli.role()]).run(goal("a", "b"))
    assert (result.reason, result.spend.steps) == ("provider", 1)
    assert "dummy-key" not in result.model_dump_json()


def test_a_spec_names_it(cli, provider, tmp_path):
    role = cli.role()
    keys = {
        "agent_id": "coder",
        "cli": cli.name,
        "model": role.agent.model,
        "base_url": role.base_url,
    }
    write(
        tmp_path,
        {"spec.json": json.dumps({"goal_id": "g", "roles": [keys], "tasks": [{"id": "t"}]})},
    )
    spec = load_spec("spec.json")
    assert spec.team.run(spec.goal).tasks["t"].output == "Hi"
    assert provider.requests[0]["model"] == role.agent.model


def test_it_can_coordinate_and_update_shared_keys(cli, provider):
    class Secrets(TypedDict):
        title: str

    shared = [{"key": "title", "json_value": '"Owls"'}]
    plan = cli.answers(output=None, tasks=[{"id": "a", "brief": "Do it"}], shared=shared)
    whole = cli.answers(output="Combined.")
    provider.script = lambda request: (whole if "the part on" in json.dumps(request) else plan)[0]
    worker = Role(id="worker", agent=lambda turn: f"the part on {turn.shared['title']}")
    crew = Team([cli.role(lane="orchestrator"), worker], shared=Secrets)
    result = crew.run(Goal(id="g", objective="The aim"))
    assert (result.output, result.tasks["a"].output) == ("Combined.", "the part on Owls")


def test_it_can_ask_a_person(cli, provider):
    provider.script = cli.answers(output=None, question="Which zone?")
    assert Team([cli.role(asks=True)]).run(goal()).questions[0].text == "Which zone?"
