"""The repeat guard of a workflow, which stops a cycle whose model calls bring nothing new.

A call is new if the model was told something, or said something, that no earlier call had. What
the model was told is new unless it is made of earlier requests and replies. So a loop over many
documents never repeats, however alike its replies are.
"""

import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from handrail.models import Json
from handrail.rules.caps import STALE_REPLIES
from handrail.rules.repeats import FEWEST_WORDS, is_edit, words_in

_NAMES_AN_ID = re.compile(r"(.*_)?id|.*Id|(thought)?_?[sS]ignature|encrypted_content")
_RECENT_LINES = 200


class CycleGuard:
    """Remembers what the model calls of a run have said, and which nodes go round in circles."""

    def __init__(self, min_novelty: float) -> None:
        self._least, self._lock = min_novelty, threading.Lock()
        self._seen: set[int] = set()
        """The hashes of texts, lines and words."""
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)
        """The latest lines of replies, which a prompt may quote in the middle of its own lines."""
        self._last_reply: dict[str, str] = {}
        self._last_visit: dict[tuple[int, str], str] = {}
        self._stale_visits: defaultdict[int, dict[str, int]] = defaultdict(dict)

    def is_new(self, node: str, request: Json, reply: str) -> bool:
        """Take note of a node's model call, and return whether it brought something new."""
        with self._lock:
            texts = [text for text in _texts_in(request) if self._learn(text)]
            news = [self._is_new_line(line) for text in texts for line in text.splitlines()]
            return self._is_new_reply(node, reply) or any(news)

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
        return is_new_visit and self._stale_visits[invocation].get(node, 0) >= STALE_REPLIES

    def _is_new_line(self, line: str) -> bool:
        if not self._learn(line := f"line {line.strip()}"):
            return False
        own = line
        for quoted in sorted(filter(line.__contains__, self._recent), key=len, reverse=True):
            own = own.replace(quoted, "")
        return own == line or self._learn(own)

    def _is_new_reply(self, node: str, reply: str) -> bool:
        earlier, self._last_reply[node] = self._last_reply.get(node, ""), reply
        for line in filter(None, map(str.strip, reply.splitlines())):
            self._learn(f"line {line}")
            if len(line.split()) >= FEWEST_WORDS // 2:  # a shorter one may be there by chance
                self._recent.append(line)
        words = set(words_in(reply))
        forms = {form for word in words for form in word}
        unseen = {form for form in forms if self._learn(f"word {form}")}
        new = list(filter(unseen.issuperset, words))
        if not self._learn(f"reply {reply}"):
            return False
        is_too_short_to_tell = len(words) < FEWEST_WORDS
        has_new_figure = any(map(str.isdigit, "".join(word[0] for word in new)))
        has_new_words = has_new_figure or len(new) >= self._least * len(words)
        return is_too_short_to_tell or has_new_words or bool(earlier and is_edit(earlier, reply))

    def _learn(self, text: str) -> bool:
        is_new = hash(text) not in self._seen
        self._seen.add(hash(text))
        return is_new


def _texts_in(value: Any, name: str = "") -> Iterator[str]:
    """Yield what a request tells the model, apart from the model's own earlier messages."""
    if isinstance(value, dict):
        is_own = value.get("role") in ("assistant", "model") or value.get("type") == "function_call"
        for key, item in () if is_own else value.items():
            if not _NAMES_AN_ID.fullmatch(key):
                yield from _texts_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, name)
    else:
        yield value if isinstance(value, str) else f"{name}={value}"
