"""What a Python agent prints under the command line: no key and no escape sequence gets out."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.kit import HANDRAIL, spec, write

KEY = "sk-0123456789abcdef"
PRINTER = r"""
import atexit, io, logging, os, subprocess, sys
from handrail import Failed
KEY = os.environ["OUR_API_KEY"]
logging.basicConfig(format="%(message)s")
print("import", KEY)
atexit.register(print, "exit", KEY)
def work(turn):
    print("print", KEY, "\x1b[2J\x1b]0;title\x07\x9b2J")
    print("stderr", KEY, file=sys.stderr)
    for piece in ("pieces ", KEY[:4], KEY[4:9], KEY[9:], "\n"):
        print(piece, end="", flush=True)
    for byte in f"bytes é {KEY}\n".encode():
        sys.stdout.buffer.write(bytes([byte]))
    sys.stdout.writelines(["lines ", KEY, "\n"])
    io.TextIOWrapper(sys.stderr.buffer, write_through=True).write(f"wrapped {KEY}\n")
    logging.warning("logging %s", KEY)
    os.write(1, f"descriptor {KEY} \x1b[2J\n".encode())
    print("original", KEY, file=sys.__stdout__)
    subprocess.run("echo child $OUR_API_KEY >&2", shell=True)
    os.environ["LATE_TOKEN"] = "sk-loaded-later-98765"
    print("late", os.environ["LATE_TOKEN"])
    return "work" if turn.handoff.answers or "FAILS" not in os.environ else Failed(retry=False)
"""
WAYS = ["import", "exit", "print", "stderr", "pieces", "bytes é", "lines", "wrapped", "logging"]
WAYS += ["descriptor", "original", "child"]


@pytest.fixture
def printer(monkeypatch):
    monkeypatch.setenv("OUR_API_KEY", KEY)
    write(".", {"printer.py": PRINTER})
    return spec("printer:work", "a")


def assert_is_safe(shown):
    assert [way for way in WAYS if f"{way} [OUR_API_KEY]" not in shown] == []
    assert "\\x1b[2J\\x1b]0;title\\x07\\x9b2J" in shown
    assert [raw for raw in (KEY, "\x1b[2J", "\x1b]0;", "\x9b") if raw in shown] == []


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_however_it_is_printed_a_key_is_hidden_and_escapes_are_inert(printer, cli, flags):
    ran = cli("run", printer, *flags)
    assert_is_safe(ran.stdout + ran.stderr)
    assert "late [LATE_TOKEN]" in ran.stdout + ran.stderr
    assert not flags or json.loads(ran.stdout)["status"] == "done"


def test_what_went_to_the_other_descriptor_is_shown_before_a_later_print(cli):
    module = """
import os
def work(turn):
    for _ in range(200):
        os.write(2, b"earlier\\n")
        print("later")
    return "work"
"""
    write(".", {"both.py": module})
    ran = cli("run", spec("both:work", "a"), "--json")
    assert re.findall("earlier|later", ran.stderr) == ["earlier", "later"] * 200


def test_a_worker_hides_them_from_the_first_import_on(printer, cli):
    ran = cli("worker", printer, "--executor", "no URL")
    assert (ran.returncode, ran.stdout) == (2, "import [OUR_API_KEY]\nexit [OUR_API_KEY]\n")


def test_a_key_that_only_a_model_holds_is_hidden_before_any_turn(cli):
    module = f"""
import atexit, pydantic
def work(turn): ...
work.api_key = pydantic.SecretStr("{KEY}")
print("import")
atexit.register(print, "exit", "{KEY}")
"""
    write(".", {"model.py": module})
    ran = cli("worker", spec("model:work"), "--executor", "no URL")
    assert (ran.returncode, ran.stdout) == (2, "import\nexit [api_key]\n")


def test_a_retry_hides_them_too(printer, cli, monkeypatch):
    monkeypatch.setenv("FAILS", "1")
    assert cli("run", printer, "--run-id", "r").returncode == 1
    ran = cli("retry", "r", "--note", "Again")
    assert ran.returncode == 0
    assert_is_safe(ran.stdout + ran.stderr)


@pytest.mark.slow
def test_on_a_terminal_they_are_hidden_under_the_live_view(printer):
    screen, terminal = pty.openpty()
    env, shown = os.environ | {"TERM": "xterm", "COLUMNS": "100"}, b""
    with subprocess.Popen([*HANDRAIL, "run", printer], stdout=terminal, stderr=terminal, env=env):
        os.close(terminal)
        with suppress(OSError):  # how a closed terminal ends
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert_is_safe(shown.decode())
    assert b"\x1b[?25l" in shown and b"1 of 1 tasks accepted" in shown


@pytest.mark.slow
def test_under_tmux_they_go_hidden_to_a_lane_that_only_its_user_can_read(printer, cli):
    with TemporaryDirectory() as short:  # a socket's path has at most 100 or so bytes
        ran = cli("run", printer, "--run-id", "r", "--tmux-socket", socket := f"{short}/s")
        subprocess.run(["tmux", "-S", socket, "kill-server"], check=True)
    lane = (log := Path(".handrail/runs.db-lanes/r/lane-1.log")).read_text()
    assert_is_safe(ran.stdout + ran.stderr + lane)
    assert "bytes é [OUR_API_KEY]" in lane and "logging [OUR_API_KEY]" in lane
    assert [path.stat().st_mode & 0o077 for path in (log, *log.parents[:3])] == [0, 0, 0, 0]


def test_pieces_are_put_together_turn_by_turn_and_through_colours(cli, monkeypatch):
    monkeypatch.setenv("OUR_API_KEY", KEY)
    module = r"""
import os, threading
both = threading.Barrier(2)
def work(turn):
    key = os.environ["OUR_API_KEY"]
    for piece in (key[:5], "\x1b[3", "1m", key[5:], " and sk-0"):
        print(piece, end="")
        both.wait()
"""
    write(".", {"two.py": module})
    shown = cli("run", spec("two:work", limits={"max_children": 2})).stdout
    assert (shown.count("[OUR_API_KEY]"), shown.count("sk-0"), KEY[5:] in shown) == (2, 2, False)
