"""YAML as people type it. Where YAML would drop or change what was typed, the spec is refused.

The data is built from the parser's events, which still know how each value was written. Every
scalar stays text for the schema to read, so the id `1.10` does not become `1.1`, nor `no` false.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from handrail.models.base import QUOTED

SHELL_KEYS = {"check", "guard", "setup"}
COMMAND_KEYS = {*SHELL_KEYS, "command", "wrapper", "cli_args"}
SCOPE_KEYS = ("scope", "agent_scope", "responsibility")
HINT_KEYS = ("hints", "handoff", "handoff_hints", "interaction_hints")
_TEXTS = {"brief", "objective", "rubric", "instructions", "text", *SCOPE_KEYS}
_PROSE = {*_TEXTS, *HINT_KEYS, "constraints"}
# Left blank, these turn off no check and no cap. Launch specs often have them so.
_MAY_BE_BLANK = (_PROSE - {"rubric"}) | {
    *("roles", "agents", "lanes", "role_id", "lane_id", "skill", "session_name", "after"),
    *("reasoning_effort", "default_reasoning_effort", "output_language", "project"),
    *("role_profile", "role_profile_ref", "worker_turn_command", "worker_loop_command"),
}
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_IT = "put the value in 'single quotes', or on the lines after a |"
_COLON = re.compile(r"\s*:")
_AFTER_A_VALUE = re.compile(r"([ \t]+|[ \t]*\n[ \t]+(?=#\d))(#.*)")
_UNFINISHED = re.compile(r"(?:\b(?:a|an|the|with|by|of)|[,(])\Z", re.IGNORECASE)
_NEEDS_QUOTES = re.compile(
    r"""^\s*+(?:-\s+)*+(?:[\w-]+:\s+)?+  # what comes before the value
    (?: [!&*@`%|>,] | -\s | (?:".*"|'.*'|\[.*\]|\{.*\})\s*[^\s\#,] | [^\[{'"].*:(?:\s|$) )
    | [\[{,:]\s*[!&*@`%]""",
    re.VERBOSE,
)


class _Node(NamedTuple):
    value: Any
    event: Any
    """Its first."""
    size: int
    """With its aliases written out."""
    height: int = 0
    items: tuple["_Node", ...] = ()


def read_yaml(text: str, most_bytes: int, most_nesting: int) -> Any:
    """Raises `ValueError`, with the line and what to do about it."""
    try:
        return _Reader(text, most_bytes, most_nesting).document()
    except MarkedYAMLError as error:
        said = ", ".join(filter(None, [error.context, error.problem]))
        lines = [*text.split("\n"), ""]
        for mark in filter(None, [error.problem_mark, error.context_mark]):
            line = lines[min(mark.line, len(lines) - 1)][:1_000]
            if re.match(r" *\t", line):
                said = "YAML is indented with spaces, and this line has a tab"
            elif _NEEDS_QUOTES.search(line):
                said += f"; if this is text, {_QUOTE_IT}"
            else:
                continue
            raise _fault(mark, said) from None
        raise _fault(error.problem_mark or error.context_mark, said) from None
    except YAMLError as error:
        number = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise ValueError(f"{str(error).splitlines()[0]} (at line {number})") from None


def _fault(mark: Any, said: str) -> ValueError:
    return ValueError(f"{said} (at line {mark.line + 1}, column {mark.column + 1})")


class _Reader:
    def __init__(self, text: str, most_bytes: int, most_nesting: int) -> None:
        self._text, self._most_bytes, self._most_nesting = text, most_bytes, most_nesting
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, _Node | None] = {}
        self._unused: dict[int, Any] = {}
        """The anchors before unquoted text that no alias has named yet."""
        self._looked_at: dict[tuple[int, str], _Node] = {}
        self._repeated = 0

    def document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, 0)
                if data is not None and node.value is not None:
                    said = "a second document starts here, and a spec is one; remove the ---"
                    raise _fault(event.start_mark, said)
                data = node.value if data is None else data
        for event in self._unused.values():
            said = f"YAML drops &{event.anchor} as an anchor, which no alias uses; {_QUOTE_IT}"
            raise _fault(event.start_mark, said)
        return data

    def _node(self, event: Any, depth: int) -> _Node:
        if isinstance(event, events.AliasEvent):
            return self._aliased(event, depth)
        self._require_shallow(depth)
        if event.tag is not None:
            said = f"YAML drops a word that starts with ! as a tag; {_QUOTE_IT}"
            raise _fault(event.start_mark, said)
        if event.anchor:
            self._anchors[event.anchor] = None
        if isinstance(event, events.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            node = _Node(None if is_null else event.value, event, len(event.value) + 1)
            if event.anchor and not event.style:
                self._unused[id(event)] = event
        else:
            items = tuple(self._node(each, depth + 1) for each in iter(self._next_item, None))
            is_list = isinstance(event, events.SequenceStartEvent)
            value = [item.value for item in items] if is_list else self._table(items, event)
            height = 1 + max((item.height for item in items), default=0)
            size = 1 + sum(item.size for item in items)
            node = _Node(value, event, size, height, items if is_list else ())
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _next_item(self) -> Any:
        event = next(self._events)
        return None if isinstance(event, events.CollectionEndEvent) else event

    def _aliased(self, event: Any, depth: int) -> _Node:
        """A few lines of aliases can stand for gigabytes, so each use is counted as it comes."""
        if event.anchor not in self._anchors:
            said = f"YAML takes *{event.anchor} for an alias, which has no anchor; {_QUOTE_IT}"
            raise _fault(event.start_mark, said)
        node = self._anchors[event.anchor]
        self._require_shallow(depth + node.height if node else self._most_nesting + 1)
        assert node is not None, "an alias within its own anchor is too deep"
        self._repeated += node.size
        if len(self._text) + self._repeated > self._most_bytes:
            said = f"with its aliases written out, it has more than {self._most_bytes:,} bytes"
            raise _fault(event.start_mark, said)
        self._unused.pop(id(node.event), None)
        return node

    def _require_shallow(self, depth: int) -> None:
        if depth > self._most_nesting:
            raise ValueError(f"it is nested more than {self._most_nesting} deep")

    def _table(self, items: tuple[_Node, ...], start: Any) -> dict[str, Any]:
        table: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            mark = key.event.start_mark
            # As in `writes: {path}`, or after the comma in `{brief: Fix a, then b}`.
            has_no_colon = node.value is None and not _COLON.match(
                self._text, key.event.end_mark.index
            )
            if not isinstance(key.event, events.ScalarEvent) or (start.flow_style and has_no_colon):
                raise _fault(mark, "in YAML, text with a comma or a brace needs quotes here")
            if (name := key.event.value) in table:
                raise _fault(mark, f"found duplicate key {name!r}")
            if name == "<<" and not key.event.style:
                for other in [item.value for item in node.items] or [node.value]:
                    if not isinstance(other, dict):
                        raise _fault(mark, "<< takes a table, or a list of tables")
                    merged = other | merged
            else:
                self._require_as_typed(name, node, mark)
                table[name] = node.value
        return merged | table

    def _require_as_typed(self, key: str, node: _Node, mark: Any) -> None:
        """An aliased list is looked at once for each key that it stands under."""
        is_known = (id(node.event), key) in self._looked_at
        if node.items and node.event.anchor:
            self._looked_at[id(node.event), key] = node
        for each in () if is_known else node.items or [node]:
            event = each.event
            if isinstance(event, events.ScalarEvent):
                fault = self._cut(key, event) or self._joined(key, event)
            elif isinstance(each.value, dict) and key in _PROSE | COMMAND_KEYS:
                fault = f"YAML takes text with a colon or in braces for a table; {_QUOTE_IT}"
            else:
                continue
            if fault:
                raise _fault(event.start_mark if event.end_mark.line != mark.line else mark, fault)
        if isinstance(node.value, list) and node.event.flow_style and key in _TEXTS | SHELL_KEYS:
            raise _fault(mark, f"YAML takes text in square brackets for a list; {_QUOTE_IT}")
        if node.value is None:
            self._require_meant(key, node.event, mark)

    def _require_meant(self, key: str, null: Any, mark: Any) -> None:
        if null.value and key in ("id", "goal_id", "agent_id"):
            raise _fault(mark, f"YAML takes {null.value} for no value; {_QUOTE_IT}")
        if null.value or null.anchor:
            return
        if key in _PROSE and (comment := re.match(r"[^#\n]*(#\S+)", self._line_from(mark.index))):
            raise _fault(mark, f"YAML takes {comment[1]!r} for a comment; {_QUOTE_IT}")
        if key not in _MAY_BE_BLANK:
            raise _fault(mark, f"{key} has nothing after it; give it a value, or remove the line")

    def _line_from(self, index: int) -> str:
        return self._text[index : index + 200].partition("\n")[0]

    def _cut(self, key: str, event: Any) -> str | None:
        """Unquoted text ends at ` #`. That is a fault where the rest does not read as a comment."""
        value, after = event.value, _AFTER_A_VALUE.match(self._text, event.end_mark.index)
        if event.style or not value or not after:
            return None
        gap, comment = after.groups()
        is_text = key in _PROSE | COMMAND_KEYS or " " in value
        is_in_quotes = (
            re.search(r"""['"]""", QUOTED.sub("", value))
            if key in COMMAND_KEYS
            else value.count('"') % 2 or value.count("(") > value.count(")")
        )
        is_in_a_sentence = gap == " " and (
            _UNFINISHED.search(value[-8:]) or re.match(r"# (?:\d|of )", comment)
        )
        if (
            re.match(r"#[^\s#]" if is_text else r"#\d", comment)
            or is_in_quotes
            or (key in _PROSE and is_in_a_sentence)
        ):
            cut = f"YAML cuts {key} at {comment[:30]!r}, as at a comment"
            return f"{cut}; {_QUOTE_IT}. A comment may follow the quotes"
        return None

    def _joined(self, key: str, event: Any) -> str | None:
        """All styles but `|` join lines, which turns a second command into arguments."""
        if key in _PROSE or event.style == "|" or event.start_mark.line == event.end_mark.line:
            return None
        typed = self._text[event.start_mark.index : event.end_mark.index].split("\n")
        lines = [line.strip() for line in typed[event.style == ">" :]]
        if key not in COMMAND_KEYS:
            if event.style or len(lines) < 2:
                return None
            return (
                f"YAML joins the lines of {key} into one; start each entry with '- ', or quote it"
            )
        for line, following in pairwise(lines):
            is_escaped = line.endswith("\\")  # only double quotes take the backslash out
            goes_on = re.search(r"[&|;]$", line) or re.match(r"[-&|]", following)
            is_kept = f"{line}\n" in event.value or not (line and following)
            if is_kept or (event.style == '"' if is_escaped else goes_on and "#" not in line):
                continue
            return (
                f"YAML joins the lines of {key} into one command; write `{key}: |` and put them "
                "below it, with a backslash at the end of a line that goes on"
            )
        return None
