"""Work out what a run would do, and the most that it could cost, without starting anything."""

import math
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice

from handrail.agents import agent_for
from handrail.agents.clis.payers import who_pays
from handrail.agents.command import uses_prompt
from handrail.calls.routes import PROVIDERS
from handrail.engine.team import Team
from handrail.errors import InputError, plural
from handrail.models import GOAL, Contract, Goal, Record, Role, Task
from handrail.models.base import PublicRecord
from handrail.models.globs import overlapping_pairs
from handrail.models.goal import in_task_order
from handrail.models.spend import dollars
from handrail.nodes.intake import unopened
from handrail.rules.caps import attempts_of, steps_per_task
from handrail.runtime.preflight import goal_notices
from handrail.state import Roster, StateView

MAX_OVERLAPS = 1_000  # their number can grow with the square of the number of tasks


class Escalation(Record):
    """What one role's `escalate_to` can cost."""

    role: str
    to: str
    after: int
    """How many attempts `role` has at a task."""
    tasks: int
    """How many of the goal's tasks can come to `role`. It is `max_tasks` if they are planned."""
    attempts: int
    """How many attempts `to` makes if it fails at all of them too."""


class Bounds(Record):
    """The worst case of a run: the most that it can use."""

    turns: int
    usd: float | None
    tokens: int | None
    """`usd` and `tokens` are None if nothing caps them."""
    seconds: float
    by: dict[str, str]
    """For each of the fields above, the cap that sets it."""
    fewest_turns: int
    """The number of turns if all work passes the first time."""
    escalations: list[Escalation]


class PlannedRole(Record):
    """A role as a plan shows it, with the key names of a spec file."""

    agent_id: str
    role_id: str
    lane_id: str
    lane: str
    scope: str
    hints: list[str]
    skill: str | None
    reasoning_effort: str | None
    agent: str | None
    paid_by: str | None
    """Who pays for its model calls, or None if the role has no agent that could start."""
    max_steps: int | None
    max_usd: float | None


class PlannedTask(Task):
    wave: int
    """1 for a task that waits for no other. Otherwise, 1 more than its dependencies' highest."""


class Overlap(Record):
    """Tasks whose `writes` overlap, so that their turns never run at the same time."""

    writes: list[str]
    tasks: list[str]


class Plan(PublicRecord):
    """What a run of a spec would do, and its worst case. `handrail plan` prints this.

    Example:
        >>> from pathlib import Path
        >>> from handrail.spec import load_spec
        >>> text = "{goal_id: notes, roles: {agent_id: writer}, limits: {max_usd: 2}}"
        >>> _ = Path("team.yaml").write_text(text)
        >>> load_spec("team.yaml").plan().bounds.usd
        2.0
    """

    goal_id: str
    """The id of the goal."""
    objective: str
    """The goal's objective."""
    roles: list[PlannedRole]
    """The roles, each with its agent and its share of the budget."""
    contract: Contract
    """How the roles share the lanes."""
    tasks: list[PlannedTask]
    """The tasks, each with the `wave` in which it can start."""
    overlaps: list[Overlap]
    """The groups of tasks whose `writes` overlap, up to the first 1,000."""
    bounds: Bounds
    """The most turns, dollars, tokens and seconds that the run can use."""
    notes: list[str]
    """Warnings, such as a missing agent or a key that has no effect."""


def plan_for(team: Team, goal: Goal, notes: list[str]) -> Plan:
    bounds = _bounds(team, goal)
    return Plan(
        goal_id=goal.id,
        objective=goal.objective,
        roles=[_role(role, team) for role in team.roles],
        contract=team.roster.contract(team.limits),
        tasks=_in_waves(goal.tasks),
        overlaps=list(islice(_overlaps(goal.tasks), MAX_OVERLAPS)),
        bounds=bounds,
        notes=[*notes, *_notes(team, goal, bounds)],
    )


