"""Typed access to the JSON state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

from handrail.state.arrivals import Arrival, Landing, Opened, Receipt, read_arrival
from handrail.state.frontier import Lease, Planned, Progress, Stage, TaskStatus
from handrail.state.goal import Goal, Task
from handrail.state.ledger import Entry
from handrail.state.limits import Limits
from handrail.state.plain import plain
from handrail.state.returns import Work
from handrail.state.schema import TeamState
from handrail.state.shared import SharedWrite
from handrail.state.spend import Spend


class StateView:
    """Parses only what is asked for, so that reading costs the same in a long run."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state = cast(TeamState, state)

    @cached_property
    def goal(self) -> Goal:
        """Without its tasks."""
        return Goal.model_validate(self.state["surface"])

    @cached_property
    def limits(self) -> Limits:
        return Limits.model_validate(self.state["limits"])

    @cached_property
    def spend(self) -> Spend:
        return Spend.model_validate(self.state["spend"])

    @cached_property
    def leases(self) -> dict[str, Lease]:
        return {key: Lease.model_validate(held) for key, held in self.state["leases"].items()}

    @cached_property
    def opened(self) -> Opened | None:
        """The first arrival, which names the run and its branch."""
        return Opened.model_validate(self.state["arrivals"][0]) if self.state["arrivals"] else None

    @property
    def head(self) -> str | None:
        """The commit that the run's branch is at. None without a workspace."""
        return self.state.get("head") or None

    @property
    def now(self) -> int:
        """The index of the latest arrival."""
        return len(self.state["arrivals"]) - 1

    @cached_property
    def arrival(self) -> Arrival:
        """The latest arrival: the one that is on its way through the graph."""
        return read_arrival(self.state["arrivals"][-1])

    def receipt(self, index: int = -1) -> Receipt:
        return Receipt.model_validate(self.state["arrivals"][index])

    def landing(self, index: int = -1) -> Landing:
        return Landing.model_validate(self.state["arrivals"][index])

    def planned(self, task_id: str) -> Planned:
        return Planned.model_validate(self.state["tasks"][task_id])

    def task(self, task_id: str) -> Task:
        return Task.model_validate(self.state["tasks"][task_id]["task"])

    def progress(self, task_id: str) -> Progress:
        return Progress.model_validate(self.state["frontier"][task_id])

    def status(self, task_id: str) -> TaskStatus:
        return TaskStatus(self.state["frontier"][task_id].get("status", TaskStatus.OPEN))

    def downstream(self, task_id: str) -> list[str]:
        """The tasks that depend on this one, however indirectly."""
        found: dict[str, None] = {}
        pending = [task_id]
        while pending:
            new = [later for later in self.planned(pending.pop()).dependants if later not in found]
            found |= dict.fromkeys(new)
            pending += new
        return list(found)

    def all_accepted(self) -> bool:
        return all(self.status(task_id) == TaskStatus.ACCEPTED for task_id in self.state["tasks"])

    def work(self, index: int | None) -> Work | None:
        """What the worker returned in the receipt that a `Progress` refers to."""
        returned = None if index is None else self.receipt(index).returned
        return returned if isinstance(returned, Work) else None

    def output(self, task_id: str) -> Any:
        """A copy of the task's latest output, which its reader is free to change."""
        work = self.work(self.progress(task_id).output)
        return plain(work.output) if work else None

    def shared_write(self, task_id: str) -> SharedWrite | None:
        """The updates to shared keys that the task's latest work asks for."""
        work = self.work(self.progress(task_id).work)
        if work is None or not work.shared:
            return None
        order = self.planned(task_id).order
        return SharedWrite(task_id=task_id, order=order, admitted=self.now, values=work.shared)

    def landing_write(self) -> SharedWrite | None:
        """The shared updates of the work that is landing now, which are as good as admitted."""
        landing = (lease for lease in self.leases.values() if lease.stage == Stage.LAND)
        return next((self.shared_write(lease.task_id) for lease in landing), None)

    def landings(self) -> list[Landing]:
        """Those of the accepted tasks, oldest first."""
        found = (self.progress(task_id).landing for task_id in self.state["tasks"])
        return [self.landing(index) for index in sorted(at for at in found if at is not None)]

    def ledger(self, start: int = 0) -> list[Entry]:
        return [Entry.model_validate(entry) for entry in self.state["ledger"][start:]]

    def whole_goal(self) -> Goal:
        tasks = [self.task(task_id) for task_id in self.state["tasks"]]
        return self.goal.model_copy(update={"tasks": tasks})

    @cached_property
    def max_steps(self) -> int:
        """`Limits.max_steps`, or its default for this goal."""
        return self.limits.max_steps or self.state["default_steps"]
