"""What stored values need of the running program: its classes, and objects with no stored form."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

_IMPORTABLE = ("langchain_core.", "langgraph.")
"""A stored value can make us import only from these, which handrail itself depends on."""


@dataclass(frozen=True, repr=False)
class Unstored:
    """Stands for an object that has no stored form, in a process that does not have the object."""

    token: str
    name: str

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Objects:
    """Remembers the classes of stored values, and keeps the objects that cannot be stored."""

    def __init__(self) -> None:
        self._classes: dict[str, type[Any]] = {}
        self._names: dict[type[Any], str] = {}
        self._objects: dict[str, object] = {}
        self._tokens: dict[object, str] = {}

    def keep(self, value: object) -> str:
        """Keep an object for as long as this one exists, and return the token that finds it."""
        key = value if isinstance(value, str) else id(value)
        token = self._tokens.setdefault(key, secrets.token_hex(8))
        self._objects[token] = value
        return token

    def find(self, token: str, default: object) -> Any:
        return self._objects.get(token, default)

    def remember_class(self, cls: type[Any]) -> str:
        """Return the name under which a class is stored."""
        if (name := self._names.get(cls)) is None:
            name = self._names[cls] = _full_name(cls)
            self._classes[name] = cls
        return name

    def class_named(self, name: str) -> type[Any] | None:
        """Return the class that this program has by that name, or None."""
        if name not in self._classes:
            module, _, inner = name.partition(":")
            if module.startswith(_IMPORTABLE) and "__" not in module:
                with suppress(ImportError):
                    import_module(module)
            found = getattr(sys.modules.get(module), "__dict__", {}).get(inner)
            if not isinstance(found, type):  # it is defined in a function or in another class
                named = [each for each in _all_classes(object) if _full_name(each) == name]
                if not named:
                    return None
                found = named[-1]
            self._classes[name] = found
        return self._classes[name]


def name_of(value: object) -> str:
    return value.name if isinstance(value, Unstored) else type(value).__name__


def is_send(cls: type[Any]) -> bool:
    """Return whether this is LangGraph's `Send`, without importing LangGraph."""
    return _full_name(cls) == "langgraph.types:Send"


def _full_name(cls: type[Any]) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _all_classes(base: type[Any]) -> Iterator[type[Any]]:
    for each in type.__subclasses__(base):
        if each.__bases__[0] is base:  # so that each class comes once
            yield each
            yield from _all_classes(each)
