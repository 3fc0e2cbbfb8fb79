"""One private clone: putting it at a commit, and reading back what was done to it.

Each has two git folders. The `.git` inside is the agent's to use or to wreck, and is made anew for
every turn. The runtime reads the tree through its own, which lies outside.
"""

import os
import re
import shutil
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, Self

from handrail.runtime.git import MADE, GitError, git, line
from handrail.state import Change
from handrail.state.record import Record

MAX_CHANGE_BYTES = 100_000_000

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
"""What tools leave behind. Unless it is tracked, it neither lands nor trips the gate."""

_FILES, _SYMLINK, _SUBMODULE = (b"100644", b"100755"), b"120000", b"160000"


class _Edit(NamedTuple):
    old_mode: bytes
    new_mode: bytes
    old_blob: bytes
    new_blob: bytes
    path: bytes


class TurnAtWork(Record):
    """Kept in a file while a clone may hold edits that are nowhere else."""

    lease_id: str
    role: str
    base: str
    tree: str
    """What it started from."""


class TooLarge(Exception):
    """Its message is the feedback for the agent."""


class Clone:
    def __init__(self, path: Path, template: Path) -> None:
        self.path, self._template = path, template
        self._home = path.parents[1]
        self.gitdir = self._home / "git"
        self._kept: list[str] = []
        self._setup_patch = b""
        self._checked_out_at, self._checked_out = 0, ""

    @classmethod
    def make(cls, home: Path, template: Path, name: str) -> Self:
        clone = cls(home / "work" / name, template)
        clone.path.mkdir(parents=True)
        shutil.copytree(template, clone.gitdir)
        with (clone.gitdir / "info/exclude").open("a") as excludes:
            excludes.writelines(f"\n{pattern}" for pattern in CACHES)
        (home / "left-by-setup").touch()
        return clone

    @classmethod
    def found_in(cls, root: Path) -> list[Self]:
        return [cls(path, root / "template") for path in root.glob("*/work/*") if path.is_dir()]

    def begin_turn(self, lease_id: str, role: str, base: str) -> None:
        turn = TurnAtWork(lease_id=lease_id, role=role, base=base, tree=self._checked_out)
        (draft := self._home / "turn.new").write_text(turn.model_dump_json(), encoding="utf-8")
        draft.replace(self._home / "turn")

    def end_turn(self) -> None:
        (self._home / "turn").unlink(missing_ok=True)

    def unsaved_turn(self) -> TurnAtWork | None:
        note = self._home / "turn"
        return TurnAtWork.model_validate_json(note.read_bytes()) if note.exists() else None

    def snapshot(self) -> str | None:
        """The tree as it is, forbidden edits and all. None if its turn has changed nothing."""
        if not ((turn := self.unsaved_turn()) and self.path.is_dir()):
            return None
        # A repository within it, a huge file or one that cannot be read must not cost the rest.
        new = [path for path in self._new_files() if not path.endswith(b"/")]
        for paths in (None, [path for path in new if self._size(path) <= MAX_CHANGE_BYTES]):
            with suppress(GitError):
                self._add(paths, "--ignore-errors")
        self._apply_setup_patch("--cached", "--reverse")
        tree = line(self._git("write-tree"))
        return None if tree == line(self._git("rev-parse", f"{turn.tree}^{{tree}}")) else tree

    def remove_stale_locks(self) -> None:
        for lock in [*self.gitdir.glob("*.lock"), *self.gitdir.glob("refs/*.lock")]:
            lock.unlink()

    def reset(self, commit: str, tree: str | None = None) -> None:
        """Check out `commit`, or `tree` as edits on top of it. Only what setup made survives."""
        self._checked_out = tree or commit
        self._git("read-tree", "--reset", "-u", self._checked_out)
        self._checked_out_at = (self.gitdir / "index").stat().st_mtime_ns
        self._git("clean", "-ffdxq", *(f"--exclude={pattern}" for pattern in self._kept))
        for path in self._new_files() if self._kept else ():  # those inside setup's folders
            (self.path / os.fsdecode(path)).unlink()
        self._renew_agents_git(commit)
        self._apply_setup_patch()

    def keep_what_setup_left(self) -> None:
        """Its files stay from turn to turn, and are never taken for an agent's work."""
        left = self._git("ls-files", "-z", "--others", "--directory").split(b"\0")[:-1]
        paths = [os.fsdecode(path) for path in left]
        # Old bytecode would pass for an edit of the same size that is made in the same second.
        paths = [path for path in paths if not re.search(r"(__pycache__/|\.py[co])$", path)]
        self._kept = ["/" + re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in paths]
        (self._home / "left-by-setup").write_bytes(b"\0".join(self._new_files()))
        self._setup_patch = self._git("diff-files", "--patch", "--binary")

    def tree(self, commit: str, change: Change | None) -> str | None:
        """The tree of `commit` with the change applied. None if it no longer applies."""
        if change is None or not (patch := zlib.decompress(b64decode(change.patch))):
            return commit
        scratch = {"GIT_INDEX_FILE": str(self.gitdir / "scratch")}
        git(self.gitdir, "read-tree", commit, env=self._bare | scratch)
        try:
            git(self.gitdir, "apply", "--cached", stdin=patch, env=self._bare | scratch)
        except GitError:
            return None
        return line(git(self.gitdir, "write-tree", env=self._bare | scratch))

    def commit(self, tree: str, parent: str, message: str, author: str) -> str:
        """Make a commit, and leave it under `MADE` for the repository to fetch."""
        who = {"NAME": "handrail", "EMAIL": "handrail@localhost"}
        env = {f"GIT_{part}_{key}": who[key] for part in ("AUTHOR", "COMMITTER") for key in who}
        env |= self._bare | {"GIT_AUTHOR_NAME": f"{author} (handrail)"}
        arguments = ("commit-tree", "--no-gpg-sign", "-p", parent, tree)
        made = line(git(self.gitdir, *arguments, stdin=message.encode(), env=env))
        git(self.gitdir, "update-ref", MADE, made, env=self._bare)
        return made

    def change(self, base: str, is_forbidden: Callable[[str], bool]) -> Change:
        """What differs from `base` now, whether or not the agent committed it."""
        self._add(None)
        self._require_small(new := self._new_files())
        self._add(new)
        self._apply_setup_patch("--cached", "--reverse")
        found = self._edits(base)
        self._require_small([edit.path for edit in found])
        edits = [edit for edit in found if not self._is_only_normalised(edit)]
        refused = [e for e in edits if is_forbidden(os.fsdecode(e.path)) or self._leads_out(e)]
        if dropped := {*found}.difference(edits).union(refused):
            undo = b"".join(b"%s %s\t%s\0" % (e.old_mode, e.old_blob, e.path) for e in dropped)
            self._git("update-index", "-z", "--index-info", stdin=undo)
        tree = line(self._git("write-tree"))
        # With no work tree, a `.gitattributes` cannot hide a file's diff from the reviewer.
        diff = ("diff-tree", "-r", "--patch", "--no-renames", base, tree)
        patch = git(self.gitdir, *diff, "--binary", env=self._bare)
        outcome = b"\0".join(edit.new_mode + edit.new_blob + edit.path for edit in edits)
        return Change(
            base=base,
            files=[edit.path.decode(errors="replace") for edit in edits],
            forbidden=[edit.path.decode(errors="replace") for edit in refused],
            digest=blake2b(outcome, digest_size=12).hexdigest(),
            diff=git(self.gitdir, *diff, env=self._bare).decode(errors="replace"),
            patch=b64encode(zlib.compress(patch)).decode(),
        )

    def _edits(self, base: str) -> list[_Edit]:
        fields = self._git("diff-index", "--cached", "-z", "--no-renames", base).split(b"\0")
        edits = []
        for header, path in zip(fields[::2], fields[1::2], strict=False):
            old_mode, new_mode, old_blob, new_blob, _ = header.removeprefix(b":").split()
            edits.append(_Edit(old_mode, new_mode, old_blob, new_blob, path))
        return edits

    def _new_files(self) -> list[bytes]:
        others = self._git("ls-files", "-z", "--others", "--exclude-standard").split(b"\0")[:-1]
        left_by_setup = set((self._home / "left-by-setup").read_bytes().split(b"\0"))
        return [path for path in others if path not in left_by_setup]

    def _add(self, paths: list[bytes] | None, *how: str) -> None:
        """These new files or, given None, all that are tracked."""
        if paths is None:
            self._git("add", "--update", *how)
        elif paths:
            listed = ("--pathspec-from-file=-", "--pathspec-file-nul")
            self._git(
                "add", *how, *listed, stdin=b"\0".join(b":(literal)" + each for each in paths)
            )

    def _size(self, path: bytes) -> int:
        with suppress(OSError):
            return (self.path / os.fsdecode(path)).lstat().st_size
        return 0

    def _require_small(self, paths: list[bytes]) -> None:
        if (size := sum(map(self._size, paths))) > MAX_CHANGE_BYTES:
            largest = max(paths, key=self._size).decode(errors="replace")
            raise TooLarge(
                f"the files that it changed have {size:,} bytes, and the limit is "
                f"{MAX_CHANGE_BYTES:,}; the largest is {largest}"
            )

    def _is_only_normalised(self, edit: _Edit) -> bool:
        """Git reports an untouched file whose stored line endings predate its `.gitattributes`."""
        file = self.path / os.fsdecode(edit.path)
        if edit.old_mode != edit.new_mode or edit.new_mode not in _FILES:
            return False
        if file.stat().st_ctime_ns > self._checked_out_at:
            return False
        name = f"--path={os.fsdecode(edit.path)}"
        return file.read_bytes() == self._git("cat-file", "--filters", name, edit.old_blob.decode())

    def _leads_out(self, edit: _Edit) -> bool:
        if edit.new_mode != _SYMLINK:
            return edit.new_mode == _SUBMODULE
        link = self.path / os.fsdecode(edit.path)
        target = Path(os.path.realpath(link))
        return link.readlink().is_absolute() or not target.is_relative_to(self.path)

    def _renew_agents_git(self, commit: str) -> None:
        theirs = self.path / ".git"
        if theirs.is_symlink() or theirs.is_file():
            theirs.unlink()
        shutil.rmtree(theirs, ignore_errors=True)
        shutil.copytree(self._template, theirs)
        config = theirs / "config"
        config.write_text(config.read_text().replace("bare = true", "bare = false"))
        (theirs / "HEAD").write_text(f"{commit}\n")
        (theirs / "objects/info/alternates").write_text(f"{self.gitdir / 'objects'}\n")
        for name in ("index", "info/exclude"):
            shutil.copy2(self.gitdir / name, theirs / name)

    def _apply_setup_patch(self, *how: str) -> None:
        """Setup's edits to tracked files. They give way where a task has edited the same lines."""
        if self._setup_patch:
            with suppress(GitError):
                self._git("apply", *how, stdin=self._setup_patch)

    @property
    def _bare(self) -> dict[str, str]:
        return {"GIT_DIR": str(self.gitdir)}

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        env = self._bare | {"GIT_WORK_TREE": str(self.path)}
        return git(self.path, *arguments, stdin=stdin, env=env)
