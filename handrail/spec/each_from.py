"""Run the command of an `each_from`, and turn the fields that it prints into harmless text.

The fields often come from an issue tracker, where anyone can write.
"""

import glob
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handrail.errors import printable
from handrail.models import CheckRun, Json
from handrail.models.base import GLOB_KEYS, MAX_GOAL_BYTES
from handrail.process import Launcher, new_mark
from handrail.process.bash import strict_argv
from handrail.secrets import Secrets
from handrail.spec.quoting import quoted_untrusted
from handrail.threads import CancelScope
from handrail.views.forge import without_keywords
from handrail.views.text import one_line

_MAX_ID_CHARACTERS = 60
_SPACE = re.compile(r"\s*")
_NOT_STORABLE = re.compile("[\0\ud800-\udfff]")
_NESTED_FIELD = re.compile(r"(?<![${])\{(\w+)(?:\.\w+|\[\d+\])+\}")
_PLAIN_OUTPUT = {"NO_COLOR": "1", "CLICOLOR_FORCE": None, "GH_FORCE_TTY": None}


def printed_objects(command: str, folder: Path, seconds: float) -> list[Json]:
    """Run the command, and return the objects of the JSON arrays or JSON lines that it prints."""
    scope = CancelScope().within(seconds)
    ran = Launcher(new_mark()).run(
        strict_argv(command), folder, scope, keep=MAX_GOAL_BYTES, env=_PLAIN_OUTPUT
    )
    if ran.is_cut:
        raise ValueError(f"each_from: it printed more than {MAX_GOAL_BYTES:,} bytes")
    if ran.exit_code != 0:
        ending = CheckRun(command=command, exit_code=ran.exit_code, output="").ending
        raise ValueError(f"each_from: it {ending}: {_shown(ran.stderr)}".removesuffix(": "))
    return _objects_in(ran.stdout.removeprefix("\N{BYTE ORDER MARK}"))


def _objects_in(text: str) -> list[Json]:
    # A number that is not whole stays as it was printed, so that 1.10 does not become 1.1.
    decoder, objects = json.JSONDecoder(parse_float=str, parse_constant=str), list[Any]()
    at = _after_space(text, 0)
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            value, end = None, at
        objects += (found := value if isinstance(value, list) else [value])
        if not all(isinstance(each, dict) for each in found):
            raise ValueError(
                "each_from: it must print a JSON array of objects, or one object on each line, "
                f"but it printed: {_shown(text[at:])}"
            )
        at = _after_space(text, end)
    return objects


def _after_space(text: str, start: int) -> int:
    found = _SPACE.match(text, start)
    return found.end() if found else start


def _shown(output: str) -> str:
    return one_line(Secrets().redact(output))


@dataclass(frozen=True)
class Item:
    """One object that an `each_from` printed."""

    number: int
    fields: Json
    names: tuple[str, ...]
    """The fields of all the objects. One that this object lacks counts as null."""

    @classmethod
    def all_of(cls, objects: list[Json]) -> list["Item"]:
        names = tuple(dict.fromkeys(name for each in objects for name in each if _is_name(name)))
        return [cls(number, fields, names) for number, fields in enumerate(objects, 1)]

    def __str__(self) -> str:
        return f"object {self.number}"

    def size_of(self, name: str) -> int:
        return len(_as_text(self.fields.get(name)))

    def spread(self, names: list[str]) -> list["Item"]:
        """Return an item for each entry that a list gets from a text with these placeholders.

        A field that is a list gives an entry for each of its values, and null gives none.
        """
        values = {name: self.fields.get(name) for name in names if name in self.names}
        lists = [name for name, value in values.items() if isinstance(value, list)]
        if lists[1:]:
            raise ValueError(f"{' and '.join(lists)} are lists, and an entry may have only one")
        if None in values.values():
            return []
        if not lists:
            return [self]
        return [replace(self, fields=values | {lists[0]: each}) for each in self.fields[lists[0]]]

    def require_no_nested_field(self, template: str) -> None:
        """Refuse a placeholder such as `{author.login}`, which would silently stay as it is."""
        for found in _NESTED_FIELD.finditer(template):
            if isinstance(self.fields.get(found[1]), dict | list):
                raise ValueError(
                    f"{found[0]} cannot look inside a field; have each_from print that value as "
                    "a field of its own, for example with jq"
                )

    def value(self, key: str, name: str, before: str, after: str) -> str:
        """Return a field's text for the task's `key`, to stand between `before` and `after`."""
        text = _as_text(given := self.fields.get(name))
        if isinstance(given, int) and given >= 0:
            return text
        try:
            if key == "check":
                return quoted_untrusted(before, text, after)
            if key in GLOB_KEYS:
                return _as_path(text)
            return _as_id(text) if key in ("id", "after") else without_keywords(text, before)
        except ValueError as error:
            raise ValueError(f"{{{name}}} of {self}: {error}") from None


def _is_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w+", name))


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _NOT_STORABLE.sub("\N{REPLACEMENT CHARACTER}", "\n".join(text.splitlines()))


def _as_id(text: str) -> str:
    if slug := re.sub(r"[^\w.]+", "-", text).strip("-.")[:_MAX_ID_CHARACTERS].rstrip("-"):
        return slug
    raise ValueError(f"{text[:60]!r} has no letter or digit; use another field")


def _as_path(text: str) -> str:
    """Return a glob for exactly this path. An empty one, or `.`, would cover all of its folder."""
    names = text.strip().removeprefix("./").removesuffix("/").split("/")
    if {"", ".", ".."} & {*names} or printable(text) != text:
        raise ValueError(f"{text[:60]!r} is not a path inside the repository")
    return glob.escape("/".join(names))
