"""The team as the pure nodes see it: its roles, limits and shared keys, checked to fit."""

import re
from collections.abc import Iterable, Sequence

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
        self.limits = Limits.model_validate(limits or {})
        self.shared = SharedKeys(shared)
        if not self.workers:
            raise InputError("a team needs at least one role in the worker lane")
        for role in roles:
            self._check_transfers(role)

    def reviewers_of(self, task: Task) -> list[str]:
        return self.reviewers if task.reviewers is None else list(dict.fromkeys(task.reviewers))

    def receiver(self, sender: str, name: str) -> Role | None:
        """The role that a transfer names, however it is spelt, if the sender may reach it."""
        allowed = {_spelling(role_id): role_id for role_id in self.roles[sender].transfers_to}
        found = allowed.get(_spelling(name))
        return None if found is None else self.roles[found]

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
        if not goal.tasks:
            raise InputError(f"goal {goal.id!r} has no tasks")
        if len(goal.tasks) > self.limits.max_tasks:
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

    def _check_transfers(self, role: Role) -> None:
        if role.transfers_to and role.lane != "worker":
            raise InputError(f"role {role.id!r} has transfers_to, but only workers transfer")
        for name in role.transfers_to:
            if name not in self.roles:
                fault = unknown("role", name, self.roles)
                raise InputError(f"role {role.id!r} transfers to {fault}")


def _spelling(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_") or name


def _refuse_twins(roles: Sequence[Role]) -> None:
    seen: dict[str, str] = {}
    for role in roles:
        twin = seen.get(_spelling(role.id))
        if twin == role.id:
            raise InputError(f"two roles have the id {role.id!r}")
        if twin is not None:
            raise InputError(
                f"roles {twin!r} and {role.id!r} differ only in case or punctuation, "
                "so a transfer could not tell them apart"
            )
        seen[_spelling(role.id)] = role.id
