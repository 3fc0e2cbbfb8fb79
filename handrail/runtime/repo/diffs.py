"""A diff for people and reviewers to read. It shows text as the checkout does, whatever is stored.

Git would show a pointer for a file in LFS, noise for an encrypted one, and nothing at all for one
with a NUL byte or a `-diff` attribute.
"""

import codecs
import os
import re

from handrail.errors import plural
from handrail.runtime.repo.checkout import Checkout
from handrail.runtime.repo.entries import ABSENT, FILES, Edit, TreeEntry, index_info, items
from handrail.runtime.repo.git import line

BINARY = "Binary file "
"""Begins the line that stands for one."""

_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_MOST_NOT_TEXT = 0.3
_SAMPLE = 1_000_000


def readable_diff(checkout: Checkout, edits: list[Edit]) -> str:
    unreadable, shown, binary = _unreadable(checkout, edits), list[Edit](), list[str]()
    for edit in edits:
        if edit.path not in unreadable:
            shown.append(edit)
            continue
        old, new = (_content(checkout, entry) for entry in edit)
        # Padding a file of text with noise must not hide it.
        if _is_text(new) or (_is_text(old) and len(new) <= _SAMPLE) or not (old or new):
            shown.append(Edit(_as_text(checkout, edit.old, old), _as_text(checkout, edit.new, new)))
        else:
            sizes = f"{_size(edit.old, old)} before, and {_size(edit.new, new)} now"
            binary.append(f"{BINARY}{edit.path.decode(errors='replace')!r}: {sizes}\n")
    text = _diff(checkout, shown, "--patch", "--text").decode(errors="replace")
    return text.replace("\0", "\\x00") + "".join(binary)


def filtered(checkout: Checkout, edits: list[Edit]) -> set[bytes]:
    """The paths that go through a filter."""
    paths = b"".join(edit.path + b"\0" for edit in edits)
    said = items(checkout.git("check-attr", "-z", "--stdin", "filter", stdin=paths))
    named = zip(said[::3], said[2::3], strict=True)
    return {path for path, name in named if name not in (b"unspecified", b"unset")}


def _unreadable(checkout: Checkout, edits: list[Edit]) -> set[bytes]:
    counted = items(_diff(checkout, edits, "--numstat", "-z"))
    binary = {item.removeprefix(b"-\t-\t") for item in counted if item.startswith(b"-")}
    return binary | filtered(checkout, edits)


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
    text = _decoded(content[:_SAMPLE])
    return len(_NOT_TEXT.findall(text)) < _MOST_NOT_TEXT * len(text)


def _as_text(checkout: Checkout, entry: TreeEntry, content: bytes) -> TreeEntry:
    if entry.mode not in FILES:
        return entry
    text = _decoded(content).encode()
    blob = checkout.git("hash-object", "-w", "--no-filters", "--stdin", stdin=text)
    return entry._replace(blob=blob.strip())


def _size(entry: TreeEntry, content: bytes) -> str:
    return "absent" if entry.mode == ABSENT else plural(len(content), "byte")
