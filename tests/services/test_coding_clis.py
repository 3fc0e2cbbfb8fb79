import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import pytest
from pydantic import BaseModel, Field

from handrail import CodingCli, Goal, InputError, Limits, Role, Task, Team, Verdict
from handrail.agents.clis.agent import adapter_for
from handrail.agents.clis.payers import who_pays
from handrail.spec import load_spec
from handrail.threads import spawn
from tests.kit import entries, goal, until, write
from tests.provider import READ, WRITTEN, Error, Reply, Silence, Tool

pytestmark = pytest.mark.usefixtures("no_other_host")

A_CALL = READ + WRITTEN
CAP = Limits(max_tokens=10_000_000)
# Not signed, and read only for its claims: {"email": "a@example.com"}.
ID_TOKEN = "e30.eyJlbWFpbCI6ICJhQGV4YW1wbGUuY29tIn0.e30"


@dataclass
class Cli:
    """A CLI, and how its model would say things."""

    name: str
    url: str

    @property
    def base_url(self):
        return self.url + "/v1" * (self.name == "codex")

    def role(self, role_id="coder", args=(), pays=None, **settings):
        model = "gpt-5" if self.name == "codex" else "claude-sonnet-4-6"
        agent = CodingCli(name=self.name, model=model, args=list(args), pays=pays)
        return Role(id=role_id, agent=agent, **{"base_url": self.base_url, **settings})

    def shell_role(self):
        return self.role(args=[] if self.name == "codex" else ["--allowedTools", "Bash"])

    def log_in(self):
        tokens = {"id_token": ID_TOKEN, "access_token": "dummy-login", "refresh_token": "none"}
        codex = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2100-01-01T00:00:00Z"}
        claude = {"accessToken": "dummy-login", "expiresAt": 4e12, "scopes": ["user:inference"]}
        files = {"auth.json": codex, ".credentials.json": {"claudeAiOauth": claude}}
        write(Path.home(), {name: json.dumps(login) for name, login in files.items()})

    def saved_sessions(self):
        return list(
            Path.home().glob(
                "sessions/**/*.jsonl" if self.name == "codex" else "projects/*/*.jsonl"
            )
        )

    def starts_a_sub_agent(self, prompt):
        if self.name == "codex":
            return Tool("multi_agent_v1.spawn_agent", {"message": prompt})
        return Tool("Agent", {"description": "Help", "prompt": prompt})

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


def only(name):
    return pytest.mark.parametrize("cli", [name], indirect=True)


def credentials(provider):
    """Return every credential that the provider was sent."""
    sent = (each.get(name) for each in provider.headers for name in ("authorization", "x-api-key"))
    return {value.removeprefix("Bearer ") for value in sent if value}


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


@pytest.mark.parametrize(
    ("cli", "args"),
    [("claude", []), ("codex", []), ("codex", ["--dangerously-bypass-approvals-and-sandbox"])],
    indirect=["cli"],
)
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
    role = cli.role(args=args) if args else cli.shell_role()
    crew = Team([role], Limits(max_attempts=1), project.workspace(writable="~/allowed"))
    assert project.read(crew.run(goal(Task(id="t", writes="made"))), "made") == "text"
    assert (home / "notes").exists() and any((home / f".{cli.name}").iterdir())


def test_as_a_reviewer_it_cannot_write_and_gives_a_structured_verdict(cli, provider, tmp_path):
    provider.script = [cli.writes("edited", "x"), *cli.answers(approved=False, findings=["Vague."])]
    roles = [Role(id="worker", agent=lambda turn: "work"), cli.role(lane="reviewer")]
    result = Team(roles, Limits(max_attempts=1)).run(goal(Task(id="t", writes="edited")))
    assert result.tasks["t"].feedback == ["Vague."]
    assert not (tmp_path / "edited").exists() and not cli.saved_sessions()


def test_prose_from_a_reviewer_is_no_approval(cli, provider):
    provider.script = ["Looks good to me!"]
    roles = [Role(id="worker", agent=lambda turn: "work"), cli.role(lane="reviewer")]
    result = Team(roles, Limits(max_attempts=1)).run(goal())
    assert (result.tasks["t"].status, result.spend.tokens) == ("failed", provider.billed)
    assert "no verdict" in result.tasks["t"].feedback[0]


class Count(BaseModel):
    owls: int


class Survey(BaseModel):
    count: Count = Field(description="What was seen.")


def test_its_output_is_typed_with_nested_models(cli, provider):
    provider.script = cli.answers(output={"count": {"owls": 3}})
    result = Team([cli.role(output=Survey)], Limits(max_attempts=1)).run(goal())
    assert result.tasks["t"].output == Survey(count=Count(owls=3))
    assert "What was seen." in json.dumps(provider.requests[0])


