"""Write scopes: which paths a glob covers, and whether two globs could cover the same path.

Globs start at the repository root. `*`, `?` and `[...]` stay within one name, and `**` spans
folders. A glob that ends in a plain name, a lone `*` or a slash also covers everything below.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import compress
from typing import Annotated

from pydantic import AfterValidator

from handrail.models.base import OneOrMany, Text

_WILD = re.compile(r"[*?\[\]]")
_NOT_LITERAL = re.compile(r"\[.*\]|[*?]")
_FEW = 8
_MOST_COMPARED = 64
_LAST = chr(0x10FFFF)
_DIGITS = bytes.maketrans(b"01", b"\0\1")

_Slot = tuple[int, bool]
"""A name's place in a glob, negative if counted from the end, and whether it is read backwards."""


def _inside_repository(glob: str) -> str:
    glob = glob.strip()
    if glob.startswith("/") or ".." in glob.split("/"):
        raise ValueError(f"{glob!r} must start at the repository root and stay inside it")
    if glob.startswith("!") or "\\" in glob:
        raise ValueError(f"{glob!r}: globs use forward slashes, and cannot be negated")
    if re.search(r"\{.*,.*\}", glob):
        raise ValueError(f"{glob!r}: globs have no braces; list each one")
    return glob


Glob = Annotated[Text, AfterValidator(_inside_repository)]
Globs = Annotated[list[Glob], OneOrMany]


def covers(globs: Iterable[str], path: str) -> bool:
    """Whether any of the globs covers this path, given from the repository root."""
    if not isinstance(globs, list) or len(globs) <= _FEW:
        return any(_covers(glob, path) for glob in globs)
    return any(_index_of(tuple(globs)).covering(path))


def forbidden(paths: Iterable[str], writes: Sequence[str], protected: Sequence[str]) -> list[str]:
    """Give the paths that a task with these `writes` may not change."""
    return [path for path in paths if not covers(writes, path) or covers(protected, path)]


def overlap(first: Iterable[str], second: list[str]) -> bool:
    """Whether some path could fall in both scopes. Where it cannot tell, it says yes."""
    if len(second) <= _FEW:
        return any(_overlap(one, other) for one in first for other in second)
    return bool(_index_of(tuple(second)).overlapping(first))


def overlapping_pairs(scopes: Iterable[Iterable[str]]) -> Iterator[tuple[str, str]]:
    """Give each pair of different globs that overlap, unless only one scope has them."""
    listed = [dict.fromkeys(scope) for scope in scopes]
    uses = Counter(glob for scope in listed for glob in scope)
    groups = [[glob] for glob in uses if uses[glob] > 1]
    groups += [[glob for glob in scope if uses[glob] == 1] for scope in listed]
    index, before = GlobIndex(glob for group in groups for glob in group), 0
    for group in groups:
        for glob in group if before else ():
            yield from ((other, glob) for other in index.overlapping([glob], among_first=before))
        before += len(group)


class GlobIndex:
    """Searches thousands of globs without comparing each one.

    Two globs can overlap only if, name by name, their plain starts agree and so do their plain
    ends. A set of globs is an int with a bit for each, which makes large sets cheap to intersect.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = list(dict.fromkeys(globs))
        self._all = (1 << len(self._globs)) - 1

    def overlapping(self, globs: Iterable[str], among_first: int | None = None) -> list[str]:
        """Give the globs that overlap any of these. If very many might, give all of those."""
        found, among = 0, self._all if among_first is None else (1 << among_first) - 1
        for glob in globs:
            near = self._near(_parts(glob))
            if near.bit_count() > _MOST_COMPARED:
                found |= near & among
            elif near := near & among:
                found |= _bits([at for at in _numbers(near) if _overlap(glob, self._globs[at])])
        return list(map(self._globs.__getitem__, _numbers(found)))

    def covering(self, path: str) -> Iterator[str]:
        """Give the globs that cover the path."""
        names = path.split("/")
        near = self._near(names, is_path=True)
        if near.bit_count() > _FEW:  # such as `**/name/**`, which any path may begin and end like
            near &= self._pieces.within(names)
        candidates = map(self._globs.__getitem__, _numbers(near))
        return (glob for glob in candidates if _covers(glob, path))

    def _near(self, parts: Sequence[str], *, is_path: bool = False) -> int:
        near = self._all
        for slot, text in _edges(parts, is_path=is_path):
            if slot in self._columns:
                near &= self._columns[slot].agreeing(text)
                if near.bit_count() <= 1:
                    break
        return near

    @cached_property
    def _columns(self) -> dict[_Slot, "_Texts"]:
        by_slot: defaultdict[_Slot, list[tuple[str, int]]] = defaultdict(list)
        for number, glob in enumerate(self._globs):
            for slot, text in _edges(_parts(glob)):
                by_slot[slot].append((text, number))
        return {slot: _Texts(texts, self._all) for slot, texts in by_slot.items()}

    @cached_property
    def _pieces(self) -> "_Texts":
        """Each glob's rarest piece of plain text, which any path that it covers must hold."""
        pieces = [
            [piece for part in _parts(glob) for piece in _NOT_LITERAL.split(part) if piece]
            for glob in self._globs
        ]
        uses = Counter(piece for own in pieces for piece in own)
        rarest = [(min(own, key=uses.__getitem__), at) for at, own in enumerate(pieces) if own]
        return _Texts(rarest, self._all)


