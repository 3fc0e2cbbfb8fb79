"""Find the typed returns in a command's output.

A return is a JSON object with a known `kind` that is not inside other JSON. It is *stated* if it
ends a line, after nothing or after a label such as a log prefix. It is *quoted* if it is in a
sentence, a Markdown fence or an example. A quoted return never makes a turn pass. But the command
may have meant it, so output that quotes a failure is not accepted as finished work either.
"""

import json
import re
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from handrail.models import Json, Return

_KINDS = [model.model_fields["kind"].default for model in get_args(Return)]
_KIND_FIELD = re.compile(
    rf"""["']kind["']\s*:\s*["']\s*({"|".join(_KINDS)})\s*["']""", re.IGNORECASE
)
_REJECTION = re.compile(r"""["']approved["']\s*:\s*["']?false""", re.IGNORECASE)
_INVISIBLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)|\x1b\(B|\0")
_JSON_START = re.compile(r'\{(?=\s*")|\[(?=\s*[\[{"\dtfn-])')
_LINE_END = re.compile(r"[ \t]*(?:[\r\n{]|\Z)")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_QUOTE_PREFIX = re.compile(r"^\s*(?:[-+>#*]|//)\s*$|[`'\"]$|\b[A-Za-z]+ [a-z]+,? [a-z]+[:,]?\s*$")
"""Matches a list, diff or comment marker, a quotation mark, or the words of a sentence."""
_EXAMPLE_PREFIX = re.compile(r"(?::\s*\n[ \t]*|\n\r?\n {4,})\Z")
"""Matches a line that ends in a colon, or the indent of a code block."""
_MORE_TEXT = re.compile(r"\s*[^\s{]")
_LONGEST_LABEL = 200
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class ParsedOutput:
    stated: list[Json]
    """The stated returns in the order printed, with their `kind` and keys in lower case."""
    quoted: list[Json]
    """The quoted returns. One that is not valid JSON is here too, with only its `kind`."""
    has_rejection: bool
    """Whether `"approved": false` is anywhere in the text."""


def is_negative(returned: Json) -> bool:
    """Return whether this is a failure, or a verdict that does not approve."""
    kind = returned["kind"]
    return bool(kind == "failed" or (kind == "verdict" and returned.get("approved") is not True))


def parse_output(output: str) -> ParsedOutput:
    text = _INVISIBLE.sub("", output)
    found = ParsedOutput([], [], bool(_REJECTION.search(text)))
    if not (kinds := list(_KIND_FIELD.finditer(text))):
        return found
    fences = [fence.start() for fence in _FENCE.finditer(text)]
    edges: list[int] = []
    for start, end, value in _find_json(text, kinds[-1].start()):
        edges += [start, end]
        if returned := _as_return(value):
            is_fenced = (before := bisect(fences, start)) % 2 and before < len(fences)
            is_stated = not is_fenced and _is_stated(returned, text, start, end)
            (found.stated if is_stated else found.quoted).append(returned)
    outside = (kind for kind in kinds if bisect(edges, kind.start()) % 2 == 0)
    found.quoted.extend({"kind": kind[1].lower()} for kind in outside)
    return found


def _is_stated(returned: Json, text: str, start: int, end: int) -> bool:
    lead = text[max(start - _LONGEST_LABEL, 0) : start]
    before = re.split(r"[\r\n]", lead)[-1]
    ends_line = bool(_LINE_END.match(text, end))
    if is_negative(returned):
        return ends_line or not before.strip(" \t\ufeff")
    is_example = _EXAMPLE_PREFIX.search(lead) and _MORE_TEXT.match(text, end)
    return ends_line and not is_example and not _QUOTE_PREFIX.search(before)


def _as_return(value: object) -> Json | None:
    if not isinstance(value, dict):
        return None
    fields = {name.lower(): field for name, field in value.items()}
    kind = fields.get("kind")
    if isinstance(kind, str) and kind.strip().lower() in _KINDS:
        return fields | {"kind": kind.strip().lower()}
    return None


def _find_json(text: str, last: int) -> Iterator[tuple[int, int, object]]:
    """Yield the start, end and value of each outermost object or array that starts by `last`."""
    position = 0
    while (found := _JSON_START.search(text, position)) and found.start() <= last:
        position, value = _decode_at(text, found.start())
        if value is not None:
            yield found.start(), position, value


def _decode_at(text: str, start: int) -> tuple[int, object]:
    """Return the end and value of the JSON at `start`, or else the error's position and None."""
    size = 256
    while True:
        # Decode a slice, because an error takes time in proportion to the text before it.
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
