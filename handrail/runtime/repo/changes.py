"""Reading a turn's change from its files, through an index that holds only those in question."""

import os
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path

from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.diffs import filtered, readable_diff
from handrail.runtime.repo.entries import (
    ABSENT,
    FILES,
    SUBMODULE,
    SYMLINK,
    Edit,
    TreeEntry,
    edits_in,
    index_info,
)
from handrail.runtime.repo.git import GitError, line
from handrail.runtime.repo.settings import for_storing
from handrail.state import Change

MAX_CHANGE_BYTES = 100_000_000


class TooLarge(Exception):
    """Its message is the feedback for the agent."""


class Reading:
    """Of one change. The checkout's own index stays as it is, ready for the next turn."""

    def __init__(self, checkout: Checkout, base: str, *, has_filters: bool) -> None:
        self._checkout, self._base, self._has_filters = checkout, base, has_filters
        self._index = checkout.gitdir / "reading"
        self._git = partial(checkout.git, *for_storing(checkout.gitdir), index=self._index)
        self._filtered: set[bytes] = set()
        self._before = ""
        """A tree of the files in question, as they are in the base."""

    def take_in(self, touched: list[Edit], new: list[bytes], setup_patches: list[bytes]) -> None:
        """The files as they are now, but for what setup did to them."""
        self._require_small(new)
        carried = self._checkout.between(self._base, self._checkout.tree)
        in_base = {entry.path: entry for entry in self._behind_links(new)}
        in_base |= {edit.path: edit.old for edit in [*touched, *carried]}
        self._index.unlink(missing_ok=True)
        self._put(entry for entry in in_base.values() if entry.mode != ABSENT)
        self._before = line(self._git("write-tree"))
        self._put(edit.new for edit in carried)
        if in_base:
            self._git("add", "--update")
        if new:  # `add` would skip those in a folder where the agent has run `git init`
            listed = b"".join(path.removesuffix(b"/") + b"\0" for path in new)
            self._git("update-index", "--add", "--replace", "-z", "--stdin", stdin=listed)
        for setup_patch in setup_patches:
            with suppress(GitError):  # it gives way where a task has edited the same lines
                self._git("apply", "--cached", "--reverse", stdin=setup_patch)

    def change(self, is_forbidden: Callable[[str], bool], strays: list[bytes]) -> Change:
        """`strays` were changed where nothing can land: in a submodule."""
        found = edits_in(self._diff("-z"))
        self._require_small([edit.path for edit in found])
        self._filtered = filtered(self._checkout, found) if self._has_filters and found else set()
        edits = [edit for edit in found if not self._is_only_normalised(edit)]
        refused = [e for e in edits if is_forbidden(os.fsdecode(e.path)) or self._leads_out(e)]
        if self._has_filters and any(edit.path.endswith(b".gitattributes") for edit in refused):
            refused = edits  # they may have been read without their filter, as plain text
        self._put(edit.old for edit in {*found}.difference(edits).union(refused))
        patch = self._diff("--patch", "--binary") if found else b""
        outcome = b"\0".join([*(b"".join(edit.new) for edit in edits), *strays])
        return Change(
            base=self._base,
            files=_names([*(edit.path for edit in edits), *strays]),
            forbidden=_names([*(edit.path for edit in refused), *strays]),
            digest=blake2b(outcome, digest_size=12).hexdigest(),
            diff=self._readable(patch, sorted({*edits} - {*refused}, key=lambda edit: edit.path)),
            patch=b64encode(zlib.compress(patch)).decode(),
        )

    def _readable(self, patch: bytes, edits: list[Edit]) -> str:
        is_binary = b"\nGIT binary patch\n" in patch or b"\0" in patch
        if is_binary or self._filtered:
            return readable_diff(self._checkout, edits)
        return patch.decode(errors="replace")

    def _behind_links(self, new: list[bytes]) -> list[TreeEntry]:
        """The files of a folder that is a link now. If it loops, git does not see them as gone."""
        folder = self._checkout.path
        links = tuple(path + b"/" for path in new if (folder / os.fsdecode(path)).is_symlink())
        return (
            [each for each in self._checkout.files() if each.path.startswith(links)]
            if links
            else []
        )

    def _put(self, entries: Iterable[TreeEntry]) -> None:
        if info := index_info(entries):
            self._git("update-index", "-z", "--index-info", stdin=info)

    def _diff(self, *how: str) -> bytes:
        """With no work tree, a `.gitattributes` cannot hide a file's diff from the reviewer."""
        arguments = ("diff-index", "--cached", "--no-renames", "--ignore-submodules=none", *how)
        return self._checkout.bare_git(*arguments, self._before, index=self._index)

    def _require_small(self, paths: list[bytes]) -> None:
        if (size := sum(map(self._checkout.size_of, paths))) > MAX_CHANGE_BYTES:
            largest = max(paths, key=self._checkout.size_of).decode(errors="replace")
            raise TooLarge(
                f"the files that it changed have {size:,} bytes, and the limit is "
                f"{MAX_CHANGE_BYTES:,}; the largest is {largest}"
            )

    def _is_only_normalised(self, edit: Edit) -> bool:
        """Git reports an untouched file whose stored line endings predate its `.gitattributes`."""
        file = self._checkout.path / os.fsdecode(edit.path)
        if edit.old.mode != edit.new.mode or edit.new.mode not in FILES:
            return False
        # A filter may store the same text differently each time.
        if file.stat().st_ctime_ns > self._checkout.written_at and edit.path not in self._filtered:
            return False
        name = f"--path={os.fsdecode(edit.path)}"
        return file.read_bytes() == self._git("cat-file", "--filters", name, edit.old.blob.decode())

    def _leads_out(self, edit: Edit) -> bool:
        if edit.new.mode != SYMLINK:
            return edit.new.mode == SUBMODULE
        link = self._checkout.path / os.fsdecode(edit.path)
        target = Path(os.path.realpath(link))
        return link.readlink().is_absolute() or not target.is_relative_to(self._checkout.path)


def _names(paths: list[bytes]) -> list[str]:
    return [path.decode(errors="replace") for path in paths]
