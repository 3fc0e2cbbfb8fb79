"""What a `maximum` or a `write_once` key reads as before its first write.

It equals the type's empty value, but can be told from it. A subgraph, or a node that returns the
whole state, writes back what it has read, and that must not count as the first write.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

T = TypeVar("T")


class _Int(int): ...


class _Str(str): ...


class _List(list[Any]): ...


class _Dict(dict[Any, Any]): ...


class _False(int):  # `bool` has no subclasses
    def __repr__(self) -> str:
        return "False"


_FLOAT = float("0")  # known by its identity, as checkpointers cannot store a subclass of `float`
_MAKERS: dict[type, Callable[[], Any]] = {
    bool: _False,
    int: _Int,
    float: lambda: _FLOAT,
    str: _Str,
    list: _List,
    dict: _Dict,
}


def placeholder(empty: object) -> Any:
    """The placeholder that equals this empty value, or `None` if its type has none."""
    make = _MAKERS.get(type(empty))
    return make() if make else None


def is_placeholder(value: object) -> bool:
    return value is _FLOAT or (
        isinstance(value, _False | _Int | _Str | _List | _Dict) and not value
    )


def keeping_placeholders(make: Callable[[dict[str, Any]], T], values: dict[str, Any]) -> T:
    """Make a state object. Validation would turn a placeholder into a real value."""
    state = make({name: _as_bool(value) for name, value in values.items()})
    for name, value in values.items():
        if is_placeholder(value) and getattr(state, name, None) == value:
            object.__setattr__(state, name, value)
    return state


def field_schema(source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
    """A pydantic field's own schema, which also dumps the placeholder for `False`."""
    schema = handler(source)
    if schema["type"] == "bool":
        dumping = core_schema.plain_serializer_function_ser_schema(_as_bool, return_schema=schema)
        return {"serialization": dumping, **schema}
    return schema


def _as_bool(value: object) -> object:
    return False if isinstance(value, _False) else value
