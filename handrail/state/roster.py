"""The team as the pure nodes see it: its roles, limits and shared keys, checked to fit."""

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
from handrail.models.values import Codec
from handrail.state.shared import SharedKeys


class Roster:
    def __init__(
        self,
        roles: Sequence[Role],
        limits: Limits | None = None,
        shared: type | None = None,
        orchestration: Orchestration | None = None,
    ) -> None:
        _refuse_twins(roles)
        self.roles = {role.id: role for role in roles}
        self.workers = [role.id for role in roles if role.lane == "worker"]
        self.reviewers = [role.id for role in roles if role.lane == "reviewer"]
        self.orchestration = orchestration
        coordinators = [role.id for role in roles if role.lane == "orchestrator"]
        if (elected := orchestration and orchestration.coordinator) and elected not in coordinators:
            if elected not in self.workers:
                raise InputError(f"the coordinator is {unknown('worker', elected, self.workers)}")
            coordinators.append(elected)
        if coordinators[1:]:
            raise InputError(f"only one role can coordinate, not {' and '.join(coordinators)}")
        self.coordinator = next(iter(coordinators), None)
        self.default_workers = [
            name for name in self.workers if name != self.coordinator
        ] or self.workers
        """The workers that are given tasks which name none."""
        given = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
        self.limits = Limits.model_validate(shares_of(roles)).changed(given)
        self.shared = SharedKeys(shared)
        if not self.workers:
            raise InputError("a team needs at least one role in the worker lane")
        for role in roles:
            self._check_reach(role)
        self.check_limits(self.limits)

    def contract(self, limits: Limits) -> Contract:
        terms, width = self.orchestration, limits.max_children
        others = [name for name in (*self.workers, *self.reviewers) if name != self.coordinator]
        peers = tuple(others if terms and not terms.why_serial else ())
        return Contract(
            max_children=width,
            coordinator=self.coordinator,
            peer_lanes=peers[:width],
            deferred=peers[width:],
            must_attempt_work=terms is not None,
        )

    def acting(self, role_id: str, task_id: str) -> Role:
        """An elected coordinator is in the orchestrator lane only for the goal as a whole."""
        role = self.roles[role_id]
        if task_id == GOAL and role_id == self.coordinator and role.lane == "worker":
            as_worker: Json = {"transfers_to": [], "output": None, "gates": []}
            return role.model_copy(update={"lane": "orchestrator", **as_worker})
        return role

    def takes_lane(self, role_id: str, task_id: str) -> bool:
        """Whether such a turn counts towards `max_children`."""
        is_alone = bool(self.orchestration and self.orchestration.why_serial)
        return is_alone or self.acting(role_id, task_id).lane != "orchestrator"

    def reviewers_of(self, task: Task) -> list[str]:
        return self.reviewers if task.reviewers is None else list(dict.fromkeys(task.reviewers))

    def receiver(self, sender: str, name: str) -> Role | None:
        """The role that a transfer names, however it is spelt, if the sender may reach it."""
        return self._named(name, self.roles[sender].transfers_to)

    def recipient(self, name: str) -> Role | None:
        """The role that a message names. Reviewers get none."""
        return self._named(name, [each for each in self.roles if each not in self.reviewers])

    def typed(self, role_id: str, output: Any) -> Any:
        """A role's finished work as its `output` model, if it has one that still fits."""
        role = self.roles.get(role_id)
        if role and role.output:
            with suppress(Exception):  # a user's validator may raise anything
                return Codec(role.output).read(output)
        return output

    def is_submission(self, sender: str, returned: object) -> bool:
        """Whether a return offers its work as finished. A transfer to a reviewer does."""
        if isinstance(returned, Transfer):
            receiver = self.receiver(sender, returned.to)
            return receiver is not None and receiver.lane == "reviewer"
        return isinstance(returned, Done)

    def reviewers_for(self, task: Task, sender: str, work: Work) -> list[str]:
        """Who must approve work that is handed in. A transfer can add one, and remove none."""
        asked = self.receiver(sender, work.to) if isinstance(work, Transfer) else None
        return list(dict.fromkeys([*([asked.id] if asked else []), *self.reviewers_of(task)]))

    def check_goal(self, goal: Goal) -> None:
        if not goal.tasks and not (self.coordinator and goal.objective):
            lacking = "an objective" if self.coordinator else "a role in the orchestrator lane"
            raise InputError(f"goal {goal.id!r} has no tasks, and planning them needs {lacking}")
        if goal.rubric and not self.reviewers:
            raise InputError(f"goal {goal.id!r} has a rubric, but the team has no reviewer")
        if self.limits.max_tasks and len(goal.tasks) > self.limits.max_tasks:
            raise InputError(
                f"goal {goal.id!r} has {len(goal.tasks)} tasks, "
                f"and max_tasks is {self.limits.max_tasks}"
            )
        for task in goal.tasks:
            self.check_roles(task.id, task.role, task.reviewers or ())

    def check_limits(self, limits: Limits) -> None:
        for name in limits.with_shares:
            if name not in self.roles:
                raise InputError(f"there is a share for {unknown('role', name, self.roles)}")
        if (
            why := self.orchestration and self.orchestration.why_serial
        ) and limits.max_children > 1:
            raise InputError(f"max_children must be 1 under this orchestration table, as {why}")

    def check_roles(self, task_id: str, worker: str | None, reviewers: Iterable[str]) -> None:
        """Refuse a task that names a role which the team lacks, or has in another lane."""
        named = [(worker, "worker")] if worker else []
        for name, lane in [*named, *((reviewer, "reviewer") for reviewer in reviewers)]:
            if name not in self.roles:
                raise InputError(f"task {task_id!r} names {unknown('role', name, self.roles)}")
            if self.roles[name].lane != lane:
                raise InputError(
                    f"task {task_id!r} names {name!r} as its {lane}, "
                    f"but that role is in the {self.roles[name].lane} lane"
                )

    def _named(self, name: str, allowed: list[str]) -> Role | None:
        found = role_called(name, [self.roles[each] for each in allowed])
        return self.roles[found] if found else None

    def _check_reach(self, role: Role) -> None:
        if role.lane == "reviewer" and (
            role.output or role.messages_to or role.splits or role.asks
        ):
            raise InputError(f"role {role.id!r} is a reviewer, which gives a verdict and no more")
        for name in role.messages_to:
            if self.recipient(name) is None:
                fault = unknown("role", name, [r for r in self.roles if r not in self.reviewers])
                raise InputError(f"role {role.id!r} writes to {fault}")
        if role.transfers_to and role.lane != "worker":
            raise InputError(f"role {role.id!r} has transfers_to, but only workers transfer")
        for name in role.transfers_to:
            if name not in self.roles:
                fault = unknown("role", name, self.roles)
                raise InputError(f"role {role.id!r} transfers to {fault}")
            if self.roles[name].lane == "orchestrator":
                raise InputError(
                    f"role {role.id!r} transfers to the coordinator, which takes no task"
                )


