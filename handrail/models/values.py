"""Agents' values as plain JSON, so that they read the same from memory and from a database."""

import dataclasses
import json
import math
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import cached_property
from itertools import count, islice
from json.encoder import encode_basestring
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

MAX_NESTING = 100
MAX_OUTPUT_BYTES = 16_000_000
MAX_VALUES = MAX_OUTPUT_BYTES // 3  # the shortest takes three bytes, as in `0, `
_MAX_BYTES = 16 * MAX_OUTPUT_BYTES  # for what is put together from many outputs
_STORABLE_INTEGERS = range(-(2**63), 2**64)  # LangGraph's own savers write MessagePack
_SEQUENCES = (list, tuple, deque)
_TOO_DEEP = f"the value contains itself, or is nested more than {MAX_NESTING} deep"
_SHORT = 200  # below this length, looking for repeats costs more than it saves
_BATCH = 10_000


class NotJson(ValueError):
    """A value that has no JSON form."""


class TooLarge(NotJson):
    """A value whose JSON would be over a limit."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(f"the value is {size:,} bytes of JSON, and the limit is {limit:,}")
        self.size = size


def to_json_value(value: Any, limit: int = _MAX_BYTES) -> Any:
    """A fresh JSON copy of `value`. One of more than `limit` bytes is refused before it is made."""
    if (size := _Measure().size(value, 0)) > limit:
        raise TooLarge(size, limit)
    return _plain(value, 0, count())


class _Measure:
    """The bytes of a value's JSON: exact for plain data, and a low estimate for other objects.

    An object is looked at once, however often it is repeated.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, int | None, int]] = {}
        """By id: the object, which keeps that id its own, then its size and its parts."""
        self._parts = 0

    def size(self, value: Any, depth: int) -> int:
        kind = type(value)
        if kind is str and len(value) < _SHORT:
            return _text_size(value)
        if value is None or kind is bool or kind is float:
            return len(repr(value))
        if kind is int:
            return len(repr(_number(value)))
        if id(value) in self._known:
            _, size, parts = self._known[id(value)]
            if size is not None:
                self._count(parts)
                return size
        elif depth <= MAX_NESTING:
            self._known[id(value)], before = (value, None, 0), self._parts
            size = self._of_new(value, depth + 1)
            self._known[id(value)] = value, size, self._parts - before
            return size
        if isinstance(value, BaseModel):  # a link back, which its serializer may leave out
            return 1
        raise NotJson(_TOO_DEEP)

    def _of_new(self, value: Any, depth: int) -> int:
        if isinstance(value, str):
            return _text_size(value)
        if isinstance(value, _SEQUENCES):
            return self._of_each(value, depth) or 2
        if type(value) is dict or isinstance(value, Mapping):
            return self._of_each(value.keys(), depth) + self._of_each(value.values(), depth) or 2
        if isinstance(value, Set):
            return self._of_each(value, depth)
        if isinstance(value, bytes | bytearray):
            return len(value)
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            left_out = {name for name in fields if fields[name].exclude}
            return self._of_new({name: item for name, item in value if name not in left_out}, depth)
        if isinstance(value, Enum) or _is_dataclass(value):
            return self.size(_simpler(value), depth)
        items = getattr(value, "size", 1) if hasattr(value, "tolist") else 1
        return 3 * items if isinstance(items, int) else 1

    def _of_each(self, items: Collection[Any], depth: int) -> int:
        self._count(len(items))
        total = 2 * len(items)
        if len(items) < _SHORT:
            for item in items:
                total += self.size(item, depth)
            return total
        rest = iter(items)
        while batch := list(islice(rest, _BATCH)):  # this finds repeats without a loop in Python
            by_id = dict(zip(map(id, batch), batch, strict=True))
            for key, times in Counter(map(id, batch)).items():
                before = self._parts
                total += times * self.size(by_id[key], depth)
                self._count((times - 1) * (self._parts - before))
        return total

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_VALUES:
            raise _too_many()


def _too_many() -> NotJson:
    return NotJson(f"the value has more than {MAX_VALUES:,} parts")


def _text_size(text: str) -> int:
    quoted = encode_basestring(text)
    return len(quoted if quoted.isascii() else quoted.encode(errors="replace"))


def _plain(value: Any, depth: int, seen: Iterator[int]) -> Any:
    if depth > MAX_NESTING:
        raise NotJson(_TOO_DEEP)
    if next(seen) > MAX_VALUES:
        raise _too_many()
    if value is None or isinstance(value, bool):
        return value
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="replace").decode()
    if type(value) is int or type(value) is float:
        return _number(value)
    if isinstance(value, _SEQUENCES):
        return [_plain(item, depth + 1, seen) for item in value]
    if type(value) is dict or isinstance(value, Mapping):
        return _object(value, depth + 1, seen)
    if isinstance(value, Set):
        return sorted((_plain(item, depth + 1, seen) for item in value), key=json.dumps)
    return _plain(_simpler(value), depth + 1, seen)


