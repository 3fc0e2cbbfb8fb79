"""Store the Python values of a user's graph as JSON, and read them back with their types.

Values go into a table that only grows. Each list, dict, object and long text is one row, which is
`[kind, base, kept, *items]`: the first `kept` items of the row `base`, and then its own items. An
item is a short scalar, or `[index]` for another row. Equal values share a row, so a state that is
stored after every step costs only what has changed in it.

Reading runs no code that the table names. It only fills in classes that the program already has.
"""

import marshal
import math
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache, cached_property
from hashlib import blake2b
from itertools import chain
from struct import iter_unpack, pack
from types import MemberDescriptorType
from typing import Any

from pydantic import BaseModel

from handrail.models import Json
from handrail.models.graphs import Row, Stored
from handrail.secrets import Secrets
from handrail.state.objects import Objects, Unstored, is_send, name_of

Pairs = list[tuple[str, Any]]

_SHORT_TEXT = 60
_LONG_VECTOR = 32  # from here on a list of floats is packed, as taking it apart is slow
_SHORT_INTS = range(-(2**63), 2**63)
"""The integers that MessagePack has a form for."""
_SEQUENCES: dict[str, type[Any]] = {
    each.__name__: each for each in (list, tuple, set, frozenset, deque)
}
_MAPPINGS: dict[str, type[Any]] = {
    each.__name__: each for each in (OrderedDict, Counter, defaultdict, dict)
}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (list, set, dict, int, float, str)}
_SERIALIZED_MODULES = {
    "datetime",
    "decimal",
    "ipaddress",
    "numpy",
    "pathlib",
    "re",
    "uuid",
    "zoneinfo",
}
"""LangGraph's serializer has the formats for the types of these modules, and for bytes."""


class ValueTable:
    """Reads the rows of a table.

    Args:
        rows: The rows. The list may grow.
        objects: The classes and the unstored objects of this process.
    """

    def __init__(self, rows: list[Row], objects: Objects | None = None) -> None:
        self.rows, self.objects = rows, objects or Objects()

    def read(self, stored: Stored, missing: list[str] | None = None) -> Any:
        """Return a new copy of a value. `missing` gets each part that could not be rebuilt."""
        return self._read(stored, [] if missing is None else missing)

    def pairs(self, stored: Stored) -> Pairs:
        """Return the names and the unread values that `ValueWriter.add_pairs` was given."""
        _, items = self._row(stored)
        return list(zip(map(self.read, items[::2]), items[1::2], strict=True))

    def read_pairs(self, stored: Stored) -> Pairs:
        return [(name, self.read(value)) for name, value in self.pairs(stored)]

    def plain(self, stored: Stored) -> Any:
        """Return a value as JSON, to show or compare. An object becomes a dict of its fields."""
        if not isinstance(stored, list | tuple):
            return stored
        kind, items = self._row(stored)
        if kind in ("object", "serialized", "enum", "float", "int", "scalar"):
            return self.plain(items[-1])
        if kind == "floats":
            return [each if math.isfinite(each) else repr(each) for each in self.read(stored)]
        values = list(map(self.plain, items))
        if kind == "text":
            return "".join(values)
        if kind in _SEQUENCES:
            return sorted(values, key=repr) if "set" in kind else values[kind == "deque" :]
        values = values[{"model": 3, "fields": 1, "defaultdict": 1}.get(kind, 0) :]
        return dict(zip(map(str, values[::2]), values[1::2], strict=True))

    def _row(self, stored: Stored) -> tuple[str, list[Stored]]:
        kind, base, kept, *own = self.rows[index := stored[0]]
        parts = [own]
        while base is not None and base < index:
            row, end, index = self.rows[base], kept, base
            _, base, kept = row[:3]
            parts.append(row[3 : 3 + end - kept])
        return kind, list(chain.from_iterable(reversed(parts)))

    def _read(self, stored: Stored, missing: list[str]) -> Any:
        if not isinstance(stored, list | tuple):
            return stored
        kind, items = self._row(stored)
        values = [self._read(item, missing) for item in items]
        match kind, values:
            case "text", _:
                return "".join(values)
            case "float", [text]:
                return float(text)
            case "floats", [data]:
                return [each for (each,) in iter_unpack("<d", b64decode(data))]
            case "scalar", [array]:
                return array if isinstance(array, str) else array.reshape(())[()]
            case "int", [text]:
                return int(text, 16)
            case "serialized", [form, data, shown]:
                with suppress(ValueError):
                    return _deserialized(form, b64decode(data))
                missing.append("a value in a format that this program cannot read")
                return shown
            case "object", [token, name, shown]:
                found = self.objects.find(token, shown if name == "str" else Unstored(token, name))
                missing += [f"a {name}, which cannot be stored"] * isinstance(found, Unstored)
                return found
            case "deque", [limit, *rest]:
                return deque(rest, limit)
            case (("model" | "fields" | "enum"), [name, *rest]):
                if (cls := self.objects.class_named(name)) is None:
                    missing.append(f"a {name}, and this program has not imported that class")
                    return self.plain(stored)
                with suppress(LookupError, TypeError, ValueError, AttributeError):
                    return _instance(kind, cls, rest)
                missing.append(f"a {name}, which does not fit that class as it is in this program")
                return self.plain(stored)
        try:
            return _collection(kind, values)
        except TypeError:
            if not missing:
                raise
            return self.plain(stored)  # the dict that stands for a missing object cannot be a key


