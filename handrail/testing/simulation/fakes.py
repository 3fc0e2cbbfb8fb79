"""What the simulator fakes: crashes of the store, the clock, the repository and the checks."""

import heapq
import json
import math
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

from handrail.errors import StorageError
from handrail.models import Change, CheckRun, Finished, RunEvent, Workspace
from handrail.process import Launcher
from handrail.runtime.jobs import Pool
from handrail.store import Journal, Store
from handrail.store.connection import Connection, Sql
from handrail.store.sqlite import Sqlite
from handrail.store.store import TABLES
from handrail.threads import spawn
from handrail.workspace.git import WorkspaceError


class CrashPlan(Sqlite):
    """Once it has died nothing more is written, to the store or to the repository."""

    def __init__(self, deaths: Container[int]) -> None:
        super().__init__(None, TABLES)
        self.writes, self._deaths = 0, deaths

    @contextmanager
    def _use(self, alone_in: str | None) -> Iterator[Sql]:
        with super()._use(alone_in) as sql:
            yield sql
            if self.raw.in_transaction:
                self.risk_death()

    def risk_death(self) -> None:
        self.require_alive()
        self.writes += 1
        if self.writes in self._deaths:
            self.failure = f"killed at write {self.writes}"
        self.require_alive()

    def require_alive(self) -> None:
        if self.failure:
            raise StorageError(self.failure)


class CrashingStore(Store):
    def __init__(self, crash_plan: CrashPlan, on_record: Callable[[str], None]) -> None:
        self._crash_plan, self._on_record = crash_plan, on_record
        super().__init__()

    def journal(self, run_id: str) -> Journal:
        on_record = self._on_record

        class Watched(Journal):
            def record(self, finished: Finished) -> None:
                super().record(finished)
                on_record(finished.lease_id)

        return Watched(self.connection, run_id)

    def _connect(self, **how: bool) -> Connection:
        return self._crash_plan


class Hung(Exception):
    """The driver waits, and nothing will ever happen."""


class Timeline(Pool):
    def __init__(self, chance: Random, on_idle: Callable[[int], None]) -> None:
        super().__init__()
        self._chance, self._on_idle = chance, on_idle
        self._time, self._order = 0.0, count()
        self._asleep: list[tuple[float, int, threading.Semaphore]] = []
        self._waiting: list[threading.Semaphore] = []
        self._errands: list[tuple[float, int, Callable[[], None]]] = []
        self._done: list[str] = []
        self._driver = threading.Semaphore(0)

    def now(self) -> float:
        return self._time

    def start(self, lease_id: str, work: Callable[[], RunEvent | None]) -> None:
        job = self.jobs[lease_id] = Future()
        spawn(partial(self._do, lease_id, work, job))
        self._driver.acquire()

    def next_finished(self, seconds: float) -> str | None:
        deadline = self._time + seconds
        while not self._done:
            if not self._asleep:
                raise Hung
            self._on_idle(len(self.jobs))
            errand_at = self._errands[0][0] if self._errands else math.inf
            self._time = min(self._asleep[0][0], errand_at, deadline)
            while self._asleep and self._asleep[0][0] == self._time:
                self._resume(heapq.heappop(self._asleep)[-1])
                self._resume_waiting()
            if self._time == errand_at:
                heapq.heappop(self._errands)[-1]()
            if self._time in (errand_at, deadline):
                return None
        return self._done.pop(self._chance.randrange(len(self._done)))

    def wake(self) -> None:
        """An errand has the driver look up anyway."""

    def join(self) -> None:
        while self._asleep:
            self._resume(heapq.heappop(self._asleep)[-1])
        self._resume_waiting()

    def later(self, seconds: float, request: Callable[[], None]) -> None:
        """Have a person do something while the run is being driven."""
        heapq.heappush(self._errands, (self._time + seconds, next(self._order), request))

    def sleep(self, seconds: float) -> None:
        """For a job to call."""
        alarm = threading.Semaphore(0)
        heapq.heappush(self._asleep, (self._time + seconds, next(self._order), alarm))
        self._yield(alarm)

    def wait_for_others(self) -> None:
        """For a job to call: it goes on once another has done something."""
        self._waiting.append(alarm := threading.Semaphore(0))
        self._yield(alarm)

    def _do(
        self, lease_id: str, work: Callable[[], RunEvent | None], job: Future[RunEvent | None]
    ) -> None:
        try:
            job.set_result(work())
        except BaseException as error:
            job.set_exception(error)
        self._done.append(lease_id)
        self._driver.release()

    def _yield(self, alarm: threading.Semaphore) -> None:
        self._driver.release()
        alarm.acquire()

    def _resume(self, alarm: threading.Semaphore) -> None:
        alarm.release()
        self._driver.acquire()

    def _resume_waiting(self) -> None:
        """Round and round, for as long as one of them gets further."""
        while waiting := self._waiting:
            self._waiting = []
            for alarm in waiting:
                self._resume(alarm)
            if len(self._waiting) == len(waiting):
                return


