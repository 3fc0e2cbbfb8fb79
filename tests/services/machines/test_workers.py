"""What is particular to workers. The conformance tests hold the rest."""

import asyncio
import json
import os
import signal
import ssl
import subprocess
import sys
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

from handrail import Limits, Role, Task, Team, Verdict
from handrail.budget import Account, OutOfBudget, Want
from handrail.budget.shared import SharedBudget
from handrail.errors import StorageError
from handrail.models import Usage
from handrail.remote import Endpoint
from handrail.remote.session import connect
from handrail.store import Payer, Store
from handrail.threads import background_loop, spawn
from tests.kit import PATIENCE, Spy, goal, is_running, numbered, pids, team, until
from tests.servers import PROGRAMS, Postgres
from tests.services.machines.fleet import HELD, SPEC, Fleet, said

STUBBORN = "trap '' TERM; sleep 600 & echo $$ $! > $FLEET/pids; echo half > a; wait"


def set_stubborn(fleet, **limits):
    (noted := fleet.home / "pids").touch()
    fleet.set_spec(
        roles=[{"agent_id": "w", "command": ["sh", "-c", STUBBORN]}],
        tasks=[{"id": "a", "writes": ["a"]}],
        workspace=SPEC["workspace"] | {"writable": str(noted)},
        limits=limits,
    )


def stubborn(fleet, **limits):
    set_stubborn(fleet, **limits)
    return fleet.worker(), fleet.run(), pids(fleet.home / "pids")


def test_a_stop_ends_a_workers_processes_and_keeps_its_edits(fleet):
    _, driver, running = stubborn(fleet, grace_seconds=0.2)
    assert "has stopped" in fleet.command("stop", "r").printed()
    assert driver.result()["reason"] == "cancelled"
    assert not any(map(is_running, running))
    assert fleet.repo.kept("a") == ["half"]


@pytest.mark.parametrize(
    ("limit", "reason"), [("turn_seconds", "tasks_failed"), ("max_seconds", "max_seconds")]
)
def test_a_timeout_ends_a_workers_processes(fleet, limit, reason):
    set_stubborn(fleet)
    fleet.worker().says("serves w")
    set_stubborn(fleet, **{limit: 5, "max_attempts": 1})
    assert fleet.run().result()["reason"] == reason
    assert not any(map(is_running, pids(fleet.home / "pids")))


def test_a_stop_reaches_the_turns_of_a_driver_that_was_killed(fleet):
    _, driver, running = stubborn(fleet)
    driver.kill()
    driver.wait()
    assert "Called off 1 turn" in fleet.command("stop", "r").printed()
    until(lambda: not any(map(is_running, running)))


def test_a_resume_with_no_executor_takes_the_turns_back(fleet):
    worker, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    driver.kill()
    driver.wait()
    local = fleet.command("resume", "r", "--json", "--max-tokens=10000")
    until(lambda: len(fleet.calls()) == 10)
    fleet.let_go()
    result = local.result()
    assert (result["status"], result["spend"]["tokens"]) == ("done", 720 + 300)
    assert fleet.repo.git("show", "handrail/r:c") == f"{local.pid} ab"
    assert worker.poll() is None


def test_a_new_worker_clears_up_after_a_killed_one_and_sends_its_edits(fleet):
    first, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    first.kill()
    first.wait()
    (fleet.home / "worker3").mkdir()
    (fleet.home / "worker3/tmp").symlink_to(temp := fleet.home / "worker1/tmp")
    assert [*temp.iterdir()]
    fleet.worker()
    fleet.let_go()
    fleet.verify(driver, lost=HELD)
    assert f"{first.pid} ab" in fleet.repo.kept("c")
    until(lambda: not [*temp.iterdir()])


