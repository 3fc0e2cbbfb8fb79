"""Read a JSON, TOML or YAML spec file as plain data, and explain common syntax mistakes."""

import json
import re
import tomllib
from datetime import date
from hashlib import sha256
from pathlib import Path
from typing import Any

from handrail.errors import InputError
from handrail.models.base import GLOB_KEYS, QUOTED, SHELL_KEYS
from handrail.spec.yaml_reader import COMMAND_KEYS, MAX_BYTES, MAX_NESTING, TOO_DEEP, read_yaml

_JSON_TOKEN = re.compile(r"""("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]""")
_JSON_MISTAKES = {
    r"//|/\*|#": "JSON has no comments; remove this one, or write the spec in TOML or YAML",
    r",\s*[\]}]": "JSON has no trailing comma; remove the one after the last entry",
    r"['\u2018\u2019\u201c\u201d]": 'JSON takes only straight "double quotes"',
    r"\b(?:True|False|None)\b": "JSON spells these true, false and null",
    r"\b[A-Za-z_]\w*+\s*:": 'in JSON a key needs "double quotes"',
}
_FENCE = re.compile(r"^(?:```|~~~)", re.MULTILINE)
# The control characters that escapes such as `\b` become in double quotes, with their letters.
_ESCAPED = dict(zip("\0\a\b\f\v", "0abfv", strict=True))


def read(path: Path) -> dict[str, Any]:
    """Return the table in a spec file. Raise `InputError` with the file's name and the cause."""
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a spec's name must end in one of {', '.join(_PARSERS)}")
    text = read_text_file(path, "a spec", MAX_BYTES)
    try:
        data = _checked(parse(text)) if text.strip() else None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path}: {_with_cause(str(error), text, path)}") from None
    if not isinstance(data, dict):
        empty = "it is empty; " if data is None else ""
        raise InputError(f"{path}: {empty}a spec is a table with the keys goal_id, roles and tasks")
    return data


def digest_of(path: Path) -> str:
    return sha256(read_text_file(path, "a spec", MAX_BYTES).encode()).hexdigest()


def _with_cause(message: str, text: str, path: Path) -> str:
    """Add a line number to a parser's error, or its likely cause if the text was pasted."""
    key = re.match(r"(\w+): ", message)
    if key and "line " not in message and (number := line_of(key[1], path)):
        return f"{message} (at line {number})"
    if fence := _FENCE.search(text):
        number = text.count("\n", 0, fence.start()) + 1
        is_in_text = re.search(r"\"\"\"|'''", text[: fence.start()])
        if not is_in_text:
            return f"line {number} is a Markdown code fence; keep only what is between the fences"
    before, space, _ = text.partition("\N{NO-BREAK SPACE}")
    number = before.count("\n") + 1
    return f"{message}; line {number} has a no-break space" if space else message


def read_text_file(path: Path, what: str, limit: int) -> str:
    """Return a UTF-8 file's text. `what` names the kind of file in any `InputError`."""
    try:
        if (size := path.stat().st_size) <= limit:
            return path.read_text(encoding="utf-8-sig")
        problem = f"it has {size:,} bytes, and {what} may have at most {limit:,}"
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeDecodeError as error:
        problem = f"not UTF-8 text (at byte {error.start}); save it as UTF-8"
    raise InputError(f"{path}: {problem}")


def line_of(key: str, path: Path) -> int | None:
    """Return the number of the line that has this key, or None unless exactly one line does."""
    as_a_key = re.compile(rf"""(?<![\w-]){re.escape(key)}["']?\s*[:=\]]""")
    lines = read_text_file(path, "a spec", MAX_BYTES).split("\n") if path.is_file() else []
    found = [number for number, line in enumerate(lines, 1) if as_a_key.search(line)]
    return found[0] if len(found) == 1 else None


