"""How a node builds its update."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from handrail.models import (
    Charge,
    Entry,
    Json,
    Kind,
    Lease,
    Progress,
    Reason,
    TaskStatus,
    Update,
    Usage,
)
from handrail.models.handoff import MessageRef
from handrail.models.spend import RoleUsage
from handrail.reducers.merging import sorted_queue
from handrail.state.view import SharedView


class Draft(SharedView):
    """Collects a node's writes. The frontier, queue, mail and tallies read as if applied."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__(state)
        self.writes: Update = {}
        self._patches: dict[str, Json] = {}
        self._patched: dict[str, Progress] = {}
        self._queued: dict[tuple[Any, ...], bool] = {}

    def progress(self, task_id: str) -> Progress:
        return self._patched.get(task_id) or super().progress(task_id)

    def status(self, task_id: str) -> TaskStatus:
        patched = self._patches.get(task_id, {}).get("status")
        return TaskStatus(patched) if patched else super().status(task_id)

    def patch(self, task_id: str, **fields: Any) -> None:
        """Change a task's `Progress`. Only the fields that differ are stored."""
        current = self.progress(task_id)
        changed = {name: new for name, new in fields.items() if getattr(current, name) != new}
        if changed:
            self._patches.setdefault(task_id, {}).update(to_jsonable_python(changed))
            self._patched[task_id] = current.model_copy(update=changed)

    def add_task(self, task_id: str) -> None:
        self._patches[task_id] = {}

    def mail(self, task_id: str) -> list[MessageRef]:
        if task_id not in (written := self.writes.get("mail", {})):
            return super().mail(task_id)
        return [MessageRef(*posted) for posted in written[task_id] or ()]

    def set_mail(self, task_id: str, waiting: list[MessageRef]) -> None:
        if waiting != self.mail(task_id):
            self.merge("mail", {task_id: [list(posted) for posted in waiting] or None})

    def role_usage(self, role: str) -> RoleUsage:
        written = self.writes.get("tallies", {}).get(role)
        return super().role_usage(role) if written is None else RoleUsage.model_validate(written)

    def set_role_usage(self, role: str, **fields: Any) -> None:
        self.merge("tallies", {role: self.role_usage(role).model_copy(update=fields).to_json()})

    @property
    def held(self) -> list[Lease]:
        """The leases from before this node that it has not ended."""
        held = dict(self.leases)
        for key, written in self.writes.get("leases", {}).items():
            if written is None:
                held.pop(key, None)
            elif key in held:
                held[key] = Lease.model_validate(written)
        return list(held.values())

    @property
    def is_audit_due(self) -> bool:
        return bool(self.writes.get("audit", self.state.get("audit")) == "due")

    def parked(self) -> list[str]:
        """The tasks that wait for a person."""
        asked = {**self.state["questions"], **self.writes.get("questions", {})}
        return [question["task_id"] for question in asked.values() if question]

    def merge(self, key: str, entries: Json) -> None:
        """Write entries of a key that holds a dict."""
        self.writes.setdefault(key, {}).update(entries)

    def count(self, key: str, by: int = 1) -> None:
        self.writes[key] = self.writes.get(key, 0) + by

    def log(
        self,
        kind: Kind,
        reason: Reason | str,
        task_id: str | None = None,
        role: str | None = None,
        usage: Usage | None = None,
    ) -> None:
        step = self.state["step"] + self.writes.get("step", 0)
        entry = Entry.of(step, kind, reason, task_id=task_id, role=role, usage=usage)
        self.writes.setdefault("ledger", []).append(entry.to_json())

    def book(self, charges: list[Charge]) -> None:
        if not charges:
            return
        tokens, usd = self.spend.tokens, self.spend.usd
        total = sum((charge.usage for charge in charges), Usage(tokens=tokens, usd=usd))
        self.merge("spend", {"tokens": total.tokens, "usd": total.usd})
        for charge in charges:
            task_id, role, usage = charge.task_id, charge.role, charge.usage
            self.writes["last_charge"] = charge.number
            self.patch(task_id, spent=self.progress(task_id).spent + usage)
            role_usage = self.role_usage(role)
            self.set_role_usage(
                role, spent=role_usage.spent + usage, charges=role_usage.charges + 1
            )
            reason = f"{usage} ({charge.basis}){charge.note and ': '}{charge.note}"
            self.log(Kind.CHARGED, Reason(charge.basis, reason), task_id, role, usage)

    def enqueue(self, item: list[Any]) -> None:
        self._queued[tuple(item)] = True

    def dequeue(self, item: list[Any]) -> None:
        self._queued[tuple(item)] = False

    def queue(self) -> list[list[Any]]:
        return sorted_queue(self.state["queue"], self._queue_change())

    def update(self) -> Update:
        built = {"frontier": self._patches, "queue": self._queue_change()}
        return {**self.writes, **{key: write for key, write in built.items() if write}}

    def _queue_change(self) -> Any:
        queue = self.state["queue"]
        change: dict[str, list[Any]] = {}
        for key, wanted in self._queued.items():
            item = list(key)
            place = bisect_left(queue, item)
            if wanted != (queue[place : place + 1] == [item]):
                change.setdefault("add" if wanted else "drop", []).append(item)
        return change
