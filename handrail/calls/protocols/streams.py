"""What the streams of all protocols share: the order of events, text in pieces, and framing."""

import json
from abc import abstractmethod
from typing import Any

from handrail.calls.protocols.protocol import Part, Stream
from handrail.models import Json

_ORDER: tuple[Part, ...] = ("opening", "content", "ending")


class OrderedStream(Stream):
    """A stream that never goes back: a ping that follows content is content too."""

    _reached: Part = "opening"

    def add(self, event: Json) -> Part:
        part = self._read(event)
        if part == "hidden":
            return part
        self._reached = max(self._reached, part, key=_ORDER.index)
        return self._reached

    @abstractmethod
    def _read(self, event: Json) -> Part:
        """Add the event to the reply, and return what it would be if it came first."""


class Pieces(list[str]):
    """Text that is still arriving. To join it after each piece would take quadratic time."""


def append_text(target: Json, key: str, text: str) -> None:
    so_far = target.get(key)
    if not isinstance(so_far, Pieces):
        so_far = target[key] = Pieces([so_far] if isinstance(so_far, str) else [])
    so_far.append(text)


def list_at(target: Json, key: str) -> list[Any]:
    """Return the list under `key`, which is first made if there is none."""
    if type(target.get(key)) is not list:
        target[key] = []
    items: list[Any] = target[key]
    return items


def dict_at(target: Json, key: str) -> Json:
    """Return the object under `key`, which is first made if there is none."""
    if not isinstance(target.get(key), dict):
        target[key] = {}
    fields: Json = target[key]
    return fields


def update(target: Json, fields: Json) -> None:
    """Take the newer value of each field, but never replace a value with an empty one."""
    for key, value in fields.items():
        if value or target.get(key) is None:
            target[key] = value


def joined(value: Any) -> Any:
    """Return a deep copy in which all pieces of text are joined."""
    if isinstance(value, Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: joined(item) for key, item in value.items()}
    return [joined(item) for item in value] if isinstance(value, list) else value


def data_event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def named_event(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + data_event(data)
