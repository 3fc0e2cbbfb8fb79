"""Putting a value into a shell command so that it stays one word, whatever it holds."""

import re
import shlex

# After these, quotes may not mean what they seem to.
_UNREADABLE = re.compile(r"`|<<|\$\{[^}]*$|\$\(\(|\$'|(?:^|\s)#|\b(?:case|eval)\s|\\$")
_INNER_SHELL = re.compile(r"sh\s+(-\w+\s+)*-\w*c\s")
_PART = re.compile(r"\$\(|.", re.DOTALL)


def quoted_after(before: str, value: str) -> str:
    """`before` is the command up to the value's place, which may be inside the user's quotes."""
    if shlex.quote(value) == value:
        return value
    quote = _open_quote(before)
    if not value.isprintable() or _UNREADABLE.search(before):
        raise ValueError(f"{value!r} cannot be quoted safely at its place in the check")
    if quote and _INNER_SHELL.search(before):
        raise ValueError(f"a second shell would read {value!r}; give it to that as an argument")
    return f"{quote}{shlex.quote(value)}{quote}"


def is_in_quotes(before: str) -> bool:
    return bool(_open_quote(before))


def _open_quote(before: str) -> str:
    inside = [""]  # each `$(` starts afresh
    parts = iter(_PART.findall(before))
    for part in parts:
        if part == inside[-1]:
            inside.pop()
        elif inside[-1] == "'":
            continue
        elif part == "\\":
            next(parts, None)
        elif part == "$(" or (part == "(" and inside[-1] != '"'):
            inside.append(")")
        elif part in "'\"" and inside[-1] != '"':
            inside.append(part)
    return inside[-1].strip(")")
