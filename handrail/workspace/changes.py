"""Read what a turn changed in its clone: as a patch to land, a diff to review, or a tree to save.

The diff for review shows the real text of files. Git's own diff shows a pointer for a file in LFS,
noise for an encrypted file, and nothing for a file with a NUL byte or a `-diff` attribute.
"""

import codecs
import os
import re
import shutil
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path

from handrail.errors import plural
from handrail.models import Change
from handrail.secrets import Secrets
from handrail.workspace.checkout import Checkout, SetupOutput, named_files
from handrail.workspace.git import (
    ABSENT,
    FILES,
    SUBMODULE,
    SYMLINK,
    Edit,
    GitError,
    TreeEntry,
    edits_in,
    index_info,
    items,
    line,
)
from handrail.workspace.settings import for_storing

MAX_CHANGE_BYTES = 100_000_000

BINARY = "Binary file "
"""The start of the line that stands for a binary file in a diff."""

_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_MAX_NOT_TEXT_SHARE = 0.3
_SAMPLE_BYTES = 1_000_000


class TooLarge(Exception):
    """Raised when a change is over `MAX_CHANGE_BYTES`. The message is feedback for the agent."""


class ChangeReader:
    """Reads one change into its own index, so the checkout's index can serve the next turn."""

    def __init__(self, checkout: Checkout, base: str, *, has_filters: bool) -> None:
        self._checkout, self._base, self._has_filters = checkout, base, has_filters
        self._index = checkout.gitdir / "reading"
        self._git = partial(checkout.git, *for_storing(checkout.gitdir), index=self._index)
        self._filtered: set[bytes] = set()
        self._before = ""
        """A tree that has only the changed files, as they are in the base commit."""

    def stage(self, touched: list[Edit], new: list[bytes], setup_patches: list[bytes]) -> None:
        """Stage the changed files as they are now, without the setup's edits to them."""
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
        if new:  # `git add` would skip files in a folder where the agent has run `git init`
            listed = b"".join(path.removesuffix(b"/") + b"\0" for path in new)
            self._git("update-index", "--add", "--replace", "-z", "--stdin", stdin=listed)
        for setup_patch in setup_patches:
            with suppress(GitError):  # where a task has edited the same lines, its edit stays
                self._git("apply", "--cached", "--reverse", stdin=setup_patch)

    def change(self, is_forbidden: Callable[[str], bool], in_submodules: list[bytes]) -> Change:
        """Return the staged change. The changed paths `in_submodules` can never land."""
        found = edits_in(self._diff("-z"))
        self._require_small([edit.path for edit in found])
        if self._has_filters and found:
            self._filtered = filtered_paths(self._checkout, found)
        edits = [edit for edit in found if not self._is_only_normalised(edit)]
        refused = [e for e in edits if is_forbidden(os.fsdecode(e.path)) or self._leads_out(e)]
        if self._has_filters and any(edit.path.endswith(b".gitattributes") for edit in refused):
            refused = edits  # they may have been read without their filter, as plain text
        self._put(edit.old for edit in {*found}.difference(edits).union(refused))
        patch = self._diff("--patch", "--binary") if found else b""
        outcome = b"\0".join([*(b"".join(edit.new) for edit in edits), *in_submodules])
        return Change(
            base=self._base,
            files=_names([*(edit.path for edit in edits), *in_submodules]),
            forbidden=_names([*(edit.path for edit in refused), *in_submodules]),
            digest=blake2b(outcome, digest_size=12).hexdigest(),
            diff=self._readable(patch, sorted({*edits} - {*refused}, key=lambda edit: edit.path)),
            patch=b64encode(zlib.compress(patch)).decode(),
        )

    def _readable(self, patch: bytes, edits: list[Edit]) -> str:
        is_binary = b"\nGIT binary patch\n" in patch or b"\0" in patch
        if is_binary or self._filtered:
            return readable_diff(self._checkout, edits, self._filtered)
        return patch.decode(errors="replace")

    def _behind_links(self, new: list[bytes]) -> list[TreeEntry]:
        """Return the files of folders that became links, which git misses if a link loops."""
        folder = self._checkout.path
        links = tuple(path + b"/" for path in new if (folder / os.fsdecode(path)).is_symlink())
        files = self._checkout.files() if links else []
        return [entry for entry in files if entry.path.startswith(links)]

    def _put(self, entries: Iterable[TreeEntry]) -> None:
        if info := index_info(entries):
            self._git("update-index", "-z", "--index-info", stdin=info)

    def _diff(self, *how: str) -> bytes:
        """Diff with no work tree, so that a `.gitattributes` cannot hide a file from review."""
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
        """Return whether the file is untouched, and git only wants to change how it is stored.

        That happens when its line endings were committed before its `.gitattributes` rule.
        """
        file = self._checkout.path / os.fsdecode(edit.path)
        if edit.old.mode != edit.new.mode or edit.new.mode not in FILES:
            return False
        # A filter may store the same text differently each time.
        if file.stat().st_ctime_ns > self._checkout.written_at and edit.path not in self._filtered:
            return False
        name = f"--path={os.fsdecode(edit.path)}"
        return file.read_bytes() == self._git("cat-file", "--filters", name, edit.old.blob.decode())

    def _leads_out(self, edit: Edit) -> bool:
        """Return whether the edit is a submodule, or a link that is absolute or leads outside."""
        if edit.new.mode != SYMLINK:
            return edit.new.mode == SUBMODULE
        link = self._checkout.path / os.fsdecode(edit.path)
        target = Path(os.path.realpath(link))
        return link.readlink().is_absolute() or not target.is_relative_to(self._checkout.path)


