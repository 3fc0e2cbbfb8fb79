"""How full the lanes are kept: at 8 lanes on graphs of each shape, and at 256."""

import asyncio
import time
from typing import Any

from benchmarks.apart import apart, by_name, each_apart
from benchmarks.peers.scripts import text_of
from benchmarks.shapes import SHAPES, lower_bound, tasks_of
from benchmarks.work import LANES, approve, new_db, reviewed_team, write
from handrail import Goal, Task, Turn

SEEDS = range(3)
MEAN_SECONDS, SHORT_SECONDS = 1.0, 0.2
AT_ONCE = 2
"""These runs mostly sleep. Whatever they take from each other counts against them."""

WIDE_LANES, WIDE_TASKS, WIDE_SECONDS = 256, 1280, 5


def makespan() -> dict[str, Any]:
    cases = {
        f"{shape}{case}": (shape, seconds, has_estimates)
        for shape in SHAPES
        for case, seconds, has_estimates in (
            ("", MEAN_SECONDS, True),
            (" blind", MEAN_SECONDS, False),
            (" short", SHORT_SECONDS, True),
        )
    }
    runs = [(seed, *case) for case in cases.values() for seed in SEEDS]
    ratios = iter(each_apart(_over_the_bound, runs, AT_ONCE))
    return {name: [next(ratios) for _ in SEEDS] for name in cases}


def width() -> dict[str, Any]:
    return by_name({"sync": apart(_busy, False), "async": apart(_busy, True)} for _ in range(3))


def _over_the_bound(seed: int, shape: str, mean_seconds: float, has_estimates: bool) -> float:
    given = tasks_of(shape, seed, mean_seconds)
    seconds = {task["id"]: task["seconds"] for task in given}

    def work(turn: Turn) -> str:
        time.sleep(seconds[turn.handoff.task_id])
        return write(turn)

    tasks = [
        Task(
            id=task["id"],
            after=task["after"],
            writes=task["writes"],
            estimate=task["estimate"] if has_estimates else None,
        )
        for task in given
    ]
    team, goal = reviewed_team(work), Goal(id=shape, tasks=tasks)
    with new_db() as db:
        began = time.perf_counter()
        assert team.run(goal, db).status == "done"
        return (time.perf_counter() - began) / lower_bound(given, LANES)


def _busy(is_async: bool) -> float:
    """The percentage of all lanes' time, over the whole run, that agents have slept through."""

    def act(turn: Turn) -> object:
        with turn.reserve(tokens=200) as charge:
            time.sleep(WIDE_SECONDS)
            charge.settle(tokens=150)
        return answer(turn)

    async def act_async(turn: Turn) -> object:
        async with turn.reserve(tokens=200) as charge:
            await asyncio.sleep(WIDE_SECONDS)
            charge.settle(tokens=150)
        return answer(turn)

    def answer(turn: Turn) -> object:
        return approve(turn) if turn.role.lane == "reviewer" else text_of(turn.id)

    agent = act_async if is_async else act
    team = reviewed_team(agent, agent, WIDE_LANES)
    goal = Goal(id="wide", tasks=[Task(id=f"t{number}") for number in range(WIDE_TASKS)])
    with new_db() as db:
        began = time.perf_counter()
        result = asyncio.run(team.arun(goal, db)) if is_async else team.run(goal, db)
        seconds = time.perf_counter() - began
    assert (result.status, result.spend.steps) == ("done", 2 * WIDE_TASKS)
    return 100 * result.spend.steps * WIDE_SECONDS / (WIDE_LANES * seconds)
