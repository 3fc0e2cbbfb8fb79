"""A command whose failure the shell drops, so that the check around it is green over red work."""

import re
from itertools import pairwise, takewhile

from handrail.runtime.checks import stops_at_a_failure
from handrail.runtime.preflight.steps import KEYWORDS, SETTINGS, simple_commands

_JUDGE_NOTHING = {*SETTINGS, "echo", "printf", "true", "sleep", "mkdir", "touch", "rm"}
_PASS_ANYTHING = {"tail", "head", "tee", "cat"}
_IS_MEANT = re.compile(r"\$\?|set \+e")


def unheeded(check: str) -> str | None:
    if _IS_MEANT.search(check):
        return None
    stops = stops_at_a_failure(check) or "set -e" in check
    plain = takewhile(lambda each: each[0][0] not in {*KEYWORDS, "{"}, simple_commands(check))
    before_and = None
    for (words, ending), (following, its_ending) in pairwise(plain):
        command = " ".join(words) if _judges(words) else None
        if ending == "&&":
            before_and = before_and or command
        elif ending == "|":
            is_swallowed = following[0] in _PASS_ANYTHING and its_ending != "|"
            if command and is_swallowed and "pipefail" not in check:
                return command
        elif before_and:  # not even `set -e` heeds it, nor a `!`
            return before_and
        elif command and (not stops or words[0] == "!"):
            return command
    return None


def _judges(words: list[str]) -> bool:
    return words[0] not in _JUDGE_NOTHING and not all("=" in word for word in words)