class ValueWriter(ValueTable):
    """Adds values to a table. One thread may use it at a time."""

    def __init__(self, rows: list[Row], objects: Objects, secrets: Secrets) -> None:
        super().__init__([], objects)
        self._secrets = secrets
        self.hidden_key: str | None = None
        """The name of the last API key that was left out."""
        self.on_unstored: Callable[[str], None] = lambda name: None
        """Called with the name of each type whose values cannot be stored."""
        self._unstored: set[type] = set()
        # A trie of all rows. Its nodes are numbered, and the root for each kind is that kind.
        self._children: dict[tuple[object, object, type], int] = {}
        self._first_row: list[int] = []
        """By node, the row that added it."""
        self._ending_at: dict[object, int] = {}
        self._first_node: list[int] = []
        """By row, the node of its first own item."""
        self._known_models: dict[object, Stored] = {}
        """By fingerprint, the models that hold only JSON's types, as most messages do."""
        self._others = 0
        """How many values of other types than JSON's have been added."""
        for kind, base, kept, *own in rows:
            at = kind if base is None else self._first_node[base] + kept - rows[base][2] - 1
            items = [tuple(item) if isinstance(item, list) else item for item in own]
            self._append(at, items, [kind, base, kept, *own])

    def add_pairs(self, pairs: Iterable[tuple[str, Any]], unstored: Container[str] = ()) -> Stored:
        """Add named values. Those with a name in `unstored` are only kept in this process."""
        items: list[Stored] = []
        for name, value in pairs:
            items += self._add(name), self._kept(value) if name in unstored else self.add(value)
        return self._add_row("dict", items)

    def add(self, value: Any) -> Stored:
        """Add a value. A part that has no stored form is kept in this process."""
        try:
            return self._without_key(self._add(value))
        except RecursionError:  # it contains itself
            return self._kept(value)

    def _add(self, value: Any) -> Stored:
        kind = type(value)
        if kind is str:
            if not (value.isascii() or _is_unicode(value)):
                data = b64encode(value.encode(errors="surrogatepass")).decode()
                return self._add_serialized(value, "text", data, ascii(value))
            is_short = len(value) <= _SHORT_TEXT
            return value if is_short else self._add_row("text", value.splitlines(keepends=True))
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value in _SHORT_INTS else self._add_row("int", [hex(value)])
        if kind is float:
            is_plain = math.isfinite(value) and repr(value) != "-0.0"
            return value if is_plain else self._add_row("float", [repr(value)])
        if kind is dict:  # a copy, since a node in another thread may be adding to it
            return self._add_items("dict", chain.from_iterable(value.copy().items()))
        if kind is not list:
            return self._add_other(value)
        if (
            len(value) >= _LONG_VECTOR
            and type(value[0]) is float
            and {*map(type, value)} == {float}
        ):
            return self._add_row("floats", [b64encode(pack(f"<{len(value)}d", *value)).decode()])
        return self._add_items("list", value)

    def _add_other(self, value: Any) -> Stored:
        kind, self._others = type(value), self._others + 1
        if isinstance(value, BaseModel):
            return self._add_model(value)
        if kind is Unstored:
            return self._add_row("object", [value.token, value.name, repr(value)])
        if isinstance(value, Enum):
            return self._add_items("enum", [self.objects.remember_class(kind), value.value])
        if (names := _field_names(value)) is not None:
            pairs = chain.from_iterable((name, getattr(value, name)) for name in names)
            return self._add_items("fields", [self.objects.remember_class(kind), *pairs])
        for name, base in _MAPPINGS.items():
            if isinstance(value, base):
                factory = getattr(value, "default_factory", None)
                if factory not in (None, *_FACTORIES.values()):
                    return self._kept(value)
                first = [factory and factory.__name__] if base is defaultdict else []
                return self._add_items(name, chain(first, *value.items()))
        if isinstance(value, set | frozenset):  # each process has its own order for a set
            name = "set" if isinstance(value, set) else "frozenset"
            return self._add_row(name, sorted(map(self._add, value), key=repr))
        for name, base in _SEQUENCES.items():
            if isinstance(value, base):
                return self._add_items(name, [value.maxlen, *value] if base is deque else value)
        if kind.__module__ == "numpy" and hasattr(value, "item") and kind.__name__ != "ndarray":
            return self._add_items("scalar", [value.reshape(1)])
        is_bytes = kind in (bytes, bytearray)
        if is_bytes or kind.__module__.partition(".")[0] in _SERIALIZED_MODULES:
            with suppress(Exception):  # not all of those modules' types have a format
                form, data = _serializer().dumps_typed(value)
                if type(_deserialized(form, data)) is kind:
                    shown = f"<{len(value):,} bytes>" if is_bytes else str(value)
                    return self._add_serialized(value, form, b64encode(data).decode(), shown)
        for base in (str, int, float):
            if isinstance(value, base):
                return self._add(getattr(base, f"__{base.__name__}__")(value))
        if kind not in self._unstored:
            self._unstored.add(kind)
            self.on_unstored(kind.__name__)
        return self._kept(value)

    def _add_model(self, model: BaseModel) -> Stored:
        """A chat adds all its messages at every step, so a known one is not taken apart again."""
        fingerprint, others = _fingerprint(model), self._others
        if (stored := self._known_models.get(fingerprint)) is None:
            stored = self._add_new_model(model)
            if fingerprint and others == self._others:
                self._known_models[fingerprint] = stored
        return stored

    def _add_new_model(self, model: BaseModel) -> Stored:
        add, kind = self._add, type(model)
        given = self._add_row("set", list(map(add, sorted(model.__pydantic_fields_set__))))
        items = [add(self.objects.remember_class(kind)), given, add(model.__pydantic_private__)]
        declared = kind.__pydantic_fields__
        for name, value in vars(model).items():
            if name in declared:  # the others are cached properties
                items += name, add(value)
        items += map(add, chain.from_iterable((model.__pydantic_extra__ or {}).items()))
        return self._add_row("model", items)

    def _add_serialized(self, value: object, form: str, data: str, shown: str) -> Stored:
        if name := self._secrets.found_in(b64decode(data).decode(errors="ignore")):
            self.hidden_key = name
            return self._kept(value, self._secrets.redact(shown))
        return self._add_row("serialized", [form, data, shown])

    def _kept(self, value: object, shown: str = "") -> Stored:
        token, name = self.objects.keep(value), name_of(value)
        return self._add_row("object", [token, name, shown or f"<{name}>"])

    def _add_items(self, kind: str, values: Iterable[Any]) -> Stored:
        return self._add_row(kind, list(map(self._add, values)))

    def _add_row(self, kind: str, items: list[Stored]) -> Stored:
        at: Any = kind
        children, kept = self._children, 0
        for item in items:
            # The type is in the key because 1, 1.0 and True are equal.
            if (child := children.get((at, item, type(item)))) is None:
                break
            at, kept = child, kept + 1
        if kept < len(items) or at not in self._ending_at:
            new = items[kept:]
            safe = map(self._without_key, new)
            stored = [list(item) if isinstance(item, tuple) else item for item in safe]
            row = [kind, self._first_row[at] if kept else None, kept, *stored]
            at = self._append(at, new, row)
        return (self._ending_at[at],)

    def _without_key(self, item: Stored) -> Stored:
        """Keep a text with an API key in this process, and store it without the key."""
        if isinstance(item, str) and (name := self._secrets.found_in(item)):
            item, self.hidden_key = self._kept(item, self._secrets.redact(item)), name
        return item

    def _append(self, at: Any, items: list[Stored], row: Row) -> Any:
        self._first_node.append(len(self._first_row))
        for item in items:
            self._children[at, item, type(item)] = len(self._first_row)
            at = len(self._first_row)
            self._first_row.append(len(self.rows))
        self._ending_at[at] = len(self.rows)
        self.rows.append(row)
        return at


