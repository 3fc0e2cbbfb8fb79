"""One private clone: putting it at a commit, and reading back what was done to it.

Each has two git folders. The `.git` inside is the agent's to use or to wreck, and is made anew for
every turn. The runtime reads the tree through its own, which lies outside.
"""

import os
import re
import shutil
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from handrail.keys import Keys
from handrail.runtime.repo import changes
from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.diffs import readable_diff
from handrail.runtime.repo.entries import LISTED, SUBMODULE, edits_in, items, pathspecs
from handrail.runtime.repo.git import GitError, WorkspaceError, line, side_by_side
from handrail.runtime.repo.setups import SetupInputs, SetupWatch, Stamps, put_back, stamps
from handrail.runtime.repo.template import Template
from handrail.state import Change
from handrail.state.record import Record
from handrail.state.scopes import covers

CACHES = (
    "__pycache__/",
    "*.py[co]",
    "*.egg-info/",
    ".coverage",
    ".coverage.*",
    ".hypothesis/",
    ".ipynb_checkpoints/",
    ".mypy_cache/",
    ".nox/",
    ".pytest_cache/",
    ".ruff_cache/",
    ".tox/",
    ".venv/",
    ".eslintcache",
    "node_modules/",
    ".DS_Store",
)
"""What tools leave behind. Unless it is tracked or named, it neither lands nor trips the gate."""

_NO_SUBMODULES = "--ignore-submodules=all"


class TurnAtWork(Record):
    """Kept in a file while a clone may hold edits that are nowhere else."""

    lease_id: str
    role: str
    base: str
    tree: str
    """What it started from."""
    writes: tuple[str, ...] = ()


