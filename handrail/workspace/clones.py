"""Private clones of the repository, and the pool that reuses them.

A clone has two git folders. The agent may use or break the `.git` inside it, which is made again
for every turn. The runtime reads the files through its own git folder, outside the clone.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from handrail.models import Change, CheckRun, Record
from handrail.workspace.changes import ChangeReader, filtered_paths, readable_diff, snapshot
from handrail.workspace.checkout import Checkout, SetupOutput, named_files, stamps
from handrail.workspace.git import SUBMODULE, GitError, WorkspaceError, in_parallel, line
from handrail.workspace.setup import SetupInputs, SetupWatch
from handrail.workspace.template import Template, borrow_objects, submodules_in
from handrail.workspace.trees import Trees

_GIT_AS_SET_UP = "git-as-set-up"


class UnsavedTurn(Record):
    """A note on disk that says that a turn's edits may exist only in this clone."""

    lease_id: str
    role: str
    base: str
    tree: str
    """The tree that the turn started from."""
    writes: tuple[str, ...] = ()


class Clone:
    """One private clone. Its files are in `path`, and the runtime's data about it is in `home`."""

    def __init__(self, path: Path, home: Path, template: Template) -> None:
        self.path, self.home, self._template = path, home, template
        self.gitdir = home / "git"
        self._checkout = Checkout(path, self.gitdir, template.sparse)
        self._submodules: dict[str, Clone] = {}
        self.setup = SetupOutput(self._checkout, home)
        self._setup_inputs: SetupInputs | None = None
        self.is_damaged = False
        """Whether a turn has changed it in a way that a reset cannot undo."""
        self.is_abandoned = False
        """Whether a turn's thread may still be writing to it."""

    @classmethod
    def make(cls, path: Path, home: Path, template: Template) -> Self:
        clone = cls(path, home, template)
        path.mkdir(parents=True, exist_ok=True)
        shutil.copytree(template.gitdir, clone.gitdir)
        # If an agent removes its `.git`, git must not go on to a repository around the temp folder.
        (home / ".git").write_text("This is no repository.\n")
        return clone

    @classmethod
    def found_in(cls, root: Path) -> list[Self]:
        """Return the clones in a driver's home."""
        paths = (path for path in root.glob("*/work/*") if path.is_dir())
        return [cls(path, path.parents[1], Template(root / "template")) for path in paths]

    def begin_turn(self, lease_id: str, role: str, base: str, writes: Sequence[str]) -> None:
        tree = self._checkout.tree
        turn = UnsavedTurn(lease_id=lease_id, role=role, base=base, tree=tree, writes=tuple(writes))
        (draft := self.home / "turn.new").write_text(turn.model_dump_json(), encoding="utf-8")
        draft.replace(self.home / "turn")

    def end_turn(self) -> None:
        (self.home / "turn").unlink(missing_ok=True)

    def unsaved_turn(self) -> UnsavedTurn | None:
        note = self.home / "turn"
        return UnsavedTurn.model_validate_json(note.read_bytes()) if note.exists() else None

    def snapshot(self) -> str | None:
        """Return a tree of the clone's files, even forbidden ones, or None if nothing changed."""
        if not ((turn := self.unsaved_turn()) and self.path.is_dir()):
            return None
        tree = snapshot(self._checkout, self.setup, turn.writes)
        started_from = line(self._checkout.git("rev-parse", f"{turn.tree}^{{tree}}"))
        return None if tree == started_from else tree

    def remove_stale_locks(self) -> None:
        for lock in self.gitdir.glob("*.lock"):
            lock.unlink()

    def reset(self, commit: str, tree: str | None = None) -> None:
        """Check out `commit`, or `tree` as edits on top of it. Only the setup's output stays."""
        kept = self.setup.tops
        self._checkout.move_to(tree or commit, spared=kept)
        for path in self.setup.new_files(within=kept) if kept else ():
            (self.path / os.fsdecode(path)).unlink()
        self._template.renew_agents_git(self._checkout, commit, self.home / _GIT_AS_SET_UP)
        self._reset_submodules()
        self.setup.apply_patches()

    @contextmanager
    def being_set_up(self, command: str | None) -> Iterator[None]:
        """Record what the setup reads and what it leaves, while it runs inside this block."""
        watch = SetupWatch(self._checkout, command) if command else None
        yield
        self._setup_inputs = watch.inputs() if watch else None
        self._record_setup()

    def is_set_up_for(self, tree: str, is_exact: bool) -> bool:
        """Return whether this clone's setup is valid for `tree`. `is_exact` allows no edit."""
        if (inputs := self._setup_inputs) is None:
            return True
        edits = self._checkout.between(inputs.tree, tree)
        if is_exact:
            return not edits
        written = (e.path in self.setup.stamps or e.path in self.setup.patches for e in edits)
        return not (any(written) or inputs.are_changed_by(edits))

    def restore_setup(self, is_thorough: bool) -> bool:
        inner = (each.restore_setup(is_thorough) for each in self._submodules.values())
        return self.setup.restore(is_thorough) and all(inner)

    def change(
        self, base: str, writes: Sequence[str], is_forbidden: Callable[[str], bool]
    ) -> Change:
        """Return what differs from `base`, whether or not the agent committed it."""
        checkout = self._checkout
        touched, untracked = in_parallel(checkout.touched, self.setup.new_files)
        seen = {*untracked, *(edit.path for edit in touched)}
        new = sorted({*untracked, *(named := named_files(checkout, self.setup, writes, seen))})
        reader = ChangeReader(checkout, base, has_filters=self._template.has_filters)
        reader.stage(touched, new, self.setup.patches_to_undo(writes))
        # `git clean` spares the setup's folders. Once staged, new files there go at the next reset.
        kept = tuple(self.setup.tops)
        checkout.add([path for path in new if path.startswith(kept)])
        in_submodules = list(self._edits_in_submodules())
        self.is_damaged = bool(in_submodules) or not self.setup.paths.isdisjoint(named)
        # A write to a file outside a sparse checkout would replace what the agent could not read.
        return reader.change(
            lambda path: is_forbidden(path) or path in checkout.hidden, in_submodules
        )

    def holds(self, commit: str, text: str) -> bool:
        """Return whether the text is a single line that some file of the commit contains."""
        with suppress(GitError):
            search = ("grep", "--quiet", "--fixed-strings", "-f", "-", commit)
            self._checkout.git(*search, stdin=os.fsencode(text))
            return "\n" not in text
        return False

    def diff(self, old: str, new: str) -> str:
        edits = self._checkout.between(old, new)
        return readable_diff(self._checkout, edits, filtered_paths(self._checkout, edits))

    def _record_setup(self) -> None:
        self.setup.record(self._submodules_left_to_setup())
        if (agents_git := self.path / ".git").is_dir():
            but = shutil.ignore_patterns("modules", "index", "lfs")
            shutil.copytree(agents_git, self.home / _GIT_AS_SET_UP, symlinks=True, ignore=but)
        for inner in self._submodules.values():
            inner._record_setup()

    def _reset_submodules(self) -> None:
        templates = {path: each for path, each in self._template.submodules.items() if each}
        named = (f":(literal){path}" for path in templates)
        listed = self._checkout.files(*named) if templates else []
        commits = {os.fsdecode(e.path): e.blob.decode() for e in listed if e.mode == SUBMODULE}
        before, self._submodules = self._submodules, {}
        for path in commits.keys() & templates.keys():
            if not (self.path / path).is_dir():  # it is outside a sparse checkout
                continue
            inner = before.get(path) or Clone.make(
                self.path / path, Path(mkdtemp(dir=self.home)), templates[path]
            )
            try:
                inner.reset(commits[path])
            except GitError as error:
                if path in before:
                    raise
                raise WorkspaceError(
                    f"the submodule {path} cannot be checked out at {commits[path][:12]}; "
                    f"run `git submodule update --recursive` in your checkout ({error})"
                ) from None
            self._submodules[path] = inner

    def _submodules_left_to_setup(self) -> list[bytes]:
        paths = (path for path, template in self._template.submodules.items() if template is None)
        return [os.fsencode(f"{path}/") for path in paths if (self.path / path).is_dir()]

    def _edits_in_submodules(self) -> Iterator[bytes]:
        for path, inner in self._submodules.items():
            if inner.path.is_dir():
                inside = inner.change(inner._checkout.tree, (), lambda path: True).files
                yield from (os.fsencode(f"{path}/{name}") for name in inside)
        if there := {path for path in self._template.submodules if (self.path / path).is_dir()}:
            listed = submodules_in(Path("/"), f"--file={self.path / '.gitmodules'}")
            for path in there - {path for _, path, _ in listed}:  # it would land with no URL
                links = self._checkout.files(f":(literal){path}")
                yield from (link.path for link in links if link.mode == SUBMODULE)
        for file, stamp in stamps(self.path, self._submodules_left_to_setup()).items():
            if stamp and stamp != self.setup.stamps.get(file):
                yield file


