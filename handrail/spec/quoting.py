"""Quote a value for its place in a shell command, or refuse it where it would be read as code."""

import re
import shlex
from enum import Enum, auto
from functools import lru_cache

from handrail.models.base import QUOTED

# After this shell syntax, `open_quote` cannot tell which quote is open.
_UNREADABLE = re.compile(r"`|<<|\$\{[^}]*$|\$\(\(|\$'|(?:^|\s)#|\b(?:case|eval)\s|\\$")
_SHELL = re.compile(r"(?<![\w.])(?:ba|da|fi|k|s|z)?sh(?:\s|$)|\bsu\s|SHELL")
_READS_A_SCRIPT = re.compile(r"\b(?:sed|[gm]?awk)\s")
_JOINS_ITS_ARGUMENTS = re.compile(r"(?:^|\s)(?:ssh|watch)\s")
_SCRIPT_FOLLOWS = re.compile(r"\s-\w*c\s+$")
_TAKES_TEXT = re.compile(r"[\s!(]*(?:echo|printf|test|\[|[ef]?grep|rg)\s")
_PLAIN_WORDS = re.compile(r"[\w@%+=:,./ -]*")
_PATH = re.compile(r"(?:[\w@%+=:,./~-]|\{\w+\}|\$\{?\w+\}?)*")
_SEPARATOR = re.compile(r"[;&|\n]")
# Before Python 3.11.5, `(?:...)*+` keeps a part of a try that failed, and `(?>...)` does not.
_BEFORE_A_PROGRAM = re.compile(
    r"""(?:^|\$\()(?>(?:[\s!({]|(?:if|then|elif|else|while|until|do|time|exec)\s|\w+=\S*\s)*)"""
    r"""(?!\w+=)\S*$"""
)
_EVALUATES = re.compile(r"\[\[(?!.*\]\])|\(\((?!.*\)\))|\b(?:let|declare|typeset|trap)\s")
_TAKES_CODE = re.compile(
    r"""\b(?:python[\d.]*|node|perl|ruby|php)\s(?:.*\s)?-\w*[cerp]\s+["']?$"""
    r"""|\b(?:sed|[gm]?awk)\s+(?:-\S+\s+)*["']?$"""
)
_TOKEN = re.compile(r"\$\(|.", re.DOTALL)


class _Safe(Enum):
    """Which values are safe at a position in a shell command."""

    ANY_VALUE = auto()
    WORDS = auto()
    """The text here may be read as a script, so only plain words and spaces are safe."""
    ONE_WORD = auto()
    """A second shell reads the text here, so only a value that needs no quotes is safe."""
    SCRIPT = auto()
    """The value is a whole script. That is fine for an entry of a list, but not for a file name."""
    UNKNOWN = auto()


def quoted_after(before: str, value: str, after: str = "", *, is_file: bool = False) -> str:
    """Quote a value that stands between `before` and `after` in a command, maybe in quotes."""
    if shlex.quote(value) == value:
        return value
    quote, safe = _safe_values(before, after)
    if safe == _Safe.UNKNOWN or not value.isprintable():
        raise ValueError(f"{value!r} cannot be quoted safely at its place in the check")
    if (
        safe == _Safe.ONE_WORD
        or (safe == _Safe.WORDS and not _PLAIN_WORDS.fullmatch(value))
        or (safe == _Safe.SCRIPT and is_file)
    ):
        raise ValueError(f"a script would read {value!r} as code; give it as an argument")
    return f"{quote}{shlex.quote(value)}{quote}"


def quoted_untrusted(before: str, value: str, after: str) -> str:
    """Do the same as `quoted_after` for a stranger's text, which may only ever be an argument."""
    if not _is_an_argument(before, after):
        raise ValueError(
            "at its place, the value could be read as code. Give it as an argument, as in "
            """sh -c 'pytest -k "$1"' sh {name}"""
        )
    quoted = quoted_after(before, value, after)
    if value.startswith("-") and re.search(r"""(?<!\s--)\s(?:["']|\{\w+\})*$""", before):
        raise ValueError(f"{value[:60]!r} would be read as an option; put -- before it")
    return quoted


@lru_cache(maxsize=256)
def _is_an_argument(before: str, after: str) -> bool:
    masked = QUOTED.sub("x", before)
    last_command = _SEPARATOR.split(masked)[-1]
    is_code = _BEFORE_A_PROGRAM.search(last_command) or _TAKES_CODE.search(last_command)
    return _safe_values(before, after)[1] == _Safe.ANY_VALUE and not (
        is_code or _EVALUATES.search(masked)
    )


@lru_cache(maxsize=256)
def _safe_values(before: str, after: str) -> tuple[str, _Safe]:
    """Return the quote that is open between `before` and `after`, and what is safe there.

    Any program may read quoted text as a script, unless it is known to treat it as text.
    """
    quote, start = open_quote(before)
    command = before[:start] if quote else before
    masked = QUOTED.sub(lambda found: _SEPARATOR.sub(" ", found[0]), command)
    last_command = _SEPARATOR.split(masked)[-1]
    rest, _, later = after.partition(quote) if quote else ("", "", after)
    other_text = before[start + 1 :] + rest if quote else ""
    is_piped_to_a_shell = _SHELL.search(later.partition("\n")[0].partition("|")[2])
    if _UNREADABLE.search(before):
        return quote, _Safe.UNKNOWN
    if is_piped_to_a_shell or _JOINS_ITS_ARGUMENTS.search(last_command):
        return quote, _Safe.ONE_WORD
    if _SHELL.search(last_command) and _SCRIPT_FOLLOWS.search(last_command):
        return quote, _Safe.ONE_WORD if other_text else _Safe.SCRIPT
    is_whole_argument = not (other_text or command[-1:].strip())
    if is_whole_argument or _TAKES_TEXT.match(last_command.rpartition("$(")[2]):
        return quote, _Safe.ANY_VALUE
    if _PATH.fullmatch(other_text) and not _READS_A_SCRIPT.search(last_command):
        return quote, _Safe.ANY_VALUE
    return quote, _Safe.ONE_WORD if _SHELL.search(last_command) else _Safe.WORDS


@lru_cache(maxsize=256)
def open_quote(before: str) -> tuple[str, int]:
    """Return the quote that is open at the end of `before` (or ""), and the index of its start."""
    inside = [("", 0)]  # quoting starts again inside each `$(`
    parts = _TOKEN.finditer(before)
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
