"""Dict keys for values that have no hash, so that `union` finds one without a search."""

import dataclasses
from collections.abc import Hashable, Mapping, Set
from typing import Any

from pydantic import BaseModel


def hashable(item: Any) -> Hashable:
    """A key that equals another item's key exactly when the items are equal."""
    try:
        hash(item)
    except TypeError:
        return _ByValue(item)
    key: Hashable = item
    return key


class _ByValue:
    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        theirs = other.item if isinstance(other, _ByValue) else other
        return self.item is theirs or bool(self.item == theirs)

    def __hash__(self) -> int:
        try:
            return _hash(self.item)
        except RecursionError:  # it contains itself
            return 0


def _hash(item: Any) -> int:
    """The same for equal items. Those whose class has its own idea of equality all get 0."""
    if isinstance(item, Mapping):
        return hash(frozenset((key, _hash(value)) for key, value in item.items()))
    if isinstance(item, list | tuple):
        return hash(tuple(map(_hash, item)))
    if isinstance(item, Set):
        return hash(frozenset(item))
    if isinstance(item, Hashable):
        return hash(item)
    equals: Any = type(item).__eq__
    if equals is BaseModel.__eq__:
        return _hash([getattr(item, name, None) for name in type(item).model_fields])
    is_generated = hasattr(equals, "__code__") and equals.__code__.co_filename == "<string>"
    if dataclasses.is_dataclass(item) and is_generated:
        return _hash([getattr(item, f.name) for f in dataclasses.fields(item) if f.compare])
    return 0