Setup = Callable[[Clone], None]


class SetupFailed(WorkspaceError):
    """Raised when the workspace's setup command fails."""

    def __init__(self, ran: CheckRun) -> None:
        super().__init__(f"the workspace's setup {ran}")
        self.ran = ran
        self.is_caused_by_edits = False
        """Whether the setup passed before, and a file that it reads has changed since."""


class Clones:
    """A pool of clones that are set up and ready for reuse."""

    def __init__(self, template: Template, trees: Trees, name: str, setup: Setup | None) -> None:
        self._template, self._trees, self._name, self._setup = template, trees, name, setup
        self._idle: list[Clone] = []
        self._lock = threading.Lock()
        self._first: list[Clone] = []  # the first to be set up; copies of the pool share the list
        self._is_for_checks = False

    def for_checks(self) -> Self:
        """Return a separate pool, so that a check sees nothing left by an agent or a check."""
        pool = copy(self)
        pool._idle, pool._is_for_checks = [], True
        return pool

    def set_up_by(self, setup: Setup) -> Self:
        """Return a pool that shares these clones, and sets up new ones with `setup`."""
        pool = copy(self)
        pool._setup = self._setup and setup
        return pool

    @contextmanager
    def at(
        self, commit: str, change: Change | None = None, is_exact: bool = False
    ) -> Iterator[Clone]:
        """Lend a clean clone at `commit`, with all of the change that has no conflict there.

        With `is_exact`, the setup has run on exactly those files. After an exception the clone is
        not used again, because an abandoned thread may still be writing to it.
        """
        tree = self._trees.merge(commit, change).tree
        try:
            clone = self._reused(commit, tree, is_exact) or self._new(commit, tree, is_exact)
        except SetupFailed as failed:
            if self._is_for_checks or not failed.is_caused_by_edits or tree == commit:
                raise
            clone = self._reused(commit, commit) or self._new(commit, commit)
            clone.reset(commit, tree)  # so that the agent can repair the setup
        yield clone
        if not clone.is_abandoned:
            with self._lock:
                self._idle.append(clone)

    def _reused(self, commit: str, tree: str, is_exact: bool = False) -> Clone | None:
        with self._lock:
            if not self._idle:
                return None
            fitting = (each for each in reversed(self._idle) if each.is_set_up_for(tree, is_exact))
            fits = next(fitting, None)
            self._idle.remove(clone := fits or self._idle[0])
        with suppress(GitError, OSError):  # its last agent may have left it beyond repair
            if fits and not clone.is_damaged and clone.restore_setup(self._is_for_checks):
                clone.reset(commit, tree)
                return clone
        shutil.rmtree(clone.path, ignore_errors=True)
        return None

    def _new(self, commit: str, tree: str, is_exact: bool = False) -> Clone:
        home = Path(mkdtemp(dir=self._template.gitdir.parent))
        clone = Clone.make(home / "work" / self._name, home, self._template)
        borrow_objects(clone.gitdir, self._trees.gitdir / "objects")
        clone.reset(commit, tree)
        if self._setup:
            try:
                self._setup(clone)
            except SetupFailed as failed:
                shutil.rmtree(clone.path, ignore_errors=True)
                is_unchanged = all(one.is_set_up_for(tree, is_exact) for one in self._first)
                failed.is_caused_by_edits = not is_unchanged
                raise
            self._first[:] = self._first or [clone]
            clone.reset(commit, tree)  # after a setup, a new clone must equal a reused one
        return clone
