"""The worst that a run can come to, by its caps alone."""

import math
from collections.abc import Mapping

from handrail.graph import Team
from handrail.nodes.intake import unopened
from handrail.state import GOAL, Goal, StateView
from handrail.state.goal import MAX_TASKS
from handrail.state.reached import steps_a_task
from handrail.state.record import Record
from handrail.state.spend import dollars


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
