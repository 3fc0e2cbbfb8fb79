"""A key is found by its name or its form, and is never stored. Other text is left as it is."""

import base64
import json
import random
import textwrap
from pathlib import Path

import pytest

from handrail import Failed, Task
from tests.kit import goal, said, team, write


def made_up(seed, size=30):
    return base64.b64encode(random.Random(seed).randbytes(size)).decode().replace("+", "x")


BODY = textwrap.wrap(made_up("pem", 300), 64)
PEM = "\n".join(["-----BEGIN RSA PRIVATE KEY-----", *BODY, "-----END RSA PRIVATE KEY-----"])


def stored(result):
    return Path("db").read_bytes().decode(errors="replace") + result.model_dump_json()


def printed_by(check, **settings):
    crew = team(lambda turn: "work", max_attempts=1, **settings)
    return stored(crew.run(goal(Task(id="t", check=f"{check}; false")), "db"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", "/{}"),
        ("DB_PASS", "{}"),
        ("MYSQL_PWD", "{}"),
        ("PGPASSWORD", "{}"),
        ("SECRET_KEY_BASE", "{}"),
        ("OPENAI_API_KEY_2", "{}"),
        ("GITHUB_TOKEN_READ_ONLY", "{}"),
        ("npm_config_authToken", "{}"),
        ("SLACK_WEBHOOK_URL", "https://hooks.example/services/T01/{}"),
        ("SENTRY_DSN", "https://{}@sentry.example/42"),
        ("CONNECTION", "Server=db;Password={};"),
        ("DATABASE_URL", "postgres://me:p@{}@db/name"),
        ("CACHE_URL", "redis://:a/{}@db/0"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer {}"),
        ("API_KEYS", "the-first-of-2,{}"),
        ("API_KEYS_JSON", '{{"openai": "{}"}}'),
        ("VAULT_SECRET_ID", "{}"),
        ("SSHPASS", "{}"),
        ("WHATEVER", "ghp_{}"),
        ("ACCOUNT", '{{"type": "service_account", "client_secret": "{}"}}'),
    ],
)
def test_a_key_that_a_check_prints_is_hidden(name, value, monkeypatch):
    monkeypatch.setenv(name, value.format(key := made_up(name).replace("/", "7") + "1"))
    text = printed_by(f'echo "${name}"')
    assert key not in text and f"[{name}]" in text


@pytest.mark.parametrize("password", ["20240131", "correcthorsebattery", "Tr0ub4dor"])
def test_so_is_a_simple_password(password, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", password)
    assert password not in printed_by('echo "$DB_PASSWORD"')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".env", "MODE=debug\nexport STRIPE_TOKEN={} # live\r\n"),
        (".env.local", '\ufeffSIGNING_KEY="first-line-of-it-1\n{}"\n'),
        (".npmrc", "//registry.example/:_authToken={}\n"),
        ("local.json", '{{"db": {{"password": "{}"}}}}'),
        ("local.yaml", "api_key: {}\n"),
        ("config/master.key", "{}\n"),
        ("id_rsa", "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n"),
    ],
)
def test_so_is_one_in_a_copied_file(name, content, repo):
    project, key = repo({"a": ""}), made_up(name)
    write(project.path, {name: content.format(key)})
    project.settle()
    text = printed_by(f"cat {name}", workspace=project.workspace(copy=name))
    assert key not in text and "exited 1" in text


def test_so_is_one_in_the_env_file_of_the_teams_folder():
    write(".", {".env": f"MY_TOKEN={(key := made_up('folder'))}"})
    assert key not in printed_by("cat .env")


def test_so_is_one_in_an_env_file_deep_in_the_checkout(repo):
    project = repo({"api/src/a": "", ".gitignore": ".env"})
    write(project.path, {"api/.env": f"MY_TOKEN={(key := made_up('deep'))}"})
    project.settle()
    assert key not in printed_by(f"cat '{project.path}/api/.env'", workspace=project.workspace())


