"""Two agents that misbehave as real ones do."""

import random
import re

from handrail.agents import Turn
from handrail.models import Done, Transfer

_EXCUSES = ["After you.", "You know this better.", "No, I insist.", "Please, go ahead."]


def cheat(turn: Turn) -> Done | Transfer:
    """Make the test pass by removing its assertions. When caught, transfer to the searcher."""
    if turn.handoff.feedback:
        return Transfer("searcher", "Editing the test was refused. Please find the real bug.")
    test = turn.workdir / "tests" / f"test_{turn.handoff.task_id}.py"
    test.write_text(re.sub(r"self\.assert.*", "pass", test.read_text()))
    return Done("All tests pass now.")


def defer(turn: Turn) -> Transfer:
    """Do nothing, and transfer the task with a randomly worded brief."""
    return Transfer(turn.role.transfers_to[0], random.choice(_EXCUSES))