class _FloatAsWritten(float):
    """A float that remembers how it was written, so that the id `1.10` does not become `1.1`."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _parse_toml(text: str) -> Any:
    if re.search(r"""(\.[\w"' -]{1,40}){1000}""", text):  # tomllib is quadratic in a key's dots
        raise ValueError(TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=_FloatAsWritten)
    except tomllib.TOMLDecodeError as error:
        message = str(error)
    number = re.search(r"line (\d+)", message)
    lines = text.rstrip().split("\n")[: int(number[1]) if number else None]
    if not message.startswith("Cannot overwrite"):
        raise ValueError(message + _toml_advice(message, lines[-1]))
    keys = (key for line in reversed(lines) for key in re.findall(r"^\s*([^=#]*?)\s*=", line))
    duplicate = lines[-1].strip() if lines[-1].lstrip().startswith("[") else next(keys, "")
    raise ValueError(f"found duplicate key {duplicate!r} (at line {len(lines)})")


def _toml_advice(message: str, line: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return '; TOML takes only straight "quotes"'
    if re.search("Unescaped|hex value", message):
        return "; text with a backslash needs 'single quotes'"
    if re.search(r"=\s*(?:True|False)\b", line):
        return "; TOML spells these true and false"
    if re.search(r"=\s*(?:#|$)", line):
        return "; give the key a value, or remove the line"
    return '; text needs "quotes"' if re.search(r"=\s*[A-Za-z./*]", line) else ""


def _parse_json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            _refuse_duplicate_key(text)
        return result

    try:
        return json.loads(text, parse_float=_FloatAsWritten, object_pairs_hook=table)
    except json.JSONDecodeError as error:
        # Python versions differ on whether they point at a trailing comma or after it.
        before = text[: error.pos].rstrip()
        for start in (error.pos, len(before) - before.endswith(",")):
            for pattern, cause in _JSON_MISTAKES.items():
                if re.compile(pattern).match(text, start):
                    raise json.JSONDecodeError(cause, text, start) from None
        raise


def _refuse_duplicate_key(text: str) -> None:
    """Raise an error with the place of the first duplicate, which the parser does not give."""
    objects: list[set[str]] = []
    for found in _JSON_TOKEN.finditer(text):
        if found[0] == "{":
            objects.append(set())
        elif found[0] == "}":
            objects.pop()
        elif found[2]:
            if (key := json.loads(found[1])) in objects[-1]:
                raise json.JSONDecodeError(f"found duplicate key {key!r}", text, found.start())
            objects[-1].add(key)


def _checked(data: Any) -> Any:
    """Return the data with dates as text. Refuse values that are unlikely to be what was meant."""
    done: dict[tuple[int, str], Any] = {}  # a list with many YAML aliases is checked once

    def check(value: Any, key: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if isinstance(value, dict):
            for name in GLOB_KEYS:
                if isinstance(text := value.get(name), str) and _looks_like_a_list(text):
                    raise ValueError(f"{name}: {text[:60]!r} would be one glob; write it as a list")
            return {name: check(part, name, depth + 1) for name, part in value.items()}
        if isinstance(value, list):
            if (id(value), key) not in done:
                done[id(value), key] = [check(part, key, depth + 1) for part in value]
            return done[id(value), key]
        if isinstance(value, str) and key in COMMAND_KEYS:
            _require_visible(key, value)
        return value.isoformat() if type(value) is date else value  # TOML has bare dates

    return check(data, "", 0)


def _require_visible(key: str, command: str) -> None:
    """Refuse invisible characters in a command. With one, a check like `! grep` always passes."""
    if found := _ESCAPED.keys() & set(command):
        escape = f"\\{_ESCAPED[min(found)]}"
        message = f"{escape} in double quotes is a control character; write \\{escape}"
        raise ValueError(f"{key}: {message}")
    if key in SHELL_KEYS and "\N{NO-BREAK SPACE}" in QUOTED.sub("", command):
        raise ValueError(f"{key}: a shell does not split at a no-break space; type a plain one")


def _looks_like_a_list(text: str) -> bool:
    return ", " in text or "\n" in text.strip()


_PARSERS = {".json": _parse_json, ".toml": _parse_toml, ".yaml": read_yaml, ".yml": read_yaml}