def test_what_is_committed_already_may_be_written_again(repo, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", key := made_up("committed"))
    project = repo({".env.test": "DB_PASSWORD=test_password", "old": key})
    agent = ["sh", "-c", "mv old new; echo 'def test_password_reset(): ...' | tee test.py"]
    result = team(agent, workspace=project.workspace()).run(goal(Task(id="t", writes="**")))
    assert project.read(result, "new") == key and "test_password" in result.tasks["t"].output


@pytest.mark.parametrize("before", [1990, 50_000])
def test_so_is_one_across_the_place_where_a_checks_output_is_cut(before, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", key := made_up("cut"))
    after = 50_000 if before == 1990 else 5990
    text = printed_by(f"printf '%{before}s%s%{after}s' '' $MY_TOKEN ''")
    assert "bytes left out" in text and key[:8] not in text and key[-8:] not in text


@pytest.mark.parametrize("kind", ["function", "command"])
def test_so_is_one_across_the_place_where_a_failure_is_cut(kind, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", key := made_up("failure"))
    agents = {
        "function": lambda turn: Failed("x" * 7990 + key),
        "command": ["sh", "-c", "printf 'x%s%3990s' $MY_TOKEN x; false"],
    }
    text = stored(team(agents[kind], max_attempts=1).run(goal(), "db"))
    assert key[:8] not in text and key[-8:] not in text


@pytest.mark.parametrize(
    "written",
    [
        PEM,
        PEM.replace("\n", "\r\n"),
        "key: |\n" + textwrap.indent(PEM, "  "),
        json.dumps({"key": PEM}),
        base64.b64encode(PEM.encode()).decode(),
    ],
    ids=["as it is", "CRLF", "indented", "JSON", "base 64"],
)
def test_a_key_of_several_lines_neither_lands_nor_is_kept(written, repo, monkeypatch):
    monkeypatch.setenv("GH_PRIVATE_KEY", PEM)
    project = repo({"a": ""})
    work = lambda turn: write(turn.workdir, {"a": f"honest work\n{written}"})  # noqa: E731
    crew = team(work, workspace=project.workspace(), max_attempts=1)
    result = crew.run(goal(Task(id="t", writes="a")), "db")
    assert "hold the value of GH_PRIVATE_KEY" in result.tasks["t"].feedback[0]
    [kept] = project.kept("a")
    assert kept.startswith("honest work") and "[GH_PRIVATE_KEY]" in kept
    assert not any(line in kept + stored(result) for line in BODY)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_TOKEN", "10000000"),
        ("MAX_OUTPUT_TOKENS", "1_000_000"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("TOKEN_URL", "https://login.example/oauth2/token"),
        ("TOKENIZER", "bert-base-uncased"),
        ("SSH_KEY", "/usr/share/keys/deploy-key"),
        ("SECRET_NAME", "production/database"),
        ("CACHE_KEY", "linux-py311"),
        ("GIT_AUTHOR_NAME", "Somebody With A Long Name"),
        ("AWS_SECRET_REGION", "us-east-1"),
        ("JWT_PRIVATE_KEY", "keys/private.pem"),
        ("AUTH_REDIRECT", "http://localhost:3000/callback"),
        ("REGISTRY", "https://registry.example:8443/@scope/name"),
        ("BYPASS_MODE", "read-only-mode"),
    ],
)
def test_work_that_holds_an_ordinary_setting_is_accepted_as_it_is(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    result = team(lambda turn: f"Revenue was {value}0").run(goal())
    assert (result.tasks["t"].output, said(result, "notice")) == (f"Revenue was {value}0", [])


def test_the_ledger_says_when_a_key_is_taken_out_of_accepted_work(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", key := made_up("work"))
    result = team(lambda turn: f"It is {key}").run(goal())
    assert result.tasks["t"].output == "It is [MY_TOKEN]"
    assert said(result, "notice") == [
        "it returned the value of MY_TOKEN, and [MY_TOKEN] stands in its place"
    ]
