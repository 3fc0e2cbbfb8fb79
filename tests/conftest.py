import gc
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from hypothesis import settings

from handrail.engine.driver import RunDriver
from handrail.graph.replay import replay_to_end
from handrail.runtime.playback import Playback
from handrail.store.store import recording_of
from handrail.threads import clock
from tests.forks import call_handrail
from tests.kit import HANDRAIL, Repo
from tests.provider import Provider

pytest_plugins = ["tests.conformance"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A background job, or `nohup`, starts with these ignored, and so would every driver that we start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that has been imported
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def replayed(request, monkeypatch):
    """Every run that a test drives is replayed too, and must give the very same result (P10)."""
    if request.node.get_closest_marker("replays_itself"):
        return
    go = RunDriver.go

    def go_and_replay(drive, visit, loop, **settings):
        result = go(drive, visit, loop, **settings)
        with drive.store_ref.open() as store:
            playback = Playback(recording_of(store, drive.run_id))
        assert replay_to_end(playback, partial(drive.wire, drive.roster)) == result
        return result

    monkeypatch.setattr(RunDriver, "go", go_and_replay)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A folder of the test's own, this Python on the PATH, and none of the developer's settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])  # noqa: PTH120
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("PYTHONDONTWRITEBYTECODE", "FORCE_COLOR", "NO_COLOR", "HANDRAIL_TURN_ID", "TMUX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def set_time_zone():
    with pytest.MonkeyPatch.context() as patched:

        def change(zone):
            minutes = int(zone.utcoffset(None).total_seconds() // 60)
            sign = "-" if minutes > 0 else "+"  # POSIX counts westwards
            patched.setenv("TZ", f"ANY{sign}{abs(minutes) // 60}:{abs(minutes) % 60:02}")
            time.tzset()

        yield change
    time.tzset()


@pytest.fixture(params=["memory", "sqlite"])
def db(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "sqlite" else None


@pytest.fixture
def repo(tmp_path):
    """Makes a repository, and checks afterwards that no run touched its checkout."""
    made = []

    def make(files):
        made.append(Repo(tmp_path / f"repo {len(made)}", files))
        return made[-1]

    yield make
    for each in made:
        assert each.checkout() == each.expected


@pytest.fixture
def cli():
    def call(*arguments, **settings):
        if settings:
            argv = [*HANDRAIL, *map(str, arguments)]
            ran = subprocess.run(argv, capture_output=True, text=True, **settings)
        else:
            ran = call_handrail(*arguments)
        assert "Traceback" not in ran.stderr
        return ran

    return call


@pytest.fixture
def provider(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "dummy-key")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Provider() as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """A fake clock, on which a back-off takes no time. Gives the seconds of each."""
    taken, now = [], clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + sum(taken))
    monkeypatch.setattr(clock, "sleep", lambda seconds, until: taken.append(seconds))
    return taken