def stored_alone(value: Any, objects: Objects, secrets: Secrets) -> tuple[Json, str | None]:
    """Return a value with a table of its own, and the name of an API key in it, if it has one."""
    writer = ValueWriter([], objects, secrets)
    stored = writer.add([value])
    return {"rows": writer.rows, "value": list(stored)}, writer.hidden_key


def read_alone(stored: Json, objects: Objects) -> Any:
    return ValueTable(stored["rows"], objects).read(stored["value"])[0]


def _fingerprint(model: BaseModel) -> object:
    """Return a quick hash of all that a model holds, or None if it holds an object.

    It is exact only for JSON's types, as `marshal` takes any buffer for bytes.
    """
    given, extra = sorted(model.__pydantic_fields_set__), model.__pydantic_extra__
    try:
        content = marshal.dumps((vars(model), given, extra, model.__pydantic_private__))
    except ValueError:
        return None
    return type(model), blake2b(content, digest_size=16).digest()


def _is_unicode(text: str) -> bool:
    """Return False for a text with a lone surrogate, as in a file name that is not UTF-8."""
    return text.encode(errors="ignore").decode() == text


def _field_names(value: Any) -> Iterable[str] | None:
    """Return the fields of a dataclass, a named tuple or a `Send`, and None for anything else."""
    if is_dataclass(value) and not isinstance(value, type):
        declared = [each.name for each in fields(value) if hasattr(value, each.name)]
        others = (name for name in getattr(value, "__dict__", ()) if not _is_derived(value, name))
        return dict.fromkeys([*declared, *others])
    if isinstance(value, tuple):
        return getattr(value, "_fields", None)
    return value.__slots__ if is_send(type(value)) else None


