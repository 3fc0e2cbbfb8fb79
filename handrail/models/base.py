"""The base classes of all records, their field types, and the size limits on text."""

import re
import shlex
from inspect import cleandoc
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo

from handrail.errors import InputError, unknown

Json = dict[str, Any]
Update = dict[str, Any]
"""What a node returns: a write for each state key that the node changes."""

MAX_NAME_BYTES = 1_000
MAX_GLOB_BYTES = 4_096
MAX_COMMAND_BYTES = 100_000  # Linux starts no program with an argument of 128 KB
MAX_TEXT_BYTES = 8_000_000  # more than the largest models can read
MAX_GOAL_BYTES = 50_000_000

GLOB_KEYS = ("writes", "shares", "protected", "copy", "writable")
SHELL_KEYS = ("check", "guard", "setup", "each_from", "on_finish")
SCOPE_KEYS = ("scope", "agent_scope", "responsibility")
TEXT_KEYS = ("brief", "objective", "rubric", "instructions", *SCOPE_KEYS)
_MAX_BYTES_BY_KEY = {
    **dict.fromkeys(("id", "goal_id", "agent_id", "role_id", "lane_id"), MAX_NAME_BYTES),
    **dict.fromkeys(GLOB_KEYS, MAX_GLOB_BYTES),
    **dict.fromkeys(SHELL_KEYS, MAX_COMMAND_BYTES),
    **dict.fromkeys((*TEXT_KEYS, "constraints"), MAX_TEXT_BYTES),
}
_NESTED_KEYS = ("tasks", "roles", "agents", "lanes", "workspace")
_BYTES_PER_ENTRY = 8  # without this, millions of short entries would count for little

QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
"""Matches what a shell takes literally: an escaped character, or text in quotes."""
DEFERRED = ConfigDict(defer_build=True)
"""Builds a validator at its first use. A command starts sooner, since it uses few of them."""
_UNION_MEMBER = re.compile(r"function-\w+\[|[A-Z]\w+Spec$")


def _drop_help_sections(schema: Json) -> None:
    """Keep a docstring's fields and example out of the JSON Schema that editors and models read."""
    if "description" in schema:
        schema["description"] = re.split(r"\n\n(?:Fields|Example):", schema["description"])[0]


class Record(BaseModel):
    """An immutable pydantic model that refuses unknown keys."""

    model_config = DEFERRED | ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        json_schema_extra=_drop_help_sections,
    )

    def to_json(self) -> Json:
        """Return the record as the state stores it: JSON data, without the default values."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Tagged(Record):
    """A member of a union of records. Its `kind` names the member, and is always stored."""

    kind: str

    @model_serializer(mode="wrap")
    def _keep_kind(self, serialize: SerializerFunctionWrapHandler) -> Json:
        return {"kind": self.kind, **serialize(self)}


class PublicRecord(Record):
    """A record whose `help()` lists its fields. Only these pay for reading their source."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Copy the fields' docstrings into the class's docstring, where `help()` shows them."""
        fields = cls.model_fields.items()
        lines = [f"\n    {name}: {each.description}" for name, each in fields if each.description]
        if cls.__doc__ and lines:
            summary, heading, example = cleandoc(cls.__doc__).partition("\n\nExample:")
            cls.__doc__ = f"{summary}\n\nFields:{''.join(lines)}{heading}{example}"


class UserRecord(PublicRecord):
    """A record that people type. The error for an unknown key suggests the nearest known key."""

    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    def __new__(cls, /, **given: Any) -> Self:
        # This is not a validator, so that a stored record loads whatever its size.
        if given and (problem := too_large(given)):
            raise InputError(f"{cls.__name__}.{problem}")
        return super().__new__(cls)

    @model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.__pydantic_fields__
        for key in given:
            if key not in fields:
                raise ValueError(unknown("key", key, fields))
        # YAML reads `objective:` with nothing after it as null, which stands for the default.
        return {
            key: value
            for key, value in given.items()
            if value is not None or _takes_none(fields[key])
        }


