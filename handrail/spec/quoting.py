"""Putting a value into a shell command so that it stays one word, whatever it holds."""

import re
import shlex

# After these, quotes may not mean what they seem to.
_UNREADABLE = re.compile(r"`|<<|\$\{[^}]*$|\$\(\(|\$'|(?:^|\s)#|\b(?:case|eval)\s|\\$")
_A_SHELL = re.compile(r"(?<![\w.])(?:ba|da|fi|k|s|z)?sh\s|\bsu\s|SHELL")
_TAKES_A_SCRIPT = re.compile(r"\s(?:-\w*[ce]|--command|--eval|--run)[\s=]")
_WORDS_ALONE = re.compile(r"[\w@%+=:,./ -]*")
_PART = re.compile(r"\$\(|.", re.DOTALL)


def quoted_after(before: str, value: str) -> str:
    """`before` is the command up to the value's place, which may be inside the user's quotes."""
    if shlex.quote(value) == value:
        return value
    if not value.isprintable() or _UNREADABLE.search(before):
        raise ValueError(f"{value!r} cannot be quoted safely at its place in the check")
    quote, start = _open_quote(before)
    # Quotes around a script protect nothing from the program that reads it.
    if quote and re.search(r"[\s(;]", before[start:]):
        is_harmless = _WORDS_ALONE.fullmatch(value) or not _TAKES_A_SCRIPT.search(before[:start])
        if _A_SHELL.search(before[:start]) or not is_harmless:
            raise ValueError(f"a script would read {value!r} as code; give it as an argument")
    return f"{quote}{shlex.quote(value)}{quote}"


def is_in_quotes(before: str) -> bool:
    return bool(_open_quote(before)[0])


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
