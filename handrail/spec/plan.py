"""What a run would do, worked out with nothing started."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice

from handrail.agents import agent_for
from handrail.errors import InputError, plural
from handrail.graph import Team
from handrail.runtime.preflight.notices import from_the_goal
from handrail.spec.bounds import Bounds, bounds_of
from handrail.state import Contract, Goal, Role, Task
from handrail.state.goal import in_task_order
from handrail.state.record import Record
from handrail.state.scopes import overlapping_pairs

MOST_OVERLAPS = 1_000  # they can grow with the square of the tasks


class PlannedRole(Record):
    agent_id: str
    role_id: str
    lane_id: str
    lane: str
    scope: str
    hints: list[str]
    skill: str | None
    reasoning_effort: str | None
    agent: str | None
    max_steps: int | None
    max_usd: float | None


class PlannedTask(Task):
    wave: int
    """1 for those that wait for nothing, and else one more than the latest that they wait for."""


class Overlap(Record):
    """Tasks whose turns will never run together."""

    writes: list[str]
    tasks: list[str]


class Plan(Record):
    goal_id: str
    objective: str
    roles: list[PlannedRole]
    contract: Contract
    tasks: list[PlannedTask]
    overlaps: list[Overlap]
    bounds: Bounds
    notes: list[str]


def plan_for(team: Team, goal: Goal, notes: list[str]) -> Plan:
    bounds = bounds_of(team, goal)
    return Plan(
        goal_id=goal.id,
        objective=goal.objective,
        roles=[_role(role, team) for role in team.roles],
        contract=team.roster.contract(team.limits),
        tasks=_in_waves(goal.tasks),
        overlaps=list(islice(_overlaps(goal.tasks), MOST_OVERLAPS)),
        bounds=bounds,
        notes=[*notes, *_notes(team, goal, bounds)],
    )


def _role(role: Role, team: Team) -> PlannedRole:
    return PlannedRole(
        **role.model_dump(include={"lane", "scope", "hints", "reasoning_effort"}),
        agent_id=role.id,
        role_id=role.role_id or role.id,
        lane_id=role.lane_id or role.id,
        skill=role.skill.name if role.skill else None,
        agent=None if role.agent is ... else _agent(role),
        max_steps=team.limits.max_role_steps.get(role.id),
        max_usd=team.limits.max_role_usd.get(role.id),
    )


def _agent(role: Role) -> str:
    if role.is_command:
        return shlex.join(map(str, role.agent))
    return role.signature().model or getattr(role.agent, "__name__", type(role.agent).__name__)


def _in_waves(tasks: list[Task]) -> list[PlannedTask]:
    waves: dict[str, int] = {}
    for task in in_task_order(tasks):
        waves[task.id] = 1 + max(map(waves.__getitem__, task.after), default=0)
    return [PlannedTask.model_validate(dict(task, wave=waves[task.id])) for task in tasks]


def _overlaps(tasks: list[Task]) -> Iterator[Overlap]:
    owners: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for task in tasks:
        for glob in task.writes:
            owners[glob][task.id] = None
    for globs in chain(zip(owners), overlapping_pairs(task.writes for task in tasks)):
        if len(together := {name: None for glob in globs for name in owners[glob]}) > 1:
            yield Overlap(writes=list(globs), tasks=list(together))


def _notes(team: Team, goal: Goal, bounds: Bounds) -> Iterator[str]:
    roster = team.roster
    if why := roster.orchestration and roster.orchestration.why_alone:
        yield f"under the orchestration table one agent works at a time, as {why}"
    if bounds.turns < bounds.fewest_turns:
        yield f"it needs at least {plural(bounds.fewest_turns, 'turn')}, so it will stop short"
    named = Counter(name for task in goal.tasks for name in [task.role, *roster.reviewers_of(task)])
    for name, steps in team.limits.max_role_steps.items():
        if steps < named[name]:
            yield f"{name} needs at least {plural(named[name], 'turn')}, and its share is {steps}"
    for role in team.roles:
        try:
            if role.agent is not ...:
                agent_for(role, team.limits, team.folder)
        except InputError as error:
            yield f"a run would be refused: {error}"
    if team.workspace and not (goal.writes or any(task.writes for task in goal.tasks)):
        yield "no task has `writes`, so none may change a file"
    yield from from_the_goal(goal, roster, team.limits, team.workspace)
