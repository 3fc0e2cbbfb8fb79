"""From a spec to a team and its goal."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from pydantic import ValidationError

from handrail.engine.team import Team
from handrail.errors import InputError
from handrail.models import Goal, Json, Limits, Task
from handrail.models.base import MAX_GOAL_BYTES, explain, size_of, too_large
from handrail.runtime.context import Location
from handrail.spec.each import expanded
from handrail.spec.formats import line_of, read
from handrail.spec.plan import Plan, plan_for
from handrail.spec.roles import completed, roles_of, without_effect
from handrail.spec.schema import SpecFile, TaskSpec
from handrail.state import Roster
from handrail.state.roster import role_called


@dataclass(frozen=True)
class Spec:
    team: Team
    goal: Goal
    session_name: str
    lacks: list[str]
    """What it needs in order to run. A launch spec plans without."""
    stored: Json
    """All that `from_stored` needs, so that a run can be resumed after its files are gone."""
    unused: list[str] = field(default_factory=list)
    """What was given, and has no effect."""

    def plan(self) -> Plan:
        """What a run would do. It starts nothing."""
        return plan_for(self.team, self.goal, [*self.lacks, *self.unused])

    @staticmethod
    def from_stored(stored: Json) -> "Spec":
        with _blaming(Path(stored["path"])):
            return _built(stored)


def load_spec(
    path: str | os.PathLike[str], agent: str | None = None, objective: str | None = None
) -> Spec:
    """Read a JSON, TOML or YAML spec. Its relative paths start from its folder.

    `agent` is for the roles that have none: `codex`, `claude`, `provider:model`,
    `module:function`, or a command. `objective` takes the place of the spec's.
    """
    file, spec = Path(path).absolute(), _parsed(Path(path))
    with _blaming(Path(path)):
        resolved = {
            "roles": completed(spec, file.parent, agent),
            "tasks": expanded(spec.tasks, file.parent, Location(spec.workspace, file.parent).repo),
            "objective": spec.objective if objective is None else objective,
        }
        spec_in_full = spec.model_copy(update=resolved)
        _require_sizes(vars(spec_in_full))
        if not spec.tasks:  # each worker may get a task, with the objective and the goal's writes
            a_task = size_of(spec_in_full.objective) + size_of(spec.writes)
            if a_task * len(spec.listed) > MAX_GOAL_BYTES:
                raise InputError(f"a task for each role would have over {MAX_GOAL_BYTES:,} bytes")
        kept = spec_in_full.model_dump(mode="json", exclude_unset=True, exclude={"agents", "lanes"})
        given = {"agent": agent, "objective": objective}
        built = _built({"path": str(file), "given": given, "spec": kept})
    return replace(built, unused=list(_unused(spec, agent)))


def load_team(path: str | os.PathLike[str], agent: str | None = None) -> Team:
    """For a worker, which may not have the repository that the tasks are made from."""
    folder, spec = Path(path).absolute().parent, _parsed(Path(path))
    with _blaming(Path(path)):
        return _team(spec.model_copy(update={"roles": completed(spec, folder, agent)}), folder)


def as_it_is_now(stored: Json, path: str | os.PathLike[str] | None = None) -> Spec:
    """A run's spec file, or another, with what the run was given beside it."""
    return load_spec(path or stored["path"], **stored.get("given", {}))


def _parsed(path: Path) -> SpecFile:
    data = read(path)
    data.pop("$schema", None)
    with _blaming(path):
        _require_sizes(data)
        return SpecFile.model_validate(data)


def _require_sizes(fields: Json) -> None:
    """Only as a file is read. What a run has stored is built as it is."""
    if fault := too_large(fields):
        raise InputError(fault)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        key = re.search(r"unknown key '(.*?)'", fault := explain(error))
        if key and key[1] in Limits.model_fields and not fault.startswith("limits"):
            fault = f"{fault.partition('; ')[0]}; it belongs in the table `limits`"
        names = [key[1]] if key else [part for part in error.errors()[0]["loc"] if part]
        line = line_of(str(names[-1]), path) if names else None
        raise InputError(f"{path}: {fault}{f' (at line {line})' if line else ''}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _built(stored: Json) -> Spec:
    spec = SpecFile.model_validate(stored["spec"])
    team = _team(spec, Path(stored["path"]).parent)
    called = cache(partial(role_called, roles=team.roles))
    tasks = [_task(task, called) for task in spec.tasks] or _one_for_each_worker(spec, team.roster)
    terms = spec.model_dump(include={"objective", "constraints", "writes", "check", "rubric"})
    goal = Goal.model_validate({"id": spec.goal_id, "tasks": tasks, **terms})
    if goal.tasks or goal.objective:
        team.roster.check_goal(goal)
    session_name = spec.session_name or f"handrail-{spec.goal_id}"
    return Spec(team, goal, session_name, list(_lacks(spec)), stored)


def _team(spec: SpecFile, folder: Path) -> Team:
    roles, terms = roles_of(spec, folder), spec.orchestration
    if terms and terms.coordinator:
        named = role_called(terms.coordinator, roles) or terms.coordinator
        terms = terms.model_copy(update={"coordinator": named})
    if terms and all(role.lane != "orchestrator" for role in roles):
        terms = terms.elect(spec.goal_id, [role.id for role in roles if role.lane == "worker"])
    return Team(roles, spec.limits, spec.workspace, folder=folder, orchestration=terms)


def _task(spec: TaskSpec, called: Callable[[str], str | None]) -> Task:
    fields = spec.model_dump(exclude_unset=True, exclude={"each"})
    if spec.role:
        fields["role"] = called(spec.role) or spec.role
    if spec.reviewers:
        fields["reviewers"] = [called(name) or name for name in spec.reviewers]
    return Task.model_validate(fields)


def _one_for_each_worker(spec: SpecFile, roster: Roster) -> list[Task]:
    """Unless there is a role to plan them. An elected one works too, if it has a scope."""
    if any(role.lane == "orchestrator" for role in roster.roles.values()):
        return []
    return [
        Task.model_construct(
            id=role.id, role=role.id, brief=role.scope or spec.objective, writes=spec.writes
        )
        for role in map(roster.roles.__getitem__, roster.workers)
        if role.id in roster.default_workers or role.scope
    ]


def _unused(spec: SpecFile, agent: str | None) -> Iterator[str]:
    first, *others = spec.role_keys
    for key in others:
        yield f"`{key}` is not read, as there are `{first}`"
    yield from without_effect(spec.listed)
    if agent and all(role.agents for role in spec.listed):
        yield "--agent is not used, as every role has an agent"


def _lacks(spec: SpecFile) -> Iterator[str]:
    if idle := [role.agent_id for role in spec.roles if not role.agents]:
        yield (
            f"there is no agent for {', '.join(idle)}: give --agent, "
            "or in the role one of command, model, cli, python"
        )
    if not (spec.tasks or spec.objective.strip()):
        yield "there are no tasks and no objective: give --objective"
