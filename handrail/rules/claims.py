"""After a conflict in shared files, the task owns those files, so that it cannot lose again.

Other tasks may still edit them, but do not land until it has. Of two tasks that have lost, the one
that lost first goes first.
"""

import math
from collections.abc import Iterable
from itertools import takewhile

from handrail.models import Stage
from handrail.state import StateView
from handrail.state.stored import LeaseJson, QueueItem, Urgency


def is_held_back(
    view: StateView, task_id: str, leases: Iterable[LeaseJson], queue: list[QueueItem]
) -> bool:
    """Return whether a task's landing, or its next turn after a conflict, must wait for another.

    Only a task whose next try has begun holds others back. So one that waits for a person does not.
    """
    worked = (item[-1] for item in takewhile(lambda item: item[0] <= Urgency.REVIEW, queue))
    others = {*worked, *(lease["task_id"] for lease in leases if "task_id" in lease)} - {task_id}
    rivals = [view.progress(each) for each in others if view.state["frontier"][each].get("claims")]
    if not rivals:
        return False
    progress, edits = view.progress(task_id), view.edits(task_id)
    files = (
        {*(edits.files if edits else ())} if progress.stage == Stage.LAND else {*progress.claims}
    )
    own_turn = progress.claimed_at or math.inf
    return any(each.claimed_at < own_turn and not files.isdisjoint(each.claims) for each in rivals)
