"""Read YAML as it was typed, and refuse it where YAML would silently drop or change a value.

The data is built from the parser's events, which still know how each value was written. Every
scalar stays text for the schema to read, so the id `1.10` does not become `1.1`, nor `no` false.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from handrail.models.base import QUOTED, SHELL_KEYS, TEXT_KEYS
from handrail.spec.schema import HINT_KEYS

MAX_BYTES = 10_000_000
MAX_NESTING = 20
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
COMMAND_KEYS = {*SHELL_KEYS, "command", "wrapper", "cli_args"}
_TEXTS = {*TEXT_KEYS, "text", "commit_message"}
_NEVER_LISTS = {*_TEXTS, *SHELL_KEYS}
_PROSE_KEYS = {*_TEXTS, *HINT_KEYS, "constraints"}
# Launch specs often leave these keys blank, and that turns off no check and no cap.
_MAY_BE_BLANK = (_PROSE_KEYS - {"rubric"}) | {
    *("roles", "agents", "lanes", "role_id", "lane_id", "skill", "session_name", "after"),
    *("reasoning_effort", "default_reasoning_effort", "output_language", "project"),
    *("role_profile", "role_profile_ref", "worker_turn_command", "worker_loop_command"),
}
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_IT = "put the value in 'single quotes', or on the lines after a |"
_COLON = re.compile(r"\s*:")
_AFTER_A_VALUE = re.compile(r"([ \t]+|[ \t]*\n[ \t]+(?=#[\d{]))(#.*)")
_UNFINISHED = re.compile(r"(?:\b(?:a|an|the|with|by|of)|[,(])\Z", re.IGNORECASE)
_NEEDS_QUOTES = re.compile(
    r"""(?>^\s*(?:-\s+)*(?:[\w-]+:\s+)?)  # what comes before the value
    (?: [!&*@`%|>,] | -\s | (?:".*"|'.*'|\[.*\]|\{.*\})\s*[^\s\#,] | [^\[{'"].*:(?:\s|$) )
    | [\[{,:]\s*[!&*@`%]""",
    re.VERBOSE,
)


class _Node(NamedTuple):
    value: Any
    event: Any
    """The parser's first event for this node."""
    size: int
    """The approximate size in bytes, with aliases expanded."""
    height: int = 0
    items: tuple["_Node", ...] = ()


def read_yaml(text: str) -> Any:
    """Return the document as plain data. Raise `ValueError` with the line and how to fix it."""
    try:
        return _Reader(text).document()
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        lines = [*text.split("\n"), ""]
        for mark in filter(None, [error.problem_mark, error.context_mark]):
            line = lines[min(mark.line, len(lines) - 1)][:1_000]
            if re.match(r" *\t", line):
                problem = "YAML is indented with spaces, and this line has a tab"
            elif _NEEDS_QUOTES.search(line):
                problem += f"; if this is text, {_QUOTE_IT}"
            else:
                continue
            raise _error(mark, problem) from None
        raise _error(error.problem_mark or error.context_mark, problem) from None
    except YAMLError as error:
        number = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise ValueError(f"{str(error).splitlines()[0]} (at line {number})") from None


def _events_in(text: str) -> Iterator[Any]:
    try:
        yield from YAML(typ="safe", pure=True).parse(text)
    except (AssertionError, OverflowError, ValueError):
        # The parser lets these out of its reading of a version after 1.2, and out of `chr`.
        if re.search(r"^\ufeff?%YAML +(?!1\.[12]\s)\d", text, re.MULTILINE):
            raise ValueError("it names an unknown version of YAML; remove the %YAML line") from None
        raise ValueError(f"a \\U in double quotes names no character; {_QUOTE_IT}") from None


def _error(mark: Any, problem: str) -> ValueError:
    return ValueError(f"{problem} (at line {mark.line + 1}, column {mark.column + 1})")


def _with_whole_characters(text: str) -> str:
    r"""Join the two escapes that JSON writes for an emoji, such as `\ud83e\udd89`."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events = _events_in(text)
        self._anchors: dict[str, _Node | None] = {}
        self._unused: dict[int, Any] = {}
        """The anchors on unquoted text that no alias has used yet, like `&x` in `check: &x y`."""
        self._checked: dict[tuple[int, str], _Node] = {}
        self._aliased_bytes = 0

    def document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, 0)
                if data is not None and node.value is not None:
                    problem = "a second document starts here, and a spec is one; remove the ---"
                    raise _error(event.start_mark, problem)
                data = node.value if data is None else data
        for event in self._unused.values():
            problem = f"YAML drops &{event.anchor} as an anchor, which no alias uses; {_QUOTE_IT}"
            raise _error(event.start_mark, problem)
        return data

    def _node(self, event: Any, depth: int) -> _Node:
        if isinstance(event, events.AliasEvent):
            return self._aliased(event, depth)
        if depth > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if event.tag is not None:
            problem = f"YAML drops a word that starts with ! as a tag; {_QUOTE_IT}"
            raise _error(event.start_mark, problem)
        if event.anchor:
            self._anchors[event.anchor] = None
        if isinstance(event, events.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            text = _with_whole_characters(event.value)
            node = _Node(None if is_null else text, event, len(text) + 1)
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
        """Return an alias's node. Each use is counted, as a few aliases can stand for gigabytes."""
        if event.anchor not in self._anchors:
            problem = f"YAML takes *{event.anchor} for an alias, which has no anchor; {_QUOTE_IT}"
            raise _error(event.start_mark, problem)
        node = self._anchors[event.anchor]
        if node is None or depth + node.height > MAX_NESTING:  # None is inside its own anchor
            raise ValueError(TOO_DEEP)
        self._aliased_bytes += node.size
        if len(self._text) + self._aliased_bytes > MAX_BYTES:
            problem = f"with its aliases written out, it has more than {MAX_BYTES:,} bytes"
            raise _error(event.start_mark, problem)
        self._unused.pop(id(node.event), None)
        return node

    def _table(self, items: tuple[_Node, ...], start: Any) -> dict[str, Any]:
        table: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            mark = key.event.start_mark
            # As in `writes: {path}`, or after the comma in `{brief: Fix a, then b}`.
            end = key.event.end_mark.index
            has_no_colon = node.value is None and not _COLON.match(self._text, end)
            if not isinstance(key.event, events.ScalarEvent) or (start.flow_style and has_no_colon):
                raise _error(mark, "in YAML, text with a comma or a brace needs quotes here")
            if (name := key.event.value) in table:
                raise _error(mark, f"found duplicate key {name!r}")
            if name == "<<" and not key.event.style:
                for other in [item.value for item in node.items] or [node.value]:
                    if not isinstance(other, dict):
                        raise _error(mark, "<< takes a table, or a list of tables")
                    merged = other | merged
            else:
                self._require_as_typed(name, node, mark)
                table[name] = node.value
        return merged | table

    def _require_as_typed(self, key: str, node: _Node, mark: Any) -> None:
        """Refuse a value that YAML has changed. An aliased list is checked once for each key."""
        is_known = (id(node.event), key) in self._checked
        if node.items and node.event.anchor:
            self._checked[id(node.event), key] = node
        for each in () if is_known else node.items or [node]:
            event = each.event
            if isinstance(event, events.ScalarEvent):
                problem = self._cut_at_comment(key, event) or self._joined_lines(key, event)
            elif key == "check" and isinstance(each.value, dict) and "python" in each.value:
                continue
            elif isinstance(each.value, dict) and key in _PROSE_KEYS | COMMAND_KEYS:
                problem = f"YAML takes text with a colon or in braces for a table; {_QUOTE_IT}"
            else:
                continue
            if problem:
                is_on_keys_line = event.end_mark.line == mark.line
                raise _error(mark if is_on_keys_line else event.start_mark, problem)
        if isinstance(node.value, list) and node.event.flow_style and key in _NEVER_LISTS:
            raise _error(mark, f"YAML takes text in square brackets for a list; {_QUOTE_IT}")
        if node.value is None:
            self._check_null(key, node.event, mark)

    def _check_null(self, key: str, null: Any, mark: Any) -> None:
        if null.value and key in ("id", "goal_id", "agent_id"):
            raise _error(mark, f"YAML takes {null.value} for no value; {_QUOTE_IT}")
        if null.value or null.anchor:
            return
        line = self._text[mark.index : mark.index + 200].partition("\n")[0]
        comment = re.match(r"[^#]*(#\S+)", line)
        if comment and (key in _PROSE_KEYS or comment[1].startswith("#{")):
            raise _error(mark, f"YAML takes {comment[1]!r} for a comment; {_QUOTE_IT}")
        if key not in _MAY_BE_BLANK:
            raise _error(mark, f"{key} has nothing after it; give it a value, or remove the line")

    def _cut_at_comment(self, key: str, event: Any) -> str | None:
        """Return a message if unquoted text was cut at a ` #` that does not look like a comment."""
        value, after = event.value, _AFTER_A_VALUE.match(self._text, event.end_mark.index)
        if event.style or not value or not after:
            return None
        gap, comment = after.groups()
        is_text = key in _PROSE_KEYS | COMMAND_KEYS or " " in value
        is_in_quotes = (
            re.search(r"""['"]""", QUOTED.sub("", value))
            if key in COMMAND_KEYS
            else value.count('"') % 2 or value.count("(") > value.count(")")
        )
        is_in_a_sentence = gap == " " and (
            _UNFINISHED.search(value[-8:]) or re.match(r"# (?:\d|of )", comment)
        )
        if (
            re.match(r"#[^\s#]" if is_text else r"#[\d{]", comment)
            or is_in_quotes
            or (key in _PROSE_KEYS and is_in_a_sentence)
        ):
            cut = f"YAML cuts {key} at {comment[:30]!r}, as at a comment"
            return f"{cut}; {_QUOTE_IT}. A comment may follow the quotes"
        return None

    def _joined_lines(self, key: str, event: Any) -> str | None:
        """Return a message if YAML joined commands or entries, as all styles but `|` do."""
        if key in _PROSE_KEYS or event.style == "|" or event.start_mark.line == event.end_mark.line:
            return None
        typed = self._text[event.start_mark.index : event.end_mark.index].split("\n")
        lines = [line.strip() for line in typed[event.style == ">" :]]
        if key not in COMMAND_KEYS:
            if event.style or len(lines) < 2:
                return None
            advice = "start each entry with '- ', or quote it"
            return f"YAML joins the lines of {key} into one; {advice}"
        for line, following in pairwise(lines):
            is_escaped = line.endswith("\\")  # only double quotes take the backslash out
            continues = re.search(r"[&|;]$", line) or re.match(r"[-&|]", following)
            is_kept = f"{line}\n" in event.value or not (line and following)
            if is_kept or (event.style == '"' if is_escaped else continues and "#" not in line):
                continue
            return (
                f"YAML joins the lines of {key} into one command; write `{key}: |` and put them "
                "below it, with a backslash at the end of a line that continues"
            )
        return None
