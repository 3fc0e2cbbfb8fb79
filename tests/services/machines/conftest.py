import os

import pytest

from tests.services.machines.fleet import Fleet


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """No coding CLI runs here. Neither server's client may find the developer's settings."""
    for name in [name for name in os.environ if name.startswith(("PG", "TEMPORAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "no-passwords"))
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture
def fleet(tmp_path, postgres, temporal):
    with Fleet(tmp_path, postgres.new_db(), temporal.new_executor(heartbeat_seconds=3)) as fleet:
        yield fleet