class _Texts:
    """Sorted texts, each from one glob of an index. A glob with no text is in every answer."""

    def __init__(self, numbered: list[tuple[str, int]], everything: int) -> None:
        numbered.sort()
        self._texts = [text for text, _ in numbered]
        self._numbers = [number for _, number in numbered]
        self._open = {text for text in self._texts if not text.endswith("/")}
        self._lengths = sorted({*map(len, self._open)})
        self._large: dict[tuple[int, int], int] = {}
        self._others = everything & ~_bits(self._numbers)

    def agreeing(self, text: str) -> int:
        """Give the globs whose text starts with this text, or is the start of it."""
        starts = (text[:length] for length in self._lengths if length < len(text))
        return self._between(text, text + _LAST) | self._any_of(starts)

    def within(self, names: list[str]) -> int:
        return self._any_of(
            name[at : at + length]
            for name in names
            for length in self._lengths
            for at in range(len(name) - length + 1)
        )

    def _any_of(self, texts: Iterable[str]) -> int:
        found = self._others
        for text in self._open.intersection(texts):
            found |= self._between(text, text + "\0")
        return found

    def _between(self, low: str, high: str) -> int:
        start, stop = span = bisect_left(self._texts, low), bisect_left(self._texts, high)
        if stop - start <= _MOST_COMPARED:
            return _bits(self._numbers[start:stop])
        if span not in self._large:
            self._large[span] = _bits(self._numbers[start:stop])
        return self._large[span]


def _bits(numbers: list[int]) -> int:
    if len(numbers) == 1:
        return 1 << numbers[0]
    flags = bytearray(max(numbers, default=0) // 8 + 1)
    for number in numbers:
        flags[number // 8] |= 1 << number % 8
    return int.from_bytes(flags, "little")


def _numbers(bits: int) -> Iterable[int]:
    if bits.bit_count() > _MOST_COMPARED:
        flags = f"{bits:b}"[::-1].encode().translate(_DIGITS)
        return compress(range(len(flags)), flags)
    numbers = []
    while bits:
        numbers.append(bits.bit_length() - 1)
        bits ^= 1 << numbers[-1]
    return reversed(numbers)


def _edges(parts: Sequence[str], *, is_path: bool = False) -> Iterator[tuple[_Slot, str]]:
    """Give the literal start and end of each name at a fixed place. A slash marks a whole name."""
    for names, first, step in ((parts, 0, 1), (parts[::-1], -1, -1)):
        for count, name in enumerate([*names, ""]):  # the last says that there are no more
            if name == "**" and not is_path:
                break
            pieces = [name] if is_path else _WILD.split(name)
            place, end = first + step * count, "/" * (len(pieces) == 1)
            if start := pieces[0] + end:
                yield (place, False), start
            if backwards := pieces[-1][::-1] + end:
                yield (place, True), backwards


@lru_cache(maxsize=_MOST_COMPARED)
def _index_of(globs: tuple[str, ...]) -> GlobIndex:
    """Callers ask about the same globs for one path after another."""
    return GlobIndex(globs)


def _covers(glob: str, path: str) -> bool:
    names = path.split("/")
    return ".." not in names and _meet(_parts(glob), names, _matches, spans=False)


def _overlap(one: str, other: str) -> bool:
    return one == other or _meet(_parts(one), _parts(other), _could_share, spans=True)


@lru_cache(maxsize=4096)
def _parts(glob: str) -> tuple[str, ...]:
    parts = [part for part in glob.split("/") if part not in ("", ".")]
    if glob.startswith("/"):  # a check may name a path outside the repository
        parts.insert(0, "/")
    names_folder = not parts or glob.endswith("/") or parts[-1] == "*"
    return (*parts, "**") if names_folder or not _WILD.search(parts[-1]) else tuple(parts)


def _meet(
    left: Sequence[str], right: Sequence[str], agree: Callable[[str, str], bool], *, spans: bool
) -> bool:
    """Walk both lists of names to their ends. `spans` lets the right one use `**` too."""
    pending, seen = [(0, 0)], set()
    while pending:
        i, j = place = pending.pop()
        if place in seen or i > len(left) or j > len(right):
            continue
        seen.add(place)
        one = left[i] if i < len(left) else None
        other = right[j] if j < len(right) else None
        if one is None and other is None:
            return True
        if one == "**" or (spans and other == "**"):
            pending += [(i + 1, j), (i, j + 1)]
        elif one is not None and other is not None and agree(one, other):
            pending.append((i + 1, j + 1))
    return False


def _matches(pattern: str, name: str) -> bool:
    # Equality first: `app/[id]/page.tsx` is a real path in many web projects.
    return pattern == name or (bool(_WILD.search(pattern)) and fnmatchcase(name, pattern))


def _could_share(one: str, other: str) -> bool:
    ones, others = _WILD.split(one), _WILD.split(other)
    if len(ones) == 1 or len(others) == 1:
        return _matches(one, other) or _matches(other, one)
    starts_agree = ones[0].startswith(others[0]) or others[0].startswith(ones[0])
    return starts_agree and (ones[-1].endswith(others[-1]) or others[-1].endswith(ones[-1]))
