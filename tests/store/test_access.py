"""Who can read the files that handrail writes, and what reading and failed writes leave behind."""

import json
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from threading import Event

import pytest

from handrail import Ask
from handrail.errors import RunBusy
from handrail.store import Store
from tests.kit import HANDRAIL, PATIENCE, driving, goal, numbered, spec, team, until, write

DB = Path(".handrail/runs.db")
SAMPLES = Path(__file__).parents[1] / "formats/1"
# Root ignores modes, so Landlock forbids every write but those below the first argument.
CONFINE = """
import ctypes, os, struct, sys
libc, writes = ctypes.CDLL(None), 0b1_1111_1111_0010
rules = libc.syscall(444, struct.pack("Q", writes), ctypes.c_size_t(8), 0)
for folder in (sys.argv[1], "/dev"):
    assert libc.syscall(445, rules, 1, struct.pack("=Qi", writes, os.open(folder, 0)), 0) == 0
assert libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == libc.syscall(446, rules, 0) == 0
os.environ["TMPDIR"] = sys.argv[1]
os.execv(sys.argv[2], sys.argv[2:])
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Landlock")


@pytest.fixture
def confined(tmp_path_factory):
    """The start of a command that can write to nothing in the test's folder."""
    return [sys.executable, "-c", CONFINE, str(tmp_path_factory.mktemp("writable"))]


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(folder):
    everything = [Path(folder), *Path(folder).rglob("*")]
    return [str(path) for path in everything if path.stat().st_mode & 0o077]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_all_that_is_stored_of_a_run_is_its_users_alone(cli, open_umask):
    def look(turn):
        return [sorted(path.name for path in DB.parent.iterdir()), open_to_others(DB.parent)]

    (run := team(look).start(goal(), DB, "r")).finish()
    names = [".gitignore", "runs.db", "runs.db-locks", "runs.db-shm", "runs.db-wal"]
    assert run.state.tasks["t"].output == [names, []]
    assert cli("report", "r").stdout == f"{run.save('.handrail/r.jsonl').with_suffix('.html')}\n"
    assert open_to_others(DB.parent) == []


def test_a_database_that_others_could_read_is_private_once_it_is_written_to(open_umask):
    write(".", {DB: (SAMPLES / "finished.db").read_bytes(), f"{DB}-lanes/r/lane-1.log": ""})
    with closing(sqlite3.connect(DB)) as other:
        other.execute("PRAGMA schema_version")
        assert f"{DB}-wal" in open_to_others(DB.parent)
        team(["true"]).run(goal(), DB)
        assert [path for path in open_to_others(DB.parent) if "-lanes/" not in path] == []


def test_the_users_own_folder_keeps_its_mode_and_a_recording_the_one_it_was_given(open_umask):
    write(".", {"mine/r.jsonl": ""})
    (run := team(["true"]).start(goal(), "mine/db")).finish()
    run.save("mine/r.jsonl")
    assert open_to_others("mine") == ["mine", "mine/r.jsonl"]


def as_left_by_a_kill(without=None):
    with team(lambda turn: Ask("Why?")).start(goal("a", "b"), "live/runs.db", "r") as run:
        run.step()
        subprocess.run(["cp", "-R", "live", DB.parent], check=True)
    if without:
        Path(f"{DB}{without}").unlink()


