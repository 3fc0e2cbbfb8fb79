"""Count the lines that a change adds and removes in each file, and tell which files are tests."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from handrail.errors import plural, printable

_HEADER = re.compile(r"^diff --git (.*)\n", re.MULTILINE)
_TEST = re.compile(
    r"(?:^|/)(?:(?i:tests?|specs?|__tests__|__snapshots__|testdata|e2e)/|test_[^/]*$)"
    r"|(?:(?:^|[/_.-])(?:tests?|conftest)|[_.]spec|Tests?)\.\w+$"
)
_TEST_SETTINGS = re.compile(
    r"(?:^|/)(?:conftest\.py|\.?pytest\.(?:ini|toml)|(?:jest|vitest)\.config\.\w+|\.mocharc\.\w+)$"
)
_SKIP = re.compile(
    r"^\+.*(?:skip|xfail|collect_ignore|\.only\b|[@\[](?:ignore|disabled))", re.I | re.M
)
_ADDED_LINES = re.compile(r"(?:^\+.*\n)+", re.MULTILINE)
_CODE = re.compile(r"^\+(?![ \t]*(?:#|//|\r?$))(.*)", re.MULTILINE)
_EXTENDS = re.compile(r"\s*(?:(?:self\.)?assert|expect\(|.*,\s*$)")
"""Matches an assertion, or an item of a list such as a test's cases."""
_BEGINS_NEW_CODE = re.compile(
    r"\S|\s*(?:@|\[(?:Test|Fact|Theory)|(?:async|def|class|fn|public|it|test|describe|t\.Run)\b(?!\s*=))"
)
_DEFINITION = re.compile(r"^([ +])([ \t]*)(?:async def|def|class) (\w+)", re.MULTILINE)


@dataclass
class FileStat:
    path: str
    added: int = 0
    removed: int = 0
    is_new: bool = False
    is_deleted: bool = False
    adds_skip: bool = False
    """Whether an added line has a word with which test runners leave tests out."""

    adds_inside: bool = False
    """Whether it adds a statement other than an assertion to a block that was there."""
    redefines: bool = False
    """Whether it adds a Python test under a name that the diff shows to be taken."""

    @property
    def is_test(self) -> bool:
        return bool(_TEST.search(self.path))

    @property
    def may_weaken_tests(self) -> bool:
        """Whether it changes a test runner's settings, or does more than extend old tests."""
        only_grows = self.added and not (
            self.removed or self.adds_skip or self.adds_inside or self.redefines
        )
        is_edited_test = self.is_test and not (self.is_new or only_grows)
        return is_edited_test or bool(_TEST_SETTINGS.search(self.path))

    def __str__(self) -> str:
        lines = f"+{self.added:,} -{self.removed:,}" if self.added or self.removed else ""
        words = ["new" * self.is_new, "deleted" * self.is_deleted, lines]
        details = ", ".join(filter(None, words))
        return printable(self.path) + (f" ({details})" if details else "")


def diffstat(diff: str, paths: Iterable[str] = ()) -> list[FileStat]:
    """Return a `FileStat` for each file of a diff, and for `paths`. A binary file has no lines."""
    stats = {path: FileStat(path) for path in paths}
    _, *sections = _HEADER.split(diff)
    for names, section in zip(sections[::2], sections[1::2], strict=True):
        stat = stats.setdefault(path := _path_in(names), FileStat(path))
        header, _, hunks = f"\n{section}".partition("\n@@")
        stat.added += hunks.count("\n+")
        stat.removed += hunks.count("\n-")
        if stat.is_test:
            stat.adds_skip |= bool(_SKIP.search(hunks))
            stat.adds_inside |= any(map(_is_inside_a_block, _ADDED_LINES.findall(hunks)))
            stat.redefines |= _redefines(hunks)
        # A file that becomes a link is deleted in one section, and is new in the next.
        stat.is_new = "\nnew file mode" in header and not stat.is_deleted
        stat.is_deleted = "\ndeleted file mode" in header
    return [stats[path] for path in sorted(stats)]


def _is_inside_a_block(added: str) -> bool:
    lines = takewhile(lambda line: not _BEGINS_NEW_CODE.match(line), _CODE.findall(added))
    return not all(map(_EXTENDS.match, lines))


def _redefines(hunks: str) -> bool:
    names, outer = {" ": set[tuple[str, str]](), "+": set[tuple[str, str]]()}, ""
    for sign, indent, name in _DEFINITION.findall(hunks):
        outer = outer if indent else name
        if name.lower().startswith("test"):
            names[sign].add((outer, name))
    return bool(names[" "] & names["+"])


def _path_in(names: str) -> str:
    """Return the path in `a/PATH b/PATH`. git quotes an unusual path as C would."""
    name = names[: len(names) // 2]
    if name.startswith('"'):
        unescaped = codecs.decode(name[1:-1].encode(), "unicode_escape")
        name = unescaped.encode("latin-1").decode(errors="replace")
    return name.removeprefix("a/")


def total(files: Iterable[FileStat]) -> str:
    """Return a summary such as `2 files, +10 -3`."""
    stats = list(files)
    added, removed = sum(each.added for each in stats), sum(each.removed for each in stats)
    return f"{plural(len({each.path for each in stats}), 'file')}, +{added:,} -{removed:,}"
