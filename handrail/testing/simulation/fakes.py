"""The simulator's fakes: a store that crashes, a clock, a repository and its checks."""

import heapq
import json
import math
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self, TypeVar

from handrail.errors import StorageError
from handrail.models import Change, CheckRun, Finished, RunEvent, Workspace
from handrail.process import Launcher
from handrail.runtime.jobs import Pool
from handrail.store import Journal, Store
from handrail.store.connection import Connection, Sql
from handrail.store.sqlite import Sqlite
from handrail.store.store import TABLES
from handrail.threads import CancelScope, spawn
from handrail.workspace.git import WorkspaceError
from handrail.workspace.trees import Merged

T = TypeVar("T")


class CrashingSqlite(Sqlite):
    """An in-memory database that crashes at the writes whose numbers are in `crash_at`.

    Moves of the fake branch count as writes too. After a crash, every write fails.
    """

    def __init__(self, crash_at: Container[int]) -> None:
        super().__init__(None, TABLES)
        self.writes, self._crash_at = 0, crash_at

    @contextmanager
    def _use(self, lock_run: str | None) -> Iterator[Sql]:
        with super()._use(lock_run) as sql:
            yield sql
            if self.raw.in_transaction:
                self.count_write()

    def count_write(self) -> None:
        self.require_alive()
        self.writes += 1
        if self.writes in self._crash_at:
            self.failure = f"killed at write {self.writes}"
        self.require_alive()

    def require_alive(self) -> None:
        if self.failure:
            raise StorageError(self.failure)


class CrashingStore(Store):
    def __init__(self, database: CrashingSqlite, on_record: Callable[[str], None]) -> None:
        self._database, self._on_record = database, on_record
        super().__init__()

    def journal(self, run_id: str) -> Journal:
        on_record = self._on_record

        class WatchedJournal(Journal):
            def record(self, finished: Finished) -> None:
                super().record(finished)
                on_record(finished.lease_id)

        return WatchedJournal(self.connection, run_id)

    def _connect(self, **how: bool) -> Connection:
        return self._database


class Deadlock(Exception):
    """The driver is waiting, but no job can ever finish."""


class SimulatedPool(Pool):
    """Runs jobs on a fake clock.

    Each job has a thread, but only one thread runs at a time, so the seed fixes their order.
    """

    def __init__(self, rng: Random, on_idle: Callable[[int], None]) -> None:
        super().__init__()
        self._rng, self._on_idle = rng, on_idle
        self._time, self._order = 0.0, count()
        self._sleeping: list[tuple[float, int, threading.Semaphore]] = []
        self._waiting: list[threading.Semaphore] = []
        self._actions: list[tuple[float, int, Callable[[], None]]] = []
        self._done: list[str] = []
        self._is_woken = False
        self._driver_wakeup = threading.Semaphore(0)

    def now(self) -> float:
        return self._time

    def start(self, lease_id: str, work: Callable[[], RunEvent | None]) -> None:
        job = self.jobs[lease_id] = Future()

        def run_job() -> None:
            try:
                job.set_result(work())
            except BaseException as error:
                job.set_exception(error)
            self._done.append(lease_id)
            self._driver_wakeup.release()

        spawn(run_job)
        self._driver_wakeup.acquire()

    def start_beside(self, work: Callable[[], T]) -> Future[T]:
        result, context = Future[T](), copy_context()
        heapq.heappush(
            self._sleeping, (self._time, next(self._order), wakeup := threading.Semaphore(0))
        )

        def run_beside() -> None:
            wakeup.acquire()
            try:
                result.set_result(context.run(work))
            except BaseException as error:
                result.set_exception(error)
            self._driver_wakeup.release()

        spawn(run_beside)
        return result

    def wait_for(self, work: Future[Any], cancel_scope: CancelScope | None = None) -> None:
        while not work.done():
            (cancel_scope or CancelScope()).check()
            self.wait_for_others()

    def next_finished(self, seconds: float) -> str | None:
        deadline = self._time + seconds
        self._resume_waiting()  # the driver may have cancelled what they wait for
        while not self._done:
            if not self._sleeping:
                raise Deadlock
            self._on_idle(len(self.jobs))
            action_at = self._actions[0][0] if self._actions else math.inf
            self._time = min(self._sleeping[0][0], action_at, deadline)
            while self._sleeping and self._sleeping[0][0] == self._time:
                self._resume(heapq.heappop(self._sleeping)[-1])
                self._resume_waiting()
            if self._time == action_at:
                heapq.heappop(self._actions)[-1]()
            if self._time in (action_at, deadline) or (self._is_woken and not self._done):
                self._is_woken = False
                return None
        return self._done.pop(self._rng.randrange(len(self._done)))

    def wake(self) -> None:
        self._is_woken = True

    def join(self) -> None:
        self._resume_waiting()
        while self._sleeping:
            self._resume(heapq.heappop(self._sleeping)[-1])
            self._resume_waiting()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedule a person's action, such as a stop or an answer, while the run is going."""
        heapq.heappush(self._actions, (self._time + seconds, next(self._order), action))

    def sleep(self, seconds: float) -> None:
        """Pause the calling job for `seconds` on the fake clock."""
        wakeup = threading.Semaphore(0)
        heapq.heappush(self._sleeping, (self._time + seconds, next(self._order), wakeup))
        self._yield(wakeup)

    def wait_for_others(self) -> None:
        """Pause the calling job until another job has made progress."""
        self._waiting.append(wakeup := threading.Semaphore(0))
        self._yield(wakeup)

    def _yield(self, wakeup: threading.Semaphore) -> None:
        self._driver_wakeup.release()
        wakeup.acquire()

    def _resume(self, wakeup: threading.Semaphore) -> None:
        wakeup.release()
        self._driver_wakeup.acquire()

    def _resume_waiting(self) -> None:
        """Resume the waiting jobs again and again, until none of them makes progress."""
        while waiting := self._waiting:
            self._waiting = []
            for wakeup in waiting:
                self._resume(wakeup)
            if len(self._waiting) == len(waiting):
                return


