"""Graphs of tasks that take known times, and the least time in which any schedule can do them."""

from collections import Counter
from collections.abc import Callable, Iterator
from graphlib import TopologicalSorter
from random import Random
from statistics import fmean
from typing import NamedTuple

from benchmarks.peers.peer import Task

COUNT = 240
_WORST_GUESS = 0.2


class Node(NamedTuple):
    weight: float
    after: list[int]
    """By place among the nodes."""
    writes: tuple[str, ...] = ()


def layered(random: Random) -> Iterator[Node]:
    """12 layers of 20. A task needs one to three of the layer before."""
    for place in range(COUNT):
        first = place - place % 20
        before = random.sample(range(first - 20, first), random.randint(1, 3)) if first else []
        yield Node(_usual(random), before)


def fork_join(random: Random) -> Iterator[Node]:
    """4 pipelines of 4 stages. A stage is 14 tasks side by side, and one that joins them."""
    for stage in range(0, COUNT, 15):
        for _ in range(14):
            yield Node(_usual(random), [stage - 1] if stage % 60 else [])
        yield Node(_usual(random), list(range(stage, stage + 14)))


def chain_heavy(random: Random) -> Iterator[Node]:
    """4 chains of 28 among 128 free tasks. A chain that starts late ends the run late."""
    for place in range(COUNT):
        yield Node(_usual(random), [place - 1] if place < 112 and place % 28 else [])


def heavy_tailed(random: Random) -> Iterator[Node]:
    """Pareto times, up to 80 times the least. One task in three needs an earlier one."""
    for place in range(COUNT):
        after = [random.randrange(place)] if place and random.random() < 1 / 3 else []
        yield Node(min(random.paretovariate(1.2), 80), after)


def shared_files(random: Random) -> Iterator[Node]:
    """Like chain-heavy, but what makes a chain is that its tasks write the same file."""
    for place in range(COUNT):
        yield Node(_usual(random), [], (f"file-{place // 28}",) if place < 112 else ())


SHAPES: dict[str, Callable[[Random], Iterator[Node]]] = {
    shape.__name__.replace("_", "-"): shape
    for shape in (layered, fork_join, chain_heavy, heavy_tailed, shared_files)
}


def tasks_of(shape: str, seed: int, mean_seconds: float) -> list[Task]:
    """Shuffled, so that their order gives no hint. Each estimate is off by up to a fifth."""
    random = Random(f"{shape} {seed}")
    nodes = list(SHAPES[shape](random))
    scale = mean_seconds / fmean(node.weight for node in nodes)
    tasks = [
        Task(
            id=f"t{place}",
            seconds=node.weight * scale,
            estimate=node.weight * scale * random.uniform(1 - _WORST_GUESS, 1 + _WORST_GUESS),
            after=[f"t{earlier}" for earlier in node.after],
            writes=list(node.writes),
        )
        for place, node in enumerate(nodes)
    ]
    random.shuffle(tasks)
    return tasks


def lower_bound(tasks: list[Task], lanes: int) -> float:
    """The greatest of the work for each lane, the critical path, and the work on one file."""
    by_id = {task["id"]: task for task in tasks}
    ends: dict[str, float] = {}
    on_file: Counter[str] = Counter()
    for name in TopologicalSorter({task["id"]: task["after"] for task in tasks}).static_order():
        task = by_id[name]
        ends[name] = task["seconds"] + max((ends[each] for each in task["after"]), default=0)
        on_file.update(dict.fromkeys(task["writes"], task["seconds"]))
    return max(sum(task["seconds"] for task in tasks) / lanes, *ends.values(), *on_file.values())


def _usual(random: Random) -> float:
    return random.lognormvariate(0, 0.5)
