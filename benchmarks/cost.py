"""CPU, bytes and memory: what a turn costs beside a bare superstep, and as a run grows."""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from benchmarks.apart import apart, by_name
from benchmarks.breakdown import breakdown
from benchmarks.work import handoffs_run, new_db, tasks_run
from handrail import Goal, Team
from handrail.graph.replay import config_for
from handrail.store import Store

Work = Callable[[int], tuple[Team, Goal]]

TASKS, HANDOFFS = (100, 1000, 10_000), (100, 1000)
_SUPERSTEPS = 2000


class Cost(NamedTuple):
    """Of a turn."""

    cpu_ms: float
    kb: float


class Count(TypedDict):
    number: int


def cost() -> dict[str, Any]:
    return by_name(apart(_beside_supersteps) | apart(breakdown) for _ in range(7))


def growth() -> dict[str, Any]:
    """The sizes take turns, so that a slow spell of the machine falls on all of them."""

    def one_round() -> dict[str, float]:
        runs = [(f"{count} tasks", tasks_run, count) for count in TASKS]
        runs += [(f"{count} handoffs", handoffs_run, count) for count in HANDOFFS]
        return {
            f"{name} {figure}": value
            for name, work, count in runs
            for figure, value in apart(_at_size, work, count).items()
        }

    return by_name(one_round() for _ in range(3))


def _beside_supersteps() -> dict[str, float]:
    _turn(tasks_run, 10)
    with (
        new_db() as ours,
        closing(Store(ours)) as store,
        new_db() as stock,
        SqliteSaver.from_conn_string(str(stock)) as stock_saver,
    ):
        return {
            "superstep": _superstep_ms(store.saver),
            "turn": _turn(tasks_run, 300).cpu_ms,
            "stock superstep": _superstep_ms(stock_saver),
        }


def _at_size(work: Work, count: int) -> dict[str, float]:
    _turn(work, 10)
    costs = [_turn(work, count) for _ in range(5 if count <= 100 else 1)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "ms": fmean(each.cpu_ms for each in costs),
        "kb": fmean(each.kb for each in costs),
        "peak mb": peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }


def _turn(work: Work, count: int) -> Cost:
    team, goal = work(count)
    with new_db() as db:
        began = time.process_time()
        result = team.run(goal, db)
        cpu = time.process_time() - began
        assert result.status == "done"
        return Cost(1000 * cpu / result.spend.steps, db.stat().st_size / 1000 / result.spend.steps)


def counting_graph(steps: int) -> StateGraph[Count]:
    """One node that adds 1 to the only key, and an edge back to itself."""
    graph = StateGraph(Count).add_node("count", lambda state: {"number": state["number"] + 1})
    graph.add_edge(START, "count")
    return graph.add_conditional_edges("count", lambda s: END if s["number"] == steps else "count")


def _superstep_ms(saver: BaseCheckpointSaver[Any]) -> float:
    compiled = counting_graph(_SUPERSTEPS).compile(saver)
    began = time.process_time()
    compiled.invoke({"number": 0}, config_for("bare"), durability="sync")
    return 1000 * (time.process_time() - began) / _SUPERSTEPS
