"""The repeat guard of a workflow, which stops a cycle whose model calls bring nothing new.

A call is new if its node has not made that request before, or if the reply says something that no
reply has. The replies that a request quotes as the conversation so far do not count as a part of
it. So a loop over many documents goes on, however alike its replies are.
"""

import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from handrail.models import Json
from handrail.models.calls import is_system_field, is_system_message
from handrail.rules.repeats import FEWEST_WORDS, is_edit, words_in

STALE_VISITS = 5
"""It is more than a team's, as a list may have a few equal items, and an agent may poll a job."""

_NAMES_AN_ID = re.compile(r"(.*_)?id|.*Id|(thought)?_?[sS]ignature|encrypted_content")
_TIME_OF_DAY = re.compile(r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?")
_RECENT_LINES = 200


@dataclass
class _Caller:
    """What one node has asked and been told."""

    requests: set[int] = field(default_factory=set)
    own_part: dict[int, int] = field(default_factory=dict)
    """By the hash of each line that it has sent, the hash of that line without its quotes."""
    last_call: int | None = None
    last_reply: str = ""


class CycleGuard:
    """Remembers what the model calls of a run have said, and which nodes go round in circles."""

    def __init__(self, min_novelty: float) -> None:
        self._least, self._lock, self._calls = min_novelty, threading.Lock(), 0
        self._said: set[int] = set()
        """The hashes of all replies and of their words."""
        self._recent: deque[tuple[int, str]] = deque(maxlen=_RECENT_LINES)
        """The latest lines of replies, each with the number of its call."""
        self._callers: defaultdict[str, _Caller] = defaultdict(_Caller)
        self._last_visit: dict[tuple[int, str], str] = {}
        self._stale_visits: defaultdict[int, dict[str, int]] = defaultdict(dict)

    def is_new(self, node: str, request: Json, reply: str) -> bool:
        """Take note of a node's model call, and return whether it brought something new."""
        with self._lock:
            caller, self._calls = self._callers[node], self._calls + 1
            news = self._is_new_request(caller, request), self._is_new_reply(caller, reply)
            caller.last_call, caller.last_reply = self._calls, reply
            self._recent += ((self._calls, line) for line in _lines(reply))
            return any(news)

    def note_visit(self, invocation: int, node: str, superstep: str, *, is_new: bool) -> None:
        """Take note of a node that has called a model. Runs in one superstep are one visit."""
        with self._lock:
            stale, before = self._stale_visits[invocation], self._last_visit.get((invocation, node))
            self._last_visit[invocation, node] = superstep
            if is_new:
                stale.clear()
            elif before not in (None, superstep):
                stale[node] = stale.get(node, 0) + 1

    def is_repeating(self, invocation: int, node: str, superstep: str) -> bool:
        """Return whether a node's last visits brought nothing new, so that it needs no other."""
        is_new_visit = self._last_visit.get((invocation, node)) != superstep
        return is_new_visit and self._stale_visits[invocation].get(node, 0) >= STALE_VISITS

    def _is_new_request(self, caller: _Caller, request: Json) -> bool:
        since = caller.last_call or self._calls
        replies = sorted({line for call, line in self._recent if call >= since}, key=len)[::-1]
        parts = []
        for line in (line for text in _texts_in(request) for line in _lines(text)):
            if hash(line) not in caller.own_part:
                quoted = next((each for each in replies if line.endswith(each)), "")
                caller.own_part[hash(line)] = hash(line.removesuffix(quoted))
            parts.append(caller.own_part[hash(line)])
        return _learn(caller.requests, tuple(dict.fromkeys(parts)))

    def _is_new_reply(self, caller: _Caller, reply: str) -> bool:
        words = set(words_in(reply))
        forms = {form for word in words for form in word}
        unseen = {form for form in forms if _learn(self._said, ("word", form))}
        new = list(filter(unseen.issuperset, words))
        if not _learn(self._said, ("reply", reply)):
            return False
        is_too_short_to_tell = len(words) < FEWEST_WORDS
        has_new_figure = any(map(str.isdigit, "".join(word[0] for word in new)))
        has_new_words = has_new_figure or len(new) >= self._least * len(words)
        is_revision = caller.last_reply and is_edit(caller.last_reply, reply)
        return is_too_short_to_tell or has_new_words or bool(is_revision)


def _learn(seen: set[int], value: object) -> bool:
    is_new = hash(value) not in seen
    seen.add(hash(value))
    return is_new


def _lines(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, text.splitlines()))


def _texts_in(value: Any, path: str = "", *, is_system: bool = False) -> Iterator[str]:
    """Yield what a request tells the model, apart from its own earlier messages, and the clock."""
    is_system |= is_system_field(path)
    if isinstance(value, dict):
        is_system |= is_system_message(value)
        is_own = value.get("role") in ("assistant", "model") or value.get("type") == "function_call"
        for key, item in () if is_own else value.items():
            if not _NAMES_AN_ID.fullmatch(key):
                yield from _texts_in(item, f"{path}{key}.", is_system=is_system)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, path, is_system=is_system)
    elif isinstance(value, str):
        yield _TIME_OF_DAY.sub("", value) if is_system else value
    else:
        yield f"{path}={value}"