def _names(paths: list[bytes]) -> list[str]:
    return [path.decode(errors="replace") for path in paths]


def readable_diff(checkout: Checkout, edits: list[Edit], filtered: set[bytes]) -> str:
    """Return a diff for a reviewer. `filtered` has the paths that go through a git filter."""
    unreadable, shown, binary = filtered | _binary_paths(checkout, edits), list[Edit](), list[str]()
    for edit in edits:
        if edit.path not in unreadable:
            shown.append(edit)
            continue
        old, new = (_content(checkout, entry) for entry in edit)
        # Padding a file of text with noise must not hide it.
        if _is_text(new) or (_is_text(old) and len(new) <= _SAMPLE_BYTES) or not (old or new):
            shown.append(Edit(_as_text(checkout, edit.old, old), _as_text(checkout, edit.new, new)))
        else:
            sizes = f"{_size(edit.old, old)} before, and {_size(edit.new, new)} now"
            binary.append(f"{BINARY}{edit.path.decode(errors='replace')!r}: {sizes}\n")
    text = _diff(checkout, shown, "--patch", "--text").decode(errors="replace")
    return text.replace("\0", "\\x00") + "".join(binary)


def filtered_paths(checkout: Checkout, edits: list[Edit]) -> set[bytes]:
    """Return the edited paths that go through a git filter."""
    paths = b"".join(edit.path + b"\0" for edit in edits)
    fields = items(checkout.git("check-attr", "-z", "--stdin", "filter", stdin=paths))
    named = zip(fields[::3], fields[2::3], strict=True)
    return {path for path, name in named if name not in (b"unspecified", b"unset")}


def _binary_paths(checkout: Checkout, edits: list[Edit]) -> set[bytes]:
    counted = items(_diff(checkout, edits, "--numstat", "-z"))
    return {item.removeprefix(b"-\t-\t") for item in counted if item.startswith(b"-")}


