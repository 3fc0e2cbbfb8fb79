"""A pool of private clones, each set up once and then reused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from queue import Empty, LifoQueue
from tempfile import mkdtemp
from typing import Self

from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.git import GitError, WorkspaceError
from handrail.runtime.repo.trees import Trees
from handrail.state import Change, CheckRun


class Clones:
    def __init__(
        self, template: Path, trees: Trees, name: str, setup: Callable[[Path], CheckRun] | None
    ) -> None:
        self._template, self._trees, self._name, self._setup = template, trees, name, setup
        self._idle: LifoQueue[Clone] = LifoQueue()

    @contextmanager
    def at(self, commit: str, change: Change | None = None) -> Iterator[Clone]:
        """A clean clone at `commit`, with the change applied if it still applies.

        After an exception it is not used again: an abandoned thread may still be writing to it.
        """
        tree = self._trees.tree(commit, change)
        try:
            clone = self._idle.get_nowait()
            clone.reset(commit, tree)
        except (Empty, GitError, OSError):  # none is idle, or its last agent left it beyond repair
            clone = self._new(commit)
            clone.reset(commit, tree)
        yield clone
        self._idle.put(clone)

    def set_up_by(self, setup: Callable[[Path], CheckRun]) -> Self:
        """The same pool."""
        twin = copy(self)
        twin._setup = self._setup and setup
        return twin

    def _new(self, commit: str) -> Clone:
        clone = Clone.make(Path(mkdtemp(dir=self._template.parent)), self._template, self._name)
        clone.borrow_from(self._trees.gitdir)
        if self._setup:
            clone.reset(commit)
            if not (ran := self._setup(clone.path)).passed:
                raise WorkspaceError(f"the workspace's setup {ran}")
            clone.keep_what_setup_left()
        return clone
