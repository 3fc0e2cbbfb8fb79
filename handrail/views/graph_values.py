"""Show the state or an update of a user's graph as text, with chat messages as a conversation."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from handrail.errors import plural
from handrail.models import Json
from handrail.state.graph_log import WHOLE_STATE
from handrail.views.conversation import Row, message_rows
from handrail.views.text import excerpt

T = TypeVar("T")

_ROLES = {"human": "user", "ai": "assistant", "aimessagechunk": "assistant"}
_PAIR_ROLES = ("user", "human", "assistant", "ai", "system", "developer")
_MESSAGE_KEYS = {"role", "content", "name", "id", "tool_calls", "tool_call_id"}
_MAX_FIELDS, _MAX_ITEMS, _ONE_LINE = 30, 20, 100
_MIN_CHARACTERS, _MAX_CHARACTERS = 300, 4_000


class Field(NamedTuple):
    """One key with its value, which is either `text` or `messages`."""

    name: str
    text: str = ""
    messages: Sequence[Row] = ()
    is_json: bool = False


def fields_of(pairs: Iterable[tuple[str, Any]], room: int | None = None) -> list[Field]:
    """Return a field for each key and its JSON value.

    With `room`, long values are cut in the middle, so that all take about that many characters.
    """
    pairs = list(pairs)
    if room is None:
        return [_field(key, value, None) for key, value in pairs]
    shown, more = pairs[:_MAX_FIELDS], len(pairs) - _MAX_FIELDS
    fields = [_field(key, value, max(room // len(shown), _MIN_CHARACTERS)) for key, value in shown]
    return fields + [Field("...", f"and {plural(more, 'more key')}")] * (more > 0)


def _field(key: str, value: Any, room: int | None) -> Field:
    name = "(state)" if key == WHOLE_STATE else key
    if isinstance(value, dict) and value.get("type") == "__overwrite__":
        name, value = f"{name} (overwritten)", value.get("value")
    items = [value] if _as_message(value) else value
    if isinstance(items, list) and items and _as_message(items[0]) and _as_message(items[-1]):
        return Field(name, messages=list(_messages(items, room)))
    is_text = isinstance(value, str) and bool(value.strip())
    text = value if is_text else _json_lines(value, is_whole=room is None)
    return Field(name, _cut(text, room), is_json=not is_text)


def _cut(text: str, room: int | None) -> str:
    return text if room is None else excerpt(text, min(room, _MAX_CHARACTERS))


def _json_lines(value: Any, *, is_whole: bool) -> str:
    """Return JSON on one line if it is short, and else with a line for each of its items."""
    if not isinstance(value, list | dict):
        return _json(value)
    items = list(value.items()) if isinstance(value, dict) else [(each,) for each in value]
    start, left_out, end = _ends(items, None if is_whole else _MAX_ITEMS)

    def lines_of(part: Sequence[tuple[Any, ...]]) -> list[str]:
        return [": ".join(map(_json, item)) for item in part]

    lines = lines_of(start) + [f"[{plural(left_out, 'item')} left out]"] * bool(left_out)
    lines += lines_of(end)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    between = ", " if sum(map(len, lines)) <= _ONE_LINE else ",\n "
    return opening + between.join(lines) + closing


def _messages(items: list[Any], room: int | None) -> Iterator[Row]:
    most = None if room is None else min(max(room // _MIN_CHARACTERS, 2), _MAX_ITEMS)
    start, left_out, end = _ends(items, most)
    rows = message_rows(_as_message(item) or {"content": _json(item)} for item in start)
    rows += [Row("note", f"{plural(left_out, 'message')} left out")] * bool(left_out)
    rows += message_rows(_as_message(item) or {"content": _json(item)} for item in end)
    each = room and max(room // len(rows), _MIN_CHARACTERS)
    start_rows, left_out, end_rows = _ends(rows, most and 3 * most)  # a message has many parts
    note = [Row("note", f"{plural(left_out, 'part')} left out")] * bool(left_out)
    return (row._replace(text=_cut(row.text, each)) for row in (*start_rows, *note, *end_rows))


def _ends(items: Sequence[T], most: int | None) -> tuple[Sequence[T], int, Sequence[T]]:
    """Return the first items, how many are left out, and the last. The last get more room."""
    if most is None or len(items) <= most:
        return items, 0, []
    first = max(most // 4, 1)
    return items[:first], len(items) - most, items[first - most :]


def _as_message(value: Any) -> Json | None:
    """Return a message with its `role`, if the value has a form that `add_messages` takes."""
    if isinstance(value, list):
        is_pair = len(value) == 2 and value[0] in _PAIR_ROLES and isinstance(value[1], str)
        return {"role": _ROLES.get(value[0], value[0]), "content": value[1]} if is_pair else None
    if not isinstance(value, dict) or "content" not in value:
        return None
    is_langchain = value.keys() >= {"type", "additional_kwargs", "response_metadata"}
    if not (is_langchain or ("role" in value and value.keys() <= _MESSAGE_KEYS)):
        return None
    role = str(value.get("role") or value.get("type"))
    content = f"the message {value.get('id')}" if role == "remove" else value["content"]
    return value | {"role": _ROLES.get(role.lower(), role), "content": content}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
