"""Convert agents' values to plain JSON, so that they read the same from memory and from a database.

A value is measured before it is copied. A small object that refers many times to the same parts can
stand for gigabytes of JSON, and must be refused before we or pydantic write it out.
"""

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
MAX_VALUES = MAX_OUTPUT_BYTES // 3  # the shortest value takes three bytes, as in `0, `
_MAX_BYTES = 16 * MAX_OUTPUT_BYTES  # for values that combine many outputs
_STORABLE_INTEGERS = range(-(2**63), 2**64)  # LangGraph's own savers write MessagePack
_SEQUENCES = (list, tuple, deque)
_TOO_DEEP = f"the value contains itself, or is nested more than {MAX_NESTING} deep"
_SHORT = 200  # below this length, looking for repeats costs more than it saves
_BATCH = 10_000


class NotJson(ValueError):
    """The value has no JSON form."""


class TooLarge(NotJson):
    """The value's JSON would be over a size limit."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(f"the value is {size:,} bytes of JSON, and the limit is {limit:,}")
        self.size = size


def to_json_value(value: Any, limit: int = _MAX_BYTES) -> Any:
    """Return a copy of `value` as JSON data. Raise `NotJson`, or `TooLarge` over `limit` bytes."""
    if (size := _Sizer().size(value, 0)) > limit:
        raise TooLarge(size, limit)
    return _copy(value, 0, count())


def as_text(output: Any) -> str:
    """Return an output as a check or a model reads it: text as it is, anything else as JSON."""
    if isinstance(output, str):
        return output
    return json.dumps(to_json_value(output), ensure_ascii=False)


class _Sizer:
    """Counts the bytes of a value's JSON: exactly for plain data, and a low estimate otherwise.

    Each object is visited once, however often it is repeated.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, int | None, int]] = {}
        """By `id()`: the object (held so that its id is not reused), its size and its parts."""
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
            size = self._measure(value, depth + 1)
            self._known[id(value)] = value, size, self._parts - before
            return size
        if isinstance(value, BaseModel):  # a cycle, which the model's serializer may leave out
            return 1
        raise NotJson(_TOO_DEEP)

    def _measure(self, value: Any, depth: int) -> int:
        if isinstance(value, str):
            return _text_size(value)
        if isinstance(value, _SEQUENCES):
            return self._total(value, depth) or 2
        if type(value) is dict or isinstance(value, Mapping):
            return self._total(value.keys(), depth) + self._total(value.values(), depth) or 2
        if isinstance(value, Set):
            return self._total(value, depth)
        if isinstance(value, bytes | bytearray):
            return len(value)
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            excluded = {name for name in fields if fields[name].exclude}
            dumped = {name: item for name, item in value if name not in excluded}
            return self._measure(dumped, depth)
        if isinstance(value, Enum) or _is_dataclass(value):
            return self.size(_simplify(value), depth)
        items = getattr(value, "size", 1) if hasattr(value, "tolist") else 1
        return 3 * items if isinstance(items, int) else 1

    def _total(self, items: Collection[Any], depth: int) -> int:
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


def _copy(value: Any, depth: int, parts: Iterator[int]) -> Any:
    if depth > MAX_NESTING:
        raise NotJson(_TOO_DEEP)
    if next(parts) > MAX_VALUES:
        raise _too_many()
    if value is None or isinstance(value, bool):
        return value
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="replace").decode()
    if type(value) is int or type(value) is float:
        return _number(value)
    if isinstance(value, _SEQUENCES):
        return [_copy(item, depth + 1, parts) for item in value]
    if type(value) is dict or isinstance(value, Mapping):
        return _copy_dict(value, depth + 1, parts)
    if isinstance(value, Set):
        return sorted((_copy(item, depth + 1, parts) for item in value), key=json.dumps)
    return _copy(_simplify(value), depth + 1, parts)


def _number(value: float) -> float:
    if isinstance(value, int) and value not in _STORABLE_INTEGERS:
        raise NotJson("an int of more than 64 bits cannot be stored; give it as a string")
    if not math.isfinite(value):
        raise NotJson(f"the float {value} cannot be stored; give it as a string")
    return value


def _copy_dict(value: Mapping[Any, Any], depth: int, parts: Iterator[int]) -> dict[str, Any]:
    copied = {
        _copy_key(key, depth, parts): _copy(item, depth, parts) for key, item in value.items()
    }
    if len(copied) < len(value):
        raise NotJson("two keys of a dict are the same once they are text")
    return copied


def _copy_key(key: Any, depth: int, parts: Iterator[int]) -> str:
    """Return a dict's key as text. It may be a number, a date or any other scalar."""
    simple = _copy(key, depth, parts)
    if isinstance(simple, str):
        return simple
    if isinstance(simple, list | dict):
        raise NotJson(f"a {type(key).__name__} cannot be a key in JSON; use text as the key")
    return json.dumps(simple)


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _simplify(value: Any) -> Any:
    """Convert an object one step towards plain data. Its parts may need more steps."""
    if isinstance(value, Enum):
        return value.value
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and similar types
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
    """Converts between values of one type and the JSON that is stored for them."""

    def __init__(self, hint: Any, *, strict: bool | None = None) -> None:
        self.adapter: TypeAdapter[Any] = TypeAdapter(hint)
        self._model = hint if isinstance(hint, type) and issubclass(hint, BaseModel) else ()
        self._hint, self._strict = hint, strict

    def read(self, stored: Any) -> Any:
        return self.parse(json.dumps(stored))

    def read_each(self, stored: list[Any]) -> list[Any]:
        """Do `read` for many values, in one call to pydantic."""
        return self._many.validate_json(json.dumps(stored), strict=self._strict, by_name=True)

    @cached_property
    def _many(self) -> TypeAdapter[list[Any]]:
        list_type: Any = GenericAlias(list, (self._hint,))
        return TypeAdapter(list_type)

    def parse(self, text: str) -> Any:
        return self.adapter.validate_json(text, strict=self._strict, by_name=True)

    def stored(self, value: Any) -> Any:
        """Return JSON that `read` turns back into `value`, as if it were validated only once.

        Aliases and validators can change a value on each read, so several forms are tried. A dump
        is tried first, because it also fixes defaults such as a new id or the time.
        """
        given = to_json_value(value)
        validated = self._validate(value, given)
        dump = self._dump(validated, by_alias=True)
        for form in self._forms(validated, given):
            with suppress(Exception):  # a user's validator may raise anything
                if self._dump(self.read(form), by_alias=True) == dump:
                    return form
        self.read(given)  # an invalid value gets pydantic's error instead
        raise NotJson(
            f"this {type(validated).__name__} would not read back from JSON as it is: "
            "its validators must leave their own results unchanged"
        )

    def _forms(self, validated: Any, given: Any) -> Iterator[Any]:
        yield self._dump(validated, by_alias=True, polymorphic_serialization=True)
        yield self._dump(validated, by_alias=False, round_trip=True)
        yield given

    def _validate(self, value: Any, given: Any) -> Any:
        if isinstance(value, self._model):
            return value
        with suppress(Exception):  # this way does not validate nested instances again
            return self.adapter.validate_python(value, strict=self._strict, by_name=True)
        return self.read(given)

    def _dump(self, value: Any, **how: Any) -> Any:
        return to_json_value(self.adapter.dump_python(value, warnings=False, **how))
