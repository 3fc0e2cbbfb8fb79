"""Find the recorded reply to a request, and say how the request differs if there is none."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from handrail.calls.protocols import PROTOCOLS
from handrail.errors import InputError
from handrail.models import CallRecord, Json

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_WEEKDAY = r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? "
_DATE = (
    rf"(?:{_WEEKDAY})?\b(?:\d{{4}}[-/]\d\d[-/]\d\d|\d\d?[/.]\d\d?[/.]\d{{4}}\b"
    rf"|\d\d? {_MONTH},? \d{{4}}"
    rf"|{_MONTH} +\d\d?(?:,? \d{{4}}| \d\d:\d\d(?::\d\d(?: \w+)? \d{{4}})?))"
)
_CLOCK = (
    r"(?<![\d:])\d\d?:\d\d:\d\d(?:[.,]\d+)?\b"
    r"|(?<=[A-Z][a-z]{2} [ \d]\d )\d\d:\d\d\b(?!:)"  # as `ls -l` prints it
)
_TIMES = (
    rf"{_DATE}(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[+-]\d\d:?\d\d| ?[AP]M)?|:\d\d)?"
    rf"|\b\d\d?:\d\d(?::\d\d)? ?[AP]M\b|{_CLOCK}"
    r"|(?<!\d)20\d{6}[_T-]\d{6}(?!\d)|\bdate(?:time)?\(20\d\d(?:, \d+){2,6}"
    r"|\b1[6-9]\d{8}(?:\d{3}|\.\d+)?\b"  # seconds or milliseconds since 1970
)
_DURATIONS = r"\b(?:\d+m)?\d+\.\d+ ?(?:m?s|secs?|seconds)\b|\b\d+ ?ms\b"
_IDS = (
    r"(?i:(?<![\da-z])[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b)"
    r"|(?<![\da-zA-Z])(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{12,}\b|\b0x[\da-f]{6,}\b"
    r"|(?<=-)\d{4}-\d{4}-[\da-f]{6}\b"  # the end of a run's id
)
_RUN_FOLDER = r"handrail-[0-9a-f]{16}/\w+"  # it holds a clone, or temporary files
_OF_ONE_LAUNCH = re.compile(
    r"handrail-[0-9a-f]{16}-tmp[\w-]{8}|\.gemini/tmp/[\w-]+"  # folders named after the clone
    r"|(?<=_)\d{13}(?=_\d)|PGID: \d+"  # in Gemini CLI's tool calls and results
    rf"|Today's date(?: is|:) {_DATE}"
)
"""Matches what coding agents add to their requests, and change each time that they start."""
_HAS_NO_EFFECT = re.compile(r"(.*\.)?cache_control|input\[\d+\]\.id", re.DOTALL)
"""Matches the mark for a provider's cache, which moves, and the ids that Codex gives its items."""
DISCARD = {"discards_replies": True}


class Difference(NamedTuple):
    field: str
    recorded: Any
    given: Any


class Comparison:
    """Compares JSON values, apart from what changes from run to run.

    Args:
        mask: Removes from a text what may differ.
        ignore: Regular expressions. Each is for text to leave out, and for fields to leave out:
            those whose whole name or dotted path it matches.
    """

    def __init__(self, mask: Callable[[str], str], ignore: Iterable[str] = ()) -> None:
        try:
            self._ignored = [re.compile(pattern) for pattern in ignore]
        except re.error as error:
            raise InputError(f"{error.pattern!r} is not a regular expression: {error}") from None

        @lru_cache(maxsize=4096)  # each request of a conversation repeats the same texts
        def masked(text: str) -> str:
            for pattern in self._ignored:
                text = pattern.sub("", text)
            return mask(text)

        self._masked = masked

    def differences(self, recorded: Any, given: Any, path: str = "") -> Iterator[Difference]:
        if recorded == given:
            return
        if isinstance(recorded, dict) and isinstance(given, dict):
            for key in recorded | given:
                inner = f"{path}.{key}" if path else key
                if not self._is_ignored(key, inner):
                    yield from self.differences(recorded.get(key), given.get(key), inner)
        elif isinstance(recorded, list) and isinstance(given, list):
            for index, (old, new) in enumerate(zip_longest(recorded, given)):
                yield from self.differences(old, new, f"{path}[{index}]")
        elif path == "model" or not self._are_alike(recorded, given):  # its date is its version
            yield Difference(path, recorded, given)

    def _is_ignored(self, key: str, path: str) -> bool:
        names = (key, path, re.sub(r"\[\d+\]", "", path))
        return _HAS_NO_EFFECT.fullmatch(path) is not None or any(
            p.fullmatch(n) for p in self._ignored for n in names
        )

    def _are_alike(self, recorded: Any, given: Any) -> bool:
        are_texts = isinstance(recorded, str) and isinstance(given, str)
        return are_texts and self._masked(recorded) == self._masked(given)


