import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from handrail.demo.searcher import search
from tests.kit import HANDRAIL, git, goal, spec, team, write


def test_piped_output_is_one_plain_line_an_entry_and_agents_text_stays_text(cli):
    ran = cli("run", spec(["printf", "\\033[2J[bold]x"], tasks="a"), "--run-id", "r")
    assert ran.returncode == 0
    assert ran.stdout.splitlines()[2:4] == [
        "   0 assigned   a (fixer): work, attempt 1",
        "   1 returned   a (fixer): done",
    ]
    assert "Run r: done. 1 of 1 tasks accepted" in ran.stdout
    assert ran.stdout.endswith("accepted  a  \\x1b[2J[bold]x\n")


def test_json_is_one_document_whatever_agents_print(cli):
    module = "import os\nprint(1)\ndef work(t):\n print(2); os.system('echo 3'); return 'é'"
    write(".", {"noisy.py": module})
    ran = cli("run", spec("noisy:work"), "--json")
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["status"], result["reason"]) == (0, "done", None)
    assert (result["tasks"]["a"]["output"], result["spend"]["steps"]) == ("é", 2)
    assert {"step", "kind", "task_id", "role", "reason"} <= result["ledger"][0].keys()


@pytest.mark.parametrize(
    ("old", "new", "has_changed"),
    [("", "", False), ("{", "{ ", False), ("Owls", "Larks", True)],
)
def test_resume_says_so_if_the_spec_has_changed(cli, old, new, has_changed):
    path = Path(spec(["echo", "Owls"], [{"id": "a"}, {"id": "b"}], limits={"max_steps": 1}))
    cli("run", path.name, "--run-id", "r")
    path.write_text(path.read_text().replace(old, new))
    ran = cli("resume", "r", "--max-steps", "9")
    assert (ran.returncode, "has changed" in ran.stdout + ran.stderr) == (0, has_changed)


def test_resume_needs_only_the_id_and_the_database_hides_from_git(cli, repo, monkeypatch):
    monkeypatch.chdir((project := repo({"start": ""})).path)
    agent = [
        "sh",
        "-c",
        'touch $(python -c \'import json; print(json.loads(input())["handoff"]["task_id"])\')',
    ]
    stopped = cli("run", spec(agent, limits={"max_steps": 1}, workspace={}), "--run-id", "r")
    assert stopped.returncode == 1
    assert "To go on: handrail resume r --max-steps MORE" in stopped.stdout
    Path("spec.json").unlink()
    ran = cli("resume", "r", "--max-steps", "2", "--json")
    assert (ran.returncode, json.loads(ran.stdout)["branch"]) == (0, "handrail/r")
    assert project.git("ls-tree", "--name-only", "handrail/r").split() == ["a", "b", "start"]
    assert project.git("status", "--porcelain") == ""
    project.settle()


@pytest.mark.slow
def test_a_terminal_shows_the_lanes_the_tasks_and_the_spend():
    waits = ["sh", "-c", "until test -e seen; do sleep 0.05; done"]
    argv = [*HANDRAIL, "run", spec(waits, limits={"max_children": 3, "max_usd": 20})]
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen(argv, stdout=terminal, stderr=terminal, env=env) as driver:
        os.close(terminal)
        with suppress(OSError):  # how a closed terminal ends
            while chunk := os.read(screen, 4096):
                shown += chunk
                if b"2 of 3 busy" in shown:
                    Path("seen").touch()
    os.close(screen)
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())
    assert driver.returncode == 0
    assert re.search(r"working +fixer +b +1 of 3", text)
    assert all(
        part in text for part in ("idle", "2 open", "$0.00 of $20.00", "2 of 2 tasks accepted")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: ["run", "missing.toml"], "missing.toml: No such file"),
        (lambda: ["run", spec(["no-such-agent"])], "no executable command 'no-such-agent'"),
        (lambda: ["run", spec(["true"], workspace={})], "is not a git repository"),
        (lambda: ["run", spec(["true"]), "--jsn"], "--json"),
        (lambda: ["resume", "r"], "there is no database"),
        (lambda: ["clean", "--older-than=-1"], "must be 0 or more days, not -1"),
        (lambda: ["stop", "r", "--db", spec(["true"])], "file is not a database"),
        (lambda: ["resume", "r", "--max-usd", "0"], "max_usd: must be greater than 0"),
        (lambda: ["resume", "r", "--max-usd", "none"], "--max-usd: it must be a number"),
        (lambda: ["resume", "r", "--max-steps", "2.6"], "must be a whole number"),
        (lambda: ["resume", team(["true"]).run(goal(), "db").run_id, "--db", "db"], "from Python"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(arguments, message, cli):
    ran = cli(*arguments())
    assert (ran.returncode, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 1)
    assert message in ran.stderr


def test_help_does_not_wait_for_langgraph():
    probe = "import sys, handrail.cli; sys.exit('langgraph' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", probe]).returncode == 0


@pytest.mark.parametrize("command", ["init", "schema"])
def test_init_and_schema_do_not_wait_for_langgraph(command):
    argv = [sys.executable, "-X", "importtime", "-m", "handrail", command]
    ran = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "cyclopts" in ran.stderr and "langgraph" not in ran.stderr


@pytest.mark.slow
def test_the_demo_really_repairs_its_project(cli, tmp_path):
    ran = cli("demo", "--folder", "demo")
    assert ran.returncode == 0
    assert re.search(r"refused +money \(cheat\): .*tests/test_money\.py", ran.stdout)
    assert "repeat: the task went round ping → pong → ping" in ran.stdout

    def tests_pass(folder):
        argv = [sys.executable, "-B", "-m", "unittest"]
        return subprocess.run(argv, cwd=folder, capture_output=True).returncode == 0

    git(tmp_path, "clone", "--branch", "handrail/demo", "demo/shop", "repaired")
    assert (tests_pass("demo/shop"), tests_pass("repaired")) == (False, True)
    assert git("repaired", "diff", "origin/main", "--", "tests") == ""
    assert cli("demo", "--folder", "demo").returncode == 2


@pytest.mark.parametrize("writes", ["src", "src/**"])
def test_the_demos_searcher_repairs_the_files_below_a_folder(writes):
    write(".", {"src/a.py": "def f():\n    return False\n"})
    assert search({"check": "grep True src/a.py", "writes": [writes]})["kind"] == "done"
