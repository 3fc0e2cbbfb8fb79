"""All that a turn has left in its clone, forbidden edits too, as a tree that is safe to keep."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from handrail.keys import Keys
from handrail.runtime.repo import changes
from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.entries import Edit
from handrail.runtime.repo.git import GitError, line
from handrail.runtime.repo.ignored import named_files
from handrail.runtime.repo.settings import for_storing
from handrail.runtime.repo.setup_output import SetupOutput


def snapshot(checkout: Checkout, setup: SetupOutput, writes: Sequence[str]) -> str:
    for path in setup.new_files():
        if path.endswith(b"/"):  # a repository within it, whose files git would pass over
            shutil.rmtree(checkout.path / os.fsdecode(path) / ".git", ignore_errors=True)
    # A huge file, or one that cannot be read, must not cost the rest.
    found = {*setup.new_files(), *named_files(checkout, setup, writes)}
    new = [path for path in found if not path.endswith(b"/")]
    small = [path for path in new if checkout.size_of(path) <= changes.MAX_CHANGE_BYTES]
    touched = checkout.touched()
    _hide_keys(checkout, [*small, *(edit.path for edit in touched)])
    with _old_attributes_too(checkout, touched):
        with suppress(GitError):
            checkout.stage(*for_storing(checkout.gitdir), "add", "--update", "--ignore-errors")
        with suppress(GitError):
            checkout.add(small, "--ignore-errors")
    setup.apply_patches("--cached", "--reverse")
    return line(checkout.stage("write-tree", "--missing-ok"))


def _hide_keys(checkout: Checkout, paths: list[bytes]) -> None:
    keys = Keys()
    for file in (checkout.path / os.fsdecode(path) for path in paths):
        with suppress(OSError):
            is_plain = file.is_file() and os.path.realpath(file) == str(file)
            if is_plain and keys.found_in(text := os.fsdecode(file.read_bytes())):
                file.unlink()  # it may be a hard link
                file.write_bytes(os.fsencode(keys.hidden_in(text)))


@contextmanager
def _old_attributes_too(checkout: Checkout, touched: list[Edit]) -> Iterator[None]:
    """A turn that has taken a filter away must not have its files kept as plain text."""
    edits = [edit for edit in touched if edit.path.rpartition(b"/")[2] == b".gitattributes"]
    files = {checkout.path / os.fsdecode(edit.path): edit.old.blob.decode() for edit in edits}
    theirs = {file: file.read_bytes() for file in files if file.is_file()}
    for file, blob in files.items():
        with suppress(OSError):
            file.unlink(missing_ok=True)
            file.write_bytes(theirs.get(file, b"") + b"\n" + checkout.git("cat-file", "blob", blob))
    yield
    for file in files:
        with suppress(OSError):
            file.unlink()
            if file in theirs:
                file.write_bytes(theirs[file])
    with suppress(GitError):
        checkout.add([edit.path for edit in edits])
