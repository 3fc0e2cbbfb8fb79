"""Reading a state key's type and reducer from its annotation, however that is written."""

from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Optional, Required, Union, get_args, get_origin

from typing_extensions import ReadOnly


def without_qualifiers(hint: Any) -> Any:
    """Remove `Required`, `NotRequired` and `ReadOnly`, which describe the key, not its value."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired, ReadOnly):
        return without_qualifiers(parts[0])
    return Annotated[without_qualifiers(parts[0]), *parts[1:]] if origin is Annotated else hint


def without_none(hint: Any) -> Any:
    """Turn `X | None` into `X`. Leave any other type as it is."""
    others = [part for part in get_args(hint) if part is not NoneType]
    return others[0] if get_origin(hint) in (Union, UnionType) and len(others) == 1 else hint


def annotated(hint: Any) -> tuple[Any, Any]:
    """Give the type of a key's value, and the last reducer, `delta` or channel on it, if any."""
    hint = without_qualifiers(hint)
    if (inner := without_none(hint)) is not hint:
        value_type, note = annotated(inner)
        return (hint if note is None else Optional[value_type]), note  # noqa: UP045
    with suppress(NameError):  # an alias may name what is imported only for type checkers
        if hasattr(hint, "__value__"):  # as `type Notes = ...` makes it
            return annotated(hint.__value__)
    if get_origin(hint) is not Annotated:
        return hint, None
    inner, *notes = get_args(hint)
    value_type, inner_note = annotated(inner)
    return value_type, next(filter(_merges, reversed(notes)), inner_note)


def is_channel(note: object) -> bool:
    return hasattr(note, "from_checkpoint")  # importing LangGraph to ask is slow


def _merges(note: object) -> bool:
    return is_channel(note) or (callable(note) and not isinstance(note, type))
