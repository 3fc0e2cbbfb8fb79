"""The team as the pure nodes see it: its roles, limits and shared keys, checked to fit."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from handrail.errors import InputError, unknown
from handrail.state.goal import Goal, Task
from handrail.state.limits import Limits
from handrail.state.returns import Done, Transfer, Work
from handrail.state.role import Role
from handrail.state.shared import SharedKeys


class Roster:
    def __init__(
        self, roles: Sequence[Role], limits: Limits | None = None, shared: type | None = None
    ) -> None:
        _refuse_twins(roles)
        self.roles = {role.id: role for role in roles}
        self.workers = [role.id for role in roles if role.lane == "worker"]
        self.reviewers = [role.id for role in roles if role.lane == "reviewer"]
        coordinators = [role.id for role in roles if role.lane == "orchestrator"]
        if coordinators[1:]:
            raise InputError(f"only one role can coordinate, not {' and '.join(coordinators)}")
        self.coordinator = next(iter(coordinators), None)
        self.limits = Limits.model_validate(limits or {})
        self.shared = SharedKeys(shared)
        if not self.workers:
            raise InputError("a team needs at least one role in the worker lane")
        for role in roles:
            self._check_reach(role)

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
            with suppress(ValidationError):
                return role.output.model_validate_json(json.dumps(output))
        return output

    def hands_in(self, sender: str, returned: object) -> bool:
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
        return next(
            (self.roles[each] for each in allowed if spelling(each) == spelling(name)), None
        )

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
            if name == self.coordinator:
                raise InputError(
                    f"role {role.id!r} transfers to the coordinator, which takes no task"
                )


def spelling(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_") or name


def _refuse_twins(roles: Sequence[Role]) -> None:
    seen: dict[str, str] = {}
    for role in roles:
        twin = seen.get(spelling(role.id))
        if twin == role.id:
            raise InputError(f"two roles have the id {role.id!r}")
        if twin is not None:
            raise InputError(
                f"roles {twin!r} and {role.id!r} differ only in case or punctuation, "
                "so a transfer could not tell them apart"
            )
        seen[spelling(role.id)] = role.id
