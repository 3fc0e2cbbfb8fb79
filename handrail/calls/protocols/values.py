"""Read JSON from any server. A value that is missing or has the wrong type counts as empty."""

import json
from functools import lru_cache
from typing import Any

from pydantic.alias_generators import to_camel

from handrail.models import Json

_to_camel = lru_cache(1024)(to_camel)


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_dicts(value: object) -> list[Json]:
    """Return the objects in a list. A single object counts as a list of one."""
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_list(value: object) -> list[Any]:
    """Return a list as it is. Any other value but None counts as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    """Return a positive whole number, which may be written as a float or a string, or else 0."""
    try:
        return max(int(value), 0) if isinstance(value, int | float | str) else 0
    except (ValueError, OverflowError):
        return 0


def camel_case(value: object) -> Json:
    """Return an object with its own keys in camel case, because Google accepts both spellings."""
    return {_to_camel(key) if "_" in key else key: item for key, item in as_dict(value).items()}


def only(value: Json, *keys: str) -> Json:
    return {key: value[key] for key in keys if key in value}


def without(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}


def parsed(arguments: object) -> object:
    """Return a tool call's arguments as data, or as they are if they are not valid JSON."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments
