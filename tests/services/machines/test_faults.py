"""Each fault comes in mid-run, under a budget cap and in a workspace. `verify` holds the rest."""

import signal
from contextlib import closing

import pytest

from handrail.store import Store
from handrail.threads import spawn
from tests.kit import PATIENCE, until
from tests.servers import Postgres, Temporal
from tests.services.machines.fleet import HELD, Fleet, said


def test_a_killed_workers_turns_are_given_out_again_and_its_spend_is_charged(fleet):
    first, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    first.kill()
    fleet.worker()
    fleet.let_go()
    result = fleet.verify(driver, lost=HELD)
    assert result["spend"]["uncertain"]["tokens"] == 300
    assert (
        sum(f"{first.pid}@worker1 has sent no heartbeat" in n for n in said(result, "notice")) == 3
    )


def test_a_frozen_worker_that_returns_has_its_results_refused(fleet):
    first, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    first.send_signal(signal.SIGSTOP)
    second = fleet.worker()
    until(lambda: second.pid in dict(fleet.calls()).values())
    log = fleet.command("log", "r", "--follow")
    until(lambda: log.out.read_text().count("has sent no heartbeat") == 3)
    fleet.let_go(first)
    first.send_signal(signal.SIGCONT)
    until(lambda: log.out.read_text().count("came after its turn had been given up") == 3)
    first.terminate()
    assert first.wait(PATIENCE) == 0
    fleet.let_go()
    result = fleet.verify(driver, lost=HELD)
    assert result["spend"]["uncertain"]["tokens"] == 300
    assert [text.split()[0] for text in fleet.repo.kept("c")].count(str(first.pid)) == 1


@pytest.mark.parametrize("turns", ["still run", "have finished"])
def test_a_killed_drivers_successor_takes_up_its_turns_and_repeats_none(fleet, postgres, turns):
    _, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    driver.kill()
    driver.wait()
    if turns == "have finished":
        fleet.let_go()
        checked = "SELECT 1 FROM handrail_receipts WHERE body LIKE '%exit_code%'"
        until(lambda: len(postgres.sql(checked, fleet.db)) == 5)
    second = fleet.resume()
    second.says("taking up")
    fleet.let_go()
    assert fleet.verify(second)["spend"]["uncertain"]["tokens"] == 0


def test_a_second_driver_is_refused_and_the_first_goes_on(fleet):
    _, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    for second in (fleet.resume(), fleet.run()):
        assert second.wait(PATIENCE) == 2
        assert f"already being driven, by process {driver.pid}" in second.err.read_text()
    fleet.let_go()
    fleet.verify(driver)


def test_a_driver_that_has_lost_its_lock_writes_nothing_more(fleet, postgres):
    _, first = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    first.send_signal(signal.SIGSTOP)
    postgres.end_drivers_connections()
    second = fleet.resume()
    second.says("taking up")
    everything = "SELECT (SELECT max(number) FROM handrail_checkpoints), * FROM handrail_orders"
    until(lambda: len(postgres.sql("SELECT 1 FROM handrail_drivers", fleet.db)) == 1)
    before = postgres.sql(everything, fleet.db)
    first.send_signal(signal.SIGCONT)
    assert (first.result()["reason"], first.returncode) == ("storage", 1)
    assert postgres.sql(everything, fleet.db) == before
    fleet.let_go()
    fleet.verify(second)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["shut down", "crashed"])
def test_the_run_and_its_turns_outlive_a_restart_of_postgres(tmp_path, temporal, how):
    with (
        Postgres(tmp_path / "postgres") as postgres,
        Fleet(tmp_path, postgres.url(), temporal.new_executor()) as fleet,
    ):
        _, driver = fleet.worker(), fleet.run()
        fleet.in_mid_run()
        postgres.stop(how)
        fleet.let_go()
        driver.says("the run goes on if it is back")
        postgres.start()
        fleet.verify(driver)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["shut down", "killed"])
def test_the_run_and_its_turns_outlive_a_restart_of_temporal(tmp_path, postgres, how):
    with (
        Temporal(tmp_path / "temporal") as temporal,
        Fleet(tmp_path, postgres.new_db(), temporal.url(heartbeat_seconds=120)) as fleet,
    ):
        _, driver = fleet.worker(), fleet.run()
        fleet.in_mid_run()
        temporal.stop(how)
        driver.says("to come back")
        temporal.start()
        fleet.let_go()
        fleet.verify(driver)


def test_turns_that_temporal_has_forgotten_are_given_out_again(tmp_path, postgres):
    with (
        Temporal(tmp_path / "temporal", is_durable=False) as temporal,
        Fleet(tmp_path, postgres.new_db(), temporal.url(heartbeat_seconds=3)) as fleet,
    ):
        _, driver = fleet.worker(), fleet.run()
        fleet.in_mid_run()
        temporal.stop(signal.SIGKILL)
        temporal.start()
        until(lambda: len(fleet.calls()) > 7)
        fleet.let_go()
        fleet.verify(driver, lost=HELD)


def test_a_draining_worker_finishes_its_turns_and_takes_no_more(fleet):
    first, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    first.terminate()
    first.says("draining")
    second = fleet.worker()
    second.says("serves w, r")
    fleet.let_go()
    assert first.wait(PATIENCE) == 0
    fleet.verify(driver)
    assert {pid for _, pid in fleet.calls()[7:]} == {second.pid}
    assert not [*(fleet.home / "worker1/tmp").iterdir()]


def test_a_second_signal_gives_a_workers_turns_back_with_their_edits_kept(fleet):
    first, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    first.terminate()
    first.says("draining")
    first.terminate()
    assert first.wait(PATIENCE) == 0
    fleet.worker()
    fleet.let_go()
    fleet.verify(driver, lost=HELD)
    assert f"{first.pid} ab" in fleet.repo.kept("c")


def test_two_processes_upgrade_a_database_of_format_1_at_once(postgres):
    Store(db := postgres.new_db()).close()
    postgres.sql("DROP TABLE handrail_calls", db)
    for table in ("handrail_reservations", "handrail_charges"):
        postgres.sql(f"ALTER TABLE {table} DROP COLUMN model", db)
    with closing(Store(db)) as first, closing(Store(db)) as second:
        with first.connection.use(lock_run=""):
            waiting = spawn(second.upgrade)
            until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            first.upgrade()
        waiting.result(PATIENCE)
        assert second.connection.has_current_tables()