def _diff(checkout: Checkout, edits: list[Edit], *how: str) -> bytes:
    trees = []
    for side in zip(*edits, strict=True):
        (index := checkout.gitdir / "showing").unlink(missing_ok=True)
        entries = index_info(entry for entry in side if entry.mode != ABSENT)
        checkout.bare_git("update-index", "-z", "--index-info", stdin=entries, index=index)
        trees.append(line(checkout.bare_git("write-tree", index=index)))
    return checkout.bare_git("diff-tree", "-r", *how, *trees, index=index) if trees else b""


def _content(checkout: Checkout, entry: TreeEntry) -> bytes:
    if entry.mode not in FILES:
        return b""
    path = f"--path={os.fsdecode(entry.path)}"
    return checkout.git("cat-file", "--filters", path, entry.blob.decode())


def _decoded(content: bytes) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8", errors="replace")


def _is_text(content: bytes) -> bool:
    text = _decoded(content[:_SAMPLE_BYTES])
    return len(_NOT_TEXT.findall(text)) < _MAX_NOT_TEXT_SHARE * len(text)


def _as_text(checkout: Checkout, entry: TreeEntry, content: bytes) -> TreeEntry:
    if entry.mode not in FILES:
        return entry
    text = _decoded(content).encode()
    blob = checkout.git("hash-object", "-w", "--no-filters", "--stdin", stdin=text)
    return entry._replace(blob=blob.strip())


def _size(entry: TreeEntry, content: bytes) -> str:
    return "absent" if entry.mode == ABSENT else plural(len(content), "byte")


def snapshot(checkout: Checkout, setup: SetupOutput, writes: Sequence[str]) -> str:
    """Return a tree of the clone's files, with secrets hidden and without the setup's output."""
    for path in setup.new_files():
        if path.endswith(b"/"):  # a nested repository, whose files git would skip
            shutil.rmtree(checkout.path / os.fsdecode(path) / ".git", ignore_errors=True)
    # A huge file, or one that cannot be read, must not stop the others from being saved.
    found = {*setup.new_files(), *named_files(checkout, setup, writes)}
    new = [path for path in found if not path.endswith(b"/")]
    small = [path for path in new if checkout.size_of(path) <= MAX_CHANGE_BYTES]
    touched = checkout.touched()
    _hide_secrets(checkout, [*small, *(edit.path for edit in touched)])
    with _old_attributes_too(checkout, touched):
        with suppress(GitError):
            checkout.stage(*for_storing(checkout.gitdir), "add", "--update", "--ignore-errors")
        with suppress(GitError):
            checkout.add(small, "--ignore-errors")
    setup.apply_patches("--cached", "--reverse")
    return line(checkout.stage("write-tree", "--missing-ok"))


def _hide_secrets(checkout: Checkout, paths: list[bytes]) -> None:
    secrets = Secrets()
    for file in (checkout.path / os.fsdecode(path) for path in paths):
        with suppress(OSError):
            is_plain = file.is_file() and os.path.realpath(file) == str(file)
            if is_plain and secrets.found_in(text := os.fsdecode(file.read_bytes())):
                file.unlink()  # it may be a hard link
                file.write_bytes(os.fsencode(secrets.redact(text)))


@contextmanager
def _old_attributes_too(checkout: Checkout, touched: list[Edit]) -> Iterator[None]:
    """Apply the old `.gitattributes` too, so that removing a filter cannot expose plain text."""
    edits = [edit for edit in touched if edit.path.rpartition(b"/")[2] == b".gitattributes"]
    files = {checkout.path / os.fsdecode(edit.path): edit.old.blob.decode() for edit in edits}
    edited = {file: file.read_bytes() for file in files if file.is_file()}
    for file, blob in files.items():
        with suppress(OSError):
            file.unlink(missing_ok=True)
            file.write_bytes(edited.get(file, b"") + b"\n" + checkout.git("cat-file", "blob", blob))
    yield
    for file in files:
        with suppress(OSError):
            file.unlink()
            if file in edited:
                file.write_bytes(edited[file])
    with suppress(GitError):
        checkout.add([edit.path for edit in edits])
