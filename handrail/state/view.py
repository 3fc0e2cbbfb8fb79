"""`StateView`, the typed way to read the state, and what a replay needs of it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from handrail.models import (
    CLOSED,
    GOAL,
    CallRecord,
    Change,
    Entry,
    Goal,
    Json,
    Kind,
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
    Usage,
    Work,
    is_turn,
    read_event,
)
from handrail.models.base import DEFERRED
from handrail.models.handoff import MessageRef
from handrail.models.limits import ROLE_SHARES
from handrail.models.progress import DROPPED
from handrail.models.role import RoleSignature
from handrail.models.spend import CHECKS, NO_USAGE, RoleUsage
from handrail.models.steering import Amendment
from handrail.models.values import as_text, to_json_value
from handrail.state.shared import SharedWrite

if TYPE_CHECKING:
    from handrail.state.schema import TeamState

_ROOM_FOR_PLANNED_TASKS = 100


_LEASES = TypeAdapter(dict[str, Lease], config=DEFERRED)
_STATUSES = {status.value: status for status in TaskStatus}  # quicker than calling the enum


@lru_cache(maxsize=16)
def _limits_in(stored: bytes) -> Limits:
    """Most nodes and edges read the limits, which are slow to validate and seldom change."""
    return Limits.model_validate(from_json(stored))


class StateView:
    """Typed, read-only access to a `TeamState`.

    It parses only what you ask for, so reading costs the same in a long run as in a short one.

    Args:
        state: The state that a node or an edge was given.

    Example:
        >>> from handrail.state import StateView
        >>> def is_empty(state):
        ...     view = StateView(state)
        ...     return not view.output(view.receipt().task_id)
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state = cast("TeamState", state)

    @cached_property
    def goal(self) -> Goal:
        """The goal without its tasks."""
        return Goal.model_validate(self.state["surface"])

    @cached_property
    def limits(self) -> Limits:
        cached = _limits_in(to_json(self.state["limits"]))
        # A node could change these dicts, and other runs share the cache.
        return cached.model_copy(update={name: dict(getattr(cached, name)) for name in ROLE_SHARES})

    @cached_property
    def spend(self) -> Spend:
        return Spend.model_validate(self.state["spend"])

    def uncertain(self, task_id: str | None = None) -> Usage:
        """Add up what was only reserved when a process died, in the run or for one task."""
        lost = self._charges_by_basis["uncertain"]
        ours = (each["usage"] for each in lost if task_id in (None, each["task_id"]))
        return sum(map(Usage.model_validate, ours), NO_USAGE)

    def unmeasured(self, by: Literal["role", "task_id"] = "role") -> list[str]:
        """Give the roles, or the tasks, that made calls which could not be measured."""
        return sorted({each[by] or CHECKS for each in self._charges_by_basis["unmeasured"]})

    @cached_property
    def _charges_by_basis(self) -> defaultdict[str | None, list[Json]]:
        found = defaultdict[str | None, list[Json]](list)
        for event in self.state["arrivals"]:
            for charge in event.get("charges", ()):
                found[charge.get("basis")].append(charge)
        return found

    @cached_property
    def leases(self) -> dict[str, Lease]:
        return _LEASES.validate_python(self.state["leases"])

    def lease(self, lease_id: str) -> Lease:
        return Lease.model_validate(self.state["leases"][lease_id])

    def new_turns(self) -> list[Lease]:
        """Give the turns that were granted after the latest event, and so have not started."""
        now = self.now
        new = (self.lease(key) for key, each in self.state["leases"].items() if each["since"] > now)
        return [lease for lease in new if lease.is_turn]

    def turns_granted(self, role: str | None = None) -> int:
        """Count the turns of the run, or of one role, whether finished or not.

        The orchestrator keeps a count. In case it does not, so does `collect`.
        """
        if role is not None:
            usage = self.role_usage(role)
            return max(usage.steps, usage.collected + self._unfinished_turns.count(role))
        inherited = self.state["arrivals"][0].get("origin", {}).get("step", 0)
        return max(
            self.spend.steps, self.state["step"] - int(inherited) + len(self._unfinished_turns)
        )

    @cached_property
    def _unfinished_turns(self) -> list[str]:
        """The role of each turn that has a lease, and has not been collected."""
        collected = self.state["arrivals"][-1]
        finished = collected.get("lease_id") if is_turn(collected) else None
        return [
            lease["role"]
            for key, lease in self.state["leases"].items()
            if "role" in lease and lease["stage"] not in ("land", "graph") and key != finished
        ]

    def queued(self) -> list[str]:
        """Give the ids of the tasks that are ready for a lease, most urgent first."""
        return [item[-1] for item in self.state["queue"]]

    @cached_property
    def opened(self) -> Opened | None:
        """The first event, which names the run and its branch."""
        return Opened.model_validate(self.state["arrivals"][0]) if self.state["arrivals"] else None

    @property
    def is_workflow(self) -> bool:
        """Whether this is a run of the user's own graph, and not of a team."""
        return any("input" in event for event in self.state.get("arrivals", ())[:1])

    @property
    def head(self) -> str | None:
        """The commit that the run's branch is at, or None if there is no workspace."""
        return self.state.get("head") or None

    @property
    def sync(self) -> Json:
        """The sync that is under way, if there is one."""
        return self.state.get("sync", {})

    @property
    def start(self) -> str | None:
        """The commit that the run's own commits are on top of."""
        return self._last_sync.get("onto") or (self.opened.head if self.opened else None)

    @property
    def base_name(self) -> str | None:
        """The branch that the run began on, or was last synced with."""
        return self._last_sync.get("name") or (self.opened.base if self.opened else None)

    @cached_property
    def _last_sync(self) -> Json:
        events = reversed(self.state["arrivals"])
        return next((each["sync"] for each in events if "sync" in each), {})

    @cached_property
    def reopened(self) -> Opened | None:
        """The latest `Opened` event, which has the roles and the contract as they are now."""
        openings = (each for each in reversed(self.state["arrivals"]) if each["kind"] == "opened")
        return next(map(Opened.model_validate, openings), None)

    @property
    def roles(self) -> dict[str, RoleSignature]:
        return self.reopened.roles if self.reopened else {}

    @property
    def contract_phase(self) -> Phase | None:
        return Phase(phase) if (phase := self.state.get("contract_phase")) else None

    def role_usage(self, role: str) -> RoleUsage:
        return RoleUsage.model_validate(self.state["tallies"].get(role, {}))

    @property
    def now(self) -> int:
        """The index of the latest event."""
        return len(self.state["arrivals"]) - 1

    @cached_property
    def event(self) -> RunEvent:
        """The latest event, which is the one that is passing through the graph."""
        return read_event(self.state["arrivals"][-1])

    def granted_at(self, lease: Lease) -> float:
        """Give the run's clock, in seconds, when the lease was granted."""
        return self.state["arrivals"][lease.since - 1].get("seconds", 0.0)

    def receipt(self, index: int = -1) -> Receipt:
        """Give the record of a finished turn, by the index of its event. By default, the latest."""
        is_latest = index in (-1, self.now)
        receipt = self.event if is_latest else read_event(self.state["arrivals"][index])
        assert isinstance(receipt, Receipt), f"event {index} is not a finished turn"
        return receipt

    def landing(self, index: int = -1) -> Landing:
        return Landing.model_validate(self.state["arrivals"][index])

    def commit_of(self, task_id: str) -> str | None:
        """Give the commit in which the task's edits landed, if they have."""
        index = self.progress(task_id).landing
        landing = None if index is None else self.landing(index)
        return landing.head if landing and landing.head != landing.base else None

    def planned(self, task_id: str) -> Planned:
        return Planned.model_validate(self.state["tasks"][task_id])

    def task(self, task_id: str) -> Task:
        return Task.model_validate(self.state["tasks"][task_id]["task"])

    def progress(self, task_id: str) -> Progress:
        return Progress.model_validate(self.state["frontier"][task_id])

    def status(self, task_id: str) -> TaskStatus:
        return _STATUSES[self.state["frontier"][task_id].get("status", "open")]

    def without(self, task_id: str) -> list[str]:
        """Give the failed tasks that this one goes on without."""
        return self.state["frontier"][task_id].get("without", [])

    def dependants(self, task_id: str) -> list[str]:
        """Give the tasks that wait for this one, or were built on it."""
        planned = self.state["tasks"][task_id].get("dependants", ())
        return [later for later in planned if task_id not in self.without(later)]

    def downstream(self, task_id: str, *, strictly: bool = False) -> list[str]:
        """Give the tasks that depend on this one, directly or not.

        With `strictly`, give only those that can never start without it.
        """
        found: dict[str, None] = {}
        pending = [task_id]
        while pending:
            earlier = pending.pop()
            new = [
                later
                for later in self.dependants(earlier)
                if later not in found and not (strictly and self.is_optional(earlier, later))
            ]
            found |= dict.fromkeys(new)
            pending += new
        return list(found)

    def blocked_by(self, task_id: str) -> list[str]:
        return [
            each for each in self.downstream(task_id) if self.status(each) == TaskStatus.BLOCKED
        ]

    def is_optional(self, needed: str, task_id: str) -> bool:
        """Whether a task may start although this one of its `needs` has failed.

        That is so for the `after` of a task with a `need`. It is also so for a part that another
        part comes after, since that part's own `need` decides.
        """
        tasks = self.state["tasks"]
        if tasks[needed].get("parent") != task_id:
            return "need" in tasks[task_id]["task"]
        later = tasks[needed].get("dependants", ())
        return any(tasks[each].get("parent") == task_id for each in later)

    @cached_property
    def task_ids(self) -> list[str]:
        """The ids of all tasks, except the one that stands for the whole goal."""
        return [task_id for task_id in self.state["tasks"] if task_id != GOAL]

    def failures(self) -> list[str]:
        """Give the failed tasks, except those that all later tasks have gone on without."""
        failed = [name for name in self.task_ids if self.status(name) == TaskStatus.FAILED]
        unfinished = set(self.unfinished() if failed else ())
        return [name for name in failed if name in unfinished]

    def left_out(self) -> set[str]:
        """Give the failed tasks that the goal has gone on without, once it is too late to retry.

        Their work would miss the goal's own check.
        """
        is_done = any(entry["kind"] == Kind.DONE for entry in self.state["ledger"][-1:])
        is_concluding = GOAL in self.state["tasks"] and (
            self.status(GOAL) == TaskStatus.ACCEPTED
            or self.progress(GOAL).stage != Stage.WORK
            or any(lease.task_id == GOAL for lease in self.leases.values())
        )
        if not (is_done or is_concluding):
            return set()
        failed = {name for name in self.task_ids if self.status(name) == TaskStatus.FAILED}
        return failed.difference(self.failures())

    def unfinished(self) -> list[str]:
        """Give the tasks that must still pass for the goal to be reached."""
        not_closed = dict.fromkeys(
            each for each in self.task_ids if self.status(each) not in CLOSED
        )
        pending = [
            name
            for name in not_closed
            if all(self.status(later) in DROPPED for later in self._who_may_go_without(name))
        ]
        found = set(pending)
        while pending:
            new = (self.needs(pending.pop()) & not_closed.keys()) - found
            found |= new
            pending += new
        return [name for name in not_closed if name in found]

    def _who_may_go_without(self, task_id: str) -> list[str]:
        """Give a task's dependants. Only the user can decide that a listed task is not needed."""
        tasks = self.state["tasks"]
        later = tasks[task_id].get("dependants", [])
        return later if "name" in tasks[task_id] else [n for n in later if "name" not in tasks[n]]

    def parts(self, task_id: str) -> list[str]:
        """Give the tasks that this one was split into. The goal's parts are the top-level tasks."""
        if task_id != GOAL:
            return list(self.state["tasks"][task_id].get("parts", ()))
        return [name for name in self.task_ids if "parent" not in self.state["tasks"][name]]

    def is_split(self, task_id: str) -> bool:
        """Whether the task was split, or the goal was planned, even if into no tasks."""
        return bool(self.parts(task_id)) or self.progress(task_id).has_empty_split

    def needs(self, task_id: str) -> list[str]:
        """Give the tasks that this one waits for: its `after`, and its parts.

        Those that it goes on `without` are left out.
        """
        after = self.state["tasks"][task_id]["task"].get("after", ())
        without = set(self.without(task_id))
        return [
            each for each in dict.fromkeys([*after, *self.parts(task_id)]) if each not in without
        ]

    def ancestry(self, task_id: str) -> list[Planned]:
        """Give the task, then the task that was split into it, and so on up."""
        planned = self.planned(task_id)
        return [planned, *(self.ancestry(planned.parent) if planned.parent else ())]

    def scopes(self, task_id: str) -> list[list[str]]:
        """Give the scope of the task and of all above it. An edit must be within each."""
        ancestry = self.ancestry(task_id)
        plan = [] if ancestry[-1].is_listed else [self.plannable(GOAL)]
        return [*(self.scope(planned.task.id) for planned in ancestry), *plan]

    def scope(self, task_id: str) -> list[str]:
        """Give the globs of the files that a task may change: its `writes`, and what it shares."""
        writes = self.state["tasks"][task_id]["task"].get("writes", [])
        return list(dict.fromkeys([*writes, *self._shared_by(task_id)]))

    def plannable(self, task_id: str) -> list[str]:
        """Give the globs of the files that the parts of a task, or of the goal, may change."""
        if task_id != GOAL:
            return self.scope(task_id)
        return list(dict.fromkeys([*self.goal.writes, *self.state.get("shares", ())]))

    def must_edit(self, task_id: str) -> bool:
        """Whether the task's work is edits. A task that an agent planned has to say so itself."""
        planned = self.state["tasks"][task_id]
        has_own = planned["task"].get("writes") or planned["task"].get("shares")
        return bool(has_own or ("name" not in planned and self._shared_by(task_id)))

    def _shared_by(self, task_id: str) -> list[str]:
        planned = self.state["tasks"][task_id]
        if task_id == GOAL or (own := planned["task"].get("shares")) == []:
            return []
        parent = planned.get("parent")
        return [
            *(own or ()),
            *(self._shared_by(parent) if parent else self.state.get("shares", ())),
        ]

    def mail(self, task_id: str) -> list[MessageRef]:
        """Give the task's messages that no turn has taken yet, oldest first."""
        return [MessageRef(*message) for message in self.state["mail"].get(task_id, ())]

    def to_wake(self, task_id: str) -> str | None:
        """Give the role that needs a turn only to read this task's messages, if one does."""
        if not (waiting := [message.to for message in self.mail(task_id)]):
            return None
        progress = self.progress(task_id)
        if others := [role for role in waiting if role != progress.role]:
            return others[0]
        return None if progress.stage == Stage.WORK else progress.role

    def next_role(self, task_id: str) -> str:
        """Give the role that the task waits for. It is empty if any will do, or none is needed."""
        progress = self.progress(task_id)
        worker = progress.role or self.task(task_id).role if progress.stage == Stage.WORK else None
        return self.to_wake(task_id) or next(iter(progress.reviewers), worker) or ""

    def questions(self) -> list[Question]:
        """Give the open questions. A request for approval comes with the work that it is about."""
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
        """Give the latest reading of the task's clone, even if no file had changed."""
        index = self.progress(task_id).edits
        return None if index is None else self.receipt(index).change

    def edits(self, task_id: str) -> Change | None:
        """Give what the task has changed so far, if it has changed anything."""
        change = self.change(task_id)
        return change if change and change.files else None

    def work(self, index: int | None) -> Work | None:
        """Give what a worker returned, by an index that a `Progress` holds."""
        if index is None or not isinstance((receipt := self.receipt(index)).returned, Work):
            return None
        work = receipt.returned
        return work.model_copy(update=receipt.edited) if receipt.edited else work

    def output(self, task_id: str) -> Any:
        """Give a copy of the task's latest output."""
        work = self.work(self.progress(task_id).output)
        return to_json_value(work.output) if work else None

    def shared_write(self, task_id: str, receipt: int | None = None) -> SharedWrite | None:
        """Give a receipt's updates to shared keys. By default, those of the task's latest work."""
        index = receipt or self.progress(task_id).work
        work = None if index is None else self.receipt(index).returned
        if not isinstance(work, Work | Split) or not work.shared:
            return None
        order = self.planned(task_id).order
        return SharedWrite(task_id=task_id, order=order, admitted=self.now, values=work.shared)

    def shared_writes(self) -> dict[str, Json]:
        """Give the admitted updates to shared keys, and those of the work that is landing now."""
        for lease in self.leases.values():
            if lease.stage == Stage.LAND and (write := self.shared_write(lease.task_id)):
                return {**self.state["shared"], "landing": write.to_json()}
        return self.state["shared"]

    def is_merged(self, task_id: str) -> bool:
        """Whether a sync has found the task's work in the base, so that it has no landing."""
        has_landed = self.head and task_id != GOAL and self.status(task_id) == TaskStatus.ACCEPTED
        return bool(has_landed) and self.progress(task_id).landing is None

    def landings(self) -> list[Landing]:
        """Give the landings of the accepted tasks, oldest first."""
        found = (self.progress(task_id).landing for task_id in self.state["tasks"])
        return [self.landing(index) for index in sorted(at for at in found if at is not None)]

    def ledger(self, start: int = 0) -> list[Entry]:
        """Give the entries of the ledger, from this index on."""
        return [Entry.model_validate(entry) for entry in self.state["ledger"][start:]]

    def whole_goal(self) -> Goal:
        """Give the goal with its tasks, as the user gave it or has amended it."""
        listed = (name for name in self._listed() if self.status(name) != TaskStatus.CANCELLED)
        return self.goal.model_copy(update={"tasks": list(map(self.task, listed))})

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