def test_a_turn_that_kills_its_workers_uses_an_attempt_and_the_run_ends(fleet):
    fleet.executor = fleet.executor.replace("heartbeat_seconds=3", "heartbeat_seconds=2")
    role = {"agent_id": "w", "command": ["sh", "-c", "kill -9 $PPID"]}
    fleet.set_spec(roles=[role], tasks=[{"id": "a"}], limits={"max_attempts": 1})
    workers = [fleet.worker() for _ in range(3)]
    result = fleet.run().result()
    assert [worker.wait(PATIENCE) for worker in workers] == [-signal.SIGKILL] * 3
    assert result["reason"] == "tasks_failed"
    assert "3 workers have now died in this turn" in said(result, "refused")[0]


def test_a_turn_is_one_activity_under_its_id_and_no_text_goes_through_temporal(temporal, postgres):
    large = "owl " * 1_500_000
    crew = team(
        lambda turn: turn.handoff.brief + "!", lambda t: Verdict(t.handoff.output[-1] == "!")
    )
    db, executor = postgres.new_db(), temporal.new_executor()
    with crew.worker(db, executor):
        result = crew.run(goal(Task(id="t", brief=large)), db, "owls", executor=executor)
    assert result.tasks["t"].output == f"{large}!"
    for turn_id in ("owls/t/1", "owls/t/2"):
        told = temporal.call("activity", "describe", "--activity-id", turn_id, "--output=json")
        assert "COMPLETED" in told.stdout
        assert len(told.stdout) < 5_000


def test_a_role_goes_to_its_own_task_queue_and_the_driver_needs_no_agent(temporal, monkeypatch):
    def crew(reviewer):
        review = Role(id="r", agent=reviewer, lane="reviewer", task_queue=f"big-{os.getpid()}")
        return Team([Role(id="w", agent=["true"]), review])

    (Path("there").resolve() / "judge").parent.mkdir()
    Path("there/judge").symlink_to("/bin/true")
    has_it, lacks_it = (crew([str(Path(name, "judge").absolute())]) for name in ("there", "no"))
    executor = temporal.new_executor()
    usual = Endpoint.parse(executor).options.task_queue
    with lacks_it.worker("db", executor, task_queues=[usual]):
        run = lacks_it.start(goal(), "db", executor=executor)
        assert run.step().role == "w"
        with has_it.worker("db", executor, task_queues=[f"big-{os.getpid()}"]):
            assert run.finish().status == "done"


def test_concurrency_is_a_workers_limit_over_all_its_task_queues(temporal):
    both, most, running = threading.Barrier(2), [], []

    def work(turn):
        running.append(turn)
        both.wait(PATIENCE)
        most.append(len(running))
        both.wait(PATIENCE)
        running.remove(turn)

    roles = [Role(id=name, agent=work, task_queue=f"{name}{os.getpid()}") for name in "xy"]
    crew = Team(roles, Limits(max_children=8))
    with crew.worker("db", temporal.url(), concurrency=2):
        assert crew.run(numbered(8), "db", executor=temporal.url()).status == "done"
    assert most == [2] * 8


def test_runs_of_one_name_in_two_databases_leave_each_other_alone(temporal, postgres):
    def slow(turn):
        assert go_on.wait(PATIENCE)
        return "first"

    go_on, first, second = threading.Event(), team(spy := Spy(slow)), team(lambda turn: "second")
    (db, executor), (other_db, other) = ((postgres.new_db(), temporal.new_executor()) for _ in "12")
    with first.worker(db, executor):
        running = spawn(lambda: first.run(goal(), db, "twin", executor=executor))
        until(lambda: spy.turns)
        run = second.start(goal(), other_db, "twin", executor=other)
        stopped = run.finish(lambda view: "waiting for a" in str(view.ledger()) and run.stop())
        assert stopped.reason == "cancelled"
        with second.worker(other_db, other):
            assert second.resume("twin", other_db, executor=other).tasks["t"].output == "second"
        go_on.set()
        assert running.result(PATIENCE).tasks["t"].output == "first"
    assert len(spy.turns) == 1


