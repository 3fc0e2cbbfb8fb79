"""`Draft`, through which a node builds its update."""

from bisect import bisect_left
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from handrail.models import (
    Charge,
    Entry,
    Goal,
    Json,
    Kind,
    Lease,
    Planned,
    Progress,
    Reason,
    Stage,
    Task,
    TaskStatus,
    Update,
    Usage,
)
from handrail.models.handoff import MessageRef
from handrail.models.spend import NO_USAGE, RoleUsage
from handrail.reducers.merging import merge_by_key, sorted_queue
from handrail.state.stored import LeaseJson, QueueItem
from handrail.state.view import StateView


class Draft(StateView):
    """A `StateView` that also collects a node's writes. The node returns `draft.update()`.

    A task's progress, the queue, the mail and the usage read as if the writes were applied. To
    change a task's status or stage, call `rules.lifecycle.transition`.

    Args:
        state: The state that the node was given. It is never changed.

    Example:
        >>> from handrail.nodes import Draft
        >>> from handrail.state import Kind
        >>> def count_words(state):
        ...     draft = Draft(state)
        ...     task_id = draft.receipt().task_id
        ...     draft.log(Kind.NOTICE, f"{len(draft.output(task_id).split())} words", task_id)
        ...     return draft.update()
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__(state)
        self.writes: Update = {}
        self._patches: dict[str, Json] = {}
        self._progress: dict[str, Progress] = {}
        self._tasks: dict[str, Task] = {}
        self._queued: dict[tuple[Any, ...], bool] = {}

    def update(self) -> Update:
        """Give all the writes, as the value for the node to return."""
        built = {"frontier": self._patches, "queue": self._queue_change()}
        return {**self.writes, **{key: write for key, write in built.items() if write}}

    def log(
        self,
        kind: Kind,
        reason: Reason | str,
        task_id: str | None = None,
        role: str | None = None,
        usage: Usage | None = None,
    ) -> None:
        """Add an entry to the ledger. A plain string gets the code `custom`."""
        step = self.state["step"] + self.writes.get("step", 0)
        entry = Entry.of(step, kind, reason, task_id=task_id, role=role, usage=usage)
        self.writes.setdefault("ledger", []).append(entry.to_json())

    def merge(self, key: str, entries: Mapping[str, Any]) -> None:
        """Write entries of a key that holds a dict."""
        self.writes.setdefault(key, {}).update(entries)

    def count(self, key: str, by: int = 1) -> None:
        self.writes[key] = self.writes.get(key, 0) + by

    def task(self, task_id: str) -> Task:
        if task_id not in self._tasks:
            self._tasks[task_id] = super().task(task_id)
        return self._tasks[task_id]

    def progress(self, task_id: str) -> Progress:
        if task_id not in self._progress:
            self._progress[task_id] = super().progress(task_id)
        return self._progress[task_id]

    def status(self, task_id: str) -> TaskStatus:
        patched = self._patches.get(task_id, {}).get("status")
        return TaskStatus(patched) if patched else super().status(task_id)

    def without(self, task_id: str) -> list[str]:
        patched: list[str] | None = self._patches.get(task_id, {}).get("without")
        return super().without(task_id) if patched is None else patched

    def add_task(self, task_id: str) -> None:
        self._patches[task_id] = {}

    def replan(self, goal: Goal, tasks: Mapping[str, Planned], ended: Iterable[str]) -> None:
        """Give the run this goal and these tasks, and end these leases. All reads then see that."""
        state, surface = self.state, goal.model_copy(update={"tasks": []}).to_json()
        stored = {task_id: planned.to_json() for task_id, planned in tasks.items()}
        self.merge("tasks", {k: v for k, v in stored.items() if v != state["tasks"].get(k)})
        self.merge("leases", dict.fromkeys(ended))
        self.writes["surface"] = {"amended": surface}
        new: Json = {task_id: {} for task_id in tasks if task_id not in state["tasks"]}
        self._patches |= {task_id: {} for task_id in new}
        merged = {key: merge_by_key(state[key], self.writes[key]) for key in ("tasks", "leases")}
        frontier = ChainMap(new, state["frontier"])
        super().__init__({**state, **merged, "surface": surface, "frontier": frontier})
        self._tasks.clear()
        for cached in ("goal", "leases", "task_ids", "max_tasks", "_unfinished_turns"):
            vars(self).pop(cached, None)

    def patch(self, task_id: str, **fields: Any) -> None:
        """Change fields of a task's `Progress`, other than its status and its stage."""
        assert fields.keys().isdisjoint(("status", "stage")), "use rules.lifecycle.transition"
        self._patch(task_id, fields)

    def set_state(self, task_id: str, status: TaskStatus, stage: Stage) -> None:
        """Only `rules.lifecycle.transition` calls this."""
        self._patch(task_id, {"status": status, "stage": stage})

    def _patch(self, task_id: str, fields: Json) -> None:
        current = self.progress(task_id)
        if changed := {name: new for name, new in fields.items() if getattr(current, name) != new}:
            self._patches.setdefault(task_id, {}).update(to_jsonable_python(changed))
            self._progress[task_id] = current.model_copy(update=changed)

    def grant(self, lease: Lease) -> None:
        """Add a lease, so that `collect` starts its job. A turn counts as a step from here on."""
        self.merge("leases", {lease.id: lease.to_json()})
        if lease.is_turn:
            self.spend = self.spend.model_copy(update={"steps": self.spend.steps + 1})
            self.merge("spend", {"steps": self.spend.steps})
            self.set_role_usage(lease.role, steps=self.role_usage(lease.role).steps + 1)

    def end_lease(self, lease_id: str) -> None:
        self.merge("leases", {lease_id: None})

    def revoke(self, lease: Lease) -> None:
        """End a lease whose result will never come, and undo what granting it did to its task."""
        self.end_lease(lease.id)
        if lease.stage == Stage.AUDIT:
            return
        task_id, progress = lease.task_id, self.progress(lease.task_id)
        self.set_mail(task_id, [*lease.inbox, *self.mail(task_id)])
        self.patch(task_id, leases=max(progress.leases - 1, 0))
        if lease.stage == Stage.MESSAGE:
            self.patch(task_id, handoffs=progress.handoffs - 1)
        if progress.leases == 1:
            self.patch(task_id, role=None, owns=False)

    def open_leases(self) -> list[LeaseJson]:
        """Give the leases as this node has left them. There can be hundreds, so none is parsed."""
        return list(merge_by_key(self.state["leases"], self.writes.get("leases", {})).values())

    def admit_shared(self, task_id: str, receipt: int | None) -> None:
        """Apply the updates to shared keys that this receipt of the task has, if it has any."""
        if write := self.shared_write(task_id, receipt):
            self.merge("shared", {str(receipt): write.to_json()})

    def mail(self, task_id: str) -> list[MessageRef]:
        if task_id not in (written := self.writes.get("mail", {})):
            return super().mail(task_id)
        return [MessageRef(*message) for message in written[task_id] or ()]

    def set_mail(self, task_id: str, waiting: list[MessageRef]) -> None:
        if waiting != self.mail(task_id):
            self.merge("mail", {task_id: [list(message) for message in waiting] or None})

    def role_usage(self, role: str) -> RoleUsage:
        written = self.writes.get("tallies", {}).get(role)
        return super().role_usage(role) if written is None else RoleUsage.model_validate(written)

    def set_role_usage(self, role: str, **fields: Any) -> None:
        self.merge("tallies", {role: self.role_usage(role).model_copy(update=fields).to_json()})

    def book(self, charges: list[Charge]) -> None:
        """Add charges from the journal to the run, their tasks, their roles and the ledger."""
        if not charges:
            return
        total = sum((charge.usage for charge in charges), NO_USAGE + self.spend)
        self.merge("spend", {"tokens": total.tokens, "usd": total.usd})
        for charge in charges:
            task_id, role, usage = charge.task_id, charge.role, charge.usage
            self.writes["last_charge"] = charge.number
            if task_id in self.state["frontier"]:  # a guard is paid for before the goal is there
                self.patch(task_id, spent=self.progress(task_id).spent + usage)
            before = self.role_usage(role)
            self.set_role_usage(role, spent=before.spent + usage, charges=before.charges + 1)
            text = f"{usage} ({charge.basis}){charge.note and ': '}{charge.note}"
            self.log(Kind.CHARGED, Reason(charge.basis, text), task_id, role, usage)

    @property
    def sync(self) -> Json:
        sync: Json = self.writes.get("sync", super().sync)
        return sync

    @property
    def is_audit_due(self) -> bool:
        return bool(self.writes.get("audit", self.state.get("audit")) == "due")

    def waiting_tasks(self) -> list[str]:
        """Give the ids of the tasks that wait for a person."""
        asked = {**self.state["questions"], **self.writes.get("questions", {})}
        return [question["task_id"] for question in asked.values() if question]

    def enqueue(self, item: QueueItem) -> None:
        self._queued[tuple(item)] = True

    def dequeue(self, item: QueueItem) -> None:
        self._queued[tuple(item)] = False

    def queue(self) -> list[QueueItem]:
        return sorted_queue(self.state["queue"], self._queue_change())

    def _queue_change(self) -> Any:
        queue = self.state["queue"]
        change: dict[str, list[Any]] = {}
        for key, is_wanted in self._queued.items():
            item = list(key)
            place = bisect_left(queue, item)
            if is_wanted != (queue[place : place + 1] == [item]):
                change.setdefault("add" if is_wanted else "drop", []).append(item)
        return change