class Clone:
    def __init__(self, path: Path, home: Path, template: Template) -> None:
        self.path, self.home, self._template = path, home, template
        self.gitdir = home / "git"
        self._checkout = Checkout(path, self.gitdir, template.sparse)
        self._submodules: dict[str, Clone] = {}
        self._setup_inputs: SetupInputs | None = None
        self.is_spoilt = False
        """Whether a turn has left it so that only a new one will do."""
        self.is_abandoned = False
        self._kept: list[bytes] = []
        self._stamps = Stamps()
        self._written_by_setup: set[bytes] = set()
        self._setup_patch = b""

    @classmethod
    def make(cls, path: Path, home: Path, template: Template) -> Self:
        clone = cls(path, home, template)
        path.mkdir(parents=True, exist_ok=True)
        shutil.copytree(template.gitdir, clone.gitdir)
        with (clone.gitdir / "info/exclude").open("a") as excludes:
            excludes.writelines(f"\n{pattern}" for pattern in CACHES)
        (home / "left-by-setup").touch()
        # If an agent removes its `.git`, git must not go on to a repository around the temp folder.
        (home / ".git").write_text("This is no repository.\n")
        return clone

    @classmethod
    def found_in(cls, root: Path) -> list[Self]:
        paths = (path for path in root.glob("*/work/*") if path.is_dir())
        return [cls(path, path.parents[1], Template(root / "template")) for path in paths]

    def borrow_from(self, gitdir: Path) -> None:
        with (self.gitdir / "objects/info/alternates").open("a") as alternates:
            alternates.write(f"{gitdir / 'objects'}\n")

    def begin_turn(self, lease_id: str, role: str, base: str, writes: Sequence[str]) -> None:
        tree = self._checkout.tree
        turn = TurnAtWork(lease_id=lease_id, role=role, base=base, tree=tree, writes=tuple(writes))
        (draft := self.home / "turn.new").write_text(turn.model_dump_json(), encoding="utf-8")
        draft.replace(self.home / "turn")

    def end_turn(self) -> None:
        (self.home / "turn").unlink(missing_ok=True)

    def unsaved_turn(self) -> TurnAtWork | None:
        note = self.home / "turn"
        return TurnAtWork.model_validate_json(note.read_bytes()) if note.exists() else None

    def snapshot(self) -> str | None:
        """The tree as it is, forbidden edits and all. None if its turn has changed nothing."""
        if not ((turn := self.unsaved_turn()) and self.path.is_dir()):
            return None
        stage = self._checkout.stage
        # A repository within it, a huge file or one that cannot be read must not cost the rest.
        found = {*self._new_files(), *self._named_files(turn.writes)}
        new = [path for path in found if not path.endswith(b"/")]
        small = [path for path in new if self._checkout.size_of(path) <= changes.MAX_CHANGE_BYTES]
        self._hide_keys([*small, *(edit.path for edit in self._checkout.touched())])
        with suppress(GitError):
            stage("add", "--update", "--ignore-errors")
        with suppress(GitError):
            if small:
                self._stage(small, "--ignore-errors")
        self._apply_setup_patch("--cached", "--reverse")
        tree = line(stage("write-tree", "--missing-ok"))
        started_from = line(self._checkout.git("rev-parse", f"{turn.tree}^{{tree}}"))
        return None if tree == started_from else tree

    def remove_stale_locks(self) -> None:
        for lock in self.gitdir.glob("*.lock"):
            lock.unlink()

    def reset(self, commit: str, tree: str | None = None) -> None:
        """Check out `commit`, or `tree` as edits on top of it. Only what setup made survives."""
        self._checkout.move_to(tree or commit, spared=self._kept)
        for path in self._new_files(within=self._kept) if self._kept else ():
            (self.path / os.fsdecode(path)).unlink()
        self._template.renew_agents_git(self._checkout, commit)
        self._reset_submodules()
        self._apply_setup_patch()

    @contextmanager
    def being_set_up(self, command: str | None) -> Iterator[None]:
        """What is there afterwards stays from turn to turn, and is never taken for work."""
        watch = SetupWatch(self._checkout, command) if command else None
        yield
        self._setup_inputs = watch.inputs() if watch else None
        self._keep_what_is_there()

    def is_set_up_for(self, tree: str) -> bool:
        """Whether a new setup there would do what this clone's did."""
        if (inputs := self._setup_inputs) is None:
            return True
        edits = self._checkout.between(inputs.tree, tree)
        is_overwritten = any(edit.path in self._written_by_setup for edit in edits)
        return not (is_overwritten or inputs.are_changed_by(edits))

    def put_back_setup(self, is_thorough: bool) -> bool:
        """False if what it left was changed. Only if it `is_thorough` are its folders looked in."""
        paths = [path for path in self._kept if is_thorough or not path.endswith(b"/")]
        before = (
            self._stamps if is_thorough else {path: self._stamps.get(path, ()) for path in paths}
        )
        return put_back(self.path, before, stamps(self.path, paths)) and all(
            inner.put_back_setup(is_thorough) for inner in self._submodules.values()
        )

    def change(
        self, base: str, writes: Sequence[str], is_forbidden: Callable[[str], bool]
    ) -> Change:
        """What differs from `base` now, whether or not the agent committed it."""
        touched, untracked = side_by_side(self._checkout.touched, self._new_files)
        named = self._named_files(writes, seen={*untracked, *(edit.path for edit in touched)})
        new = sorted({*untracked, *named})
        reading = changes.Reading(self._checkout, base, has_filters=self._template.has_filters)
        reading.take_in(touched, new, self._setup_patch)
        # Cleaning spares setup's folders, so it is left to the index to take these away again.
        kept = tuple(self._kept)
        if inside := [path for path in new if path.startswith(kept)]:
            self._stage(inside)
        strays = list(self._edits_in_submodules())
        self.is_spoilt = bool(strays) or not self._left_by_setup.isdisjoint(named)
        return reading.change(is_forbidden, strays)

    def diff(self, old: str, new: str) -> str:
        return readable_diff(self._checkout, self._checkout.between(old, new))

    @cached_property
    def _left_by_setup(self) -> set[bytes]:
        return set((self.home / "left-by-setup").read_bytes().split(b"\0"))

    def _keep_what_is_there(self) -> None:
        left = items(self._checkout.git("ls-files", "-z", "--others", "--directory"))
        # Old bytecode would pass for an edit of the same size that is made in the same second.
        self._kept = [path for path in left if not re.search(rb"(__pycache__/|\.py[co])$", path)]
        self._kept += self._submodules_left_to_setup()
        self._stamps = stamps(self.path, self._kept)
        self._left_by_setup = {*self._stamps, *self._checkout.untracked()}
        (self.home / "left-by-setup").write_bytes(b"\0".join(self._left_by_setup))
        self._checkout.git("update-index", "-q", "--refresh")
        self._setup_patch = self._checkout.git("diff-files", "--patch", "--binary", _NO_SUBMODULES)
        edited = edits_in(self._checkout.git("diff-files", "-z", _NO_SUBMODULES))
        self._written_by_setup = {*self._stamps, *(edit.path for edit in edited)}
        for inner in self._submodules.values():
            inner._keep_what_is_there()

    def _new_files(self, within: Sequence[bytes] = ()) -> list[bytes]:
        untracked = self._checkout.untracked(within)
        return [path for path in untracked if path not in self._left_by_setup]

    def _named_files(self, writes: Sequence[str], seen: Container[bytes] = ()) -> list[bytes]:
        """The turn's files that are ignored or were the setup's, but that `writes` names."""
        named = [
            os.fsencode(start) + b"/" * (self.path / start).is_dir()
            for start in {start for glob in writes for start in _plain_starts(glob)}
            if os.fsencode(start) not in seen
            and os.path.lexists(place := self.path / start)
            and os.path.realpath(place.parent) == str(place.parent)
        ]
        starts = [*self._checkout.ignored(named), *self._left_by_setup.intersection(named)]
        files = [path for path in starts if not path.endswith(b"/")]
        folders = tuple(path for path in starts if path.endswith(b"/"))
        found = {*files}.intersection(self._checkout.untracked(files, but=())) if files else set()
        for path in self._checkout.untracked(folders, but=CACHES) if folders else ():
            if path.startswith(folders) and covers(writes, os.fsdecode(path)):
                found.add(path)
        now = stamps(self.path, found)
        return [path for path in found if now.get(path) != self._stamps.get(path)]

    def _stage(self, paths: list[bytes], *how: str) -> None:
        adding = ("-c", "core.sparseCheckout=false", "add", "--force", *how, *LISTED)
        self._checkout.stage(*adding, stdin=pathspecs(paths))

    def _hide_keys(self, paths: list[bytes]) -> None:
        keys = Keys()
        for file in (self.path / os.fsdecode(path) for path in paths):
            with suppress(OSError):
                is_plain = file.is_file() and os.path.realpath(file) == str(file)
                if is_plain and keys.found_in(text := os.fsdecode(file.read_bytes())):
                    file.unlink()  # it may be a hard link
                    file.write_bytes(os.fsencode(keys.hidden_in(text)))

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
        for file, stamp in stamps(self.path, self._submodules_left_to_setup()).items():
            if stamp and stamp != self._stamps.get(file):
                yield file

    def _apply_setup_patch(self, *how: str) -> None:
        """Setup's edits to tracked files. They give way where a task has edited the same lines."""
        if self._setup_patch:
            with suppress(GitError):
                self._checkout.git("apply", *how, stdin=self._setup_patch)


def _plain_starts(glob: str) -> set[str]:
    """The glob as a path, which `app/[id].js` may be, and its folders before the first wildcard."""
    path = os.path.normpath(glob)
    return {path, re.sub(r"(^|/)[^/]*[*?\[].*", "", path)} - {"", "."}
