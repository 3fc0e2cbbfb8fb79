"""Putting a value into a shell command so that it stays one word, whatever it holds."""

import re
import shlex
from enum import Enum, auto
from functools import lru_cache

from handrail.state.record import QUOTED

# After these, quotes may not mean what they seem to.
_UNREADABLE = re.compile(r"`|<<|\$\{[^}]*$|\$\(\(|\$'|(?:^|\s)#|\b(?:case|eval)\s|\\$")
_A_SHELL = re.compile(r"(?<![\w.])(?:ba|da|fi|k|s|z)?sh(?:\s|$)|\bsu\s|SHELL")
_READS_A_SCRIPT = re.compile(r"\b(?:sed|[gm]?awk)\s")
_JOINS_ITS_ARGUMENTS = re.compile(r"(?:^|\s)(?:ssh|watch)\s")
_SCRIPT_FOLLOWS = re.compile(r"\s-\w*c\s+$")
_TAKES_TEXT = re.compile(r"[\s!(]*(?:echo|printf|test|\[|[ef]?grep|rg)\s")
_WORDS_ALONE = re.compile(r"[\w@%+=:,./ -]*")
_A_PATH = re.compile(r"(?:[\w@%+=:,./~-]|\{\w+\}|\$\{?\w+\}?)*")
_PART = re.compile(r"\$\(|.", re.DOTALL)


class _Place(Enum):
    """What may stand at a place in a command."""

    ANY_VALUE = auto()
    WORDS = auto()
    """It may be a script, where only letters and spaces are harmless."""
    ONE_WORD = auto()
    """A shell reads it again."""
    SCRIPT = auto()
    """The value is a whole script, as the entries of a list may be, but no file's name."""
    UNKNOWN = auto()


def quoted_after(before: str, value: str, after: str = "", *, is_file: bool = False) -> str:
    """`before` and `after` are the command around the value, which may be inside quotes."""
    if shlex.quote(value) == value:
        return value
    quote, place = _place(before, after)
    if place == _Place.UNKNOWN or not value.isprintable():
        raise ValueError(f"{value!r} cannot be quoted safely at its place in the check")
    if (
        place == _Place.ONE_WORD
        or (place == _Place.WORDS and not _WORDS_ALONE.fullmatch(value))
        or (place == _Place.SCRIPT and is_file)
    ):
        raise ValueError(f"a script would read {value!r} as code; give it as an argument")
    return f"{quote}{shlex.quote(value)}{quote}"


@lru_cache(maxsize=256)
def _place(before: str, after: str) -> tuple[str, _Place]:
    """Any program may read quoted text as a script, unless it is known to take it as text."""
    quote, start = _open_quote(before)
    command = before[:start] if quote else before
    own = re.split(r"[;&|\n]", QUOTED.sub(lambda found: re.sub("[;&|\n]", " ", found[0]), command))[
        -1
    ]
    rest, _, later = after.partition(quote) if quote else ("", "", after)
    beside = before[start + 1 :] + rest if quote else ""
    is_piped_to_a_shell = _A_SHELL.search(later.partition("\n")[0].partition("|")[2])
    if _UNREADABLE.search(before):
        return quote, _Place.UNKNOWN
    if is_piped_to_a_shell or _JOINS_ITS_ARGUMENTS.search(own):
        return quote, _Place.ONE_WORD
    if _A_SHELL.search(own) and _SCRIPT_FOLLOWS.search(own):
        return quote, _Place.ONE_WORD if beside else _Place.SCRIPT
    is_whole_argument = not (beside or command[-1:].strip())
    if is_whole_argument or _TAKES_TEXT.match(own.rpartition("$(")[2]):
        return quote, _Place.ANY_VALUE
    if _A_PATH.fullmatch(beside) and not _READS_A_SCRIPT.search(own):
        return quote, _Place.ANY_VALUE
    return quote, _Place.ONE_WORD if _A_SHELL.search(own) else _Place.WORDS


def is_in_quotes(before: str) -> bool:
    return bool(_open_quote(before)[0])


@lru_cache(maxsize=256)
def _open_quote(before: str) -> tuple[str, int]:
    """The quote that is open, if one is, and where it was opened."""
    inside = [("", 0)]  # each `$(` starts afresh
    parts = _PART.finditer(before)
    for found in parts:
        part, closer = found[0], inside[-1][0]
        if part == closer:
            inside.pop()
        elif closer == "'":
            continue
        elif part == "\\":
            next(parts, None)
        elif part == "$(" or (part == "(" and closer != '"'):
            inside.append((")", found.start()))
        elif part in "'\"" and closer != '"':
            inside.append((part, found.start()))
    return inside[-1][0].strip(")"), inside[-1][1]