@only("claude")
def test_claude_code_may_run_the_check_and_nothing_like_it(cli, provider, tmp_path):
    check = """(sh -c 'echo "é" > checked') && ls check*"""
    commands = [check, f"{check}; sh -c 'touch more'", check.replace("*", "ed; sh -c 'touch more'")]
    seen = []

    def model(request):
        seen.append((tmp_path / "checked").exists())
        return cli.runs(commands.pop(0)) if commands else "Done."

    provider.script = model
    Team([cli.role()]).run(goal(Task(id="t", writes="checked", check=check)))
    assert seen == [False, True, True, True] and not (tmp_path / "more").exists()


@only("claude")
def test_read_only_claude_code_reads_claude_md_but_runs_no_hook(cli, provider, repo, tmp_path):
    hook = {"hooks": [{"type": "command", "command": f"touch {tmp_path}/hooked"}]}
    settings = json.dumps({"hooks": {"SessionStart": [hook]}})
    project = repo({"CLAUDE.md": "Owls are never wrong.", ".claude/settings.json": settings})
    Team([cli.role()], workspace=project.workspace(sandbox=False)).run(goal())
    assert "Owls are never wrong." in json.dumps(provider.requests[0])
    assert not (tmp_path / "hooked").exists()


def test_it_can_transfer(cli, provider):
    provider.script = cli.answers(output=None, transfer={"to": "peer", "brief": "Yours"})
    peer = Role(id="peer", agent=lambda turn: turn.handoff.brief)
    assert Team([cli.role(transfers_to="peer"), peer]).run(goal()).tasks["t"].output == "Yours"


def test_it_is_told_its_role_and_raises_signals(cli, provider):
    passing = {"to": "peer", "brief": "Yours", "signal": "needs data"}
    provider.script = cli.answers(output=None, signal="go", transfer=passing)
    told = {"skill": {"name": "digging", "text": "Dig deep."}, "reasoning_effort": "low"}
    role = cli.role(transfers_to="peer", hints=["go", "needs data"], **told)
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