def as_text(output: Any) -> str:
    """An output as a check or a model reads it: text as it is, anything else as JSON."""
    return (
        output if isinstance(output, str) else json.dumps(to_json_value(output), ensure_ascii=False)
    )


def _number(value: float) -> float:
    if isinstance(value, int) and value not in _STORABLE_INTEGERS:
        raise NotJson("an int of more than 64 bits cannot be stored; give it as a string")
    if not math.isfinite(value):
        raise NotJson(f"the float {value} cannot be stored; give it as a string")
    return value


def _object(value: Mapping[Any, Any], depth: int, seen: Iterator[int]) -> dict[str, Any]:
    made = {_key(key, depth, seen): _plain(item, depth, seen) for key, item in value.items()}
    if len(made) < len(value):
        raise NotJson("two keys of a dict are the same once they are text")
    return made


def _key(key: Any, depth: int, seen: Iterator[int]) -> str:
    """Text, or a number, a date or the like as its text."""
    simple = _plain(key, depth, seen)
    if isinstance(simple, str):
        return simple
    if isinstance(simple, list | dict):
        raise NotJson(f"a {type(key).__name__} cannot be a key in JSON; use text as the key")
    return json.dumps(simple)


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _simpler(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and their kin
        return value.tolist()
    refusal = NotJson(f"a value of type {type(value).__name__} cannot be stored as JSON")
    if isinstance(value, Iterator):  # pydantic would drain an open file into a list
        raise refusal
    try:
        if isinstance(value, BaseModel):
            return value.model_dump(by_alias=True)
        simple = to_jsonable_python(value)
    except ValueError:
        raise refusal from None
    if hasattr(value, "get_secret_value") and _is_masked(value.get_secret_value(), simple):
        raise NotJson(
            f"a {type(value).__name__} would be stored as {simple}, and its value lost; "
            "use a plain type to store it, or Field(exclude=True) to leave it out"
        )
    return simple


def _is_masked(secret: object, shown: object) -> bool:
    return (secret.decode(errors="replace") if isinstance(secret, bytes) else secret) != shown


class Codec:
    def __init__(self, hint: Any, *, strict: bool | None = None) -> None:
        self.adapter: TypeAdapter[Any] = TypeAdapter(hint)
        self._model = hint if isinstance(hint, type) and issubclass(hint, BaseModel) else ()
        self._hint, self._strict = hint, strict

    def read(self, stored: Any) -> Any:
        return self.parse(json.dumps(stored))

    def read_each(self, stored: list[Any]) -> list[Any]:
        """`read` for many values, in one call to pydantic."""
        return self._of_lists.validate_json(json.dumps(stored), strict=self._strict, by_name=True)

    @cached_property
    def _of_lists(self) -> TypeAdapter[list[Any]]:
        lists: Any = GenericAlias(list, (self._hint,))
        return TypeAdapter(lists)

    def parse(self, text: str) -> Any:
        return self.adapter.validate_json(text, strict=self._strict, by_name=True)

    def stored(self, value: Any) -> Any:
        """JSON that reads back as `value` validated once, whatever its aliases and validators.

        A dump comes first, as it also settles defaults such as a new id or the time.
        """
        given = to_json_value(value)
        meant = self._validated(value, given)
        dump = self._dump(meant, by_alias=True)
        for form in self._forms(meant, given):
            with suppress(Exception):  # a user's validator may raise anything
                if self._dump(self.read(form), by_alias=True) == dump:
                    return form
        self.read(given)  # if it is simply not valid, say that
        raise NotJson(
            f"this {type(meant).__name__} would not read back from JSON as it is: "
            "its validators must leave their own results unchanged"
        )

    def _forms(self, meant: Any, given: Any) -> Iterator[Any]:
        yield self._dump(meant, by_alias=True, polymorphic_serialization=True)
        yield self._dump(meant, by_alias=False, round_trip=True)
        yield given

    def _validated(self, value: Any, given: Any) -> Any:
        if isinstance(value, self._model):
            return value
        with suppress(Exception):  # instances within it are not validated again this way
            return self.adapter.validate_python(value, strict=self._strict, by_name=True)
        return self.read(given)

    def _dump(self, value: Any, **how: Any) -> Any:
        return to_json_value(self.adapter.dump_python(value, warnings=False, **how))