def _is_derived(value: object, name: str) -> bool:
    """Return whether Python has set an attribute, as it does for `Box[int]()` or a cache."""
    return name.startswith("__") or isinstance(getattr(type(value), name, None), cached_property)


def _collection(kind: str, values: list[Any]) -> Any:
    if kind == "defaultdict":
        return defaultdict(_FACTORIES.get(values[0]), _as_dict(values[1:]))
    return _SEQUENCES[kind](values) if kind in _SEQUENCES else _MAPPINGS[kind](_as_dict(values))


def _as_dict(values: list[Any]) -> dict[Any, Any]:
    return dict(zip(values[::2], values[1::2], strict=True))


def _instance(kind: str, cls: type[Any], values: list[Any]) -> Any:
    """Fill in an instance without calling its class. A field that is new gets its default."""
    if kind == "enum" and issubclass(cls, Enum):
        return cls(values[0])
    if kind == "model" and issubclass(cls, BaseModel):
        given, private, named = values[0], values[1], _as_dict(values[2:])
        own = {name: named.pop(name) for name in cls.model_fields if name in named}
        for name, field in cls.model_fields.items():
            if name not in own and not field.is_required():
                own[name] = field.get_default(call_default_factory=True, validated_data=own)
        model = object.__new__(cls)
        extra = named if cls.model_config.get("extra") == "allow" else None
        state: Json = {"__dict__": own, "__pydantic_fields_set__": set(given)}
        if not cls.__pydantic_root_model__:
            state |= {"__pydantic_extra__": extra, "__pydantic_private__": private}
        elif private is not None:
            state |= {"__pydantic_private__": private}
        for name, value in state.items():
            object.__setattr__(model, name, value)
        return model
    if kind == "fields" and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        named = getattr(cls, "_field_defaults", {}) | _as_dict(values)
        return tuple.__new__(cls, [named[name] for name in cls._fields])
    if kind == "fields" and (is_dataclass(cls) or is_send(cls)):
        made, named = object.__new__(cls), _as_dict(values)
        for name, value in chain(named.items(), _defaults(cls, named)):
            if isinstance(slot := getattr(cls, name, None), MemberDescriptorType):
                slot.__set__(made, value)
            elif hasattr(made, "__dict__"):
                vars(made)[name] = value  # `setattr` could run a property
        return made
    raise TypeError(f"{cls} is not the class of a stored {kind}")


def _defaults(cls: type[Any], stored: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yield the default of each field of a dataclass that was not stored."""
    for each in fields(cls) if is_dataclass(cls) else ():
        if each.name not in stored and each.default_factory is not MISSING:
            yield each.name, each.default_factory()
        elif each.name not in stored and each.default is not MISSING:
            yield each.name, each.default


def _deserialized(form: str, data: bytes) -> Any:
    if form == "text":
        return data.decode(errors="surrogatepass")
    if form not in ("msgpack", "bytes", "bytearray"):  # its other formats can name code to run
        raise ValueError(f"{form!r} is not the format of a stored value")
    return _serializer().loads_typed((form, data))


@cache
def _serializer() -> Any:
    # Imported here, so that reading a run needs no LangGraph.
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    return JsonPlusSerializer(allowed_msgpack_modules=None)  # only the types that it knows are safe
