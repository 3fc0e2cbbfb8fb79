"""Take landings back in the state: for a sync, for a retry of accepted work, or for the audit."""

from handrail.errors import plural
from handrail.models import GOAL, Kind, Lease, Reason, TaskStatus
from handrail.models.events import Sync
from handrail.models.progress import DROPPED
from handrail.nodes.people import retry_landed, withdraw_question
from handrail.nodes.steering import ALWAYS_KEPT, restart_task
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft


def begin_sync(draft: Draft, sync: Sync, retries: dict[str, str]) -> None:
    """Take landings back, so that they are made again. The caller builds the queue again."""
    for lease in map(Lease.model_validate, draft.open_leases()):  # they began on the old head
        draft.revoke(lease)
    landings, staying = draft.landings(), {*sync.merged, *sync.kept}
    landed = [each.task_id for each in landings if each.task_id not in staying]
    place = f"{sync.name} at {sync.onto}"
    if kept := [each for each in landings if each.task_id in sync.kept]:
        draft.writes["head"] = place = kept[-1].head
    text = f"{plural(len(landed), 'task')} will land again, on {place}"
    draft.log(Kind.SYNCED, Reason("begun", text, onto=sync.onto, tasks=landed))
    for task_id in sync.merged:
        draft.patch(task_id, landing=None)
        draft.log(Kind.SYNCED, Reason("merged", f"{sync.name} has merged its work"), task_id)
    for task_id in landed:
        take_landing_back(draft, task_id)
    for task_id in filter(retries.__contains__, landed):
        retry_landed(draft, task_id, retries[task_id])
        invalidate_dependants(draft, task_id)
    if GOAL in draft.state["tasks"] and draft.status(GOAL) == TaskStatus.ACCEPTED:
        restart_task(draft, GOAL, *ALWAYS_KEPT)
        landed.append(GOAL)
    unfinished = draft.sync["tasks"] if draft.sync else []  # of an earlier sync
    tasks = list(dict.fromkeys([*landed, *unfinished]))
    draft.writes |= {"sync": {"tip": sync.tip, "tasks": tasks}, "audit": "due"}


def end_sync(draft: Draft) -> None:
    draft.writes["sync"] = {}
    draft.log(Kind.SYNCED, Reason("moved", f"all is green, so the branch is at {draft.head}"))


def take_landing_back(draft: Draft, task_id: str) -> None:
    transition(draft, task_id, TaskEvent.UNDO, landing=None)
    draft.merge("shared", {str(draft.progress(task_id).work): None})


def invalidate_dependants(draft: Draft, undone: str) -> None:
    """Send the work that was built on a task back to its workers, unless the base has it."""
    failure = f"task {undone!r}, which this work was built on, was undone; see its new output"
    for later in draft.downstream(undone):
        stays = draft.status(later) in DROPPED or draft.is_merged(later)
        if draft.progress(later).leases and not stays:
            withdraw_question(draft, later)
            transition(
                draft, later, TaskEvent.INVALIDATE, reviewers=[], owns=False, failure=failure
            )