@on_linux
@pytest.mark.slow
@pytest.mark.replays_itself
@pytest.mark.parametrize(
    "make",
    [
        lambda: team(lambda turn: Ask("Why?")).run(goal("a"), DB, "r"),
        as_left_by_a_kill,
        lambda: as_left_by_a_kill(without="-shm"),
    ],
    ids=["closed", "killed", "copied without its index"],
)
def test_every_reading_command_works_with_no_write_access(make, confined):
    def read(*arguments):
        ran = subprocess.run([*confined, *HANDRAIL, *arguments], capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (0, "")
        return ran.stdout

    make()
    write(".", {"mine.py": "from handrail import *\nteam = Team([Role(id='worker', agent=...)])"})
    before = files()
    assert read("status").endswith(" r\n")
    assert "Why?" in read("status", "r", "--watch")
    assert "Why?" in read("log", "r", "--follow")
    assert "Why?" in read("answer", "r")
    assert "Why?" in Path(read("report", "r").strip()).read_text()
    assert "The replay agrees" in read("replay", "r", "--team", "mine:team")
    assert files() == before


def test_reading_leaves_no_file_where_it_could(cli):
    shutil.copy(SAMPLES / "finished.db", "db")
    before = files()
    assert cli("status", "article", "--db", "db").returncode == 0
    assert (files(), [path.name for path in Path().iterdir()]) == (before, ["db"])


@on_linux
@pytest.mark.slow
def test_an_agent_that_cannot_write_to_the_database_sees_the_live_run_as_it_is_now(confined):
    result = team([*confined, *HANDRAIL, "status", "--json"]).run(numbered(3), DB)
    seen = [json.loads(task.output) for task in result.tasks.values()]
    assert [each["counts"].get("accepted", 0) for each in seen] == [0, 1, 2]


@on_linux
@pytest.mark.slow
def test_a_reader_that_cannot_write_keeps_up_while_drivers_come_and_go(confined):
    reader = """
from handrail.store import Store
seen = 0
while seen < 100:
    store = Store(".handrail/runs.db", read_only=True)
    for _ in range(20):
        assert (now := len(store.runs())) >= seen
        seen = now
    store.close()
    print(flush=True)
"""
    Store(DB).close()
    argv = [*confined, sys.executable, "-c", reader]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as reading:
        reading.stdout.readline()
        for number in range(100):
            with closing(Store(DB)) as store:
                store.add_run(f"r{number}", {"padding": "x" * 50_000}, None, None)
        reading.communicate(timeout=PATIENCE)
    assert reading.returncode == 0


def test_a_reader_that_opened_a_closed_database_sees_what_is_written_later():
    team(["true"]).run(goal(), DB, "first")
    with closing(Store(DB, read_only=True)) as reader:
        assert len(reader.runs()) == 1
        team(["true"]).run(goal(), DB, "second")
        assert len(reader.runs()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["report r", "report r --output page", "replay r --save r.jsonl", "init new.toml"]
)
def test_a_write_that_fails_leaves_every_file_as_it_was(cli, command, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # or the limit would cut bytecode short
    cli("run", spec(["true"]), "--run-id", "r")
    write(".", dict.fromkeys([".handrail/r.html", "page", "r.jsonl"], "old"))
    before = files()
    ran = cli(
        *command.split(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    )
    assert ran.returncode and "File too large" in ran.stderr
    assert files() == before


def test_a_report_goes_through_a_link_and_never_over_a_part_of_a_database(cli):
    team(["true"]).run(goal(), DB, "r")
    Path("link").symlink_to("page")
    assert cli("report", "r", "--output", "link").returncode == 0
    assert Path("link").is_symlink() and "<html" in Path("page").read_text()
    assert cli("report", "r", "--output", f"{DB}-wal").returncode == 2


@pytest.mark.slow
def test_no_lock_file_outlasts_its_run_or_a_kill_that_is_cleaned(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # so that `clean` finds no other test's leftovers
    team(["true"]).run(goal(), DB, "done")
    assert (cli("status").returncode, [*DB.parent.glob("*-locks/*")]) == (0, [])
    with driving("run", spec(["sh", "-c", "touch began; sleep 600"]), "--run-id", "r"):
        until(Path("began").exists)
        write(f"{DB}-locks", {"of-a-run-long-gone": ""})
        cli("clean")
        assert len([*DB.parent.glob("*-locks/*")]) == 1
        assert cli("resume", "r").returncode == 2
    cli("clean")
    assert [*DB.parent.glob("*-locks/*")] == []


def is_the_log(file):
    log = Path(f"{DB}-wal")
    return log.exists() and os.path.samestat(os.fstat(file), log.stat())


def test_a_turns_result_is_on_the_disk_before_the_next_turn_starts(monkeypatch):
    def note_and_sync(file):
        if is_the_log(file):
            with closing(Store(DB, read_only=True)) as store:
                synced.extend(n for n in "ab" if store.journal("r").recorded(f"{n}/1"))
        sync(file)

    synced, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", note_and_sync)
    result = team(lambda turn: list(synced)).run(goal("a", "b"), DB, "r")
    assert (result.tasks["b"].output, synced[-1]) == (["a"], "b")


def test_a_turn_that_waits_for_the_disk_does_not_hold_up_the_others(monkeypatch):
    def sync_slowly(file):
        if is_the_log(file) and not is_syncing.is_set():
            is_syncing.set()
            waited_for_b.append(has_paid.wait(PATIENCE))
        sync(file)

    def work(turn):
        if turn.handoff.task_id == "b":
            assert is_syncing.wait(PATIENCE)
            with turn.reserve(tokens=2) as charge:
                charge.settle(tokens=1)
            has_paid.set()
        return "done"

    is_syncing, has_paid, waited_for_b, sync = Event(), Event(), [], os.fsync
    monkeypatch.setattr(os, "fsync", sync_slowly)
    result = team(work, max_children=2).run(goal("a", "b"), DB)
    assert (result.status, waited_for_b) == ("done", [True])


def test_two_never_hold_a_run_though_its_lock_file_comes_and_goes():
    def contend(_):
        with closing(Store(DB)) as store:
            for _ in range(200):
                with suppress(RunBusy), store.drivers.lock("r"):
                    Path("held").touch(exist_ok=False)
                    assert store.drivers.is_driven("r")
                    Path("held").unlink()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(contend, range(6)))