def amendments_in(events: Sequence[Mapping[str, Any]]) -> list[Amendment]:
    """Return the amendments that a run has taken up. A fork's leave out those of its parent."""
    own = events[events[0].get("origin", {}).get("arrivals", 0) :] if events else ()
    given = (Amendment.model_validate(each["amendment"]) for each in own if "amendment" in each)
    return [amendment for amendment in given if not amendment.refusal]


@dataclass(frozen=True)
class Recording:
    """All that a replay needs of a run."""

    goal: Json
    """The goal that the run began with."""
    arrivals: list[Json]
    """What went in."""
    ledger: list[Json]
    """What was decided."""
    concluded: Json | None
    """A summary of the shared keys at the end. None if the run was still under way."""
    alike: Callable[[Any, Any], bool] = operator.eq
    """Whether a recorded value and a replayed one count as the same."""
    calls: Sequence[CallRecord] = ()
    """What the agents asked of models and tools. Only a rerun needs them."""

    @classmethod
    def of(cls, view: StateView, *, has_ended: bool) -> Self:
        state = view.state
        concluded = state.get("concluded", {}) if has_ended else None
        events, ledger = list(map(dict, state["arrivals"])), list(map(dict, state["ledger"]))
        amendments = amendments_in(events)
        goal = amendments[0].former_goal if amendments else view.whole_goal().to_json()
        return cls(goal, events, ledger, concluded)

    @property
    def opened(self) -> Opened:
        return Opened.model_validate(self.arrivals[0])

    @property
    def steps(self) -> int:
        return sum(map(is_turn, self.arrivals))
