"""What is particular to Postgres. The conformance tests hold the rest."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from handrail import Ask, Failed, RunBusy, Task
from handrail.errors import StorageError
from handrail.store import Store
from handrail.workspace.repository import Repository
from tests.kit import HANDRAIL, driving, goal, numbered, pids, spec, team, until, write
from tests.servers import PASSWORD, PROGRAMS

AGENT = """
import json, os, subprocess, sys, time
given = json.load(sys.stdin)["handoff"]
if given["task_id"] == "asks" and not given["answers"]:
    print(json.dumps({"kind": "ask", "question": "Which?"}))
elif given["task_id"] == "fails" and not given["feedback"]:
    print(json.dumps({"kind": "failed", "reason": str(dict(os.environ)), "retry": False}))
else:
    subprocess.run(["handrail", "status"], check=True)
"""


@pytest.mark.parametrize(
    "password", [PASSWORD, "swordfish", "p%40ss%2Fw%3Ard-1"], ids=["long", "word", "encoded"]
)
def test_every_command_works_and_no_password_is_printed_or_stored(postgres, cli, password):
    user = f"user_{len(password)}"
    plain = password.replace("%40", "@").replace("%2F", "/").replace("%3A", ":")
    postgres.sql(f"CREATE USER {user} PASSWORD '{plain}'")
    postgres.sql(f"CREATE DATABASE {user} OWNER {user}")
    db, printed = postgres.url(user, password).replace("//ann", f"//{user}"), []

    def call(code, *arguments):
        ran = cli(*arguments, "--db", db)
        assert ran.returncode == code, ran.stderr
        printed.append(ran.stdout + ran.stderr)
        return ran.stdout

    write(".", {"agent.py": AGENT})
    path = spec([sys.executable, "agent.py"], ["asks", "fails", "looks"])
    assert f"handrail answer r --db postgresql://{user}@127" in call(3, "run", path, "--run-id=r")
    assert call(0, "status") == "waiting     r\n"
    [question] = json.loads(call(0, "answer", "r", "--json"))
    call(0, "answer", "r", question["id"], "That one")
    call(1, "resume", "r")
    result = json.loads(call(0, "retry", "r", "--note", "Again", "--json"))
    assert json.loads(result["tasks"]["looks"]["output"])["run_id"] == "r"
    assert json.loads(call(0, "status", "r", "--json"))["status"] == "done"
    assert "'HANDRAIL_DB': '[HANDRAIL_DB]'" in json.dumps(result) + call(0, "log", "r")
    assert call(0, "report", "r") == ".handrail/r.html\n"
    assert json.loads(call(0, "replay", "r", "--save", "r.jsonl", "--json")) == result
    assert "not being driven" in call(0, "stop", "r")
    printed += [cli("log", db, "--db", db).stderr, cli("status", "r", "s", db).stderr]

    dump = subprocess.run([PROGRAMS / "pg_dump", db], capture_output=True, text=True, check=True)
    files = [file.read_text() for file in Path().rglob("*") if file.is_file()]
    assert "That one" in dump.stdout
    assert not [t for t in (dump.stdout, *printed, *files) if password in t or plain in t]
    assert "Removed run r" in call(0, "clean", "r")
    assert postgres.sql("SELECT count(*) FROM handrail_checkpoints", db) == [(0,)]


def test_status_log_and_stop_reach_a_run_under_way(postgres, cli):
    db, path = postgres.new_db(), spec(["sh", "-c", "echo $$ > pids; exec sleep 600"])
    with driving("run", path, "--run-id=r", "--db", db) as driver:
        pids()
        assert cli("status", "--db", db).stdout == "running     r\n"
        argv = [*HANDRAIL, "log", "r", "--follow", "--db", db]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as log:
            assert "has stopped" in cli("stop", "r", "--now", "--db", db).stdout
            assert "told to stop" in log.communicate()[0]
        assert driver.result()["reason"] == "cancelled"


def test_the_status_pane_gets_the_password_and_tmux_shows_it_nowhere(postgres, cli, tmp_path):
    def tmux(*arguments):
        argv = ["tmux", "-S", socket, *arguments]
        return subprocess.run(argv, capture_output=True, text=True).stdout

    socket = Path("/tmp", f"handrail-test-{postgres.port}")
    try:
        ran = cli("run", spec(["true"]), "--db", postgres.new_db(), "--tmux-socket", socket)
        assert ran.returncode == 0
        until(lambda: "accepted" in tmux("capture-pane", "-p", "-t", "handrail-g:lanes.0"))
        shown = tmux("list-panes", "-a", "-F", "#{pane_start_command}") + tmux("show-environment")
        assert "--watch" in shown
        assert PASSWORD not in shown + tmux("show-environment", "-g")
    finally:
        tmux("kill-server")
        socket.unlink(missing_ok=True)


@pytest.mark.replays_itself
def test_a_driver_that_has_lost_its_lock_does_not_move_the_branch(postgres, repo, monkeypatch):
    db, project, landed = postgres.new_db(), repo({"a": ""}), Repository.landed

    def losing_the_lock(*arguments):
        postgres.end_drivers_connections()
        return landed(*arguments)

    crew = team(lambda turn: write(turn.workdir, {"a": "new"}), workspace=project.workspace())
    with monkeypatch.context() as patch:
        patch.setattr(Repository, "landed", losing_the_lock)
        run = crew.start(goal(Task(id="a", writes=["a"])), db, "r")
        stopped = run.finish()
    assert (stopped.reason, project.landed(stopped)) == ("storage", [])
    assert project.landed(crew.resume("r", db)) == ["a"]


def test_a_lock_is_one_runs_in_one_schema_and_goes_with_its_connection(postgres):
    db = postgres.new_db()
    ours, theirs, apart = Store(db), Store(db), Store(postgres.new_db())
    with ours.drivers.lock("r"), theirs.drivers.lock("R"), apart.drivers.lock("r"):
        for store in (ours, theirs):
            with pytest.raises(RunBusy), store.drivers.lock("r"):
                pass
        ours.close()
        until(lambda: not theirs.drivers.is_driven("r"))
        with pytest.raises(StorageError):
            ours.journal("r").clock(1)
    theirs.close()
    apart.close()


def test_runs_that_start_at_once_share_a_new_database(postgres):
    db, crew = postgres.new_db(), team(lambda turn: turn.run_id, max_children=2)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda name: crew.run(numbered(3), db, name), "uvwxyz"))
    assert [result.tasks["t2"].output for result in results] == [*"uvwxyz"]


def test_any_text_is_kept_as_sqlite_keeps_it(postgres):
    odd, long = (
        "NUL \0 ? %s %(x)s ' 😀",
        "".join(chr(0x4E00 + n * 7919 % 20000) for n in range(333)),
    )

    def work(turn):
        if not turn.handoff.answers:
            return Ask(odd)
        return turn.handoff.answers[0].text if turn.handoff.feedback else Failed(odd)

    for db in ("db", postgres.new_db()):
        crew = team(work)
        [question] = crew.run(goal(long), db, "r").questions
        result = crew.resume("r", db, answers={question.id: odd})
        assert (question.text, result.tasks[long].output) == (odd, odd)


def test_the_bare_graph_runs_on_langgraphs_own_saver_beside_our_journal(postgres):
    def work(turn):
        with turn.reserve(tokens=10):
            return "work"

    db, config = postgres.new_db(), {"configurable": {"thread_id": "t"}}
    with PostgresSaver.from_conn_string(db) as saver:
        saver.setup()
        graph = team(work, max_children=2).graph(db).compile(saver)
        assert graph.invoke({"goal": numbered(3).to_json()}, config)["result"].status == "done"
        assert graph.get_state(config).values["step"] == 3
    assert postgres.sql("SELECT sum(tokens) FROM handrail_charges", db) == [(30,)]
