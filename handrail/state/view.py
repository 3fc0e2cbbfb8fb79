"""Typed access to the JSON state."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from handrail.models import (
    GOAL,
    Change,
    Entry,
    Goal,
    Json,
    Landing,
    Lease,
    Limits,
    Opened,
    Phase,
    Planned,
    Progress,
    Question,
    Receipt,
    RunEvent,
    Spend,
    Split,
    Stage,
    Task,
    TaskStatus,
    Work,
    read_event,
)
from handrail.models.handoff import MessageRef
from handrail.models.role import RoleSignature
from handrail.models.spend import RoleUsage
from handrail.models.values import as_text, to_json_value
from handrail.state.shared import SharedWrite

if TYPE_CHECKING:
    from handrail.state.schema import TeamState
import operator
from dataclasses import dataclass
from typing import Self

from handrail.models import is_turn

T = TypeVar("T")
Parser = Callable[[Json], T]


class Parsers(NamedTuple):
    goal: Parser[Goal]
    limits: Parser[Limits]
    spend: Parser[Spend]
    event: Parser[RunEvent]
    leases: Parser[dict[str, Lease]]
    task: Parser[Task]
    progress: Parser[Progress]


def _each(parse: Parser[T]) -> Parser[dict[str, T]]:
    return lambda stored: {key: parse(record) for key, record in stored.items()}


def _once(parse: Parser[T], most: int = 8) -> Parser[T]:
    """By identity, since no reducer changes a record in place."""
    known: dict[int, tuple[Json, T]] = {}  # holding the record keeps its id from being reused

    def parsed(stored: Json) -> T:
        if (found := known.get(id(stored))) is None:
            if len(known) >= most:
                known.clear()
            known[id(stored)] = found = stored, parse(stored)
        return found[1]

    return parsed


AFRESH = Parsers(
    goal=Goal.model_validate,
    limits=Limits.model_validate,
    spend=Spend.model_validate,
    event=read_event,
    leases=_each(Lease.model_validate),
    task=Task.model_validate,
    progress=Progress.model_validate,
)
ONCE = Parsers(
    goal=_once(AFRESH.goal),
    limits=_once(AFRESH.limits),
    spend=_once(AFRESH.spend),
    event=_once(AFRESH.event),
    leases=_once(_each(_once(Lease.model_validate, 4096))),
    task=_once(AFRESH.task, 1024),
    progress=_once(AFRESH.progress, 1024),
)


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
    def roles(self) -> dict[str, RoleSignature]:
        """As they were at the latest opening."""
        return self.reopened.roles if self.reopened else {}

    @property
    def contract_phase(self) -> Phase | None:
        return Phase(phase) if (phase := self.state.get("contract_phase")) else None

    def role_usage(self, role: str) -> RoleUsage:
        return RoleUsage.model_validate(self.state["tallies"].get(role, {}))

    @property
    def now(self) -> int:
        """The index of the latest arrival."""
        return len(self.state["arrivals"]) - 1

    @cached_property
    def event(self) -> RunEvent:
        """The latest arrival: the one that is on its way through the graph."""
        return self._parse.event(self.state["arrivals"][-1])

    def granted_at(self, lease: Lease) -> float:
        """On the run's clock."""
        return float(self.state["arrivals"][lease.since - 1].get("seconds", 0))

    def receipt(self, index: int = -1) -> Receipt:
        receipt = self._parse.event(self.state["arrivals"][index])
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

    def ancestry(self, task_id: str) -> list[Planned]:
        """The task, the one that was split into it, and so on up."""
        planned = self.planned(task_id)
        return [planned, *(self.ancestry(planned.parent) if planned.parent else ())]

    def scopes(self, task_id: str) -> list[list[str]]:
        """A change must lie within every one of these."""
        ancestry = self.ancestry(task_id)
        plan = [] if ancestry[-1].is_listed else [self.goal.writes]
        return [*(planned.task.writes for planned in ancestry), *plan]

    def mail(self, task_id: str) -> list[MessageRef]:
        """The task's messages that no turn has taken yet, oldest first."""
        return [MessageRef(*posted) for posted in self.state["mail"].get(task_id, ())]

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
        return to_json_value(work.output) if work else None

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


@dataclass(frozen=True)
class Recording:
    goal: Json
    arrivals: list[Json]
    """What went in."""
    ledger: list[Json]
    """What was decided."""
    concluded: Json | None
    """The shared keys in brief. None if the run was still under way."""
    alike: Callable[[Any, Any], bool] = operator.eq
    """Whether a value of today's is the same as a recorded one."""

    @classmethod
    def of(cls, view: StateView, *, has_ended: bool) -> Self:
        state = view.state
        concluded = state.get("concluded", {}) if has_ended else None
        return cls(view.whole_goal().to_json(), state["arrivals"], state["ledger"], concluded)

    @property
    def opened(self) -> Opened:
        return Opened.model_validate(self.arrivals[0])

    @property
    def steps(self) -> int:
        return sum(map(is_turn, self.arrivals))
