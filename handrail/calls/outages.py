"""Decide whether a provider's error is waited out, or reaches the agent so that it can fall back.

Whether the user's code has a fallback cannot be known beforehand. So it gets the error once. If it
then fails, or ends with no model's answer, it starts again, and waits from then on.
"""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from handrail.calls.errors import ProviderError, causes_of, from_exception

QUIET_RETRIES = 3
"""How often a call is retried before the agent's code gets the error, or a warning is logged."""
_MAX_SAME_ERRORS = 20  # an agent that repeats one request so often is only retrying


@dataclass
class Outage:
    """The errors of one model at one address, since its last reply."""

    waited_for: ProviderError | None = None
    """The latest error, if a turn waits because of it."""
    is_announced: bool = False
    passed_to: set[str] = field(default_factory=set)
    """The roles whose own code has been given one of the errors."""


class Outages:
    """The outages of one run, by `ProviderError.source`."""

    def __init__(self) -> None:
        self.without_fallback: set[tuple[str, str]] = set()
        """Each caller that has failed on a provider's error, with the source of that error."""
        self._by_source: dict[str, Outage] = {}
        self._lock = threading.Lock()

    def of(self, error: ProviderError) -> Outage:
        with self._lock:
            return self._by_source.setdefault(error.source, Outage())

    def end(self, source: str) -> None:
        with self._lock:
            self._by_source.pop(source, None)

    def waited_for(self) -> list[str]:
        """Describe the errors that turns are waiting out."""
        with self._lock:
            return [str(each.waited_for) for each in self._by_source.values() if each.waited_for]


class PassedError(NamedTuple):
    error: ProviderError
    caller: str


class PassedErrors:
    """The providers' errors that the code of one turn, or of one node, has been given."""

    def __init__(self, outages: Outages, role: str, caller: str) -> None:
        """`caller` names the code, and stays the same when it starts again."""
        self._outages, self._role, self._caller = outages, role, caller
        self.may_be_handled = bool(role)
        """Whether the agent is the user's own code, which may have a fallback."""
        self.latest: PassedError | None = None
        self.is_swallowed = False
        """Whether no model has answered since an error that the code did not ask to handle."""
        self._has_fallen_back = False
        self._by_request = Counter[tuple[str, int]]()
        self._from_inner_nodes: list[tuple[BaseException, PassedError]] = []

    @property
    def unhandled(self) -> PassedError | None:
        """The error that is to blame if the code fails."""
        return None if self._has_fallen_back else self.latest

    def take(self, error: ProviderError, failures: int, prompt: str, *, has_fallback: bool) -> bool:
        """Return whether the code gets the error now, after this many failures of one call."""
        outage, request = self._outages.of(error), (error.source, hash(prompt))
        has_none = (self._caller, error.source) in self._outages.without_fallback
        if has_none or self._by_request[request] >= _MAX_SAME_ERRORS:
            return False
        # A retry cannot mend a `stop`, and one after a timeout would be charged.
        is_due = error.remedy == "stop" or error.is_timeout or failures > QUIET_RETRIES
        is_due |= self._role in outage.passed_to
        if not (has_fallback or (is_due and self.may_be_handled)):
            return False
        self._by_request[request] += 1
        self.latest, self._has_fallen_back = PassedError(error, self._caller), False
        self.is_swallowed = not (has_fallback or error.is_timeout)  # a timeout is the code's own
        outage.passed_to.add(self._role)
        outage.waited_for = None
        return True

    def take_again(self, source: str) -> bool:
        """Return whether code that has started again gets a recorded error of this source."""
        if (self._caller, source) in self._outages.without_fallback:
            return False
        error = ProviderError("retry", "the provider failed", may_be_billed=False, source=source)
        self.latest, self._has_fallen_back = PassedError(error, self._caller), False
        return True

    def note_success_after(self, passed: PassedError, source: str) -> None:
        """Note a reply to a call that began after `passed`. It may be a fallback's."""
        if passed is self.latest:
            self.is_swallowed = False
            self._has_fallen_back |= source != passed.error.source or passed.error.remedy == "stop"

    def note_inner_failure(self, raised: BaseException, passed: PassedError) -> None:
        """Note that a node inside this code has failed on `passed`. This code may catch that."""
        self._from_inner_nodes.append((raised, passed))

    def note_exception(self, raised: BaseException) -> None:
        """Note what the code raised. If a provider's error led to it, no fallback has helped."""
        causes = set(map(id, causes_of(raised, with_context=True)))
        if inner := next((p for each, p in self._from_inner_nodes if id(each) in causes), None):
            self.latest, self._has_fallen_back = inner, False
        elif self._has_fallen_back and from_exception(raised).remedy != "none":
            self._has_fallen_back = False
