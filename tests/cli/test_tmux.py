"""Real tmux, on a socket of the test's own."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.kit import HANDRAIL, PEERS, driving, launch_spec, until, write

pytestmark = pytest.mark.slow

# It says that it has begun, and works until it is let go.
AGENT = """
import json, pathlib, sys, time
turn = json.load(sys.stdin)
role = turn["role"]
with open("turns", "a") as log:
    print("+", role, turn["lane"], file=log)
print(role, "is thinking")
while not (pathlib.Path("go").exists() or pathlib.Path(f"go-{role}").exists()):
    time.sleep(0.02)
with open("turns", "a") as log:
    print("-", role, turn["lane"], file=log)
"""


class Server:
    def __init__(self, socket):
        self.socket, self.flags = socket, ["--tmux", "--tmux-socket", socket]

    def __call__(self, *arguments):
        ran = subprocess.run(
            ["tmux", "-S", self.socket, *arguments], capture_output=True, text=True
        )
        return ran.stdout.splitlines()

    def panes(self, session="demo"):
        return self("list-panes", "-s", "-t", f"={session}", "-F", "#{pane_id}")

    def text(self, pane):
        return "\n".join(self("capture-pane", "-p", "-J", "-t", pane))

    def showing(self, text):
        """Waits for it, and gives the pane."""
        until(lambda: any(text in self.text(pane) for pane in self.panes()))
        return next(pane for pane in self.panes() if text in self.text(pane))

    def sessions(self):
        return self("list-sessions", "-F", "#{session_id} #{session_name}")


@pytest.fixture
def tmux(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # and so no .tmux.conf
    monkeypatch.setenv("SHELL", "/bin/sh")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    write(".", {"agent.py": AGENT})
    with TemporaryDirectory() as short:  # a socket's path has at most 100 or so bytes
        server = Server(f"{short}/s")
        yield server
        Path("go").touch()
        server("kill-server")


def launch(*roles, **keys):
    path = launch_spec(*roles or "a", **{"session_name": "demo"} | keys)
    return ["run", path, "--agent", "python agent.py", "--objective", "Ship"]


def test_four_roles_run_to_the_end_in_view_two_peers_at_a_time(tmux):
    with driving(*launch(*"wxyz", orchestration=PEERS), "--run-id", "r", *tmux.flags) as driver:
        status = tmux.showing("Phase: task_orchestration")
        plan = subprocess.check_output([*HANDRAIL, "status", "r", "--json"])
        contract = json.loads(plan)["contract"]
        (one, two), [deferred] = contract["peer_lanes"], contract["deferred"]
        lanes = [tmux.showing(f"{role} is thinking") for role in (one, two)]
        assert len({status, *lanes}) == 3 and len(tmux.panes()) == 4
        assert deferred not in Path("turns").read_text().split()
        Path(f"go-{two}").touch()
        assert tmux.showing(f"{deferred} is thinking") == lanes[1]
        assert f"{deferred}: work" in tmux("display", "-p", "-t", lanes[1], "#{pane_title}")[0]
        write(".", {f"go-{one}": "", f"go-{deferred}": ""})
        assert tmux.showing(f"{contract['coordinator']} is thinking") not in lanes
        tmux.showing("Phase: peer_evidence_review")
        Path("go").touch()
        assert driver.result()["status"] == "done"
    assert tmux.showing("Run r: done") == status and len(tmux.panes()) == 4
    turns, busy, most = [line.split() for line in Path("turns").read_text().splitlines()], 0, 0
    for sign, _, _ in turns:
        most = max(most, busy := busy + int(f"{sign}1"))
    assert (most, {role for _, role, _ in turns}) == (2, {*"wxyz"})


@pytest.mark.parametrize("closed", ["a pane", "the server", "the terminal"])
def test_closing_loses_nothing(closed, tmux, cli):
    with driving(*launch("a", "b"), "--run-id", "r", *tmux.flags) as driver:
        pane = tmux.showing("a is thinking")
        if closed == "the terminal":
            driver.send_signal(signal.SIGHUP)
        else:
            tmux(*(["kill-pane", "-t", pane] if closed == "a pane" else ["kill-server"]))
        Path("go").touch()
        result = driver.result()
    assert (result["status"], result["spend"]["steps"]) == ("done", 2)
    kept = Path(".handrail/runs.db-lanes/r")
    assert "b is thinking" in (kept / "lane-1.log").read_text()
    assert cli("clean", "r").returncode == 0 and not kept.exists()


def test_a_session_that_is_not_ours_is_never_touched(tmux, cli):
    Path("go").touch()
    for name in ("demo", "mine-too"):
        tmux("new-session", "-d", "-s", name, "cat")
    theirs = tmux.sessions()
    refused = cli(*launch(), "--replace", *tmux.flags)
    assert refused.returncode == 2 and "is not handrail's" in refused.stderr
    assert not Path("turns").exists() and not Path(".handrail").exists()
    for _ in range(2):  # tmux itself would take `mine` for `mine-too`
        assert cli(*launch(), "--replace", "--session-name", "mine", *tmux.flags).returncode == 0
    assert {*theirs} < {*tmux.sessions()} and len(tmux.sessions()) == 3


def test_an_earlier_session_of_ours_is_replaced_on_request_or_by_its_own_run(tmux, cli):
    Path("go").touch()
    limited = launch("a", "b", limits={"max_steps": 1})
    assert cli(*limited, "--run-id", "first", *tmux.flags).returncode == 1
    earlier = tmux.panes()
    refused = cli(*limited, *tmux.flags)
    assert refused.returncode == 2 and "shows run 'first'; give --replace" in refused.stderr
    assert tmux.panes() == earlier
    assert (
        cli("resume", "first", "--max-steps", 2, "--max-children", 7, *tmux.flags).returncode == 0
    )
    assert len(tmux.panes()) == 8
    assert "a is thinking" in tmux.text(tmux.showing("b is thinking"))
    [own] = tmux("split-window", "-P", "-F", "#{pane_id}", "-t", tmux.panes()[-1], "cat")
    cli(*limited, "--run-id", "second", "--replace", *tmux.flags)
    tmux.showing("Run second: stopped")
    assert own in tmux.panes() and len(tmux.panes()) == 3


def test_names_are_never_read_as_commands(tmux, cli):
    Path("go").touch()
    name = "#(touch pwned) $(touch pwned) a.b:c;"
    arguments = launch({"agent_id": name}, session_name=name)
    assert cli(*arguments, "--db", f"{name}/db", *tmux.flags).returncode == 0
    [session] = [line.partition(" ")[2] for line in tmux.sessions()]
    for text in ("is thinking", ": done, every task"):
        until(lambda: any(text in tmux.text(pane) for pane in tmux.panes(session)))  # noqa: B023
    assert not list(Path().rglob("pwned"))


def test_the_user_attaches_and_the_run_goes_on_when_they_detach(tmux, cli):
    assert "needs a terminal" in cli(*launch(), "--attach", *tmux.flags, input="").stderr
    terminal = Server(f"{tmux.socket}-terminal")
    command = shlex.join([*HANDRAIL, *launch(), "--attach", *tmux.flags])
    try:
        terminal("new-session", "-d", "-s", "demo", "-x", "150", "-y", "50", f"{command}; cat")
        screen = terminal.showing("a is thinking")
        panes = tmux.panes()
        terminal("send-keys", "-t", screen, "C-c")
        tmux("detach-client", "-s", "demo")
        terminal.showing("detached")
        Path("go").touch()
        assert terminal.showing("1 of 1 tasks accepted") == screen
        assert tmux.showing(": done, every task") == panes[0]
    finally:
        terminal("kill-server")


def test_without_tmux_nothing_starts(cli):
    ran = cli(*launch(), "--tmux", env=os.environ | {"PATH": "/nowhere"})
    assert (ran.returncode, ran.stderr) == (2, "handrail: --tmux needs tmux, which was not found\n")
