"""The repeat guard. It compares work, never the words around it or a check's output."""

import json
from hashlib import blake2b

from handrail.state import Receipt, StateView, Transfer, read_arrival


def is_in_sight(view: StateView, task_id: str) -> bool:
    """With no workspace, a task that writes files does work which the runtime cannot compare."""
    return view.head is not None or not view.task(task_id).writes


def fingerprint(view: StateView, task_id: str, *event: str, with_output: bool = False) -> str:
    """Names an event, such as being refused, together with the task's latest work."""
    index = view.progress(task_id).work
    change = None if index is None else view.receipt(index).change
    work = view.work(index)
    # Where the work is files, the output is only the agent's account of it.
    is_files = change is not None and bool(view.task(task_id).writes)
    substance = [
        change and change.digest,
        view.output(task_id) if with_output or not is_files else None,
        work and work.shared,
        view.parts(task_id) if view.progress(task_id).replans else None,
    ]
    text = json.dumps([task_id, view.progress(task_id).retries, event, substance], sort_keys=True)
    return blake2b(text.encode(), digest_size=12).hexdigest()


def move(view: StateView, receiver: str) -> str:
    """The fingerprint of the transfer in the latest receipt."""
    receipt = view.receipt()
    return fingerprint(view, receipt.task_id, "moved", receipt.role, receiver, with_output=True)


def cycle(view: StateView, receiver: str) -> list[str] | None:
    """The roles that the task went round, if it has made this very move before."""
    first = view.state["seen"].get(move(view, receiver))
    task_id = view.receipt().task_id
    if first is None or not is_in_sight(view, task_id):
        return None
    ours = (stored for stored in view.state["arrivals"][first:] if stored.get("task_id") == task_id)
    return [
        arrival.role
        for arrival in map(read_arrival, ours)
        if isinstance(arrival, Receipt) and isinstance(arrival.returned, Transfer)
    ]
