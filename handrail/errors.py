"""The errors that handrail raises. A reached cap is not one of them: it is a `Result`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import takewhile

_MOST_SHOWN = 300
_MOST_NAMES = 40


class InputError(ValueError):
    """The goal, team, spec or arguments cannot work as given."""


class RunBusy(InputError):
    """Another driver holds the run."""


class Unavailable(InputError):
    """The executor cannot be used as it was given. The run is stored, and can be resumed."""


class RunStopped(Exception):
    """The run was told to stop while it was being prepared. It can be resumed."""


class StorageError(Exception):
    """The database is full, locked or damaged. What it holds is as it was before."""


class Divergence(Exception):
    """A replay decided something else, or would have asked an agent for something else."""

    def __init__(
        self, step: int, field: str, recorded: object, replayed: object, about: str = ""
    ) -> None:
        super().__init__(step, field, recorded, replayed, about)
        self.step = step
        self.field = field
        self.recorded = recorded
        self.replayed = replayed
        self._about = about

    def __str__(self) -> str:
        old, new = _where_they_part(repr(self.recorded), repr(self.replayed))
        return f"step {self.step}, {self.field}: recorded {old}, replayed {new}{self._about}"


def _where_they_part(*both: str) -> Iterator[str]:
    shared = sum(takewhile(bool, map(str.__eq__, *both)))
    start = max(shared - _MOST_SHOWN // 4, 0) if max(map(len, both)) > _MOST_SHOWN else 0
    for text in both:
        end = start + _MOST_SHOWN
        yield "..." * bool(start) + text[start:end] + "..." * bool(text[end:])


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is unknown, and offer the nearest name that is known."""
    names = list(known)
    by_folded = {each.casefold(): each for each in names}
    folded = str(name).casefold()
    longer = [each for each in by_folded if folded in each.split("_")]
    if nearest := get_close_matches(folded, by_folded, n=1) or longer:
        return f"unknown {what} {name!r}; did you mean {by_folded[nearest[0]]!r}?"
    if not names:
        return f"unknown {what} {name!r}; there are none"
    more = ", ..." if len(names) > _MOST_NAMES else ""
    return f"unknown {what} {name!r}; choose from {', '.join(names[:_MOST_NAMES])}{more}"


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        said = str(error).partition("\n")[0]
        raise InputError(f'this needs an extra: pip install "handrail[{extra}]" ({said})') from None


def printable(text: str) -> str:
    """With control characters spelt out, so that a message cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
