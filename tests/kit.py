"""Small things that many tests build with."""

import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

from handrail import Goal, Limits, Role, Task, Team, Verdict, Workspace
from handrail.engine.base_branch import review_of
from tests.forks import Forked

HANDRAIL = [sys.executable, "-m", "handrail"]
PEERS = {"mode": "multi_subagent", "spawn_allowed": True, "max_children": 2}
_DRIVERS = itertools.count()
PATIENCE = 60  # seconds: only a broken test ever waits this long


def goal(*tasks, **fields):
    """Tasks by id or as records. With none, one task called `t`."""
    given = [Task(id=task, brief=f"Do {task}") if isinstance(task, str) else task for task in tasks]
    return Goal(id="goal", tasks=given or [Task(id="t", brief="Do t")], **fields)


def numbered(count):
    return goal(*(f"t{number}" for number in range(count)))


def team(work, review=None, *, workspace=None, shared=None, gates=(), **limits):
    roles = [Role(id="worker", agent=work, gates=gates)]
    if review:
        roles.append(Role(id="critic", agent=review, lane="reviewer"))
    return Team(roles, Limits(**limits), workspace, shared)


def approve(turn):
    return Verdict(approved=True)


def entries(result, kind, task_id=None):
    return [e for e in result.ledger if e.kind == kind and task_id in (None, e.task_id)]


def said(result, kind):
    return [entry.reason for entry in entries(result, kind)]


def to_look_at(crew, result, db):
    """The report's notes by their label, each as its task and its text."""
    review = review_of(crew.open(result.run_id, db).state.view, crew.workspace.repo)
    return {label: [(n.task_id, n.text) for n in notes] for label, notes in review.notes.items()}


def statuses(result):
    return {task_id: task.status for task_id, task in result.tasks.items()}


class Spy:
    """An agent that keeps the turns it was given."""

    def __init__(self, agent):
        self.agent, self.turns = agent, []

    def __call__(self, turn):
        self.turns.append(turn)
        return self.agent(turn)

    @property
    def handoffs(self):
        return [turn.handoff for turn in self.turns]

    @property
    def task_ids(self):
        return [handoff.task_id for handoff in self.handoffs]


def when(kind, task_id, event):
    """A `watch` that sets the event once the ledger has such an entry."""

    def watch(view):
        if any(e.kind == kind and e.task_id == task_id for e in view.ledger()):
            event.set()

    return watch


def until(condition):
    """For what another process does, where no event can be shared."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def spec(agent, tasks="ab", **keys):
    """Writes a spec with one worker: a command, or a function by name."""
    role = {"agent_id": "fixer", "python" if isinstance(agent, str) else "command": agent}
    listed = [{"id": task, "writes": [task]} if isinstance(task, str) else task for task in tasks]
    document = {"goal_id": "g", "roles": [role], "tasks": listed, **keys}
    write(".", {"spec.json": json.dumps(document)})
    return "spec.json"


def launch_spec(*roles, **keys):
    """Writes a spec with these roles, each a table or just an `agent_id`."""
    tables = [{"agent_id": role} if isinstance(role, str) else role for role in roles]
    write(".", {"launch.json": json.dumps({"goal_id": "g", "roles": tables, **keys}, indent=1)})
    return "launch.json"


def driving(*arguments):
    """A driver in another process. Its `result()` waits for it."""

    def result():
        driver.wait(PATIENCE)
        return json.loads(driver.out.read_text())

    driver = Forked([*arguments, "--json"], f"result {next(_DRIVERS)}", "progress")
    driver.result = result
    return driver


def pids(name="pids"):
    """Waits for a file that lists processes."""
    until(lambda: Path(name).exists() and Path(name).read_text().endswith("\n"))
    return Path(name).read_text().split()


def git(folder, *arguments):
    who = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    argv = ["git", "--no-optional-locks", *who, "-C", str(folder), *arguments]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


class Repo:
    def __init__(self, path, files):
        self.path = path
        write(path, files)
        self.git("init", "--initial-branch=main")
        self.git("add", "--all")
        self.git("commit", "--message=Start")
        self.settle()

    def git(self, *arguments):
        return git(self.path, *arguments)

    def commit(self, files):
        """The user commits these files. Gives the commit."""
        write(self.path, files)
        self.git("add", "--all", *files)
        self.git("commit", "--message=Meanwhile")
        self.settle()
        return self.git("rev-parse", "HEAD")

    def settle(self):
        """The test has changed the checkout on purpose; from here on it must stay as it is."""
        self.expected = self.checkout()

    def checkout(self):
        everything = (path for path in self.path.rglob("*") if path.is_file())
        files = {path: path.read_bytes() for path in everything if ".git" not in path.parts}
        own = {
            name: (self.path / ".git" / name).read_bytes() for name in ("HEAD", "index", "config")
        }
        refs = [ref for ref in self.git("show-ref").splitlines() if "/handrail/" not in ref]
        return files, own, refs

    def workspace(self, **settings):
        return Workspace(repo=self.path, **settings)

    def landed(self, result):
        """The ids of the tasks that have a commit on the run's branch, oldest first."""
        subjects = self.git("log", "--reverse", "--format=%s", f"HEAD..{result.branch}")
        return [subject.partition(":")[0] for subject in subjects.splitlines()]

    def kept(self, path):
        """What the file holds under each ref of edits that did not land."""
        refs = self.git("for-each-ref", "--format=%(refname)", "refs/handrail").split()
        holding = [ref for ref in refs if self.git("ls-tree", ref, path)]
        return [self.git("show", f"{ref}:{path}") for ref in holding]

    def read(self, result, path):
        return self.git("show", f"{result.branch}:{path}")

    def files(self, result):
        return self.git("ls-tree", "-rz", "--name-only", result.branch).split("\0")[:-1]