def test_no_command_starts_on_a_worker_once_a_cap_is_reached(temporal):
    spending = ["echo", json.dumps({"kind": "done", "usage": {"tokens": 100}})]
    crew, executor = team(spending, max_tokens=100, max_children=4), temporal.new_executor()
    with crew.worker("db", executor):
        result = crew.run(numbered(4), "db", executor=executor)
    assert (result.reason, result.spend.tokens) == ("max_tokens", 100)


def test_a_stop_ends_the_turns_that_a_narrower_resume_had_not_taken_up(fleet, postgres):
    _, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    driver.kill()
    driver.wait()
    narrower = fleet.resume("--max-children=1", "--grace-seconds=0")
    narrower.says("taking up")
    narrower.terminate()
    assert narrower.result()["spend"]["tokens"] == 240 + 300
    assert postgres.sql("SELECT * FROM handrail_orders", fleet.db) == []


def test_when_the_driver_and_the_worker_both_die_a_resume_says_so(fleet):
    worker, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    for each in (driver, worker):
        each.kill()
        each.wait()
    second = fleet.resume()
    second.says(f"{worker.pid}@worker1 has sent no heartbeat")
    second.says("waiting for a worker")
    fleet.worker()
    fleet.let_go()
    fleet.verify(second, lost=HELD)


def test_a_worker_heeds_its_signals_while_postgres_is_away(tmp_path, temporal):
    with (
        Postgres(tmp_path / "postgres") as postgres,
        Fleet(tmp_path, postgres.url(), temporal.new_executor(heartbeat_seconds=120)) as fleet,
    ):
        worker, _, running = stubborn(fleet)
        postgres.stop()
        worker.says("waiting for postgresql://ann@")
        worker.terminate()
        worker.says("draining")
        worker.terminate()
        until(lambda: not any(map(is_running, running)))


@pytest.fixture(params=["sqlite", "postgres"])
def accounts(request, postgres):
    """Makes the account of a turn on a worker of its own. The cap is 100 tokens."""
    db, stores = "db" if request.param == "sqlite" else postgres.new_db(), []

    def make(name):
        stores.append(store := Store(db, recovers=True))
        ticket = store.orders("r").create(f"{name}/1", "w").ticket
        budget = SharedBudget(store, "r", Limits(max_tokens=100))
        account = Account(budget, Payer(f"{name}/1", name, "w", ticket))
        account.give_up = partial(store.orders("r").end, ticket)
        account.store = store
        return account

    yield make
    for store in stores:
        store.close()


def test_of_many_workers_that_reserve_at_once_only_those_that_fit_may(accounts):
    def reserve(account):
        at_once.wait(PATIENCE)
        with suppress(OutOfBudget):
            return account.reserve(Want(Usage(tokens=30)), patient=False)

    at_once, many = threading.Barrier(12), [accounts(f"t{number}") for number in range(12)]
    tries = [spawn(partial(reserve, account)) for account in many]
    assert sum(bool(each.result(PATIENCE)) for each in tries) == 3


def test_a_turn_waits_for_a_refund_on_another_worker_but_not_for_one_that_waits_too(accounts):
    first, second = accounts("a"), accounts("b")
    holds = [each.reserve(Want(Usage(tokens=40))) for each in (first, second)]
    more = Want(Usage(tokens=30))
    assert first.reserve(more) is None
    waiting = spawn(partial(first.wait, more))
    until(lambda: any(each.is_stuck for each in second.budget.journal.reserved()))
    with pytest.raises(OutOfBudget):
        second.reserve(more)
    second.settle(holds[1], Usage(tokens=5))
    waiting.result(PATIENCE)
    assert first.reserve(more).usage.tokens == 30


