"""From a spec file's text to plain data."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from handrail.errors import InputError

MAX_BYTES = 10_000_000
MAX_NESTING = 20
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
_JSON_PART = re.compile(r"""("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]""")


class _Typed(float):
    """A number that keeps its spelling, for where it is an id."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class _AsWritten(SafeConstructor):
    """Keeps scalars as text for the schema to read: the id `1.10` must not become `1.1`."""


for _tag in ("int", "float", "bool", "timestamp"):
    _AsWritten.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def _yaml(text: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor, reader.max_depth = _AsWritten, 2 * MAX_NESTING
    try:
        return reader.load(text)
    except MaxDepthExceededError:
        raise ValueError(_TOO_DEEP) from None
    except MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" (at line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        raise ValueError(
            f"{', '.join(filter(None, [error.context, error.problem]))}{where}"
        ) from None


def _toml(text: str) -> Any:
    if re.search(r"""(\.[\w"' -]{1,40}){1000}""", text):  # tomllib is quadratic in a key's dots
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=_Typed)
    except tomllib.TOMLDecodeError as error:
        if not str(error).startswith("Cannot overwrite"):
            raise
        number = re.search(r"line (\d+)", str(error))
        lines = text.rstrip().split("\n")[: int(number[1]) if number else None]
        keys = (key for line in reversed(lines) for key in re.findall(r"^\s*([^=#]*?)\s*=", line))
        said = lines[-1].strip() if lines[-1].lstrip().startswith("[") else next(keys, "")
        raise ValueError(f"found duplicate key {said!r} (at line {len(lines)})") from None


def _json(text: str) -> Any:
    data = json.loads(text, parse_float=_Typed)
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


def _require_bounded(data: Any) -> None:
    """A few lines of YAML aliases can stand for gigabytes, so each part is measured only once."""
    sizes: dict[int, int] = {}

    def size(value: Any, depth: int) -> int:
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if not isinstance(value, dict | list | tuple):
            return len(value) if isinstance(value, str | bytes) else 1
        if id(value) not in sizes:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            sizes[id(value)] = sum(1 + size(part, depth + 1) for part in parts)
        return sizes[id(value)]

    if size(data, 0) > MAX_BYTES:
        raise ValueError(f"with its aliases written out, it has more than {MAX_BYTES:,} bytes")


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
        _require_bounded(data := parse(text))
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except (ValueError, YAMLError) as error:
        before, pasted, _ = text.partition("\N{NO-BREAK SPACE}")
        hint = f"; line {len(before.split(chr(10)))} has a no-break space" if pasted else ""
        raise InputError(f"{path}: {error}{hint}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: a spec is a table with the keys goal_id, roles and tasks")
    return data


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