def _takes_none(field: FieldInfo) -> bool:
    return field.default is None or type(None) in get_args(field.annotation)


def explain(error: ValidationError) -> str:
    """Return the first validation error on one line, as in `tasks[2].id: must not be blank`."""
    first = error.errors()[0]
    parts = (part for part in first["loc"] if not _UNION_MEMBER.match(str(part)))
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        message = "must be a table of keys and values"
    elif first["type"] == "string_type" and not isinstance(first["input"], list | dict | None):
        message += "; put it in quotes"
    return f"{path.lstrip('.')}: {message}" if path else message


def too_large(fields: Json) -> str | None:
    """Return a message naming the first field over its size limit. The fields may be invalid."""
    try:
        _checked_size(fields, "")
    except InputError as error:
        return str(error)
    return None


def size_of(value: Any) -> int:
    """Return the size in bytes of a string or a list of strings, and 0 for anything else."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace"))
    if isinstance(value, list | tuple):
        return sum(_BYTES_PER_ENTRY + size_of(entry) for entry in value if isinstance(entry, str))
    return 0


def _checked_size(record: Any, path: str) -> int:
    fields = vars(record) if isinstance(record, BaseModel) else record
    total = 0
    for key, value in fields.items() if isinstance(fields, dict) else ():
        if not value:
            continue
        if key in _NESTED_KEYS:
            is_list = isinstance(value, list | tuple)
            for index, part in enumerate(value if is_list else [value]):
                name = f"{key}[{index}]" if is_list else key
                total += _checked_size(part, f"{path}{name}.")
                if total > MAX_GOAL_BYTES:
                    problem = f"together they may have at most {MAX_GOAL_BYTES:,} bytes of text"
                    raise InputError(f"{path}{key}: {problem}")
        elif isinstance(value, str | list | tuple):
            total += (size := size_of(value))
            if size > (limit := _MAX_BYTES_BY_KEY.get(key, size)):
                longest = size if isinstance(value, str) else max(map(size_of, value))
                if longest > limit:
                    problem = f"it has {longest:,} bytes, and may have at most {limit:,}"
                    raise InputError(f"{path}{key}: {problem}")
    return total


def normalize_name(name: str) -> str:
    """Return a form that is equal for names that differ only in case or punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_") or name


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError(f"{name!r} must be one line of printable text")
    return name.strip()


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int | float) else given


def _lower(given: Any) -> Any:
    return given.strip().lower() or None if isinstance(given, str) else given


def _without_blanks(given: Any) -> Any:
    if not isinstance(entries := _as_list(given), list | tuple):
        return entries
    trimmed = (entry.strip() if isinstance(entry, str) else entry for entry in entries)
    return [entry for entry in trimmed if entry not in ("", None)]


def _split_command(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    # shlex knows neither that a backslash continues a line, nor that a new line starts a command.
    given = QUOTED.sub(lambda found: "" if found[0] == "\\\n" else found[0], given)
    if re.search(r"\n[ \t]*[^\s-]", QUOTED.sub("x", given).strip()):
        raise ValueError(
            "no shell reads a command, so it cannot have several commands in it; "
            'write ["sh", "-c", "..."], or end a line that continues with a backslash'
        )
    if {"&&", "||", "|", ";", "<", ">", ">>"}.intersection(shlex.split(given, posix=False)):
        raise ValueError('no shell reads a command; write it as ["sh", "-c", "..."]')
    return shlex.split(given)


_TEXT_OR_LIST = str | list[str]
OneOrMany = BeforeValidator(_as_list, json_schema_input_type=_TEXT_OR_LIST)
AnyCase = BeforeValidator(_lower)
Text = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[Text, AfterValidator(_printable)]
Names = Annotated[list[Name], OneOrMany]
Lines = Annotated[list[str], OneOrMany]
Labels = Annotated[
    list[str], BeforeValidator(_without_blanks, json_schema_input_type=_TEXT_OR_LIST)
]
Words = Annotated[list[str], BeforeValidator(_split_command, json_schema_input_type=_TEXT_OR_LIST)]
