"""Find the recorded reply to a request, and say how the request differs if there is none."""

import json
import re
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import zip_longest
from operator import eq
from typing import Any, NamedTuple

from handrail.calls.dates import DATE, Period, has_moved_with_the_clock
from handrail.calls.protocols import PROTOCOLS
from handrail.errors import InputError
from handrail.models import CallRecord, Json
from handrail.models.calls import is_system_field, is_system_message

_CLOCK = (
    r"(?<![\d:])\d\d?:\d\d:\d\d(?:[.,]\d+)?\b"
    r"|(?<=[A-Z][a-z]{2} [ \d]\d )\d\d:\d\d\b(?!:)"  # as `ls -l` prints it
)
_DURATIONS = r"\b(?:\d+m)?\d+\.\d+ ?(?:m?s|secs?|seconds)\b|\b\d+ ?ms\b"
_TIMES = re.compile(f"{_CLOCK}|{_DURATIONS}")
_TIME_OF_A_FILE = re.compile(r"\b[A-Z][a-z]{2} [ \d]\d \d\d:\d\d(?= \S)")  # in `ls -l`
_IDS = (
    r"(?i:(?<![\da-z])[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b)"
    r"|(?<![\da-zA-Z])(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{12,}\b|\b0x[\da-f]{6,}\b"
    r"|(?<=-)\d{4}-\d{4}-[\da-f]{6}\b"  # the end of a run's id
)
_RUN_FOLDER = r"handrail-[0-9a-f]{16}/\w+"  # it holds a clone, or temporary files
_OF_ONE_LAUNCH = (
    r"handrail-[0-9a-f]{16}-tmp[\w-]{8}|\.gemini/tmp/[\w-]+"  # folders named after the clone
    r"|(?<=_)\d{13}(?=_\d)|PGID: \d+"  # in Gemini CLI's tool calls and results
)
"""Matches what coding agents add to their requests, and change each time that they start."""
_HAS_NO_EFFECT = re.compile(r"(.*\.)?cache_control|input\[\d+\]\.id", re.DOTALL)
"""Matches the mark for a provider's cache, which moves, and the ids that Codex gives its items."""
_TODAY = r"(?i:today(?:'s date)?|current date)(?: is|:) "
DISCARD = {"discards_replies": True}


class Difference(NamedTuple):
    field: str
    recorded: Any
    given: Any


class Comparison:
    """Compares JSON values, apart from what changes from run to run.

    Args:
        mask: Gives what is compared of a text.
        ignore: Regular expressions. Each is for text to leave out, and for fields to leave out:
            those whose whole name or dotted path it matches.
        is_same: Compares two results of `mask`.
    """

    def __init__(
        self,
        mask: Callable[[str], Any],
        ignore: Iterable[str] = (),
        is_same: Callable[[Any, Any], bool] = eq,
    ) -> None:
        try:
            self._ignored = patterns = [re.compile(pattern) for pattern in ignore]
        except re.error as error:
            raise InputError(f"{error.pattern!r} is not a regular expression: {error}") from None

        @lru_cache(maxsize=4096)  # each request of a conversation repeats the same texts
        def masked(text: str) -> Any:
            for pattern in patterns:  # `self` here would make a reference cycle
                text = pattern.sub("", text)
            return mask(text)

        self._masked, self._is_same = masked, is_same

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
        return are_texts and self._is_same(self._masked(recorded), self._masked(given))


class RecordedCalls:
    """The recorded calls that one turn may be answered from. Each is used once, in any order."""

    def __init__(
        self, calls: Sequence[CallRecord], comparison: Comparison, quoted: re.Pattern[str]
    ) -> None:
        """`quoted` matches what a reply may quote from its request, and what may have changed."""
        self.unused, self._comparison, self._quoted = list(calls), comparison, quoted
        self._lock = threading.Lock()

    def take(self, asked: CallRecord) -> CallRecord | None:
        """Return the first unused call with the same request, and prefer one that is equal."""
        given = _compared(asked)
        with self._lock:
            candidates = self._candidates(asked)
            equal = (each for each in candidates if _compared(each) == given)
            alike = (each for each in candidates if self._is_alike(each, given))
            if not (found := next(equal, None) or next(alike, None)):
                return None
            self.unused = [each for each in self.unused if each is not found]
        return found if found.request == asked.request else self._reworded(found, asked)

    def forget(self, node_ids: Container[str]) -> None:
        """Leave out the calls of these nodes, which have finished and so will not ask again."""
        with self._lock:
            self.unused = [each for each in self.unused if each.node_id not in node_ids]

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

    def _is_alike(self, recorded: CallRecord, given: Json) -> bool:
        return not any(self._comparison.differences(_compared(recorded), given))