Files = dict[str, str]


def bug_for(check: str | None) -> str:
    """Return the text that makes `check` fail if it is in an output or in any file."""
    return f"<bug for {check}>"


def passes(check: str, *texts: str) -> bool:
    return not any(bug_for(check) in text for text in texts)


class Commit(NamedTuple):
    tree: str
    parent: str | None
    message: str


class FakeRepository:
    """Stands in for both a workspace's `Repository` and its `Trees`."""

    branch, start, gitdir = "handrail/simulated", "start", Path("trees")

    def __init__(self, database: CrashingSqlite) -> None:
        self.tip = self.start
        self.commits = {self.start: Commit("{}", None, "")}
        self.checkouts: dict[Path, Files] = {}
        self.numbers = count(1)
        self._database = database

    def files(self, name: str) -> Files:
        """Return the files of a commit or a tree. A tree's name is its files as JSON."""
        files: Files = json.loads(self.commits[name].tree if name in self.commits else name)
        return files

    def checked_out(self) -> str:
        return "main"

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

    def rewind(self, head: str, to: str) -> None:
        self.require_at(head, to)
        self.advance(self.gitdir, to)

    def advance(self, source: Path, commit: str) -> None:
        self._database.count_write()
        self.tip = commit
        self._database.count_write()

    def merge(self, commit: str, change: Change | None) -> Merged:
        """A file that both sides changed differently has a conflict, unless both added to it."""
        files, conflicts = self.files(commit), []
        for path, (old, new) in json.loads(change.patch if change else "{}").items():
            if (ours := files.get(path)) in (old, new):
                files[path] = new
            elif old and ours and ours.startswith(old) and new.startswith(old):
                files[path] = ours + new.removeprefix(old)
            else:
                conflicts.append(path)
        return Merged(json.dumps(files, sort_keys=True), conflicts)

    def tree(self, commit: str, change: Change | None) -> str | None:
        merged = self.merge(commit, change)
        return None if merged.conflicts else merged.tree

    def tree_of(self, name: str) -> str:
        return json.dumps(self.files(name), sort_keys=True)

    def commit(self, tree: str, parent: str, message: str, *_: object) -> str:
        name = f"commit-{next(self.numbers)}"
        self.commits[name] = Commit(tree, parent, message)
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
        """Do nothing, as the simulator does not keep edits that never land."""

    end_turn = unsaved_turn = begin_turn


@dataclass(frozen=True)
class FakeShell:
    repository: FakeRepository
    on_run: Callable[[str, Files, CancelScope], bool]
    """Takes the time of a check, and returns whether it fails by chance."""
    cancel_scope: CancelScope = field(default_factory=CancelScope)
    launcher = Launcher("simulated")

    def run(self, command: str, cwd: Path, stdin: str = "") -> CheckRun:
        files = self.repository.checkouts.get(cwd)
        is_flake = self.on_run(command, files or {}, self.cancel_scope) and files is not None
        passed = passes(command, stdin, *(files or {}).values()) and not is_flake
        return CheckRun(command=command, exit_code=0 if passed else 1, output="")


class FakeWorkspace:
    def __init__(self, settings: Workspace, shell: FakeShell) -> None:
        self.settings, self.shell = settings, shell
        self.repository = self.trees = shell.repository
        self.for_agents = self.for_checks = self
        self.guard, self.user, self.exempt_tests = settings.guard, dict[str, str](), list[str]()

    def under(self, cancel_scope: CancelScope) -> Self:
        other = copy(self)
        other.shell = replace(self.shell, cancel_scope=cancel_scope)
        return other

    def run_hooks(self, *_: object) -> None:
        """Do nothing, as the repository has no hooks."""

    @contextmanager
    def at(self, commit: str, change: Change | None = None) -> Iterator[FakeClone]:
        clone = FakeClone(self.repository)
        clone.reset(commit, self.trees.merge(commit, change).tree)
        yield clone

    def check(
        self, command: str, commit: str, change: Change | None = None, is_exact: bool = False
    ) -> CheckRun:
        with self.at(commit, change) as clone:
            return self.shell.run(command, clone.path)

    def is_user_file(self, file: Path, writes: object) -> bool:
        return False

    def keep_unlanded(self, view: object) -> None:
        """Do nothing, as the simulator does not keep edits that never land."""
