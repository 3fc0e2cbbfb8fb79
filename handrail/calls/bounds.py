"""Bound a call's tokens before it is made, from its size and from the calls before it.

No token is shorter than a byte, so the size of a request is a safe bound on its input. It is also
about four times too high. But a word that the provider has counted once has the same tokens again.
So an earlier request's count, plus the bytes of the words that are new, is a bound too.
"""

import re
import threading
from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high

from handrail.calls.protocols import Outcome, Terms

LARGEST_WINDOW = 1_050_000
"""What is assumed of a model whose context window is not known."""

_WORD = re.compile(r"\s?(?:[^\W\d]{1,24}|\d{1,3}|[^\w\s]{1,8})|\s{1,32}")  # as tokenizers split
_SLACK = 16  # for tokens that join or part where the new words meet the old ones
_LONG_TEXT = 10_000  # characters
_MAX_COUNTED = 4
_MAX_REPLIES = 32
_MAX_RESPONSES = 10_000


@dataclass(frozen=True)
class Input:
    """The text of one request."""

    terms: Terms

    @property
    def is_whole(self) -> bool:
        """Whether the text is all that the model reads, and the provider adds nothing unknown."""
        return not (self.terms.is_open_ended or self.terms.continues)

    @cached_property
    def size(self) -> int:
        return _size(self.terms.text) + self.terms.overhead

    @cached_property
    def words(self) -> Counter[str]:
        return Counter(_WORD.findall(self.terms.text))

    def words_from(self, start: int) -> Counter[str]:
        return Counter(_WORD.findall(self.terms.text, start)) if start else self.words

    def shared_start(self, other: "Input") -> int:
        """Return the length of the start that both texts have, in whole words."""
        ours, theirs = self.terms.text, other.terms.text
        end = bisect_left(
            range(len(ours)), True, key=lambda n: not theirs.startswith(ours[: n + 1])
        )
        return len(ours[:end].rpartition(" ")[0].rstrip())

    def bound_by(self, counted: Sequence[tuple["Input", int]]) -> int | None:
        """Bound the tokens by requests whose tokens are known. Return None if there are none."""
        counted = [pair for pair in counted if self.is_whole and pair[0].is_whole]
        for each, tokens in counted:
            # Splitting a long conversation into words is slow, and only its end is new.
            if (start := self.shared_start(each)) > max(_LONG_TEXT, len(self.terms.text) // 2):
                return tokens + self.size_beyond(each, start)
        return min((tokens + self.size_beyond(each) for each, tokens in counted), default=None)

    def size_beyond(self, earlier: "Input", start: int = 0) -> int:
        """Return the bytes of what is new. The texts must be the same before `start`."""
        new = self.words_from(start) - earlier.words_from(start)
        new_words = sum(_size(word) * n for word, n in new.items())
        return new_words + max(self.terms.overhead - earlier.terms.overhead, 0) + _SLACK


class History:
    """What a run's calls have shown about its models and its roles."""

    def __init__(self) -> None:
        self.refused_limits: dict[tuple[str | None, str], int] = {}
        """By URL and model, an output limit that is more than the model can write."""
        self._lock = threading.Lock()
        self._counted: dict[tuple[str, str], list[tuple[Input, int]]] = {}
        """The latest requests with their counts, by model and turn. The turn "" is any turn."""
        self._added_by_server: defaultdict[str, int] = defaultdict(int)
        self._replies = defaultdict[str, deque[int]](lambda: deque(maxlen=_MAX_REPLIES))
        self._responses: OrderedDict[str, int] = OrderedDict()

    def input_bound(self, given: Input, window: int | None) -> int:
        """Return a bound on the input tokens that needs no comparison of words."""
        terms, window = given.terms, window or LARGEST_WINDOW
        earlier = self._responses.get(terms.continues) if terms.continues else 0
        if terms.is_open_ended or earlier is None:
            return window
        return min(given.size + earlier + self._added_by_server[terms.model], window)

    def tight_bound(self, given: Input, turn: str) -> int | None:
        """Bound the input by the turn's counted requests, or the run's. Return None with none."""
        model = given.terms.model
        counted = self._counted.get((model, turn), []) + self._counted.get((model, ""), [])[:1]
        return given.bound_by(counted)

    def usual_reply(self, role: str) -> int:
        return median_high(self._replies[role].copy() or [0])

    def longest_reply(self, role: str) -> int:
        return max(self._replies[role].copy(), default=0)

    def add(self, given: Input, outcome: Outcome, turn: str, role: str) -> None:
        if not outcome.counts:
            return
        terms, read = given.terms, outcome.counts.get("input_tokens", 0)
        written = outcome.counts.get("output_tokens", 0)
        with self._lock:
            if terms.limit != 0:
                self._replies[role].append(written // terms.choices)
            if outcome.id:
                self._responses[outcome.id] = read + written
                if len(self._responses) > _MAX_RESPONSES:
                    self._responses.popitem(last=False)
            if read and given.is_whole:
                added = self._added_by_server  # such as a system prompt of its own
                added[terms.model] = max(added[terms.model], read - given.size)
                for key in ((terms.model, turn), (terms.model, "")):
                    self._counted[key] = [(given, read), *self._counted.get(key, ())][:_MAX_COUNTED]

    def forget(self, turn: str) -> None:
        """Free the texts of a turn that has ended."""
        with self._lock:
            for key in [key for key in self._counted if key[1] == turn]:
                del self._counted[key]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
