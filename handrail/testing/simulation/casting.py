"""Teams and goals drawn from a seed, for where the user gives none."""

from random import Random
from typing import Annotated, Any

from typing_extensions import TypedDict

from handrail.graph import Team
from handrail.reducers import append
from handrail.state import Goal, Handoff, Limits, Orchestration, Role, Task, Workspace

_SCOPES = [[], [], ["a.py"], ["b.py"], ["src/**"], ["src/c.py"], ["src/*.py", "b.py"]]


class Tallies(TypedDict):
    latest: str
    notes: Annotated[list[str], append]


def has_no_rudeness(handoff: Handoff) -> str | None:
    return "Mind your words." if "rude" in str(handoff.output) else None


def any_team(chance: Random) -> Team:
    workers = [f"worker{number}" for number in range(chance.randint(1, 3))]
    reviewers = [f"reviewer{number}" for number in range(chance.choice([0, 1, 1, 2]))]
    roles = [
        Role(
            id=name,
            agent=...,
            transfers_to=[other for other in workers + reviewers if chance.random() < 0.6],
            gates=[has_no_rudeness] * chance.randint(0, 1),
        )
        for name in workers
    ]
    roles += [Role(id=name, agent=..., lane="reviewer") for name in reviewers]
    roles += [Role(id="lead", agent=..., lane="orchestrator")] * (chance.random() < 0.3)
    seldom: dict[str, Any] = {
        "max_steps": chance.randint(2, 20),
        "max_tokens": chance.choice([2_000, 50_000]),
        "max_usd": chance.choice([0.3, 20]),
        "max_task_usd": 1,
        "max_seconds": chance.choice([5, 30]),
    }
    limits = Limits(
        max_children=chance.randint(1, 4),
        max_attempts=chance.randint(1, 4),
        max_handoffs=chance.randint(1, 4),
        max_tasks=9,
        turn_seconds=20,
        **{name: cap for name, cap in seldom.items() if chance.random() < 0.25},
    )
    workspace = Workspace(protected=["src/f.py"], guard=chance.choice([None, "guard"]))
    site = workspace if chance.random() < 0.6 else None
    if (launch := Random(repr(limits) + repr(workers + reviewers))).random() < 0.7:
        return Team(roles, limits, site, Tallies)
    terms = Orchestration(
        mode="multi_subagent", spawn_allowed=launch.random() < 0.8, max_children=limits.max_children
    )
    terms = terms if roles[-1].lane == "orchestrator" else terms.elect("night", workers)
    roles = [_launched(role, launch) for role in roles]
    return Team(
        roles, limits, site, Tallies, orchestration=terms if launch.random() < 0.7 else None
    )


def _launched(role: Role, chance: Random) -> Role:
    """With what a launch spec may give it."""
    seldom = {"hints": ["go", "wait"], "max_steps": chance.randint(1, 6), "max_usd": 0.4}
    return role.model_copy(update={key: seldom[key] for key in seldom if chance.random() < 0.3})


def any_goal(chance: Random, team: Team) -> Goal:
    roster, tasks = team.roster, list[Task]()
    is_planned = roster.coordinator and chance.random() < 0.5
    for number in range(0 if is_planned else min(chance.randint(1, 6), team.limits.max_tasks or 5)):
        task = Task(
            id=f"t{number}",
            brief=f"Do part {number}",
            role=chance.choice([None, *roster.workers]),
            after=[earlier.id for earlier in tasks if chance.random() < 0.2],
            writes=chance.choice(_SCOPES),
            check=f"check {number}" if chance.random() < 0.7 else None,
            reviewers=None if chance.random() < 0.8 else roster.reviewers[:1],
            approval=chance.random() < 0.15,
            priority=chance.randint(0, 1),
        )
        tasks.append(task)
    return Goal(
        id="night",
        objective="See it through",
        constraints=["Standard library only"],
        tasks=tasks,
        writes=["src/**"],
        check="check all" if chance.random() < 0.2 else None,
        rubric="It hangs together" if roster.reviewers and chance.random() < 0.2 else "",
    )
