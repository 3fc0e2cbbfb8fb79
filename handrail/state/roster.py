"""The team as the graph's nodes see it: its roles, limits and shared keys."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from handrail.errors import InputError, unknown
from handrail.models import (
    GOAL,
    Contract,
    Done,
    Goal,
    Json,
    Limits,
    Orchestration,
    Role,
    Task,
    Transfer,
    Work,
)
from handrail.models.base import normalize_name
from handrail.models.limits import MAX_COUNT, ROLE_SHARES
from handrail.models.values import Codec
from handrail.state.check_functions import CheckFunctions
from handrail.state.graph_log import StateReader
from handrail.state.shared import SharedKeys


class Roster:
    """A team's roles, limits and shared keys, checked against each other.

    `Team` builds its own. Build one yourself only to wire your own graph from `handrail.nodes`.

    Args:
        roles: The roles. At least one must be a worker.
        limits: The caps on a run. By default, `Limits()`.
        shared: A `TypedDict` class that declares the shared keys and their reducers.
        orchestration: Settings that make each role a lane of its own.

    Raises:
        InputError: The arguments do not fit together, as when a role transfers to an unknown one.

    Example:
        >>> from handrail import Role
        >>> from handrail.state import Roster
        >>> Roster([Role(id="writer", agent=lambda turn: "Owls hunt at night.")]).workers
        ['writer']
    """

    def __init__(
        self,
        roles: Sequence[Role],
        limits: Limits | None = None,
        shared: type | None = None,
        orchestration: Orchestration | None = None,
    ) -> None:
        _require_distinct_ids(roles)
        self.roles = {role.id: role for role in roles}
        self.workers = [role.id for role in roles if role.lane == "worker"]
        self.reviewers = [role.id for role in roles if role.lane == "reviewer"]
        self._recipients = [role.id for role in roles if role.lane != "reviewer"]
        self.orchestration = orchestration
        self.why_serial = orchestration.why_serial if orchestration else None
        coordinators = [role.id for role in roles if role.lane == "orchestrator"]
        if (elected := orchestration and orchestration.coordinator) and elected not in coordinators:
            if elected not in self.workers:
                raise InputError(f"the coordinator is {unknown('worker', elected, self.workers)}")
            coordinators.append(elected)
        if coordinators[1:]:
            raise InputError(f"only one role can coordinate, not {' and '.join(coordinators)}")
        self.coordinator = next(iter(coordinators), None)
        self.escalations = {role.id: role.escalate_to for role in roles if role.escalate_to}
        """The `escalate_to` of each role that has one."""
        first = [name for name in self.workers if name not in self.escalations.values()]
        self.default_workers = [name for name in first if name != self.coordinator] or first
        """The workers that get the tasks which name no role."""
        given = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
        self.limits = Limits.model_validate(role_limits(roles)).changed(given)
        self.graph = next((r.agent for r in roles if isinstance(r.agent, StateReader)), None)
        """The user's graph, if this is the roster of a workflow."""
        if self.graph and "max_children" not in given:  # the graph's own concurrency stands
            unlimited: Json = dict(self.limits, max_children=MAX_COUNT)
            self.limits = Limits.model_construct(self.limits.model_fields_set, **unlimited)
        self.shared = SharedKeys(shared)
        self.check_functions = CheckFunctions()
        if not self.workers:
            raise InputError("a team needs at least one role in the worker lane")
        for role in roles:
            self._check_role(role)
            self._check_escalation(role)
        self.check_limits(self.limits)

    def contract(self, limits: Limits) -> Contract:
        """Return how the roles share the lanes under these limits."""
        lanes = limits.max_children
        others = [name for name in (*self.workers, *self.reviewers) if name != self.coordinator]
        peers = tuple(others if self.orchestration and not self.why_serial else ())
        return Contract(
            max_children=lanes,
            coordinator=self.coordinator,
            peer_lanes=peers[:lanes],
            deferred=peers[lanes:],
            must_attempt_work=self.orchestration is not None,
        )

    def role_for(self, role_id: str, task_id: str) -> Role:
        """Return the role for a task. A coordinating worker is an orchestrator only on `GOAL`."""
        role = self.roles[role_id]
        if task_id == GOAL and role_id == self.coordinator and role.lane == "worker":
            cleared: Json = {"transfers_to": [], "output": None, "gates": []}
            return role.model_copy(update={"lane": "orchestrator", **cleared})
        return role

    def takes_lane(self, role_id: str, task_id: str) -> bool:
        """Return whether this role's turn on this task counts towards `max_children`."""
        return bool(self.why_serial) or self.role_for(role_id, task_id).lane != "orchestrator"

    def reviewers_of(self, task: Task) -> list[str]:
        return self.reviewers if task.reviewers is None else list(dict.fromkeys(task.reviewers))

    def receiver(self, sender: str, name: str) -> Role | None:
        """Return the role that a transfer names, or None if the sender may not transfer to it."""
        return self._find(name, self.roles[sender].transfers_to)

    def recipient(self, name: str) -> Role | None:
        """Return the role that a message names, or None. Reviewers cannot receive messages."""
        return self._find(name, self._recipients)

    def typed(self, role_id: str, output: Any) -> Any:
        """Return an output as the role's `output` model, or unchanged if it has none that fits."""
        role = self.roles.get(role_id)
        if role and role.output:
            with suppress(Exception):  # a user's validator may raise anything
                return Codec(role.output).read(output)
        return output

    def is_submission(self, sender: str, returned: object) -> bool:
        """Return whether a return hands in finished work: a `Done`, or a transfer to a reviewer."""
        if isinstance(returned, Transfer):
            receiver = self.receiver(sender, returned.to)
            return receiver is not None and receiver.lane == "reviewer"
        return isinstance(returned, Done)

    def reviewers_for(self, task: Task, sender: str, work: Work) -> list[str]:
        """Return the task's reviewers, preceded by the reviewer that a transfer names, if any."""
        asked = self.receiver(sender, work.to) if isinstance(work, Transfer) else None
        return list(dict.fromkeys([*([asked.id] if asked else []), *self.reviewers_of(task)]))

    def check_goal(self, goal: Goal, limits: Limits | None = None) -> None:
        """Raise `InputError` if this team cannot work on the goal, under these limits."""
        if not goal.tasks and not (self.coordinator and goal.objective):
            lacking = "an objective" if self.coordinator else "a role in the orchestrator lane"
            raise InputError(f"goal {goal.id!r} has no tasks, and planning them needs {lacking}")
        if goal.rubric and not self.reviewers:
            raise InputError(f"goal {goal.id!r} has a rubric, but the team has no reviewer")
        if (most := (limits or self.limits).max_tasks) and len(goal.tasks) > most:
            raise InputError(
                f"goal {goal.id!r} has {len(goal.tasks)} tasks, and max_tasks is {most}"
            )
        for task in goal.tasks:
            self.check_roles(task.id, task.role, task.reviewers or ())

    def check_limits(self, limits: Limits) -> None:
        """Raise `InputError` if the limits name an unknown role, or allow too many lanes."""
        for name in limits.roles_with_shares:
            if name not in self.roles:
                raise InputError(f"there is a share for {unknown('role', name, self.roles)}")
        if (why := self.why_serial) and limits.max_children > 1:
            raise InputError(f"max_children must be 1 under this orchestration table, as {why}")

    def check_roles(self, task_id: str, worker: str | None, reviewers: Iterable[str]) -> None:
        """Raise `InputError` if a task names a role that is unknown or is in the wrong lane."""
        named = [(worker, "worker")] if worker else []
        for name, lane in [*named, *((reviewer, "reviewer") for reviewer in reviewers)]:
            if name not in self.roles:
                raise InputError(f"task {task_id!r} names {unknown('role', name, self.roles)}")
            if self.roles[name].lane != lane:
                raise InputError(
                    f"task {task_id!r} names {name!r} as its {lane}, "
                    f"but that role is in the {self.roles[name].lane} lane"
                )

    def _find(self, name: str, allowed: list[str]) -> Role | None:
        found = find_role_id(name, [self.roles[each] for each in allowed])
        return self.roles[found] if found else None

    def _check_role(self, role: Role) -> None:
        for key in ("output", "messages_to", "splits", "asks"):
            if role.lane == "reviewer" and getattr(role, key):
                raise InputError(
                    f"role {role.id!r} is a reviewer, which only gives a verdict; remove its {key}"
                )
        for name in role.messages_to:
            if self.recipient(name) is None:
                problem = unknown("role", name, self._recipients)
                raise InputError(f"role {role.id!r} writes to {problem}")
        if role.transfers_to and role.lane != "worker":
            raise InputError(f"role {role.id!r} has transfers_to, but only workers transfer")
        for name in role.transfers_to:
            if name not in self.roles:
                problem = unknown("role", name, self.roles)
                raise InputError(f"role {role.id!r} transfers to {problem}")
            if self.roles[name].lane == "orchestrator":
                raise InputError(
                    f"role {role.id!r} transfers to the coordinator, which takes no task"
                )

    def _check_escalation(self, role: Role) -> None:
        if role.escalate_to is None:
            if role.escalate_after:
                raise InputError(f"role {role.id!r} has escalate_after, so give it escalate_to too")
            return
        if role.lane != "worker":
            raise InputError(f"role {role.id!r} has escalate_to, but only workers escalate")
        if role.escalate_to not in self.workers:
            problem = unknown("worker", role.escalate_to, self.workers)
            raise InputError(f"role {role.id!r} escalates to {problem}")
        chain = [role.id]
        while later := self.escalations.get(chain[-1]):
            if later in chain:
                cycle = " to ".join([*chain, later])
                raise InputError(f"roles escalate in a circle, {cycle}; remove one escalate_to")
            chain.append(later)