Files = dict[str, str]


def bug_for(check: str | None) -> str:
    """What turns that check red, in an output or in any file."""
    return f"<bug for {check}>"


def passes(check: str, *texts: str) -> bool:
    return not any(bug_for(check) in text for text in texts)


class Commit(NamedTuple):
    tree: str
    parent: str | None
    message: str


class FakeRepository:
    branch, start = "handrail/simulated", "start"

    def __init__(self, crash_plan: CrashPlan) -> None:
        self.tip = self.start
        self.commits = {self.start: Commit("{}", None, "")}
        self.checkouts: dict[Path, Files] = {}
        self.numbers = count(1)
        self._crash_plan = crash_plan

    def files(self, name: str) -> Files:
        """Of a commit, or of a tree, whose name is its files as JSON."""
        files: Files = json.loads(self.commits[name].tree if name in self.commits else name)
        return files

    def history(self) -> Iterator[str]:
        name = self.tip
        while parent := self.commits[name].parent:
            yield name
            name = parent

    def landed(self, head: str, trailer: str) -> str | None:
        tip = self.commits[self.tip]
        if tip.parent == head and trailer in tip.message.splitlines():
            return self.tip
        self.require_at(head)
        return None

    def require_at(self, *commits: str) -> None:
        if self.tip not in commits:
            raise WorkspaceError(f"the branch is at {self.tip}, and not at {commits[0]}")

    def advance(self, source: Path, commit: str) -> None:
        self._move(commit)

    def rewind(self, head: str, to: str) -> None:
        self.require_at(head, to)
        self._move(to)

    def _move(self, commit: str) -> None:
        self._crash_plan.risk_death()
        self.tip = commit
        self._crash_plan.risk_death()


class FakeTrees:
    gitdir = Path("trees")

    def __init__(self, repository: FakeRepository) -> None:
        self._repository = repository

    def tree(self, commit: str, change: Change | None) -> str | None:
        files, edits = self._repository.files(commit), json.loads(change.patch) if change else {}
        if any(files.get(path) != old for path, (old, _) in edits.items()):
            return None
        return (
            json.dumps(files | {path: new for path, (_, new) in edits.items()}) if edits else commit
        )

    def commit(self, tree: str, parent: str, message: str, author: str) -> str:
        name = f"commit-{next(self._repository.numbers)}"
        self._repository.commits[name] = Commit(tree, parent, message)
        return name


class FakeClone:
    def __init__(self, repository: FakeRepository) -> None:
        self._repository = repository
        self.path = Path(f"clone-{next(repository.numbers)}")

    def reset(self, commit: str, tree: str | None = None) -> None:
        self._repository.checkouts[self.path] = self._repository.files(tree or commit)

    def diff(self, old: str, new: str) -> str:
        return json.dumps(self._repository.files(new))

    def change(self, base: str, writes: object, is_forbidden: Callable[[str], bool]) -> Change:
        old, new = self._repository.files(base), self._repository.checkouts[self.path]
        edits = {path: text for path, text in sorted(new.items()) if old.get(path) != text}
        allowed = {path: (old.get(path), new[path]) for path in edits if not is_forbidden(path)}
        return Change(
            base=base,
            files=list(edits),
            forbidden=[path for path in edits if path not in allowed],
            digest=json.dumps(edits),
            diff=json.dumps(allowed),
            patch=json.dumps(allowed),
        )

    def holds(self, commit: str, text: str) -> bool:
        return False

    def begin_turn(self, *_: object) -> None:
        """Edits that do not land are not kept here."""

    def end_turn(self) -> None:
        """The same."""

    def unsaved_turn(self) -> None:
        """The same."""


@dataclass(frozen=True)
class FakeShell:
    repository: FakeRepository
    on_run: Callable[[str], None]
    launcher = Launcher("simulated")

    def run(self, command: str, cwd: Path, stdin: str = "") -> CheckRun:
        self.on_run(command)
        is_green = passes(command, stdin, *self.repository.checkouts.get(cwd, {}).values())
        return CheckRun(command=command, exit_code=0 if is_green else 1, output="")


class FakeWorkspace:
    def __init__(self, settings: Workspace, shell: FakeShell) -> None:
        self.settings, self.shell, self.repository = settings, shell, shell.repository
        self.for_agents = self.for_checks = self
        self.trees = FakeTrees(self.repository)

    @contextmanager
    def at(self, commit: str, change: Change | None = None) -> Iterator[FakeClone]:
        clone = FakeClone(self.repository)
        clone.reset(commit, self.trees.tree(commit, change))
        yield clone

    def check(
        self, command: str, commit: str, change: Change | None = None, is_exact: bool = False
    ) -> CheckRun:
        with self.at(commit, change) as clone:
            return self.shell.run(command, clone.path)

    def is_users(self, file: Path, writes: object) -> bool:
        return False

    def keep_unlanded(self, view: object) -> None:
        """Edits that do not land are not kept here."""
