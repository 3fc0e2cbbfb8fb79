"""The work that the benchmarks give to handrail. Every agent is a plain function."""

import random
from collections.abc import Callable

from handrail import Done, Goal, Limits, Role, Task, Team, Transfer, Turn, Verdict

LANES = 8
_REACH = 16


def text(seed: object) -> str:
    """500 bytes that cannot be compressed, and that no guard takes for a repeat."""
    return random.Random(str(seed)).randbytes(250).hex()


def pay(turn: Turn) -> None:
    with turn.reserve(tokens=200) as charge:
        charge.settle(tokens=150)


def write(turn: Turn) -> str:
    pay(turn)
    return text(turn.handoff.task_id)


def approve(turn: Turn) -> Verdict:
    return Verdict(approved=True)


def reviewed_team(worker: Callable[[Turn], object] = write, lanes: int = LANES) -> Team:
    roles = [Role(id="writer", agent=worker), Role(id="critic", agent=approve, lane="reviewer")]
    return Team(roles, Limits(max_children=lanes, max_tokens=10**9))


def many_tasks(count: int) -> Goal:
    """Each task reads the output of the one 16 places before it."""
    tasks = [
        Task(id=f"t{n}", brief=f"Write part {n}", after=[f"t{n - _REACH}"] if n >= _REACH else [])
        for n in range(count)
    ]
    return Goal(id="many", tasks=tasks)


def relay(handoffs: int, on_turn: Callable[[], None] = lambda: None) -> tuple[Team, Goal]:
    """Two workers pass one task back and forth, each time with a new output."""

    def passing_to(other: str) -> Callable[[Turn], Transfer | Done]:
        def work(turn: Turn) -> Transfer | Done:
            on_turn()
            pay(turn)
            made = int(turn.id.rpartition("/")[2])
            return Transfer(other, output=text(made)) if made <= handoffs else Done(text(made))

        return work

    roles = [
        Role(id=own, agent=passing_to(other), transfers_to=[other])
        for own, other in (("ping", "pong"), ("pong", "ping"))
    ]
    team = Team(roles, Limits(max_handoffs=handoffs, max_tokens=10**9))
    return team, Goal(id="relay", tasks=[Task(id="ball", role="ping")])