def find_role_id(name: str, roles: Sequence[Role]) -> str | None:
    """Return the id of the one role with this `id`, `role_id` or `lane_id`, however it is spelt."""
    wanted = normalize_name(name)
    for key in ("id", "role_id", "lane_id"):
        found = [role.id for role in roles if normalize_name(getattr(role, key) or "") == wanted]
        if len(found) == 1 and name:
            return found[0]
    return None


def role_limits(roles: Sequence[Role]) -> Json:
    """Return the roles' own caps as fields of `Limits`, so that a resume can raise them."""
    shares = {
        name: {role.id: share for role in roles if (share := getattr(role, own))}
        for name, own in ROLE_SHARES.items()
    }
    return {name: by_role for name, by_role in shares.items() if by_role}


def _require_distinct_ids(roles: Sequence[Role]) -> None:
    seen: dict[str, str] = {}
    for role in roles:
        other = seen.get(normalize_name(role.id))
        if other == role.id:
            raise InputError(f"two roles have the id {role.id!r}")
        if other is not None:
            raise InputError(
                f"roles {other!r} and {role.id!r} differ only in case or punctuation, "
                "so a transfer could not tell them apart"
            )
        seen[normalize_name(role.id)] = role.id


EMPTY_ROSTER = Roster([Role(id="nobody", agent=...)])
"""A placeholder for reading a stored run, which needs a roster but calls no agent."""
