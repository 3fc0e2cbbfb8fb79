"""Typed access to the JSON state."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from handrail.state.arrivals import Arrival, Change, Landing, Opened, Receipt
from handrail.state.contract import Phase
from handrail.state.frontier import Lease, Planned, Progress, Stage, TaskStatus
from handrail.state.goal import GOAL, Goal, Task
from handrail.state.ledger import Entry
from handrail.state.limits import Limits
from handrail.state.messages import Posted
from handrail.state.parsing import AFRESH, ONCE
from handrail.state.plain import as_text, plain
from handrail.state.questions import Question
from handrail.state.record import Json
from handrail.state.returns import Split, Work
from handrail.state.role import Signature
from handrail.state.shared import SharedWrite
from handrail.state.spend import Spend, Tally

if TYPE_CHECKING:
    from handrail.state.schema import TeamState

_ROOM_FOR_PLANNED_TASKS = 100


class StateView:
    """Parses only what is asked for, so that reading costs the same in a long run."""

    _parse = AFRESH

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state = cast("TeamState", state)

    @cached_property
    def goal(self) -> Goal:
        """Without its tasks."""
        return self._parse.goal(self.state["surface"])

    @cached_property
    def limits(self) -> Limits:
        return self._parse.limits(self.state["limits"])

    @cached_property
    def spend(self) -> Spend:
        return self._parse.spend(self.state["spend"])

    @cached_property
    def leases(self) -> dict[str, Lease]:
        return self._parse.leases(self.state["leases"])

    @cached_property
    def opened(self) -> Opened | None:
        """The first arrival, which names the run and its branch."""
        return Opened.model_validate(self.state["arrivals"][0]) if self.state["arrivals"] else None

    @property
    def head(self) -> str | None:
        """The commit that the run's branch is at. None without a workspace."""
        return self.state.get("head") or None

    @cached_property
    def reopened(self) -> Opened | None:
        """The latest opening, which has the roles and the contract as they are now."""
        openings = (each for each in reversed(self.state["arrivals"]) if each["kind"] == "opened")
        return next(map(Opened.model_validate, openings), None)

    @property
    def roles(self) -> dict[str, Signature]:
        """As they were at the latest opening."""
        return self.reopened.roles if self.reopened else {}

    @property
    def contract_phase(self) -> Phase | None:
        return Phase(phase) if (phase := self.state.get("contract_phase")) else None

    def tally(self, role: str) -> Tally:
        return Tally.model_validate(self.state["tallies"].get(role, {}))

    @property
    def now(self) -> int:
        """The index of the latest arrival."""
        return len(self.state["arrivals"]) - 1

    @cached_property
    def arrival(self) -> Arrival:
        """The latest arrival: the one that is on its way through the graph."""
        return self._parse.arrival(self.state["arrivals"][-1])

    def granted_at(self, lease: Lease) -> float:
        """On the run's clock."""
        return float(self.state["arrivals"][lease.since - 1].get("seconds", 0))

    def receipt(self, index: int = -1) -> Receipt:
        receipt = self._parse.arrival(self.state["arrivals"][index])
        assert isinstance(receipt, Receipt), f"arrival {index} is no turn's"
        return receipt

    def landing(self, index: int = -1) -> Landing:
        return Landing.model_validate(self.state["arrivals"][index])

    def commit_of(self, task_id: str) -> str | None:
        """Where the task's edits have landed, if they have."""
        index = self.progress(task_id).landing
        landing = None if index is None else self.landing(index)
        return landing.head if landing and landing.head != landing.base else None

    def planned(self, task_id: str) -> Planned:
        return Planned.model_validate(self.state["tasks"][task_id])

    def task(self, task_id: str) -> Task:
        return self._parse.task(self.state["tasks"][task_id]["task"])

    def progress(self, task_id: str) -> Progress:
        return self._parse.progress(self.state["frontier"][task_id])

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

    @cached_property
    def task_ids(self) -> list[str]:
        """All but the one that stands for the whole."""
        return [task_id for task_id in self.state["tasks"] if task_id != GOAL]

    def failures(self) -> list[str]:
        return [name for name in self.task_ids if self.status(name) == TaskStatus.FAILED]

    def parts(self, task_id: str) -> list[str]:
        """What the task was split into. The parts of the whole are the tasks of the first level."""
        if task_id != GOAL:
            return list(self.state["tasks"][task_id].get("parts", ()))
        return [name for name in self.task_ids if "parent" not in self.state["tasks"][name]]

    def needs(self, task_id: str) -> list[str]:
        after = self.state["tasks"][task_id]["task"].get("after", ())
        return list(dict.fromkeys([*after, *self.parts(task_id)]))

    def lineage(self, task_id: str) -> list[Planned]:
        """The task, the one that was split into it, and so on up."""
        planned = self.planned(task_id)
        return [planned, *(self.lineage(planned.parent) if planned.parent else ())]

    def scopes(self, task_id: str) -> list[list[str]]:
        """A change must lie within every one of these."""
        lineage = self.lineage(task_id)
        plan = [] if lineage[-1].is_listed else [self.goal.writes]
        return [*(planned.task.writes for planned in lineage), *plan]

    def mail(self, task_id: str) -> list[Posted]:
        """The task's messages that no turn has taken yet, oldest first."""
        return [Posted(*posted) for posted in self.state["mail"].get(task_id, ())]

    def to_wake(self, task_id: str) -> str | None:
        """The role whose turn comes next for the sake of this task's messages alone."""
        if not (waiting := [posted.to for posted in self.mail(task_id)]):
            return None
        progress = self.progress(task_id)
        if others := [role for role in waiting if role != progress.role]:
            return others[0]
        return None if progress.stage == Stage.WORK else progress.role

    def next_role(self, task_id: str) -> str:
        """Whose turn the task waits for. Empty if it could be anyone's, or it waits to land."""
        progress = self.progress(task_id)
        worker = progress.role or self.task(task_id).role if progress.stage == Stage.WORK else None
        return self.to_wake(task_id) or next(iter(progress.reviewers), worker) or ""

    def questions(self) -> list[Question]:
        """Those that wait for a person. An approval comes with the work that it is about."""
        asked = map(Question.model_validate, self.state["questions"].values())
        return [
            each.model_copy(update={"work": self._shown(each.task_id)})
            if each.is_approval
            else each
            for each in asked
        ]

    def _shown(self, task_id: str) -> str:
        edits = self.edits(task_id)
        return edits.diff if edits else as_text(self.output(task_id))

    def change(self, task_id: str) -> Change | None:
        """The task's latest, though it be of no file."""
        index = self.progress(task_id).edits
        return None if index is None else self.receipt(index).change

    def edits(self, task_id: str) -> Change | None:
        """What the task has changed so far, if it has changed anything."""
        change = self.change(task_id)
        return change if change and change.files else None

    def work(self, index: int | None) -> Work | None:
        """What the worker returned in the receipt that a `Progress` refers to."""
        returned = None if index is None else self.receipt(index).returned
        return returned if isinstance(returned, Work) else None

    def output(self, task_id: str) -> Any:
        """A copy of the task's latest output, which its reader is free to change."""
        work = self.work(self.progress(task_id).output)
        return plain(work.output) if work else None

    def shared_write(self, task_id: str, receipt: int | None = None) -> SharedWrite | None:
        """The updates to shared keys in a receipt: by default, that of the task's latest work."""
        index = receipt or self.progress(task_id).work
        work = None if index is None else self.receipt(index).returned
        if not isinstance(work, Work | Split) or not work.shared:
            return None
        order = self.planned(task_id).order
        return SharedWrite(task_id=task_id, order=order, admitted=self.now, values=work.shared)

    def admitted(self) -> dict[str, Json]:
        """The shared updates so far, with those of the work that is landing now."""
        for lease in self.leases.values():
            if lease.stage == Stage.LAND and (write := self.shared_write(lease.task_id)):
                return {**self.state["shared"], "landing": write.to_json()}
        return self.state["shared"]

    def landings(self) -> list[Landing]:
        """Those of the accepted tasks, oldest first."""
        found = (self.progress(task_id).landing for task_id in self.state["tasks"])
        return [self.landing(index) for index in sorted(at for at in found if at is not None)]

    def ledger(self, start: int = 0) -> list[Entry]:
        return [Entry.model_validate(entry) for entry in self.state["ledger"][start:]]

    def whole_goal(self) -> Goal:
        """As the user gave it."""
        return self.goal.model_copy(update={"tasks": list(map(self.task, self._listed()))})

    def _listed(self) -> list[str]:
        return [name for name in self.task_ids if "name" not in self.state["tasks"][name]]

    @cached_property
    def max_tasks(self) -> int:
        """`Limits.max_tasks`, or its default for this goal."""
        return self.limits.max_tasks or len(self._listed()) + _ROOM_FOR_PLANNED_TASKS

    @cached_property
    def max_steps(self) -> int:
        """`Limits.max_steps`, or its default for this goal."""
        return self.limits.max_steps or self.state["default_steps"]


class SharedView(StateView):
    """For handrail's own nodes and edges. They share what is parsed, so none may change it."""

    _parse = ONCE
