"""Parsing a stored record once, though every node of a lap reads it."""

from collections.abc import Callable
from typing import TypeVar

from handrail.state.record import Json

T = TypeVar("T")


def remembering(parse: Callable[[Json], T], most: int) -> Callable[[Json], T]:
    """By identity, which is safe because no reducer changes a record in place."""
    known: dict[int, tuple[Json, T]] = {}  # holding the record keeps its id from being reused

    def parsed(stored: Json) -> T:
        if (found := known.get(id(stored))) is None:
            if len(known) >= most:
                known.clear()
            known[id(stored)] = found = stored, parse(stored)
        return found[1]

    return parsed
