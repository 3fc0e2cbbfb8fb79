"""Files as git lists them, in a tree, an index or a raw diff. All listings are made with `-z`."""

from collections.abc import Iterable
from typing import NamedTuple

FILES, SYMLINK, SUBMODULE = (b"100644", b"100755"), b"120000", b"160000"
ABSENT = b"000000"

LISTED = ("--pathspec-from-file=-", "--pathspec-file-nul")


class TreeEntry(NamedTuple):
    mode: bytes
    blob: bytes
    path: bytes


class Edit(NamedTuple):
    old: TreeEntry
    new: TreeEntry

    @property
    def path(self) -> bytes:
        return self.new.path


def items(listing: bytes) -> list[bytes]:
    return listing.split(b"\0")[:-1]


def pathspecs(paths: Iterable[bytes]) -> bytes:
    """For a command that is given `LISTED`."""
    return b"".join(b":(literal)%s\0" % path for path in paths)


def edits_in(raw_diff: bytes) -> list[Edit]:
    fields, edits = items(raw_diff), []
    for header, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_blob, new_blob, _ = header.removeprefix(b":").split()
        edits.append(Edit(TreeEntry(old_mode, old_blob, path), TreeEntry(new_mode, new_blob, path)))
    return edits


def index_info(entries: Iterable[TreeEntry]) -> bytes:
    """For `update-index --index-info`, which removes those that are `ABSENT`."""
    return b"".join(b"%s %s\t%s\0" % entry for entry in entries)