def _bounds(team: Team, goal: Goal) -> Bounds:
    roster, limits = team.roster, team.limits
    view = StateView(unopened(goal, roster))
    has_whole = GOAL in view.state["tasks"]
    tasks = view.max_tasks + has_whole  # any worker may split its task
    unsplit = steps_per_task(limits, roster) * len(view.state["tasks"])

    def all_shares(shares: Mapping[str, float]) -> float | None:
        return sum(shares.values()) if shares.keys() == roster.roles.keys() else None

    turns = {
        "max_steps": limits.max_steps,
        f"the default max_steps, which is {unsplit:,} until agents add tasks": (
            None if limits.max_steps else steps_per_task(limits, roster) * tasks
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
    max_turns = int(_tightest(turns)[1] or 0)
    # A metered model call may wait for its provider, until `max_seconds` is reached.
    has_provider = any(
        os.environ.get(name) for each in PROVIDERS for name in (*each.keys, *each.urls)
    )
    are_tools = all(role.is_command and not uses_prompt(role) for role in team.roles)
    # In a workspace, flakes, hooks, setups and landings run any number of further commands.
    has_bound = are_tools and not (has_provider or team.workspace)
    has_checks = bool(goal.check) or any(task.check for task in goal.tasks)
    turn_seconds = limits.turn_seconds + limits.check_seconds * has_checks
    seconds = {
        "max_seconds": limits.max_seconds,
        "turn_seconds and check_seconds, for every turn": (
            max_turns * turn_seconds + limits.check_seconds * bool(goal.check)
            if has_bound
            else None
        ),
    }
    measures = {
        "turns": _tightest(turns),
        "usd": _tightest(usd),
        "tokens": _tightest({"max_tokens": limits.max_tokens}),
        "seconds": _tightest(seconds),
    }
    fewest = sum(1 + len(roster.reviewers_of(task)) for task in goal.tasks)
    if has_whole:
        coordinating = bool(roster.coordinator) * (1 if goal.tasks else 2)
        fewest += coordinating + len(roster.reviewers_of(view.task(GOAL)))
    return Bounds.model_validate(
        {name: bound for name, (_, bound) in measures.items()}
        | {"by": {name: cap for name, (cap, bound) in measures.items() if bound}}
        | {"fewest_turns": fewest, "escalations": list(_escalations(team, goal, view.max_tasks))}
    )


def _escalations(team: Team, goal: Goal, max_tasks: int) -> Iterator[Escalation]:
    roster = team.roster
    starts = Counter(task.role for task in goal.tasks)
    reach = {
        role: _reached_from([role] if role else roster.default_workers, roster) for role in starts
    }
    for name, to in roster.escalations.items():
        tasks = sum(starts[role] for role in starts if name in reach[role]) if starts else max_tasks
        after, each = (attempts_of(roster.roles[role], team.limits) for role in (name, to))
        yield Escalation(role=name, to=to, after=after, tasks=tasks, attempts=tasks * each)


def _reached_from(first: list[str], roster: Roster) -> set[str]:
    """Return the roles that a task can come to, by transfers and escalations."""
    reached, pending = set(first), list(first)
    while pending:
        role = roster.roles[pending.pop()]
        new = {*role.transfers_to, role.escalate_to or role.id} - reached
        reached |= new
        pending += new
    return reached


def _tightest(caps: Mapping[str, float | None]) -> tuple[str, float | None]:
    return min(caps.items(), key=lambda cap: cap[1] or math.inf)


def _role(role: Role, team: Team) -> PlannedRole:
    return PlannedRole(
        **role.model_dump(include={"lane", "scope", "hints", "reasoning_effort"}),
        agent_id=role.id,
        role_id=role.role_id or role.id,
        lane_id=role.lane_id or role.id,
        skill=role.skill.name if role.skill else None,
        agent=None if role.agent is ... else _agent(role),
        paid_by=_paid_by(role, team),
        max_steps=team.limits.max_role_steps.get(role.id),
        max_usd=team.limits.max_role_usd.get(role.id),
    )


def _agent(role: Role) -> str:
    if role.is_command:
        return shlex.join(map(str, role.agent))
    return role.signature().model or getattr(role.agent, "__name__", type(role.agent).__name__)


def _paid_by(role: Role, team: Team) -> str | None:
    try:
        return None if role.agent is ... else who_pays(role, team.folder)
    except InputError:  # a note says why
        return None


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
    if why := roster.why_serial:
        yield f"under the orchestration table one agent works at a time, as {why}"
    if bounds.turns < bounds.fewest_turns:
        needed = plural(bounds.fewest_turns, "turn")
        yield f"the goal needs at least {needed}, so the run will stop after {bounds.turns:,}"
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
    if team.workspace and not goal.all_globs(team.workspace):
        yield "no task has `writes` or `shares`, so none may change a file"
    yield from goal_notices(goal, roster, team.limits, team.workspace)
