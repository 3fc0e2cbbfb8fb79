"""Values of a user's own type. They are stored as JSON, and so are validated again at each read."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, TypeAdapter

from handrail.state.plain import NotJson, plain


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
        given = plain(value)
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
        return plain(self.adapter.dump_python(value, warnings=False, **how))
