"""The database file: whose it is, what it may hold, and what happens when it fails."""

import logging
import os
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import ormsgpack
import pytest
from langchain_openai import ChatOpenAI

from handrail import Ask, Done, InputError, Role, Task, Team
from handrail.errors import StorageError
from handrail.models import Failed, Receipt, Usage
from handrail.spec import load_spec
from handrail.store import Payer, Store, sqlite
from tests.kit import Spy, entries, goal, numbered, spec, team, write

KEY = "sk-not-a-real-key-1234"


def sql(script):
    with closing(sqlite3.connect("db")) as database:
        database.executescript(script)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def newer():
    team(["true"]).run(goal(), "db")
    sql("PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: write(".", {"db": "my notes, " * 200}), "file is not a database"),
        (lambda: sql("CREATE TABLE checkpoints (x)"), "belongs to another program"),
        (lambda: sql("PRAGMA journal_mode=WAL; CREATE TABLE t (x)"), "belongs to another program"),
        (newer, "has format 3, and this handrail reads up to 2"),
    ],
)
def test_a_foreign_or_newer_file_is_refused_by_name_and_left_unchanged(make, message, tmp_path):
    make()
    before = files()
    for call in (lambda crew: crew.run(goal(), "db"), lambda crew: crew.resume("run", "db")):
        with pytest.raises(InputError, match=f"{tmp_path}/db.* {message}"):
            call(team(["true"]))
    assert files() == before


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("column", ["body", "writes"])
@pytest.mark.parametrize(
    "body",
    [
        pickle.dumps(Trap()),
        '{"lc": 2, "type": "constructor", "id": ["os", "mkdir"], "args": ["sprung"]}',
        ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb(["os", "mkdir", "sprung"]))),
    ],
    ids=["pickle", "json", "msgpack"],
)
def test_loading_a_run_executes_nothing_from_it(column, body):
    crew = team(["true"])
    crew.run(goal(), "db", "run")
    with closing(sqlite3.connect("db")) as database, database:
        database.execute(f"UPDATE handrail_checkpoints SET {column} = ?", (body,))
    for load in (crew.resume, crew.replay, crew.questions):
        with pytest.raises(StorageError):
            load("run", "db")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE handrail_checkpoints SET body = x'ff00'",
        "UPDATE handrail_runs SET spec = '{'",
        "UPDATE handrail_checkpoints SET writes = json_replace(writes, '$.limits.max_depth', 'x')",
        "UPDATE handrail_checkpoints SET ledger = '[' WHERE ledger NOT NULL",
        "UPDATE handrail_checkpoints SET writes = json_replace(writes, '$.frontier', 1)",
    ],
)
def test_a_damaged_row_is_one_line(damage, cli):
    cli("run", spec(["false"]), "--db", "db", "--run-id", "r")
    sql(damage)
    assert " damaged" in cli("resume", "r", "--db", "db").stderr


def test_keys_and_the_environment_are_in_no_store_ledger_or_log(repo, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:hunter2-hunter2@localhost/db")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("UNREAD", "nobody-prints-this")
    caplog.set_level(logging.DEBUG)

    def work(turn):
        match turn.handoff.task_id:
            case "raises":
                raise ValueError(f"bad key {KEY}")
            case "writes":
                return write(turn.workdir, {"config": f"key = {KEY}"})
        return Done({KEY: "postgres, given-to-the-model-1"}, tried=[os.environ["DATABASE_URL"]])

    model = ChatOpenAI(api_key="given-to-the-model-1")
    roles = [Role(id="worker", agent=work), Role(id="unused", agent=model)]
    tasks = [Task(id="checks", check="echo $OPENAI_API_KEY; false"), Task(id="writes", writes="*")]
    result = Team(roles, workspace=repo({"a": ""}).workspace()).run(
        goal("raises", "t", *tasks), "db"
    )
    written = Path("db").read_bytes() + f"{result.model_dump_json()}{caplog.text}".encode()
    for secret in (KEY, "hunter2", "given-to-the-model", "nobody-prints-this"):
        assert secret.encode() not in written
    assert result.tasks["t"].output == {"[OPENAI_API_KEY]": "postgres, [openai_api_key]"}
    assert "bad key [OPENAI_API_KEY]" in caplog.text
    assert "hold the value of OPENAI_API_KEY" in result.tasks["writes"].feedback[0]


@pytest.mark.parametrize("before", ["\0", "progress\r"])
def test_a_key_that_a_diff_would_not_show_does_not_land(before, repo, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    workspace = repo({"a": ""}).workspace()
    crew = team(lambda turn: write(turn.workdir, {"a": before + KEY}), workspace=workspace)
    assert "MY_TOKEN" in crew.run(goal(Task(id="t", writes="a"))).tasks["t"].feedback[0]


def test_a_key_in_a_spec_or_an_answer_is_refused(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    loaded = load_spec(spec(["echo", f"--token={KEY}"]))
    with pytest.raises(InputError, match="holds the value of MY_TOKEN"):
        loaded.team.start(loaded.goal, "db", spec=loaded.stored)
    crew = team(lambda turn: Ask("The key?"))
    with pytest.raises(InputError, match="holds the value of MY_TOKEN"):
        crew.resume(crew.run(goal()).run_id, answers={"t/1": KEY})


@pytest.mark.replays_itself
@pytest.mark.parametrize("trouble", ["locked", "full"])
def test_a_locked_or_full_database_stops_the_run_cleanly_and_it_resumes(trouble, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCKED_SECONDS", 0.1)
    other = sqlite3.connect("db", check_same_thread=False)

    def work(turn):
        if turn.id == "run/t1/1" and len(spy.turns) == 2:
            if trouble == "locked":
                other.execute("BEGIN IMMEDIATE")
            else:
                with turn.account.budget.journal.transaction() as database:
                    database.execute("PRAGMA max_page_count = 1").fetchall()
        with turn.reserve(tokens=10):
            return "x" * 100_000

    crew = team(spy := Spy(work), max_attempts=1)
    stopped = crew.run(numbered(3), "db", "run")
    assert (stopped.reason, stopped.tasks["t0"].status) == ("storage", "accepted")
    assert trouble in stopped.ledger[-1].reason
    other.close()
    result = crew.resume("run", "db")
    assert (result.status, entries(result, "refused")) == ("done", [])
    assert (spy.task_ids, crew.replay("run", "db")) == (["t0", "t1", "t1", "t2"], result)


@pytest.mark.slow
def test_different_runs_make_and_share_one_database_at_the_same_time():
    program = """
import glob, sys, time
from tests.kit import numbered, team
def meet(where):
    open(where + sys.argv[1], "w")
    while len(glob.glob(where + "*")) < 3:
        time.sleep(0.001)
def work(turn):
    with turn.reserve(tokens=1):
        meet("working")
meet("ready")
result = team(work, max_children=2).run(numbered(10), "db", sys.argv[1])
assert (result.status, result.spend.tokens) == ("done", 10)
"""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    drivers = [subprocess.Popen([sys.executable, "-c", program, name], env=env) for name in "abc"]
    assert [driver.wait() for driver in drivers] == [0, 0, 0]


def test_the_journal_stores_text_that_is_not_unicode():
    journal = Store().journal("r")
    journal.charge(Payer("t/1", "t", "a"), Usage(), "settled", "cut\0 \ud83d")
    journal.record(Receipt(lease_id="t/1", task_id="t", role="a", returned=Failed("cut \ud83d")))
    assert journal.charges()[0].note == journal.recorded("t/1").returned.reason == "cut ?"
