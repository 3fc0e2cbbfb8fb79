"""What a run would do, and the most that it could cost, worked out with nothing started."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice

from handrail.agents import agent_for
from handrail.engine.team import Team
from handrail.errors import InputError, plural
from handrail.models import GOAL, Contract, Goal, Record, Role, Task
from handrail.models.globs import overlapping_pairs
from handrail.models.goal import MAX_TASKS, in_task_order
from handrail.models.spend import dollars
from handrail.nodes.intake import unopened
from handrail.rules.caps import steps_a_task
from handrail.runtime.preflight import from_the_goal
from handrail.state import StateView


class Bounds(Record):
    turns: int
    usd: float | None
    tokens: int | None
    """None where nothing caps it."""
    seconds: float
    by: dict[str, str]
    """What sets each of those."""
    fewest_turns: int
    """If all work passes the first time."""


def bounds_of(team: Team, goal: Goal) -> Bounds:
    roster, limits = team.roster, team.limits
    view = StateView(unopened(goal, roster))
    has_whole = GOAL in view.state["tasks"]
    tasks = view.max_tasks + has_whole  # any worker may split its task
    unsplit = steps_a_task(limits, roster) * len(view.state["tasks"])

    def all_shares(shares: Mapping[str, float]) -> float | None:
        return sum(shares.values()) if shares.keys() == roster.roles.keys() else None

    turns = {
        "max_steps": limits.max_steps,
        f"the default max_steps, which is {unsplit:,} until agents add tasks": (
            None if limits.max_steps else steps_a_task(limits, roster) * tasks
        ),
        "the roles' shares": all_shares(limits.max_role_steps),
    }
    usd = {
        "max_usd": limits.max_usd,
        f"max_task_usd, for {view.max_tasks:,} tasks": (
            limits.max_task_usd and dollars(limits.max_task_usd * tasks)
        ),
        "the roles' shares": all_shares(limits.max_role_usd),
    }
    most_turns = int(_least(turns)[1] or 0)
    # Any other agent may wait for its provider, which only `max_seconds` bounds.
    cannot_wait = all(role.is_command for role in team.roles)
    a_turn = limits.turn_seconds + limits.check_seconds * _commands_a_turn(team, goal)
    seconds = {
        "max_seconds": limits.max_seconds,
        "turn_seconds and check_seconds, for every turn": (
            most_turns * a_turn + limits.check_seconds * bool(goal.check) if cannot_wait else None
        ),
    }
    measures = {
        "turns": _least(turns),
        "usd": _least(usd),
        "tokens": _least({"max_tokens": limits.max_tokens}),
        "seconds": _least(seconds),
    }
    fewest = sum(1 + len(roster.reviewers_of(task)) for task in goal.tasks)
    if has_whole:
        coordinating = bool(roster.coordinator) * (1 if goal.tasks else 2)
        fewest += coordinating + len(roster.reviewers_of(view.task(GOAL)))
    return Bounds.model_validate(
        {name: bound for name, (_, bound) in measures.items()}
        | {"by": {name: cap for name, (cap, bound) in measures.items() if bound}}
        | {"fewest_turns": fewest}
    )


def _least(caps: Mapping[str, float | None]) -> tuple[str, float | None]:
    return min(caps.items(), key=lambda cap: cap[1] or math.inf)


def _commands_a_turn(team: Team, goal: Goal) -> int:
    """The most checks, guards and setups that can follow from one turn."""
    checks = sum(bool(each.check) for each in goal.tasks) + bool(goal.check)
    if (workspace := team.workspace) is None:
        return min(checks, 1)
    # Its check, and then an audit that runs them all and bisects.
    auditing = checks and 1 + checks + MAX_TASKS.bit_length()
    # An undo has the later tasks land again.
    landings = 1 + (checks and len(goal.tasks))
    return auditing + landings * (bool(checks) + bool(workspace.guard)) + 3 * bool(workspace.setup)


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
    if why := roster.orchestration and roster.orchestration.why_serial:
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
