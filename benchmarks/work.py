"""The work that the benchmarks give to handrail. Every agent is a plain function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers.scripts import text_of
from handrail import Done, Goal, Limits, Role, Task, Team, Transfer, Turn, Verdict

LANES = 8
AMPLE_TOKENS = 10**9
_REACH = 16

Agent = Callable[[Turn], object]


def pay(turn: Turn) -> None:
    with turn.reserve(tokens=200) as charge:
        charge.settle(tokens=150)


def write(turn: Turn) -> str:
    pay(turn)
    return text_of(turn.handoff.task_id)


def approve(turn: Turn) -> Verdict:
    return Verdict(approved=True)


def reviewed_team(worker: Agent = write, reviewer: Agent = approve, lanes: int = LANES) -> Team:
    roles = [Role(id="writer", agent=worker), Role(id="critic", agent=reviewer, lane="reviewer")]
    return Team(roles, Limits(max_children=lanes, max_tokens=AMPLE_TOKENS))


def many_tasks(count: int) -> Goal:
    """Each task reads the output of the one 16 places before it."""
    tasks = [
        Task(id=f"t{n}", brief=f"Write part {n}", after=[f"t{n - _REACH}"] if n >= _REACH else [])
        for n in range(count)
    ]
    return Goal(id="many", tasks=tasks)


def tasks_run(count: int) -> tuple[Team, Goal]:
    return reviewed_team(), many_tasks(count)


def handoffs_run(count: int) -> tuple[Team, Goal]:
    """Two workers pass one task back and forth, each time with a new output."""

    def passing_to(other: str) -> Agent:
        def work(turn: Turn) -> Transfer | Done:
            pay(turn)
            made = int(turn.id.rpartition("/")[2])
            return Transfer(other, output=text_of(made)) if made <= count else Done(text_of(made))

        return work

    roles = [
        Role(id=own, agent=passing_to(other), transfers_to=[other])
        for own, other in (("ping", "pong"), ("pong", "ping"))
    ]
    team = Team(roles, Limits(max_handoffs=count, max_tokens=AMPLE_TOKENS))
    return team, Goal(id="relay", tasks=[Task(id="ball", role="ping")])


@contextmanager
def new_db() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder, "runs.db")
