"""Find the edits that were dropped from a task's work, and that no later turn has made again.

An edit is dropped if the task may not change the file, or if other work has changed the same lines.
The task's other edits are kept, so without this they could land as if they were the whole work.
"""

from collections.abc import Iterator
from typing import NamedTuple

from handrail.models import Change
from handrail.state import StateView


class Conflict(NamedTuple):
    """The latest conflict of a task, after which some files were not edited again."""

    files: list[str]
    turn: int
    """The index of the first receipt that lacks those edits."""
    base: str
    """The commit that those edits were made on."""
    kept: set[str]
    """The task's files that had no conflict."""

    def is_ignored_by(self, change: Change) -> bool:
        """Return whether the change has no file but those that were kept from before."""
        return _landable(change) <= self.kept


def dropped_files(view: StateView, task_id: str) -> list[str]:
    since, made_again = view.progress(task_id).restarted_at, _edited_by_parts(view, task_id)
    dropped = set[str]()
    for index, change in _changes(view, task_id):
        made_again |= _landable(change)
        if index > since:
            dropped |= {*change.forbidden, *change.conflicts} - made_again
    return sorted(dropped)


def open_conflict(view: StateView, task_id: str) -> Conflict | None:
    since, made_again = view.progress(task_id).restarted_at, _edited_by_parts(view, task_id)
    changes = _changes(view, task_id)
    for index, change in changes:
        made_again |= _landable(change)
        if index > since and (files := sorted({*change.conflicts} - made_again)):
            _, before = next(changes)
            return Conflict(files, index, before.base, _landable(before) - {*change.conflicts})
    return None


def _edited_by_parts(view: StateView, task_id: str) -> set[str]:
    """Return the files that the task has left to its own parts, whose edits replace its own."""
    files = set[str]()
    for part in view.parts(task_id):
        files |= _edited_by_parts(view, part)
        if view.commit_of(part) and (change := view.change(part)):
            files |= _landable(change)
    return files


def _landable(change: Change) -> set[str]:
    return {*change.files} - {*change.forbidden}


def _changes(view: StateView, task_id: str) -> Iterator[tuple[int, Change]]:
    """Yield the change of each of the task's turns with its event's index, latest first."""
    for index in range(view.progress(task_id).edits or 0, 0, -1):
        stored = view.state["arrivals"][index]
        if stored.get("task_id") == task_id and "change" in stored:
            yield index, Change.model_validate(stored["change"])
        if stored.get("lease_id") == f"{task_id}/1" and stored["kind"] == "receipt":
            return
