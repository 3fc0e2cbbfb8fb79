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
        raise ValueError(f"{error.problem}{where}") from None


def _toml(text: str) -> Any:
    if re.search(r"""(\.[\w"' -]{1,40}){1000}""", text):  # tomllib is quadratic in a key's dots
        raise ValueError(_TOO_DEEP)
    return tomllib.loads(text)


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"found duplicate key {key!r}")
        found[key] = value
    return found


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
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and a spec may have {MAX_BYTES:,}")
        _require_bounded(data := parse(path.read_text(encoding="utf-8-sig")))
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None
    except (ValueError, YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: a spec is a table with the keys goal_id, roles and tasks")
    return data
