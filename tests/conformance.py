"""With `--on-servers`, the tests of the promises run again on Postgres and Temporal.

They are not changed for it. Whatever `db` a test gives is swapped for one of that store, and two
workers serve whatever team it drives.
"""

from contextlib import ExitStack

import pytest

from handrail.address import address_of
from handrail.calls import current_meter
from handrail.engine.driver import RunDriver
from handrail.engine.runner import Runner
from handrail.remote import Endpoint, Worker
from handrail.store import StoreRef

SETTINGS = ["postgres-temporal", "postgres-local", "sqlite-temporal"]
"""A test gets the first that suits it, or all with `--every-pair`. `make test` has the fourth."""


def pytest_addoption(parser):
    parser.addoption("--on-servers", action="store_true", help=__doc__.partition("\n")[0])
    parser.addoption("--every-pair", action="store_true", help="Of a store and an executor.")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker
    if metafunc.config.getoption("--on-servers") and marker("conformance"):
        excepted = marker("not_on").args if marker("not_on") else ()
        settings = [each for each in SETTINGS if not {*each.split("-")} & {*excepted}]
        settings = settings if metafunc.config.getoption("--every-pair") else settings[:1]
        metafunc.parametrize("setting", settings, indirect=True)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    from tests.servers import Postgres

    with Postgres(tmp_path_factory.mktemp("postgres"), "fsync=off") as server:
        yield server


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    from tests.servers import Temporal

    with Temporal(tmp_path_factory.mktemp("temporal"), is_durable=False) as server:
        yield server


@pytest.fixture(autouse=True)
def setting(request, monkeypatch, tmp_path_factory):
    store, _, executor = getattr(request, "param", "").partition("-")
    if store == "postgres":
        _keep_runs_in(request.getfixturevalue("postgres").new_db, monkeypatch)
    elif store:
        _keep_runs_in(lambda: tmp_path_factory.mktemp("store") / "db", monkeypatch, but_files=True)
    with ExitStack() as workers:
        if executor == "temporal":
            _give_turns_to(request.getfixturevalue("temporal"), workers, monkeypatch)
        yield store, executor


def _keep_runs_in(new_db, monkeypatch, but_files=False):
    places = {}

    def place(team, db):
        key = team if db is None else address_of(db)
        if db is not None and but_files:
            return StoreRef(key)
        if key not in places:
            places[key] = StoreRef(address_of(new_db()))
            with places[key].open(create=True):
                pass
        return places[key]

    monkeypatch.setattr(Runner, "_place", place)


def _give_turns_to(temporal, workers, monkeypatch):
    new_session, endpoints = RunDriver.new_session, {}

    def on_workers(drive, store):
        if store.address and not current_meter():
            if (key := (drive.roster, store.address)) not in endpoints:
                endpoints[key] = endpoint = Endpoint.parse(temporal.new_executor())
                given = (drive.roster, drive.location, store.address, endpoint, 20, ())
                for worker in [workers.enter_context(Worker(*given)) for _ in range(2)]:
                    workers.callback(worker.stop)  # so that they drain side by side
            drive.executor = endpoints[key]
        return new_session(drive, store)

    monkeypatch.setattr(RunDriver, "new_session", on_workers)
