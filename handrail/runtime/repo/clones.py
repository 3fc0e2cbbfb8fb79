"""A pool of private clones. One is reused for as long as a new setup would make no difference."""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.git import GitError, WorkspaceError
from handrail.runtime.repo.template import Template
from handrail.runtime.repo.trees import Trees
from handrail.state import Change, CheckRun

Setup = Callable[[Clone], None]


class SetupFailed(WorkspaceError):
    def __init__(self, ran: CheckRun) -> None:
        super().__init__(f"the workspace's setup {ran}")
        self.ran = ran
        self.is_due_to_the_work = False
        """Whether it has passed before, and something that it reads has changed since."""


class Clones:
    def __init__(self, template: Template, trees: Trees, name: str, setup: Setup | None) -> None:
        self._template, self._trees, self._name, self._setup = template, trees, name, setup
        self._idle: list[Clone] = []
        self._lock = threading.Lock()
        self._first: list[Clone] = []
        self._is_for_checks = False

    def for_checks(self) -> Self:
        """Another pool. No agent sees its clones, and no check what an earlier one left."""
        twin = copy(self)
        twin._idle, twin._is_for_checks = [], True
        return twin

    def set_up_by(self, setup: Setup) -> Self:
        """The same pool."""
        twin = copy(self)
        twin._setup = self._setup and setup
        return twin

    @contextmanager
    def at(
        self, commit: str, change: Change | None = None, is_exact: bool = False
    ) -> Iterator[Clone]:
        """A clean clone at `commit`, with the change applied if it still applies.

        If it `is_exact`, its setup has run on those very files.
        After an exception it is not used again: an abandoned thread may still be writing to it.
        """
        tree = self._trees.tree(commit, change) or commit
        try:
            clone = self._reused(commit, tree, is_exact) or self._new(commit, tree, is_exact)
        except SetupFailed as failed:
            if self._is_for_checks or not failed.is_due_to_the_work or tree == commit:
                raise
            clone = self._reused(commit, commit) or self._new(commit, commit)
            clone.reset(commit, tree)  # so that the agent can mend it
        yield clone
        with self._lock:
            self._idle += [] if clone.is_abandoned else [clone]

    def _reused(self, commit: str, tree: str, is_exact: bool = False) -> Clone | None:
        with self._lock:
            if not self._idle:
                return None
            fitting = (each for each in reversed(self._idle) if each.is_set_up_for(tree, is_exact))
            self._idle.remove(clone := (fits := next(fitting, None)) or self._idle[0])
        with suppress(GitError, OSError):  # its last agent may have left it beyond repair
            if fits and not clone.is_spoilt and clone.put_back_setup(self._is_for_checks):
                clone.reset(commit, tree)
                return clone
        shutil.rmtree(clone.path, ignore_errors=True)
        return None

    def _new(self, commit: str, tree: str, is_exact: bool = False) -> Clone:
        home = Path(mkdtemp(dir=self._template.gitdir.parent))
        clone = Clone.make(home / "work" / self._name, home, self._template)
        clone.borrow_from(self._trees.gitdir)
        clone.reset(commit, tree)
        if self._setup:
            try:
                self._setup(clone)
            except SetupFailed as failed:
                shutil.rmtree(clone.path, ignore_errors=True)
                failed.is_due_to_the_work = not all(
                    one.is_set_up_for(tree, is_exact) for one in self._first
                )
                raise
            self._first[:] = self._first or [clone]
            clone.reset(commit, tree)
        return clone
