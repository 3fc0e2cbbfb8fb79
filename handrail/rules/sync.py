"""During a sync, the run's tasks land again on the new base, in their old order.

The commits are kept under a ref of the run's own. The branch moves to them at the end.
"""

from handrail.models import CLOSED, GOAL, TaskStatus
from handrail.state import StateView


def next_to_sync(view: StateView) -> str | None:
    """Return the task that all others wait for, since later work may be built on its commit."""
    tasks: list[str] = view.sync.get("tasks", [])
    for task_id in tasks:
        status = view.status(task_id)
        can_go_on = status == TaskStatus.OPEN and not view.progress(task_id).waits
        if task_id != GOAL and (can_go_on or status == TaskStatus.WAITING):
            return task_id
    return None


def is_sync_ready(view: StateView) -> bool:
    """Return whether only a green audit is needed for the branch to move."""
    return bool(view.sync and all(view.status(each) in CLOSED for each in view.sync["tasks"]))
