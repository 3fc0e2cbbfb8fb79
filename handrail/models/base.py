"""The base classes of all records, their field types, and the size limits on text."""

import re
import shlex
from collections.abc import Mapping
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

MAX_NAME_BYTES = 1_000
MAX_GLOB_BYTES = 4_096
MAX_COMMAND_BYTES = 100_000  # Linux starts no program with an argument of 128 KB
MAX_TEXT_BYTES = 8_000_000  # more than the largest models can read
MAX_GOAL_BYTES = 50_000_000

_MOST = {
    **dict.fromkeys(("id", "goal_id", "agent_id", "role_id", "lane_id"), MAX_NAME_BYTES),
    **dict.fromkeys(("writes", "protected", "copy", "writable"), MAX_GLOB_BYTES),
    **dict.fromkeys(("check", "guard", "setup"), MAX_COMMAND_BYTES),
    **dict.fromkeys(("brief", "objective", "rubric", "constraints"), MAX_TEXT_BYTES),
    **dict.fromkeys(("instructions", "scope", "agent_scope", "responsibility"), MAX_TEXT_BYTES),
}
_PARTS = ("tasks", "roles", "agents", "lanes", "workspace")
_PER_ENTRY = 8  # or millions of short entries would count for little


class _TooLarge(Exception):
    pass


def too_large(fields: Mapping[str, Any]) -> str | None:
    """What is past its limit in a record's fields, with its place. They need not be valid."""
    try:
        _size(fields, "")
    except _TooLarge as fault:
        return str(fault)
    return None


def size_of(value: Any) -> int:
    """Of a text, or of a list of texts."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace"))
    if isinstance(value, list | tuple):
        return sum(_PER_ENTRY + size_of(entry) for entry in value if isinstance(entry, str))
    return 0


def _size(record: Any, place: str) -> int:
    fields = vars(record) if isinstance(record, BaseModel) else record
    total = 0
    for key, value in fields.items() if isinstance(fields, Mapping) else ():
        if key in _PARTS:
            is_list = isinstance(value, list | tuple)
            for at, part in enumerate(value if is_list else [value]):
                total += _size(part, f"{place}{key}[{at}]." if is_list else f"{place}{key}.")
                if total > MAX_GOAL_BYTES:
                    said = f"together they may have at most {MAX_GOAL_BYTES:,} bytes of text"
                    raise _TooLarge(f"{place}{key}: {said}")
        elif isinstance(value, str | list | tuple) and value:
            total += (size := size_of(value))
            if size > (most := _MOST.get(key, size)):
                longest = size if isinstance(value, str) else max(map(size_of, value))
                if longest > most:
                    said = f"it has {longest:,} bytes, and may have at most {most:,}"
                    raise _TooLarge(f"{place}{key}: {said}")
    return total


Json = dict[str, Any]
Update = dict[str, Any]
"""What a node returns: a write for each key that it changes."""

QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
"""What a shell takes as it is: an escaped character, or text in quotes."""
_A_UNIONS_MEMBER = re.compile(r"function-\w+\[|[A-Z]\w+Spec$")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def to_json(self) -> Json:
        """The form that the state holds. Defaults are left out."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Tagged(Record):
    """One of several records, told apart by `kind`."""

    kind: str

    @model_serializer(mode="wrap")
    def _keep_kind(self, serialize: SerializerFunctionWrapHandler) -> Json:
        return {"kind": self.kind, **serialize(self)}


class UserRecord(Record):
    """A record that people type, so a wrong key is answered with the nearest right one."""

    model_config = ConfigDict(
        coerce_numbers_to_str=True, hide_input_in_errors=True, use_attribute_docstrings=True
    )

    def __new__(cls, /, **given: Any) -> Self:
        """Refuse what is too large. Not in a validator, so that any stored record still loads."""
        if given and (fault := too_large(given)):
            raise InputError(f"{cls.__name__}.{fault}")
        return super().__new__(cls)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            fields = cls.model_fields
            for key in given:
                if key not in fields:
                    raise ValueError(unknown("key", key, fields))
            # YAML reads `objective:` with nothing after it as null.
            return {
                key: value
                for key, value in given.items()
                if value is not None or _takes_none(fields[key])
            }
        return given


def _takes_none(field: FieldInfo) -> bool:
    return field.default is None or type(None) in get_args(field.annotation)


def explain(error: ValidationError) -> str:
    """The first fault of a failed validation, on one line: `tasks[2].id: must not be blank`."""
    fault = error.errors()[0]
    parts = (part for part in fault["loc"] if not _A_UNIONS_MEMBER.match(str(part)))
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "model_type":
        message = "must be a table of keys and values"
    elif fault["type"] == "string_type" and not isinstance(fault["input"], list | dict | None):
        message += "; put it in quotes"
    return f"{place.lstrip('.')}: {message}" if place else message


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError(f"{name!r} must be one line of printable text")
    return name.strip()


def normalize_name(name: str) -> str:
    """Equal for names that differ only in case or punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_") or name


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | int | float) else given


def _lower(given: Any) -> Any:
    return given.strip().lower() or None if isinstance(given, str) else given


def _without_blanks(given: Any) -> Any:
    if not isinstance(entries := _listed(given), list | tuple):
        return entries
    trimmed = (entry.strip() if isinstance(entry, str) else entry for entry in entries)
    return [entry for entry in trimmed if entry not in ("", None)]


def _words(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    # shlex knows neither that a backslash continues a line, nor that a new line starts a command.
    given = QUOTED.sub(lambda found: "" if found[0] == "\\\n" else found[0], given)
    if re.search(r"\n[ \t]*[^\s-]", QUOTED.sub("x", given).strip()):
        raise ValueError(
            'no shell reads a command, so it cannot have several; write ["sh", "-c", "..."], '
            "or end a line that goes on with a backslash"
        )
    if {"&&", "||", "|", ";", "<", ">", ">>"}.intersection(shlex.split(given, posix=False)):
        raise ValueError('no shell reads a command; write it as ["sh", "-c", "..."]')
    return shlex.split(given)


OneOrMany = BeforeValidator(_listed, json_schema_input_type=str | list[str])
AnyCase = BeforeValidator(_lower)
Text = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[Text, AfterValidator(_printable)]
Names = Annotated[list[Name], OneOrMany]
Lines = Annotated[list[str], OneOrMany]
Labels = Annotated[
    list[str], BeforeValidator(_without_blanks, json_schema_input_type=str | list[str])
]
Words = Annotated[list[str], BeforeValidator(_words, json_schema_input_type=str | list[str])]
