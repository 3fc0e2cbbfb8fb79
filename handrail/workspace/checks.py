"""Run checks and the guard: `max_checks` at a time, once on a tree, and again to tell a flake."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

from handrail.errors import first_few
from handrail.models import Change, CheckRun
from handrail.threads import CancelScope, Threads
from handrail.workspace.workspace import Command, GitWorkspace

_TRIES, _TRIES_IF_FLAKY = 2, 4


def describe_flake(failure: CheckRun) -> str:
    """Return the ledger's text for a flake. Its first line names the tests, or else the command."""
    what = first_few(failure.failed_tests) or f"`{' '.join(failure.command.split())}`"
    return f"{what} both passed and failed on the same files:\n{failure}"


class Checks:
    """What all the checks of a run share, in one process."""

    def __init__(self, limit: int = 1, threads: Threads | None = None) -> None:
        self.limit, self.threads = limit, threads or Threads()
        self.lock = threading.Lock()
        self.passed: dict[Hashable, CheckRun] = {}
        """By command and tree, each run that passed."""
        self.running: dict[Hashable, Future[None]] = {}
        self.flaky: set[str] = set()
        """The commands that have both passed and failed on the same files."""
        self._line: deque[Future[None]] = deque()
        """A future for each check that has a slot or waits for one, oldest first."""

    def ask_for_slot(self) -> Future[None]:
        """Join the line for a slot. Pass the result to `slot`."""
        with self.lock:
            self._line.append(turn := Future[None]())
            if len(self._line) <= self.limit:
                turn.set_result(None)
        return turn

    @contextmanager
    def slot(self, cancel_scope: CancelScope, asked: Future[None] | None = None) -> Iterator[None]:
        turn = asked or self.ask_for_slot()
        try:
            self.threads.wait_for(turn, cancel_scope)
            yield
        finally:
            with self.lock:
                self._line.remove(turn)
                if turn.done() and len(self._line) >= self.limit:
                    self._line[self.limit - 1].set_result(None)


@dataclass(frozen=True)
class Checker:
    """Runs commands in clean clones for one job, which must hold a slot meanwhile."""

    checks: Checks
    workspace: GitWorkspace
    cancel_scope: CancelScope
    on_flake: Callable[[CheckRun], None]
    """Called with the failing run of a command that has also passed on the same files."""
    on_failure: Callable[[], None] = lambda: None
    """Called at each failing run, before it is known whether that was a flake."""

    def run(
        self,
        command: Command,
        commit: str,
        change: Change | None = None,
        *,
        is_exact: bool = False,
        afresh: bool = False,
    ) -> CheckRun:
        """Return a passing run if the command passes on these files, or else its last failure.

        With `afresh`, an earlier pass does not count. For `is_exact`, see `Clones.at`.
        """
        workspace, checks = self.workspace, self.checks
        tree = workspace.trees.tree_of(workspace.trees.merge(commit, change).tree)
        key = (
            getattr(command, "identity", command),
            tree,
            is_exact and bool(workspace.settings.setup),
        )
        with self._alone(key):
            if (earlier := checks.passed.get(key)) and not afresh:
                return earlier
            failures = list[CheckRun]()
            while not (ran := workspace.check(command, commit, change, is_exact)).passed:
                failures.append(ran)
                self.on_failure()
                if len(failures) >= (_TRIES_IF_FLAKY if ran.command in checks.flaky else _TRIES):
                    break
            if ran.passed:
                checks.passed[key] = ran
            if failures and (earlier or ran.passed):
                self.flaked(failures[0])
            return ran

    def start_afresh(self, command: Command, commit: str) -> Future[CheckRun]:
        """Run a command in a slot of its own. Give up your own slot before you wait for it."""
        slot, checker = self.checks.ask_for_slot(), replace(self, on_failure=lambda: None)

        def run() -> CheckRun:
            with self.checks.slot(self.cancel_scope, slot):
                return checker.run(command, commit, afresh=True)

        return self.checks.threads.start_beside(run)

    def flaked(self, failure: CheckRun) -> None:
        self.checks.flaky.add(failure.command)
        self.on_flake(failure)

    @contextmanager
    def _alone(self, key: Hashable) -> Iterator[None]:
        """Wait for any other job that runs the same command on the same files."""
        checks, own = self.checks, Future[None]()
        while (other := checks.running.setdefault(key, own)) is not own:
            checks.threads.wait_for(other, self.cancel_scope)
        try:
            yield
        finally:
            del checks.running[key]
            own.set_result(None)