class ReusableCalls(RecordedCalls):
    """The calls of a turn that starts again. A wrong match here would give a wrong result.

    So ids and dates count. So does a time outside a tool's result: it may be what is asked about.
    Only today's date may differ, where it is called that or is in the system prompt.
    """

    def __init__(self, calls: Sequence[CallRecord]) -> None:
        varying = re.compile(rf"{_OF_ONE_LAUNCH}|{_RUN_FOLDER}|{_TODAY}{DATE}")
        comparison = Comparison(lambda text: varying.sub("", text))
        super().__init__(_reusable(calls), comparison, re.compile(_RUN_FOLDER))
        self.cut_off = [call for call in calls if call.cut_at]
        self._in_tool_results = Comparison(lambda text: _TIMES.sub("", varying.sub("", text)))
        self._in_system_prompt = Comparison(
            lambda text: re.split(f"({DATE})", varying.sub("", text)),
            is_same=partial(_have_same_dates, then=None),
        )

    def highest_cut(self, asked: CallRecord) -> int:
        """Return the highest output limit of ours that has cut this request's reply off, or 0."""
        given = _compared(asked)
        same = (call for call in self.cut_off if self._is_alike(call, given))
        return max((call.cut_at or 0 for call in same), default=0)

    def _is_alike(self, recorded: CallRecord, given: Json) -> bool:
        if recorded.kind == "function":
            return call_key(recorded.request) == call_key(given)
        return all(
            self._is_only_the_clock(found, given)
            for found in self._comparison.differences(_compared(recorded), given)
        )

    def _is_only_the_clock(self, found: Difference, request: Json) -> bool:
        tables = list(_tables_around(found.field, request))
        if is_system_field(found.field) or any(map(is_system_message, tables)):
            return not any(self._in_system_prompt.differences(found.recorded, found.given))
        is_in_a_result = any(map(_is_tool_result, tables))
        return is_in_a_result and not any(
            self._in_tool_results.differences(found.recorded, found.given)
        )


class RerunRules:
    """What may differ in a rerun: ids, times, the starts of `local_paths`, and what is ignored.

    A date may differ only if it has moved with the clock since `then`.
    """

    def __init__(
        self, local_paths: re.Pattern[str], ignore: Iterable[str], then: Period | None
    ) -> None:
        self._quoted = re.compile(f"{local_paths.pattern}|{_IDS}")
        self._varying = re.compile(f"{self._quoted.pattern}|{_RUN_FOLDER}")
        self.comparison = Comparison(self._parts, ignore, partial(_have_same_dates, then=then))
        self.without_dates = Comparison(lambda text: self._parts(text)[::2], ignore)
        self.with_times = Comparison(lambda text: self._quoted.sub("", text), ignore)
        """For what the user gives, where a date is data."""

    def match(
        self, calls: Sequence[CallRecord], comparison: Comparison | None = None
    ) -> RecordedCalls:
        return RecordedCalls(calls, comparison or self.comparison, self._quoted)

    def _parts(self, text: str) -> list[str]:
        """Split a text, so that every second part is a date."""
        parts = re.split(f"({DATE})", self._varying.sub("", re.sub(_OF_ONE_LAUNCH, "", text)))
        parts[::2] = [_TIMES.sub("", _TIME_OF_A_FILE.sub("", each)) for each in parts[::2]]
        return parts


def _have_same_dates(recorded: list[str], given: list[str], then: Period | None) -> bool:
    """Compare two texts that are split so that every second part is a date."""
    return recorded[::2] == given[::2] and all(
        old == new or has_moved_with_the_clock(old, new, then)
        for old, new in zip(recorded[1::2], given[1::2], strict=True)
    )


def call_key(request: Json) -> str:
    """Return a hash of a durable function's name and arguments, without the clone's path."""
    text = re.sub(_RUN_FOLDER, "", json.dumps(request, sort_keys=True))
    return blake2b(text.encode(), digest_size=12).hexdigest()


def not_discarded(calls: Sequence[CallRecord]) -> list[CallRecord]:
    """Return the calls after the last note that discards replies. A function's result stays."""
    notes = (at + 1 for at, call in enumerate(calls) if call.is_note and call.response == DISCARD)
    start = max(notes, default=0)
    return [*filter(is_result_of_a_function, calls[:start]), *calls[start:]]


def is_result_of_a_function(call: CallRecord) -> bool:
    return call.kind == "function" and call.is_reusable


def handled_errors(calls: Sequence[CallRecord]) -> set[int]:
    """Return the `id` of each error that a turn must get again, to reach the results after it.

    That is a model's error before a fallback, and a durable function's that the turn got past.
    """
    replies, handled = [call for call in calls if call.is_reusable], set()
    has_fallen_back = has_gone_on = False
    for call in reversed(calls):
        if call.kind == "function" and call.is_error and has_gone_on:
            handled.add(id(call))
        elif call.kind == "model" and call.is_error and has_fallen_back:
            is_retried = _compared(call) in map(_compared, replies)
            handled.update(() if is_retried else [id(call)])
        has_fallen_back |= call.is_fallback
        has_gone_on = (has_gone_on or call.is_reusable) and not call.is_first
    return handled


def _reusable(calls: Sequence[CallRecord]) -> list[CallRecord]:
    """Leave out the calls inside a durable function that has finished, and so will not run."""
    calls = not_discarded(calls)
    finished, kept, errors = set[str](), [], handled_errors(calls)
    for call in reversed(calls):
        if (call.is_reusable or id(call) in errors) and finished.isdisjoint(call.inside):
            kept.append(call)
            finished.update([call_key(call.request)] if call.kind == "function" else ())
    return kept[::-1]


def _compared(call: CallRecord) -> Json:
    protocol = PROTOCOLS.get(call.protocol)
    fields = protocol.comparable(call.request) if protocol else call.request
    # A LangChain model that wraps a call can have the very same fields as that call.
    return {"model": call.model, **fields, "protocol": call.protocol} if call.model else fields


def _tables_around(field: str, request: Json) -> Iterator[Json]:
    """Yield each dict on the way from the request to one of its fields."""
    value: Any = request
    for key, index in re.findall(r"([^.\[\]]+)|\[(\d+)\]", field):
        try:
            value = value[key or int(index)]
        except (LookupError, TypeError):
            return
        if isinstance(value, dict):
            yield value


def _is_tool_result(table: Json) -> bool:
    return (
        table.get("role") in ("tool", "function")
        or str(table.get("type")).endswith(("tool_result", "_call_output"))
        or not table.keys().isdisjoint({"functionResponse", "function_response"})
    )