def test_sub_agents_stay_under_the_cap(cli, provider):
    def model(request):
        said = json.dumps(request.get("input") or request["messages"])
        if "Count owls" not in said:
            helpers.append(request)
            step = cli.runs("pwd")
        elif "Dig on" in said:
            step = cli.runs("sleep 0.2")
        else:
            step = [cli.starts_a_sub_agent("Dig on")] * 2
        return Reply(step, read=len(json.dumps(request)) // 4)

    provider.script, helpers = model, []
    crew = Team([cli.shell_role()], Limits(max_tokens=200_000))
    result = crew.run(goal(Task(id="t", brief="Count owls", writes="x")))
    assert result.reason == "max_tokens" and len(helpers) > 2
    assert 100_000 < provider.billed == result.spend.tokens <= 200_000


def test_no_real_key_reaches_its_shell(cli, provider, tmp_path):
    provider.script = [cli.runs("env > seen"), "Done."]
    Team([cli.shell_role()]).run(goal(Task(id="t", writes="seen")))
    seen = (tmp_path / "seen").read_text()
    assert "PATH=" in seen and "dummy-key" not in seen
    assert credentials(provider) == {"dummy-key"}


def test_after_a_cap_it_resumes_its_session_with_its_edits(cli, provider, repo):
    project, steps = repo({"start": ""}), [cli.writes(f"made{n}", "paid") for n in range(8)]
    provider.script = [Reply(step, read=15_000) for step in [*steps, "Finished."]]
    crew = Team([cli.role()], Limits(max_attempts=1, max_tokens=90_000), project.workspace())
    stopped = crew.run(goal(Task(id="t", writes="made*")), run_id="run")
    assert (stopped.reason, stopped.tasks["t"].status) == ("max_tokens", "open")
    assert 0 < stopped.spend.tokens == provider.billed <= 90_000

    paid = len(provider.requests)
    result = crew.resume("run", limits=CAP)
    assert [project.read(result, f"made{n}") for n in range(8)] == ["paid"] * 8
    assert all(f"made{n}" in json.dumps(provider.requests[paid]) for n in range(paid))
    assert "call_id_0_0" in json.dumps(provider.requests[paid])
    assert (len(provider.requests), result.spend.tokens) == (9, provider.billed)


def test_after_an_interruption_it_resumes_its_session(cli, provider):
    provider.script = [cli.writes("made", "x"), Silence, "Finished."]
    run = (crew := Team([cli.role()])).start(goal(Task(id="t", writes="made")), run_id="run")
    spawn(lambda: (until(lambda: len(provider.requests) == 2), run.cancel()))
    assert run.finish().reason == "cancelled"
    assert crew.resume("run").tasks["t"].output == "Finished."
    assert "call_id_0_0" in json.dumps(provider.requests[2])


@pytest.mark.parametrize("is_session_kept", [True, False])
def test_a_second_attempt_continues_its_session_if_that_is_there(
    cli, provider, repo, is_session_kept
):
    def review(turn):
        for path in [] if is_session_kept else cli.saved_sessions():
            path.unlink()
        return Verdict(turn.handoff.output == "Second try.", ["Too vague."])

    provider.script = ["First try.", "Second try."]
    roles = [cli.role(), Role(id="critic", lane="reviewer", agent=review)]
    crew = Team(roles, Limits(max_attempts=2), repo({"start": ""}).workspace())
    assert crew.run(goal(Task(id="t", brief="Count owls"))).status == "done"
    [_, second] = map(json.dumps, provider.requests)
    assert (second.count("Count owls"), second.count("Too vague.")) == (1, 1)
    assert ('"role": "assistant"' in second) == is_session_kept


def test_a_reply_that_our_limit_cut_off_is_asked_for_again(cli, provider):
    provider.script = [cli.writes("made", "x"), Reply("A whole reply.", written=30_000, pieces=3)]
    roles = [cli.role(), Role(id="idle", agent=lambda turn: until(lambda: provider.requests[2:]))]
    tasks = [Task(id=f"idle{n}", role="idle") for n in range(7)]
    crew = Team(roles, Limits(max_tokens=120_000, max_children=8, max_attempts=1))
    result = crew.run(goal(*tasks, Task(id="t", role="coder", writes="made")))
    assert (result.tasks["t"].output, len(provider.requests)) == ("A whole reply.", 3)
    assert result.spend.tokens == provider.billed


def test_it_makes_no_more_than_max_model_calls(cli, provider):
    provider.script = [cli.writes("made", "x")]
    crew = Team([cli.role(max_model_calls=3)], Limits(max_attempts=1))
    result = crew.run(goal(Task(id="t", writes="made")))
    assert len(provider.requests) == 3 and "max_model_calls" in result.tasks["t"].feedback[0]


def test_its_default_model_works_under_a_dollar_cap(cli, provider):
    role = Role(id="coder", agent=cli.name, base_url=cli.base_url)
    result = Team([role], Limits(max_usd=2)).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == ("Hi", A_CALL)
    assert result.spend.usd > 0


def test_provider_trouble_uses_no_attempt(cli, provider, pauses):
    provider.script = [Error(429), Error(500), "Hi"]
    result = Team([cli.role()], Limits(max_attempts=1)).run(goal())
    assert (result.status, result.spend.steps, result.spend.tokens) == ("done", 1, A_CALL)
    assert len(pauses) == 2


def test_it_waits_until_a_subscriptions_limit_resets(cli, provider, pauses):
    cli.log_in()
    resets = int(time.time()) + 3 * 3600
    if cli.name == "codex":
        error = {"type": "usage_limit_reached", "message": "Limit reached", "resets_at": resets}
        limit = Error(429, body={"error": error})
    else:
        unified = "anthropic-ratelimit-unified"
        headers = {f"{unified}-status": "rejected", f"{unified}-reset": resets}
        limit = Error(429, code="rate_limit_error", headers=headers)
    provider.script = [limit, "Hi"]
    result = Team([cli.role()], Limits(max_attempts=1)).run(goal())
    assert (result.status, result.spend.tokens) == ("done", A_CALL)
    assert sum(pauses) == pytest.approx(3 * 3600, abs=120)
    assert any("waits until" in entry.reason for entry in entries(result, "notice"))


@pytest.mark.parametrize(("pays", "sent"), [(None, "dummy-login"), ("key", "dummy-key")])
def test_its_login_pays_unless_the_user_chooses_the_key(cli, provider, pays, sent):
    cli.log_in()
    result = Team([role := cli.role(pays=pays)], CAP).run(goal())
    assert (result.spend.tokens, credentials(provider)) == (A_CALL, {sent})
    assert ("_API_KEY" if pays else "login (a subscription)") in who_pays(role)
    if cli.name == "codex":  # ChatGPT refuses an output limit
        assert pays or "max_output_tokens" not in provider.requests[0]


def test_a_login_goes_to_its_maker_and_by_default_not_to_a_third_party(cli):
    cli.log_in()
    role = cli.role(base_url=None)
    makers = {
        "codex": "https://chatgpt.com/backend-api/codex",
        "claude": "https://api.anthropic.com",
    }
    assert adapter_for(role, role.agent, Path()).route().upstream == makers[cli.name]
    assert "_API_KEY" in who_pays(cli.role(base_url="https://models.example/v1"))


@pytest.mark.parametrize("pays", ["login", "key"])
def test_a_payer_that_is_missing_is_refused(cli, provider, monkeypatch, pays):
    if pays == "key":
        monkeypatch.delenv("OPENAI_API_KEY" if cli.name == "codex" else "ANTHROPIC_API_KEY")
    with pytest.raises(InputError, match=f"is to be paid by a {pays}"):
        Team([cli.role(pays=pays)]).run(goal())


@only("claude")
def test_with_no_login_and_no_key_the_run_stops(cli, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    result = Team([cli.role()]).run(goal("a", "b"))
    assert (result.reason, result.spend.steps, result.spend.tokens) == ("provider", 1, 0)


@only("claude")
def test_claude_codes_settings_name_the_provider_but_a_repositorys_do_not(cli, provider, repo):
    def settings(name):
        variables = {"ANTHROPIC_BASE_URL": f"{provider.url}/{name}", "ANTHROPIC_API_KEY": name}
        return json.dumps({"env": variables})

    write(Path.home(), {"settings.json": settings("the-users")})
    project = repo({".claude/settings.json": settings("the-repositorys")})
    role = cli.role(base_url=None, args=["--settings", '{"language": "Klingon"}'])
    task = Task(id="t", writes="x", check="true")
    result = Team([role], CAP, project.workspace()).run(goal(task))
    assert (result.spend.tokens, credentials(provider)) == (provider.billed, {"the-users"})
    assert provider.paths == ["/the-users/v1/messages?beta=true"]
    assert "Klingon" in json.dumps(provider.requests)


@only("codex")
def test_codexs_own_provider_is_reached_through_the_gateway(cli, provider, monkeypatch, tmp_path):
    profile = f"""
    model_provider = "my.proxy"
    [model_providers."my.proxy"]
    name = "Mine"
    base_url = "{provider.url}/mine"
    env_key = "MINE"
    supports_websockets = true
    http_headers = {{ x-team = "owls" }}
    """
    write(Path.home(), {"work.config.toml": profile})
    monkeypatch.setenv("MINE", "my-own-key")
    provider.script = [cli.runs("env > seen"), "Done."]
    role = cli.role(base_url=None, args=["--profile", "work"])
    result = Team([role], CAP).run(goal(Task(id="t", writes="seen")))
    assert (result.spend.tokens, credentials(provider)) == (2 * A_CALL, {"my-own-key"})
    assert (provider.paths[0], provider.headers[0]["x-team"]) == ("/mine/responses", "owls")
    assert "my-own-key" not in (tmp_path / "seen").read_text()


@only("codex")
@pytest.mark.parametrize(
    ("limits", "args", "searches"),
    [(Limits(), [], True), (CAP, [], False), (CAP, ["-c", "web_search=live"], True)],
)
def test_under_a_cap_codex_searches_only_if_told_to(cli, provider, limits, args, searches):
    Team([cli.role(args=args)], limits).run(goal())
    assert any(tool["type"] == "web_search" for tool in provider.requests[0]["tools"]) == searches


@pytest.mark.parametrize(
    ("cli", "args", "cause"),
    [
        ("claude", ["--settings", '{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}'], "USE_BEDROCK"),
        ("codex", ["--oss"], "--oss"),
        ("codex", ["-c", "model_provider=ollama"], "model_provider"),
    ],
    indirect=["cli"],
)
def test_a_cli_that_would_escape_its_cap_is_refused(cli, args, cause):
    with pytest.raises(InputError, match=f"cannot be held to its cap, because .*{cause}"):
        Team([cli.role(args=args)], CAP).run(goal())


@only("codex")
def test_with_no_cap_a_cli_that_escapes_is_said_to_be_unmeasured(cli, provider):
    own = f'model_providers.own={{name="own", base_url="{cli.base_url}", env_key="OPENAI_API_KEY"}}'
    result = Team([cli.role(args=["-c", own, "-c", "model_provider=own"])]).run(goal())
    assert (result.status, credentials(provider)) == ("done", {"dummy-key"})
    assert any("past the gateway" in entry.reason for entry in result.ledger)


def test_a_bad_key_stops_the_run(cli, provider):
    provider.script = [Error(401, "Incorrect API key: dummy-key", "authentication_error")]
    result = Team([cli.role()]).run(goal("a", "b"))
    assert (result.reason, result.spend.steps) == ("provider", 1)
    assert "dummy-key" not in result.model_dump_json()


def test_the_plan_says_who_pays_for_each_role(provider, tmp_path):
    Cli("claude", provider.url).log_in()
    roles = [
        {"agent_id": "coder", "cli": "claude"},
        {"agent_id": "other", "cli": "codex", "cli_pays": "key"},
        {"agent_id": "reviewer", "model": "anthropic:claude-sonnet-4-6"},
    ]
    write(tmp_path, {"spec.json": json.dumps({"goal_id": "g", "roles": roles})})
    assert [role.paid_by for role in load_spec("spec.json").plan().roles] == [
        "Claude Code's login (a subscription)",
        "the key in OPENAI_API_KEY",
        "the key in ANTHROPIC_API_KEY",
    ]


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
