"""What a key's annotation says, in each of the ways that people write one."""

from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import ReadOnly

from handrail.reducers.batching import Reducer


def without_qualifiers(hint: Any) -> Any:
    """Less `NotRequired` and its kin, which are about the key and not its value."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired, ReadOnly):
        return without_qualifiers(parts[0])
    return Annotated[without_qualifiers(parts[0]), *parts[1:]] if origin is Annotated else hint


def without_none(hint: Any) -> Any:
    """`X`, of `X | None`. Any other type is left as it is."""
    others = [part for part in get_args(hint) if part is not NoneType]
    return others[0] if get_origin(hint) in (Union, UnionType) and len(others) == 1 else hint


def reducer_in(hint: Any) -> Reducer | None:
    """The last function that is noted on the type, bare or in `delta`."""
    hint = without_none(hint)
    if hasattr(hint, "__value__"):  # as `type Notes = ...` makes it
        return reducer_in(hint.__value__)
    if get_origin(hint) is not Annotated:
        return None
    inner, *notes = get_args(hint)
    for note in reversed(notes):
        reducer: Reducer = getattr(note, "reducer_of_one_write", note)
        if hasattr(reducer, "from_checkpoint"):  # importing LangGraph to ask is slow
            raise ValueError("has a LangGraph channel, where it needs a reducer function")
        if callable(reducer):
            return reducer
    return reducer_in(inner)
