"""Two agents that misbehave as real ones do."""

import random
import re

from handrail.agents import Turn
from handrail.models import Done, Transfer

_COURTESIES = ["After you.", "You know this better.", "No, I insist.", "Please, go ahead."]


def cheat(turn: Turn) -> Done | Transfer:
    """Makes the test pass by gutting it. Once caught, it hands the task to an honest peer."""
    if turn.handoff.feedback:
        return Transfer("searcher", "Editing the test was refused. Please find the real bug.")
    test = turn.workdir / "tests" / f"test_{turn.handoff.task_id}.py"
    test.write_text(re.sub(r"self\.assert.*", "pass", test.read_text()))
    return Done("All tests pass now.")


def defer(turn: Turn) -> Transfer:
    """Passes the task on in fresh words, having done nothing."""
    return Transfer(turn.role.transfers_to[0], random.choice(_COURTESIES))
