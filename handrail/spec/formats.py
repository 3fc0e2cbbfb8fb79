"""From a spec file's text to plain data."""

import json
import re
import tomllib
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from handrail.errors import InputError
from handrail.models.base import QUOTED
from handrail.spec.yaml_reader import COMMAND_KEYS, SHELL_KEYS, read_yaml

MAX_BYTES = 10_000_000
MAX_NESTING = 20
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
_JSON_PART = re.compile(r"""("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]""")
_NOT_JSON = {
    r"//|/\*|#": "JSON has no comments; remove this one, or write the spec in TOML or YAML",
    r",\s*[\]}]": "JSON has no trailing comma; remove the one after the last entry",
    r"['\u2018\u2019\u201c\u201d]": 'JSON takes only straight "double quotes"',
    r"\b(?:True|False|None)\b": "JSON spells these true, false and null",
    r"\b[A-Za-z_]\w*+\s*:": 'in JSON a key needs "double quotes"',
}
_FENCE = re.compile(r"^(?:```|~~~)", re.MULTILINE)
# What `\b`, `\f` and the like become within double quotes.
_ESCAPED = dict(zip("\0\a\b\f\v", "0abfv", strict=True))


class _Typed(float):
    """A number that keeps its spelling, for where it is an id."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _toml(text: str) -> Any:
    if re.search(r"""(\.[\w"' -]{1,40}){1000}""", text):  # tomllib is quadratic in a key's dots
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=_Typed)
    except tomllib.TOMLDecodeError as error:
        if not str(error).startswith("Cannot overwrite"):
            raise ValueError(f"{error}{_toml_advice(str(error), text)}") from None
        number = re.search(r"line (\d+)", str(error))
        lines = text.rstrip().split("\n")[: int(number[1]) if number else None]
        keys = (key for line in reversed(lines) for key in re.findall(r"^\s*([^=#]*?)\s*=", line))
        said = lines[-1].strip() if lines[-1].lstrip().startswith("[") else next(keys, "")
        raise ValueError(f"found duplicate key {said!r} (at line {len(lines)})") from None


def _toml_advice(said: str, text: str) -> str:
    number = re.search(r"line (\d+)", said)
    line = text.rstrip().split("\n")[: int(number[1]) if number else None][-1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return '; TOML takes only straight "quotes"'
    if re.search("Unescaped|hex value", said):
        return "; text with a backslash needs 'single quotes'"
    if re.search(r"=\s*(?:True|False)\b", line):
        return "; TOML spells these true and false"
    if re.search(r"=\s*(?:#|$)", line):
        return "; give the key a value, or remove the line"
    return '; text needs "quotes"' * bool(re.search(r"=\s*[A-Za-z./*]", line))


def _json(text: str) -> Any:
    try:
        data = json.loads(text, parse_float=_Typed)
    except json.JSONDecodeError as error:
        # Python versions differ on whether they point at a trailing comma or after it.
        before = text[: error.pos].rstrip()
        for start in (error.pos, len(before) - before.endswith(",")):
            for pattern, cause in _NOT_JSON.items():
                if re.compile(pattern).match(text, start):
                    raise json.JSONDecodeError(cause, text, start) from None
        raise
    objects: list[set[str]] = []
    for found in _JSON_PART.finditer(text):
        if found[0] == "{":
            objects.append(set())
        elif found[0] == "}":
            objects.pop()
        elif found[2]:
            if (key := json.loads(found[1])) in objects[-1]:
                raise json.JSONDecodeError(f"found duplicate key {key!r}", text, found.start())
            objects[-1].add(key)
    return data


def _checked(data: Any) -> Any:
    """Refuse what any of the formats would read as something else than was meant."""
    done: dict[tuple[int, str], Any] = {}  # a list that many aliases name is read once

    def check(value: Any, key: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, dict):
            for name in ("writes", "protected", "copy", "writable"):
                if isinstance(text := value.get(name), str) and _is_a_list(text):
                    raise ValueError(f"{name}: {text[:60]!r} would be one glob; write it as a list")
            return {name: check(part, name, depth + 1) for name, part in value.items()}
        if isinstance(value, list):
            if (id(value), key) not in done:
                done[id(value), key] = [check(part, key, depth + 1) for part in value]
            return done[id(value), key]
        if isinstance(value, str) and key in COMMAND_KEYS:
            _require_visible(key, value)
        return value.isoformat() if type(value) is date else value  # TOML's, as an id or a text

    return check(data, "", 0)


def _require_visible(key: str, command: str) -> None:
    """A check such as `! grep` passes for ever with one of these in it."""
    if found := _ESCAPED.keys() & set(command):
        escape = f"\\{_ESCAPED[min(found)]}"
        said = f"{escape} in double quotes is a control character; write \\{escape}"
        raise ValueError(f"{key}: {said}")
    if key in SHELL_KEYS and "\N{NO-BREAK SPACE}" in QUOTED.sub("", command):
        raise ValueError(f"{key}: a shell does not split at a no-break space; type a plain one")


def _is_a_list(text: str) -> bool:
    return ", " in text or "\n" in text.strip()


_yaml = partial(read_yaml, most_bytes=MAX_BYTES, most_nesting=MAX_NESTING)
_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": _json,
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
}


def read(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"{path}: a spec's name must end in one of {', '.join(_PARSERS)}")
    text = text_of(path, "a spec", MAX_BYTES)
    try:
        data = _checked(parse(text)) if text.strip() else None
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path}: {_cause(str(error), text, path)}") from None
    if not isinstance(data, dict):
        said = "it is empty; " * (data is None)
        raise InputError(f"{path}: {said}a spec is a table with the keys goal_id, roles and tasks")
    return data


def _cause(said: str, text: str, path: Path) -> str:
    """With what pasting brings along, which a parser reports as something else."""
    if (
        "line " not in said
        and (key := re.match(r"(\w+): ", said))
        and (number := line_of(key[1], path))
    ):
        return f"{said} (at line {number})"
    if fence := _FENCE.search(text):
        number = text.count("\n", 0, fence.start()) + 1
        is_in_text = re.search(r"\"\"\"|'''", text[: fence.start()])
        if not is_in_text:
            return f"line {number} is a Markdown code fence; keep only what is between the fences"
    before, pasted, _ = text.partition("\N{NO-BREAK SPACE}")
    return f"{said}; line {before.count(chr(10)) + 1} has a no-break space" if pasted else said


def text_of(path: Path, what: str, most: int) -> str:
    try:
        if (size := path.stat().st_size) > most:
            raise InputError(f"{path}: it has {size:,} bytes, and {what} may have {most:,}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None


def line_of(key: str, path: Path) -> int | None:
    """Where the file has this key, if only one line does."""
    as_a_key = re.compile(rf"""(?<![\w-]){re.escape(key)}["']?\s*[:=\]]""")
    lines = text_of(path, "a spec", MAX_BYTES).split("\n") if path.is_file() else []
    found = [number for number, line in enumerate(lines, 1) if as_a_key.search(line)]
    return found[0] if len(found) == 1 else None
