"""Merge a task's edits into a later commit, as git would, but with no work tree.

One rule is our own: where both sides only added lines at one place, as in a changelog, both stay.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex

from handrail.process import environment
from handrail.workspace.git import (
    ABSENT,
    FILES,
    GitError,
    TreeEntry,
    index_info,
    items,
    line,
)

Git = Callable[..., bytes]
"""Runs git on one temporary index."""

_DRIVER_SECONDS = 600
_MARKER_SIZE = 31  # far longer than the markers that a file may quote


@dataclass(frozen=True)
class Drivers:
    """The user's own merge drivers. They run in the checkout, where their scripts are."""

    checkout: Path = Path()
    commands: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, checkout: Path, config: Mapping[str, str]) -> "Drivers":
        named = (re.fullmatch(r"merge\.(.+)\.driver", name) for name in config)
        return cls(checkout, {found[1]: config[found[0]] for found in named if found})


class Merge:
    """One three-way merge of trees. A file with a conflict keeps our side."""

    def __init__(self, git: Git, folder: Path, drivers: Drivers) -> None:
        self._git, self._folder, self._drivers = git, folder, drivers

    def __call__(self, base: str, ours: str, theirs: str) -> tuple[str, list[str]]:
        """Return the merged tree, and the paths that have a conflict."""
        git = self._git
        git("read-tree", "-i", "-m", "--aggressive", base, ours, theirs)
        sides: dict[bytes, dict[int, TreeEntry]] = {}
        for item in items(git("ls-files", "--unmerged", "-z")):
            header, _, path = item.partition(b"\t")
            mode, blob, stage = header.split()
            sides.setdefault(path, {})[int(stage)] = TreeEntry(mode, blob, path)
        absent = {path: TreeEntry(ABSENT, b"0" * len(blob), path) for path in sides}
        # Our side goes in first, because its `.gitattributes` say how to merge.
        kept = [each[2] for each in sides.values() if 2 in each]
        self._put([*absent.values(), *kept])
        merged = {path: self._merged(each) for path, each in sides.items()}
        self._put([entry for entry in merged.values() if entry])
        conflicts = [path.decode(errors="replace") for path in merged if not merged[path]]
        return line(git("write-tree", "--missing-ok")), conflicts

    def _put(self, entries: list[TreeEntry]) -> None:
        if entries:
            self._git("update-index", "-z", "--index-info", stdin=index_info(entries))

    def _merged(self, sides: dict[int, TreeEntry]) -> TreeEntry | None:
        if len(sides) < 3 or any(each.mode not in FILES for each in sides.values()):
            return None  # it was added twice, or removed on one side, or is no plain file
        base, ours, theirs = (sides[stage] for stage in (1, 2, 3))
        mode = theirs.mode if ours.mode == base.mode else ours.mode
        if base.blob in (ours.blob, theirs.blob) or ours.blob == theirs.blob:
            return TreeEntry(mode, theirs.blob if ours.blob == base.blob else ours.blob, ours.path)
        files = [self._folder / name for name in ("ours", "base", "theirs")]
        for file, entry in zip(files, (ours, base, theirs), strict=True):
            file.write_bytes(self._git("cat-file", "blob", entry.blob.decode()))
        if (content := self._content(ours.path, files)) is None:
            return None
        blob = self._git("hash-object", "-w", "--no-filters", "--stdin", stdin=content)
        return TreeEntry(mode, blob.strip(), ours.path)

    def _content(self, path: bytes, files: list[Path]) -> bytes | None:
        ask = ("check-attr", "--cached", "-z", "--stdin", "merge")
        driver = items(self._git(*ask, stdin=path + b"\0"))[2]
        if command := self._drivers.commands.get(os.fsdecode(driver)):
            return self._by_driver(command, path, files)
        try:
            if driver == b"union":
                return self._git("merge-file", "--stdout", "--union", *files)
            return None if driver in (b"unset", b"binary", b"lfs") else self._as_text(files)
        except GitError:  # a binary file
            return None

    def _by_driver(self, command: str, path: bytes, files: list[Path]) -> bytes | None:
        values = dict(zip("AOB", map(str, files), strict=True))
        values |= {"P": os.fsdecode(path), "L": "7", "X": "ours", "S": "base", "Y": "theirs"}
        quoted = {name: shlex.quote(value) for name, value in values.items()} | {"%": "%"}
        filled = re.sub("%(.)", lambda found: quoted.get(found[1], found[0]), command)
        try:
            Context().run(
                subprocess.run,
                ["/bin/sh", "-c", filled],
                cwd=self._drivers.checkout,
                env=environment(),
                input=b"",
                capture_output=True,
                timeout=_DRIVER_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError:
            return None
        return files[0].read_bytes()

    def _as_text(self, files: list[Path]) -> bytes | None:
        # Adding a line after one with no newline changes that line, which would be a conflict.
        contents = [file.read_bytes() for file in files]
        ending = b"\r\n" if b"\r\n" in contents[1] else b"\n"
        ends_open = [bool(each) and not each.endswith(b"\n") for each in contents]
        for file, content, is_open in zip(files, contents, ends_open, strict=True):
            file.write_bytes(content + ending * is_open)
        label = token_hex(8)
        how = ("--stdout", "--diff3", f"--marker-size={_MARKER_SIZE}", *["-L", label] * 3)
        marked = self._git("merge-file", *how, *files, max_exit_code=127)
        both_added = (
            rf"^<{{{_MARKER_SIZE}}} {label}\r?\n((?:(?!\|+ {label}).*\n)*)"
            rf"\|+ {label}\r?\n={{{_MARKER_SIZE}}}\r?\n((?:(?!>+ {label}).*\n)*)>+ {label}\r?\n"
        )
        merged = re.sub(both_added.encode(), _both, marked, flags=re.MULTILINE)
        if label.encode() in merged:
            return None
        is_open = ends_open[2] if ends_open[0] == ends_open[1] else ends_open[0]
        return merged.removesuffix(ending) if is_open else merged


def _both(added: re.Match[bytes]) -> bytes:
    """Keep the lines that both sides added, unless they are two versions of the same."""
    shorter, longer = sorted(added.groups(), key=len)
    if b"\n" + shorter in b"\n" + longer:
        return longer
    known = {*longer.splitlines()}
    repeats = [each in known for each in shorter.splitlines() if re.search(rb"\w", each)]
    is_conflict = any(repeats[:1]) and 2 * sum(repeats) >= len(repeats)
    return added[0] if is_conflict else b"".join(added.groups())