def role_called(name: str, roles: Sequence[Role]) -> str | None:
    """By its id, however that is spelt, or else by a `role_id` or `lane_id` that is its alone."""
    for key in ("id", "role_id", "lane_id"):
        called = [
            role.id
            for role in roles
            if normalize_name(getattr(role, key) or "") == normalize_name(name)
        ]
        if len(called) == 1 and name:
            return called[0]
    return None


def shares_of(roles: Sequence[Role]) -> Json:
    """As limits, where a resume can raise them."""
    shares = {
        "max_role_steps": {role.id: role.max_steps for role in roles if role.max_steps},
        "max_role_usd": {role.id: role.max_usd for role in roles if role.max_usd},
    }
    return {name: by_role for name, by_role in shares.items() if by_role}


def _refuse_twins(roles: Sequence[Role]) -> None:
    seen: dict[str, str] = {}
    for role in roles:
        twin = seen.get(normalize_name(role.id))
        if twin == role.id:
            raise InputError(f"two roles have the id {role.id!r}")
        if twin is not None:
            raise InputError(
                f"roles {twin!r} and {role.id!r} differ only in case or punctuation, "
                "so a transfer could not tell them apart"
            )
        seen[normalize_name(role.id)] = role.id


EMPTY_ROSTER = Roster([Role(id="nobody", agent=...)])
"""Reading needs a roster, but no agent."""
