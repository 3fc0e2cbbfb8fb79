"""Write scopes: which paths a glob covers, and whether two globs could cover the same path.

Globs start at the repository root. `*`, `?` and `[...]` stay within one name, and `**` spans
folders. A glob that ends in a plain name, a lone `*` or a slash also covers everything below.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain, combinations, islice, product
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

from handrail.state.record import OneOrMany, Text

_WILD = re.compile(r"[*?\[\]]")


def _inside_repository(glob: str) -> str:
    glob = glob.strip()
    if glob.startswith("/") or ".." in glob.split("/"):
        raise ValueError(f"{glob!r} must start at the repository root and stay inside it")
    if glob.startswith("!") or "\\" in glob:
        raise ValueError(f"{glob!r}: globs use forward slashes, and cannot be negated")
    if re.search(r"\{.*,.*\}", glob):
        raise ValueError(f"{glob!r}: globs have no braces; list each one")
    return glob


Globs = Annotated[list[Annotated[Text, AfterValidator(_inside_repository)]], OneOrMany]


def covers(globs: Iterable[str], path: str) -> bool:
    """Whether any of the globs covers this path, given from the repository root."""
    names = path.split("/")
    if ".." in names:
        return False
    return any(_meet(_parts(glob), names, _matches, spans=False) for glob in globs)


def forbidden(paths: Iterable[str], writes: Sequence[str], protected: Sequence[str]) -> list[str]:
    """The paths that a task with these `writes` may not change."""
    return [path for path in paths if not covers(writes, path) or covers(protected, path)]


def overlap(first: Iterable[str], second: Sequence[str]) -> bool:
    """Whether some path could fall in both scopes. Where it cannot tell, it says yes."""
    return any(
        _meet(_parts(one), _parts(other), _could_share, spans=True)
        for one in first
        for other in second
    )


def overlapping_pairs(
    globs: Iterable[str], most_comparisons: int | None = None
) -> Iterator[tuple[str, str]]:
    compared = islice(_alike_at_the_start(globs), most_comparisons)
    return ((one, other) for one, other in compared if overlap([one], [other]))


def _alike_at_the_start(globs: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Only where one's plain start begins the other's can two overlap, so thousands are quick."""
    by_start: defaultdict[str, list[str]] = defaultdict(list)
    for glob in globs:
        by_start[_WILD.split("/".join(_parts(glob)))[0]].append(glob)
    for start, here in by_start.items():
        above = [glob for end in range(len(start)) for glob in by_start.get(start[:end], ())]
        yield from chain(product(above, here), combinations(here, 2))


@lru_cache(maxsize=4096)
def _parts(glob: str) -> tuple[str, ...]:
    parts = PurePosixPath(glob).parts
    names_folder = not parts or glob.endswith("/") or parts[-1] == "*"
    return (*parts, "**") if names_folder or not _WILD.search(parts[-1]) else parts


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
    return pattern == name or fnmatchcase(name, pattern)


def _could_share(one: str, other: str) -> bool:
    ones, others = _WILD.split(one), _WILD.split(other)
    if len(ones) == 1 or len(others) == 1:
        return _matches(one, other) or _matches(other, one)
    starts_agree = ones[0].startswith(others[0]) or others[0].startswith(ones[0])
    return starts_agree and (ones[-1].endswith(others[-1]) or others[-1].endswith(ones[-1]))
