"""Each is told in one clear message, and leaves a run that can be resumed."""

import socket
import subprocess
import sys
from contextlib import closing

import pytest

from handrail import InputError, Role, Team
from handrail.remote import worker
from handrail.store import Store
from tests.kit import PATIENCE, entries, goal, spec, team
from tests.servers import PASSWORD, Temporal, free_port
from tests.services.machines.fleet import SPEC, Fleet, said


@pytest.fixture
def silent():
    """The port of a server that accepts, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_database_that_cannot_be_used(postgres, silent, cli):
    postgres.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    elsewhere = f"postgresql://ann:{PASSWORD}@127.0.0.1:%d/postgres"
    for db, message in {
        postgres.url(password=f"not-{PASSWORD}"): 'password authentication failed for user "ann"',
        postgres.url("nope"): 'database "nope" does not exist',
        postgres.url("latin"): "has the encoding LATIN1",
        postgres.url(password=f"{PASSWORD}%zz"): "invalid percent-encoded token",
        f"{postgres.url()}?colour=red": "invalid URI query parameter",
        f"{postgres.url()}?options=-csearch_path%3Dnone": "no schema has been selected",
        elsewhere % free_port(): "Connection refused",
        elsewhere % silent: "timeout expired",
    }.items():
        ran = cli("run", spec(["true"]), "--db", db)
        assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
        assert message in ran.stderr
        assert PASSWORD not in ran.stderr


def test_a_newer_format_is_refused(postgres):
    team(["true"]).run(goal(), db := postgres.new_db(), "r")
    postgres.sql("UPDATE handrail_format SET version = 3", db)
    with pytest.raises(InputError, match="has format 3, and this handrail reads up to 2"):
        team(["true"]).resume("r", db)


def test_reading_makes_no_table(postgres, cli):
    ran = cli("status", "--db", db := postgres.new_db())
    assert (ran.returncode, "holds no run" in ran.stderr) == (2, True)
    assert postgres.sql("SELECT to_regclass('handrail_runs')", db) == [(None,)]


def test_a_temporal_that_cannot_be_used(temporal, silent, tmp_path):
    crew = team(lambda turn: "work")
    with Temporal(tmp_path / "old", "activity.enableStandalone=false", is_durable=False) as old:
        for executor, message in {
            temporal.url("nope"): "Namespace nope is not found",
            f"temporal://127.0.0.1:{free_port()}/default": "Connection refused",
            f"temporal://127.0.0.1:{silent}/default": "gave no answer in 4 s",
            old.url(): "has no standalone activities: they need server 1.31",
        }.items():
            with pytest.raises(
                InputError, match=f"(?s){message}.*'r' is stored, and can be resumed"
            ):
                crew.run(goal(), "db", "r", executor=executor)
            with pytest.raises(InputError, match=message):
                crew.worker("db", executor).run()
    with crew.worker("db", executor := temporal.new_executor()):
        assert crew.resume("r", "db", executor=executor).status == "done"


@pytest.mark.parametrize(("module", "extra"), [("psycopg", "postgres"), ("temporalio", "temporal")])
def test_a_missing_extra_is_named_and_the_default_needs_neither(module, extra, postgres, temporal):
    def without(*arguments):
        program = f"import sys; sys.modules[{module!r}] = None; import handrail.__main__"
        argv = [sys.executable, "-c", program, "run", spec(["true"]), *arguments]
        return subprocess.run(argv, capture_output=True, text=True)

    ran = without("--db", postgres.new_db(), "--executor", temporal.url())
    assert (ran.returncode, f'pip install "handrail[{extra}]"' in ran.stderr) == (2, True)
    assert without().returncode == 0


def test_with_no_worker_it_says_so_once_and_waits(fleet):
    driver = fleet.run()
    driver.says("waiting for a worker: none takes turns from the task queue")
    assert "waiting for a worker" in fleet.command("log", "r").printed()
    fleet.worker()
    fleet.let_go()
    driver.wait(PATIENCE)
    assert driver.err.read_text().count("waiting for a worker") == 1
    fleet.verify(driver)


def test_a_stop_with_no_worker_leaves_nothing_for_a_later_one(fleet, postgres):
    driver = fleet.run()
    driver.says("waiting for a worker")
    driver.terminate()
    assert driver.result()["reason"] == "cancelled"
    assert f"--executor '{fleet.executor}'" in driver.err.read_text()
    assert postgres.sql("SELECT * FROM handrail_orders", fleet.db) == []
    fleet.worker()
    fleet.let_go()
    fleet.verify(fleet.resume())


def changed(**role):
    return SPEC | {"roles": [SPEC["roles"][0] | role, SPEC["roles"][1]]}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda new_db: {"spec": changed(instructions="Be brief")}, "in roles.w.instructions"),
        (lambda new_db: {"spec": changed(python="agents:review")}, "differ in roles.w.agent"),
        (lambda new_db: {"spec": SPEC | {"workspace": None}}, "they differ in workspace"),
        (lambda new_db: {"db": new_db()}, "give both the same db"),
        (lambda new_db: {"db": "runs.db"}, "keeps its runs in /"),
    ],
    ids=["instructions", "agent", "workspace", "schema", "file"],
)
def test_a_worker_with_another_spec_or_database_stops_the_run(fleet, postgres, wrong, message):
    misfit = fleet.worker(**wrong(postgres.new_db))
    stopped = fleet.run().result()
    assert (stopped["reason"], fleet.calls()) == ("executor", [])
    assert f"worker {misfit.pid}@worker1" in said(stopped, "stopped")[0]
    assert message in said(stopped, "stopped")[0]
    misfit.terminate()
    misfit.wait(PATIENCE)
    fleet.worker()
    fleet.let_go()
    fleet.verify(fleet.resume())


def test_a_worker_of_another_version_stops_the_run(temporal, monkeypatch):
    crew, executor = team(lambda turn: "work"), temporal.new_executor()
    with crew.worker("db", executor):
        with monkeypatch.context() as patch:
            patch.setattr(worker, "VERSION", "0.0.1")
            stopped = crew.run(goal(), "db", "r", executor=executor)
        assert stopped.reason == "executor"
        assert "it has handrail version 0.0.1, and the driver has" in stopped.ledger[-1].reason
        assert crew.resume("r", "db", executor=executor).status == "done"


def test_with_sqlite_a_worker_on_another_host_says_so(tmp_path, temporal):
    with Fleet(tmp_path, str(tmp_path / "runs.db"), temporal.new_executor()) as fleet:
        elsewhere = fleet.worker()
        assert "works on one host only" in said(fleet.run().result(), "stopped")[0]
        elsewhere.says("works on one host only")
        elsewhere.terminate()
        elsewhere.wait(PATIENCE)
        fleet.worker(host=socket.gethostname())
        fleet.let_go()
        fleet.verify(fleet.resume())


def test_a_worker_that_lacks_a_checks_command_says_so_before_any_turn(fleet, tmp_path):
    (tool := fleet.folder / "tool").write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    fleet.set_spec(tasks=[{"id": "a", "writes": ["a"], "check": str(tool)}])
    fleet.worker()
    stopped = fleet.run().result()
    assert (stopped["reason"], fleet.calls()) == ("executor", [])
    assert "tool', which was not found" in said(stopped, "stopped")[0]


def test_a_run_inside_a_turn_cannot_leave_that_turns_budget(temporal):
    def nesting(turn):
        return team(["true"]).run(goal(), "inner", executor=temporal.url())

    result = Team([Role(id="outer", agent=nesting)]).run(goal())
    assert "cannot have an executor" in entries(result, "refused")[0].reason
    with closing(Store("inner")) as store:
        assert store.runs() == []


def test_a_killed_drivers_turns_leave_a_task_queue_that_nobody_serves(fleet, temporal):
    driver = fleet.run()
    driver.says("waiting for a worker")
    driver.kill()
    driver.wait()
    fleet.executor = temporal.new_executor()
    fleet.worker()
    fleet.let_go()
    fleet.verify(fleet.resume())


def test_a_worker_that_has_a_role_on_another_queue_costs_it_no_attempt(temporal):
    def crew(task_queue):
        return Team(
            [Role(id="a", agent=["true"], task_queue=task_queue), Role(id="b", agent=["true"])]
        )

    executor = temporal.new_executor()
    with crew("other").worker("db", executor, task_queues=[executor.rpartition("=")[2]]):
        stopped = crew(None).run(goal(), "db", executor=executor)
    assert (stopped.reason, entries(stopped, "refused")) == ("executor", [])
    assert "role 'a' on another task queue" in stopped.ledger[-1].reason
