"""A pool of private clones, each set up once and then reused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Empty, LifoQueue
from tempfile import mkdtemp

from handrail.runtime.clone import Clone
from handrail.runtime.git import GitError, WorkspaceError
from handrail.state import Change, CheckRun


class Clones:
    def __init__(
        self, root: Path, template: Path, name: str, setup: Callable[[Path], CheckRun] | None
    ) -> None:
        self._root, self._template, self._name, self._setup = root, template, name, setup
        self._idle: LifoQueue[Clone] = LifoQueue()

    @contextmanager
    def at(self, commit: str, change: Change | None = None) -> Iterator[Clone]:
        """A clean clone at `commit`, with the change applied if it still applies.

        After an exception it is not used again: an abandoned thread may still be writing to it.
        """
        try:
            clone = self._idle.get_nowait()
            clone.reset(commit, clone.tree(commit, change))
        except (Empty, GitError, OSError):  # none is idle, or its last agent left it beyond repair
            clone = self._new(commit)
            clone.reset(commit, clone.tree(commit, change))
        yield clone
        self._idle.put(clone)

    def empty(self) -> Clone:
        """One with no files, for making commits in."""
        return Clone.make(Path(mkdtemp(dir=self._root)), self._template, self._name)

    def _new(self, commit: str) -> Clone:
        clone = self.empty()
        if self._setup:
            clone.reset(commit)
            if not (ran := self._setup(clone.path)).passed:
                raise WorkspaceError(f"the workspace's setup {ran}")
            clone.keep_what_setup_left()
        return clone
