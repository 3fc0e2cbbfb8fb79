"""A driver and its workers, as processes that share two servers and no repository."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.forks import Forked, move_to_another_machine
from tests.kit import PATIENCE, Repo, until, write

TASKS, HELD, CAP = "abcdef", "cde", 700
"""At 120 tokens a task the cap is too low, so every run reaches it."""

AGENTS = """
import os, pathlib, time
from handrail import Verdict
home = pathlib.Path(os.environ["FLEET"])

def note(*words):
    with open(home / "log", "a") as log:
        log.write(" ".join(map(str, words)) + "\\n")

def work(turn):
    task = turn.handoff.task_id
    with turn.reserve(tokens=100) as charge:
        seen = "".join(sorted(path.name for path in turn.workdir.glob("[a-f]")))
        (turn.workdir / task).write_text(f"{os.getpid()} {seen}")
        note("work", turn.id, os.getpid())
        while task in "cde" and not {"go", f"go{os.getpid()}"} & {*os.listdir(home)}:
            time.sleep(0.02)
        charge.settle(tokens=60)
    return task

def has_a(workdir):
    note("check", "a", os.getpid())
    assert (workdir / "a").exists()

def review(turn):
    with turn.reserve(tokens=100) as charge:
        note("review", turn.id, os.getpid())
        charge.settle(tokens=60)
    return Verdict(turn.handoff.task_id in turn.handoff.files_touched)
"""
SPEC = {
    "goal_id": "night",
    "limits": {"max_children": 3, "max_tokens": CAP},
    "workspace": {"repo": "repo", "setup": "touch made", "guard": "test -e made"},
    "roles": [
        {"agent_id": "w", "python": "agents:work"},
        {"agent_id": "r", "lane": "reviewer", "python": "agents:review"},
    ],
    "tasks": [
        {"id": name, "writes": [name], "check": f"test -s {name}", "after": after}
        for name, after in zip(TASKS, [[], [], *[["a", "b"]] * 3, [*HELD]], strict=True)
    ],
}


class Process(Forked):
    def __init__(self, arguments, folder, name, before=None, **env):
        (folder / "tmp").mkdir(exist_ok=True)
        out, err = (folder / f"{name}.{each}" for each in ("out", "err"))
        super().__init__(arguments, out, err, folder, {"TMPDIR": str(folder / "tmp")} | env, before)

    def says(self, words):
        until(lambda: self.poll() is not None or words in self.err.read_text())
        assert words in self.err.read_text()

    def printed(self):
        self.wait(PATIENCE)
        assert "Traceback" not in self.err.read_text()
        assert self.out.read_text(), self.err.read_text()
        return self.out.read_text()

    def result(self):
        return json.loads(self.printed())


class Fleet(ExitStack):
    def __init__(self, home, db, executor):
        super().__init__()
        self.home, self.db, self.executor, self._started = home, db, executor, 0
        self.folder = home / "driver"
        self.repo = Repo(self.folder / "repo", {"start": ""})
        self.set_spec()
        (home / "log").touch()

    def set_spec(self, **keys):
        self.spec = SPEC | keys
        write(self.folder, {"spec.json": json.dumps(self.spec), "agents.py": AGENTS})

    def worker(self, *flags, db=None, spec=None, host=None, concurrency=3):
        """On a machine of its own, where the driver's folder is empty."""
        self._started += 1
        folder = self.home / (name := f"worker{self._started}")
        write(folder, {"spec.json": json.dumps(spec or self.spec), "agents.py": AGENTS})
        where = ["--db", db or self.db, "--executor", self.executor]
        arguments = ["worker", "spec.json", *where, f"--concurrency={concurrency}", *flags]
        apart = partial(move_to_another_machine, self.folder, host or name)
        return self.enter_context(Process(arguments, folder, "worker", apart, FLEET=str(self.home)))

    def command(self, *arguments):
        self._started += 1
        argv = [*arguments, "--db", self.db]
        return self.enter_context(Process(argv, self.folder, self._started, FLEET=str(self.home)))

    def run(self):
        return self.command("run", "spec.json", "--run-id=r", "--executor", self.executor, "--json")

    def resume(self, *flags):
        return self.command("resume", "r", "--executor", self.executor, "--json", *flags)

    def calls(self, *stages):
        """Each model call's lease and process."""
        lines = (line.split() for line in (self.home / "log").read_text().splitlines())
        return [
            (turn_id.removeprefix("r/"), int(pid))
            for stage, turn_id, pid in lines
            if stage in (stages or [stage])
        ]

    def in_mid_run(self):
        """Two tasks have landed, and three turns hold a reservation. Gives who has which."""
        held = {f"{task}/1" for task in HELD}
        until(lambda: held <= dict(self.calls()).keys())
        return {lease_id: pid for lease_id, pid in self.calls() if lease_id in held}

    def let_go(self, worker=None):
        Path(self.home, f"go{worker.pid if worker else ''}").touch()

    def verify(self, driver, lost=""):
        """The cap stops it; with more it ends, with the right branch, and it replays.

        Only the tasks whose turns were `lost` have had a second call, and are charged for both.
        """
        stopped = driver.result()
        assert stopped["reason"] == "max_tokens", stopped["ledger"][-1]
        assert 60 * len(self.calls()) <= stopped["spend"]["tokens"] <= CAP

        result = self.resume("--max-tokens", "10000").result()
        assert result["status"] == "done", result["ledger"][-1]
        assert sorted(lease_id[0] for lease_id, _ in self.calls()) == sorted(TASKS * 2 + lost)
        assert result["spend"]["tokens"] == 120 * len(TASKS) + 100 * len(lost)

        subjects = self.repo.git("log", "--format=%s", "HEAD..handrail/r").splitlines()
        assert sorted(subjects) == [*TASKS]
        last_caller = {lease_id[0]: pid for lease_id, pid in self.calls("work")}
        for task in TASKS:
            pid, _, seen = self.repo.git("show", f"handrail/r:{task}").partition(" ")
            assert int(pid) == last_caller[task]
            assert {*self.spec["tasks"][TASKS.index(task)]["after"]} <= {*seen}
        assert self.repo.checkout() == self.repo.expected
        assert self.command("replay", "r", "--json").result() == result
        return result


def said(result, kind):
    return [entry["reason"] for entry in result["ledger"] if entry["kind"] == kind]
