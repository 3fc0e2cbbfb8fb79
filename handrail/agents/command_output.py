"""Finding the typed return among all else that a command printed.

A return is a JSON object with a known `kind`, which is not a part of other JSON. It is *stated* if
it ends a line, after nothing or after a label such as a log's prefix. In a sentence, a Markdown
fence or an example it is *quoted*. What is quoted never makes a turn pass; but it might have been
meant, so a quoted failure is never taken for finished work either.
"""

import json
import re
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from handrail.models import Json

_KINDS = ("done", "failed", "transfer", "split", "ask", "verdict")
_MARK = re.compile(rf"""["']kind["']\s*:\s*["']\s*({"|".join(_KINDS)})\s*["']""", re.IGNORECASE)
_REJECTION = re.compile(r"""["']approved["']\s*:\s*["']?false""", re.IGNORECASE)
_UNSEEN = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)|\x1b\(B|\0")
_JSON_START = re.compile(r'\{(?=\s*")|\[(?=\s*[\[{"\dtfn-])')
_LINE_END = re.compile(r"[ \t]*(?:[\r\n{]|\Z)")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_QUOTING = re.compile(r"^\s*(?:[-+>#*]|//)\s*$|[`'\"]$|\b[A-Za-z]+ [a-z]+,? [a-z]+[:,]?\s*$")
"""Before an object on its line: the mark of a list, a diff or a comment; a quote; or a sentence."""
_INTRODUCING = re.compile(r"(?::\s*\n[ \t]*|\n\r?\n {4,})\Z")
"""A line that ends in a colon, or the indent of a block of code."""
_MORE_TEXT = re.compile(r"\s*[^\s{]")
_LONGEST_LABEL = 200
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Printed:
    stated: list[Json]
    """In the order printed, with their `kind` and their keys in lower case."""
    quoted: list[Json]
    """A return that is not valid JSON is here too, with only its `kind`."""
    has_rejection: bool
    """Whether `"approved": false` is anywhere in the text."""


def is_negative(returned: Json) -> bool:
    """Whether it is a failure, or a verdict that does not approve."""
    kind = returned["kind"]
    return bool(kind == "failed" or (kind == "verdict" and returned.get("approved") is not True))


def returns_in(output: str) -> Printed:
    text = _UNSEEN.sub("", output)
    found = Printed([], [], bool(_REJECTION.search(text)))
    if not (marks := list(_MARK.finditer(text))):
        return found
    fences = [fence.start() for fence in _FENCE.finditer(text)]
    edges: list[int] = []
    for start, end, value in _json_in(text, marks[-1].start()):
        edges += [start, end]
        if returned := _as_return(value):
            is_fenced = (before := bisect(fences, start)) % 2 and before < len(fences)
            is_stated = not is_fenced and _is_stated(returned, text, start, end)
            (found.stated if is_stated else found.quoted).append(returned)
    outside = (mark for mark in marks if bisect(edges, mark.start()) % 2 == 0)
    found.quoted.extend({"kind": mark[1].lower()} for mark in outside)
    return found


def _is_stated(returned: Json, text: str, start: int, end: int) -> bool:
    lead = text[max(start - _LONGEST_LABEL, 0) : start]
    before = re.split(r"[\r\n]", lead)[-1]
    ends_line = bool(_LINE_END.match(text, end))
    if is_negative(returned):
        return ends_line or not before.strip(" \t\ufeff")
    is_example = _INTRODUCING.search(lead) and _MORE_TEXT.match(text, end)
    return ends_line and not is_example and not _QUOTING.search(before)


def _as_return(value: object) -> Json | None:
    if not isinstance(value, dict):
        return None
    fields = {name.lower(): field for name, field in value.items()}
    kind = fields.get("kind")
    if isinstance(kind, str) and kind.strip().lower() in _KINDS:
        return fields | {"kind": kind.strip().lower()}
    return None


def _json_in(text: str, last: int) -> Iterator[tuple[int, int, object]]:
    """Each outermost object or array that starts by `last`, with its span."""
    position = 0
    while (found := _JSON_START.search(text, position)) and found.start() <= last:
        position, value = _decoded(text, found.start())
        if value is not None:
            yield found.start(), position, value


def _decoded(text: str, start: int) -> tuple[int, object]:
    """Where the JSON at `start` ends, and its value. Or else where it goes wrong, and None."""
    size = 256
    while True:
        # In a window, since each error costs time for all the text before it.
        window = text[start : start + size]
        try:
            value, length = _DECODER.raw_decode(window)
        except json.JSONDecodeError as error:
            is_at_the_edge = error.pos > size - 16 or error.msg.startswith("Unterminated")
            if len(window) < size or not is_at_the_edge:
                return start + max(error.pos, 1), None
            size *= 4
        except (ValueError, RecursionError):  # a huge number, or too deep
            line_end = text.find("\n", start)
            return len(text) if line_end < 0 else line_end, None
        else:
            return start + length, value