def test_a_worker_that_was_given_up_pays_for_its_overrun_and_can_reserve_no_more(accounts):
    late = accounts("a")
    hold = late.reserve(Want(Usage(tokens=40)))
    late.give_up()
    theirs = accounts("b").reserve(Want(Usage(tokens=10)))
    late.settle(hold, Usage(tokens=45))
    journal = late.budget.journal
    assert [(c.usage.tokens, c.basis) for c in journal.charges()] == [
        (40, "uncertain"),
        (5, "settled"),
    ]
    assert [each.usage for each in journal.reserved()] == [theirs.usage]
    with pytest.raises(StorageError, match="taken from this worker"):
        late.reserve(Want(Usage(tokens=1)))


def test_a_cap_that_a_resume_lowers_binds_a_turn_that_runs_on(accounts):
    account = accounts("a")
    account.store.payloads("r").send("terms", {"limits": {"max_tokens": 20}})
    with pytest.raises(OutOfBudget):
        account.reserve(Want(Usage(tokens=30)))


def test_a_worker_that_freezes_as_it_reserves_does_not_hold_up_the_others(postgres):
    db = postgres.new_db()
    with closing(Store(db, recovers=True)) as frozen, closing(Store(db)) as other:
        with pytest.raises(StorageError), frozen.journal("r").transaction():
            other.journal("r").charge(Payer("a/1", "a", "w"), Usage(tokens=1), "settled", "")
        assert len(frozen.journal("r").charges()) == 1


def test_tls_and_the_api_key_come_from_temporals_own_configuration(temporal, monkeypatch):
    subject = ["-subj", "/CN=front", "-addext", "subjectAltName=DNS:front"]
    subject += ["-addext", "basicConstraints=CA:FALSE"]
    files = ["-keyout", "key.pem", "-out", "cert.pem"]
    make = [PROGRAMS / "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
    subprocess.run(make, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain("cert.pem", "key.pem")
    context.set_alpn_protocols(["h2"])

    async def pipe(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        behind = await asyncio.open_connection("127.0.0.1", temporal.port)
        await asyncio.gather(pipe(reader, behind[1]), pipe(behind[0], writer))

    starting = asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    front = asyncio.run_coroutine_threadsafe(starting, background_loop()).result()
    executor = f"temporal://127.0.0.1:{front.sockets[0].getsockname()[1]}?task_queue=tls"
    crew = team(lambda turn: "work")
    with pytest.raises(ValueError, match="cannot use temporal://"):
        crew.run(goal(), "db", "r", executor=executor)

    trusted = json.dumps(str(Path("cert.pem").absolute()))
    profile = f"[profile.default.tls]\nserver_name = 'front'\nserver_ca_cert_path = {trusted}\n"
    Path(os.environ["TEMPORAL_CONFIG_FILE"]).write_text(profile)
    monkeypatch.setenv("TEMPORAL_API_KEY", "a-dummy-key")
    with crew.worker("db", executor):
        assert crew.resume("r", "db", executor=executor).status == "done"
    assert connect(Endpoint.parse(executor))._client.api_key == "a-dummy-key"
    background_loop().call_soon_threadsafe(front.close)


def test_the_example_runs_in_one_process_and_in_two(postgres, temporal):
    where = [postgres.new_db(), temporal.new_executor()]
    example = [sys.executable, Path(__file__).parents[3] / "examples/machines/notes.py"]
    assert "120 tokens" in subprocess.check_output([*example, "both", *where], text=True)
    with subprocess.Popen([*example, "work", *where]) as worker:
        try:
            assert "120 tokens" in subprocess.check_output([*example, "drive", *where], text=True)
        finally:
            worker.terminate()
    assert worker.returncode == 0


def test_a_worker_finds_a_python_check_by_its_name(fleet):
    check = {"python": "agents:has_a"}
    fleet.set_spec(tasks=[{"id": "a", "writes": "a", "check": check}])
    worker, driver = fleet.worker(), fleet.run()
    assert driver.result()["status"] == "done"
    assert [pid for _, pid in fleet.calls("check")] == [worker.pid, driver.pid]
