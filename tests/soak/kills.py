"""A run on a real repository, killed at random instants and resumed until it is done."""

import fcntl
import json
import os
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from random import Random

import psutil

from tests.kit import HANDRAIL, Repo, until, write

TASKS = ["a", "b", "c", "d", "e"]
CAP = 10_000

# It holds its task's lock, as does the daemon that it leaves: a second copy of either would show.
WORKER = """
import fcntl, json, os, subprocess, sys, time, uuid
given, home = json.load(sys.stdin), sys.argv[1]
task, note = given["handoff"]["task_id"], open(f"{home}/log", "a", buffering=1)
note.write(f"began {given['turn_id']} {given['handoff']['attempt']}\\n")
lock = open(f"{home}/{task}.lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
subprocess.Popen(["sleep", "600"], start_new_session=True, pass_fds=[lock.fileno()])
with open(task, "w") as file:
    file.write(nonce := uuid.uuid4().hex)
note.write(f"wrote {task} {nonce}\\n")
time.sleep(0.1)
"""
REVIEWER = """
import pathlib, time
from handrail import Verdict
home = pathlib.Path(__file__).parent
(home / "loaded").touch()

def review(turn):
    with open(home / "log", "a", buffering=1) as note:
        note.write(f"began {turn.id} {turn.handoff.attempt}\\n")
        with turn.reserve(tokens=100) as charge:
            note.write("spent 60 tokens\\n")
            time.sleep(0.05)
            charge.settle(tokens=60)
    return Verdict(True)
"""


def survive_kills(home, seed, most):
    chance, counts = Random(seed), Counter(runs=1)
    repo = Repo(home / "repo", {"start": ""})
    write(home, notes := dict.fromkeys(["log", *(f"{name}.lock" for name in TASKS)], ""))
    workspace = {"repo": "repo", "setup": "touch made", "guard": "test -e made"}
    spec = {
        "goal_id": "night",
        "limits": {"max_children": 3, "max_tokens": CAP},
        "workspace": workspace | {"writable": [*notes]},
        "roles": [
            {"agent_id": "w", "command": [sys.executable, "-Ic", WORKER, str(home)]},
            {"agent_id": "r", "lane": "reviewer", "python": "reviewer:review"},
        ],
        "tasks": [
            {
                "id": name,
                "writes": [name],
                "check": f"test -s {name}",
                "after": ["a"] * (name == "e"),
            }
            for name in TASKS
        ],
    }
    write(home, {"spec.json": json.dumps(spec), "reviewer.py": REVIEWER, "log": "", "tmp/keep": ""})
    settings = {"cwd": home, "env": os.environ | {"TMPDIR": str(home / "tmp")}, "text": True}
    recorded_by_line = {}
    while True:
        is_known = bool(_column(home, "SELECT run_id FROM handrail_runs"))
        verb = ["resume", "r"] if is_known else ["run", "spec.json", "--run-id", "r"]
        argv = [*HANDRAIL, *verb, "--db", "db", "--json"]
        (home / "loaded").unlink(missing_ok=True)
        with (
            (home / "out").open("w") as out,
            (home / "err").open("w") as err,
            subprocess.Popen(argv, stdout=out, stderr=err, **settings) as driver,
        ):
            until(lambda: (home / "loaded").exists() or driver.poll() is not None)
            if counts["kills"] < most:
                time.sleep(chance.uniform(0, 1.2))
                _kill(
                    driver, reach := chance.choice(["driver", "and its watchdog", "and all below"])
                )
        if driver.returncode != -9:
            break
        counts.update(["kills", reach])
        for lease_id in _column(home, "SELECT lease_id FROM handrail_receipts"):
            recorded_by_line.setdefault(f"r/{lease_id}", len(_log(home)))
    assert driver.returncode == 0, (home / "err").read_text()
    result = json.loads((home / "out").read_text())
    return counts + _verify(home, repo, result, recorded_by_line)


def _kill(driver, reach):
    with suppress(psutil.NoSuchProcess):
        (process := psutil.Process(driver.pid)).suspend()
        below = process.children(recursive=True)
        for each in below if reach != "driver" else ():
            with suppress(psutil.NoSuchProcess):
                if reach == "and all below" or "handrail" in each.cmdline():
                    each.kill()
    driver.kill()


def _verify(home, repo, result, recorded_by_line):
    log = _log(home)
    began = [
        (place, name, detail) for place, (what, name, detail) in enumerate(log) if what == "began"
    ]
    assert not [name for place, name, _ in began if place >= recorded_by_line.get(name, len(log))]
    assert {attempt for *_, attempt in began} == {"1"}
    assert {name for _, name, _ in began} == {f"r/{task}/{n}" for task in TASKS for n in (1, 2)}
    assert (result["status"], result["spend"]["steps"]) == ("done", 2 * len(TASKS))

    commits = repo.git("rev-list", "HEAD..handrail/r").split()
    assert sorted(commits) == sorted(task["commit"] for task in result["tasks"].values())
    for _, task, nonce in (entry for entry in log if entry[0] == "wrote"):
        assert nonce in [repo.git("show", f"handrail/r:{task}"), *repo.kept(task)]
    assert repo.checkout() == repo.expected
    repo.git("fsck", "--strict")

    real = 60 * sum(what == "spent" for what, *_ in log)
    charged, uncertain = result["spend"]["tokens"], result["spend"]["uncertain"]["tokens"]
    assert charged - uncertain <= real <= charged <= CAP
    for task in TASKS:
        with (home / f"{task}.lock").open() as lock:
            assert _is_free(lock), f"a process of {task} is still running"
    assert not list((home / "tmp").glob("handrail-*"))

    replay = "from handrail.spec import load_spec as s; print(s('spec.json').team.replay('r', 'db').model_dump_json())"  # noqa: E501
    replayed = subprocess.run([sys.executable, "-c", replay], cwd=home, capture_output=True)
    assert json.loads(replayed.stdout or "null") == result, replayed.stderr
    return Counter(turns_run_again=len(began) - 2 * len(TASKS), uncertain_calls=uncertain // 100)


def _is_free(lock):
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _log(home):
    return [line.split() for line in (home / "log").read_text().splitlines()]


def _column(home, query):
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(home / "db")) as database:
        return [value for (value,) in database.execute(query)]
    return []