class RecordedCalls:
    """The recorded calls that one turn may be answered from. Each is used once, in any order."""

    def __init__(
        self,
        calls: Sequence[CallRecord],
        comparison: Comparison,
        quoted: re.Pattern[str],
        in_tool_results: Comparison | None = None,
    ) -> None:
        """`quoted` matches what a reply may quote from its request, and what may have changed.

        `in_tool_results` is a looser comparison, for what tools returned.
        """
        self.unused, self._quoted = list(calls), quoted
        self._comparison, self._in_tool_results = comparison, in_tool_results
        self._lock = threading.Lock()

    def take(self, asked: CallRecord) -> CallRecord | None:
        """Return the first unused call with the same request, and prefer one that is equal."""
        given = _compared(asked)
        with self._lock:
            candidates = self._candidates(asked)
            equal = (each for each in candidates if _compared(each) == given)
            alike = (each for each in candidates if self._is_alike(_compared(each), given))
            if not (found := next(equal, None) or next(alike, None)):
                return None
            self.unused = [each for each in self.unused if each is not found]
        return found if found.request == asked.request else self._reworded(found, asked)

    def nearest(self, asked: CallRecord) -> tuple[CallRecord, Difference] | None:
        """Return the unused call that differs least from this one, and its first difference."""
        compare, given = self._comparison.differences, _compared(asked)
        pairs = [(each, [*compare(_compared(each), given)]) for each in self._candidates(asked)]
        if not pairs:
            return None
        call, differences = min(pairs, key=lambda pair: len(pair[1]))
        return call, differences[0]

    def _reworded(self, call: CallRecord, asked: CallRecord) -> CallRecord:
        """Return the call with a reply that quotes the new request, such as its clone's path."""
        texts = (
            json.dumps(_compared(each), ensure_ascii=False, sort_keys=True)
            for each in (call, asked)
        )
        old, new = ([found[0] for found in self._quoted.finditer(text)] for text in texts)
        changed = dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
        reply = json.dumps(call.response, ensure_ascii=False)
        reply = self._quoted.sub(lambda found: changed.get(found[0], found[0]), reply)
        return call.model_copy(update={"response": json.loads(reply)})

    def _candidates(self, asked: CallRecord) -> list[CallRecord]:
        return [each for each in self.unused if each.kind == asked.kind]

    def _is_alike(self, recorded: Json, given: Json) -> bool:
        for found in self._comparison.differences(recorded, given):
            if not (self._in_tool_results and _is_in_a_tool_result(found.field, given)):
                return False
            if any(self._in_tool_results.differences(found.recorded, found.given)):
                return False
        return True


def not_discarded(calls: Sequence[CallRecord]) -> Sequence[CallRecord]:
    """Return the calls after the last note that discards those before it."""
    notes = (at + 1 for at, call in enumerate(calls) if call.is_note and call.response == DISCARD)
    return calls[max(notes, default=0) :]


def for_a_resume(calls: Sequence[CallRecord]) -> RecordedCalls:
    """Match the calls of a turn that runs again. A wrong match here would give a wrong result.

    So ids and dates count. So does a time outside a tool's result: it may be what is asked about.
    """
    own = re.compile(_RUN_FOLDER)
    times = re.compile(f"{_CLOCK}|{_DURATIONS}")

    def mask(text: str) -> str:
        return own.sub("", _OF_ONE_LAUNCH.sub("", text))

    looser = Comparison(lambda text: times.sub("", mask(text)))
    return RecordedCalls(calls, Comparison(mask), own, looser)


class RerunRules:
    """What may differ in a rerun: ids, times, the starts of `local_paths`, and what is ignored."""

    def __init__(self, local_paths: re.Pattern[str], ignore: Iterable[str]) -> None:
        self._quoted = re.compile(f"{local_paths.pattern}|{_IDS}")
        varying = re.compile(f"{self._quoted.pattern}|{_RUN_FOLDER}|{_TIMES}|{_DURATIONS}")
        self.comparison = Comparison(lambda t: varying.sub("", _OF_ONE_LAUNCH.sub("", t)), ignore)
        self.with_times = Comparison(lambda text: self._quoted.sub("", text), ignore)
        """For what the user gives, where a date is data."""

    def match(self, calls: Sequence[CallRecord]) -> RecordedCalls:
        return RecordedCalls(calls, self.comparison, self._quoted)


def _compared(call: CallRecord) -> Json:
    left_out = PROTOCOLS[call.protocol].transport_fields if call.protocol in PROTOCOLS else ()
    fields = {key: value for key, value in call.request.items() if key not in left_out}
    return {"model": call.model, **fields} if call.model else fields


def _is_in_a_tool_result(field: str, request: Json) -> bool:
    value: Any = request
    for key, index in re.findall(r"([^.\[\]]+)|\[(\d+)\]", field):
        try:
            value = value[key or int(index)]
        except (LookupError, TypeError):
            return False
        if isinstance(value, dict) and (
            value.get("role") in ("tool", "function")
            or str(value.get("type")).endswith(("tool_result", "_call_output"))
            or value.keys() & {"functionResponse", "function_response"}
        ):
            return True
    return False
