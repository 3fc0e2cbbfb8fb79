"""Agents' values as plain JSON, so that they read the same from memory and from a database."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Set
from itertools import count
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

MAX_NESTING = 100
MAX_OUTPUT_BYTES = 16_000_000
MAX_VALUES = MAX_OUTPUT_BYTES // 3  # the shortest takes three bytes, as in `0, `
_STORABLE_INTEGERS = range(-(2**63), 2**64)  # LangGraph's own savers write MessagePack


class NotJson(ValueError):
    """A value that has no JSON form."""


def plain(value: Any) -> Any:
    """A fresh JSON copy of `value`."""
    return _plain(value, 0, count())


def _plain(value: Any, depth: int, seen: Iterator[int]) -> Any:
    if depth > MAX_NESTING:
        raise NotJson(f"the value contains itself, or is nested more than {MAX_NESTING} deep")
    if next(seen) > MAX_VALUES:
        raise NotJson(f"the value has more than {MAX_VALUES:,} parts")
    if value is None or isinstance(value, bool):
        return value
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="replace").decode()
    if type(value) is int or type(value) is float:
        return _number(value)
    if isinstance(value, Mapping):
        return _object(value, depth + 1, seen)
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1, seen) for item in value]
    if isinstance(value, Set):
        return sorted((_plain(item, depth + 1, seen) for item in value), key=json.dumps)
    return _plain(_simpler(value), depth + 1, seen)


def as_text(output: Any) -> str:
    """An output as a check or a model reads it: text as it is, anything else as JSON."""
    return output if isinstance(output, str) else json.dumps(plain(output), ensure_ascii=False)


def _number(value: float) -> float:
    if isinstance(value, int) and value not in _STORABLE_INTEGERS:
        raise NotJson("an int of more than 64 bits cannot be stored; give it as a string")
    if not math.isfinite(value):
        raise NotJson(f"the float {value} cannot be stored; give it as a string")
    return value


def _object(value: Mapping[Any, Any], depth: int, seen: Iterator[int]) -> dict[str, Any]:
    made = {
        as_text(_plain(key, depth, seen)): _plain(item, depth, seen) for key, item in value.items()
    }
    if len(made) < len(value):
        raise NotJson("two keys of a dict are the same once they are text")
    return made


def _simpler(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and their kin
        return value.tolist()
    refusal = NotJson(f"a value of type {type(value).__name__} cannot be stored as JSON")
    if isinstance(value, Iterator):  # pydantic would drain an open file into a list
        raise refusal
    try:
        if isinstance(value, BaseModel):
            return value.model_dump(by_alias=True)
        return to_jsonable_python(value)
    except ValueError:
        raise refusal from None
