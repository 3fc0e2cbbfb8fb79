"""How large the texts of a goal, a role or a split may be."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

MAX_NAME_BYTES = 1_000
MAX_GLOB_BYTES = 4_096
MAX_COMMAND_BYTES = 100_000  # Linux starts no program with an argument of 128 KB
MAX_TEXT_BYTES = 8_000_000  # more than the largest models can read
MAX_GOAL_BYTES = 50_000_000

_MOST = {
    **dict.fromkeys(("id", "goal_id", "agent_id", "role_id", "lane_id"), MAX_NAME_BYTES),
    **dict.fromkeys(("writes", "protected", "copy", "writable"), MAX_GLOB_BYTES),
    **dict.fromkeys(("check", "guard", "setup"), MAX_COMMAND_BYTES),
    **dict.fromkeys(("brief", "objective", "rubric", "constraints"), MAX_TEXT_BYTES),
    **dict.fromkeys(("instructions", "scope", "agent_scope", "responsibility"), MAX_TEXT_BYTES),
}
_PARTS = ("tasks", "roles", "agents", "lanes", "workspace")
_PER_ENTRY = 8  # or millions of short entries would count for little


class _TooLarge(Exception):
    pass


def too_large(fields: Mapping[str, Any]) -> str | None:
    """What is past its limit in a record's fields, with its place. They need not be valid."""
    try:
        _size(fields, "")
    except _TooLarge as fault:
        return str(fault)
    return None


def size_of(value: Any) -> int:
    """Of a text, or of a list of texts."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace"))
    if isinstance(value, list | tuple):
        return sum(_PER_ENTRY + size_of(entry) for entry in value if isinstance(entry, str))
    return 0


def _size(record: Any, place: str) -> int:
    fields = vars(record) if isinstance(record, BaseModel) else record
    total = 0
    for key, value in fields.items() if isinstance(fields, Mapping) else ():
        if key in _PARTS:
            is_list = isinstance(value, list | tuple)
            for at, part in enumerate(value if is_list else [value]):
                total += _size(part, f"{place}{key}[{at}]." if is_list else f"{place}{key}.")
                if total > MAX_GOAL_BYTES:
                    said = f"together they may have at most {MAX_GOAL_BYTES:,} bytes of text"
                    raise _TooLarge(f"{place}{key}: {said}")
        elif isinstance(value, str | list | tuple) and value:
            total += (size := size_of(value))
            if size > (most := _MOST.get(key, size)):
                longest = size if isinstance(value, str) else max(map(size_of, value))
                if longest > most:
                    said = f"it has {longest:,} bytes, and may have at most {most:,}"
                    raise _TooLarge(f"{place}{key}: {said}")
    return total
