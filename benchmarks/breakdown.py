"""Where a turn's CPU goes. Each part is timed on the clock of the thread that runs it."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest import mock

from benchmarks.work import new_db, tasks_run
from handrail.engine import driver
from handrail.graph import wiring
from handrail.graph.replay import wire_for_long_runs
from handrail.runtime import session
from handrail.store.saver import Saver


def breakdown() -> dict[str, float]:
    """Milliseconds a turn. What is left over is LangGraph's, and includes running the reducers."""
    spent: defaultdict[str, list[float]] = defaultdict(list)

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            began = time.thread_time()
            try:
                return function(*arguments, **named)
            finally:
                spent[part].append(time.thread_time() - began)

        return call

    def timed_wire(*arguments: Any) -> wiring.TeamGraph:
        graph = wire_for_long_runs(*arguments)
        for name, node in graph.nodes.items():
            if hasattr(node.runnable, "func"):
                node.runnable.func = timed("nodes", node.runnable.func)
            elif name == "collect":
                node.runnable.invoke = timed("collect", node.runnable.invoke)
        for branches in graph.branches.values():
            for branch in branches.values():
                branch.path.func = timed("gates", branch.path.func)
        return graph

    with ExitStack() as patches, new_db() as db:
        patches.enter_context(mock.patch.object(driver, "wire_for_long_runs", timed_wire))
        for part, owner, name in (
            ("jobs", session, "outcome_of"),
            ("checkpoints", Saver, "put"),
            ("checkpoints", Saver, "put_writes"),
        ):
            patches.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        team, goal = tasks_run(10)
        team.run(goal, db)
        team, goal = tasks_run(300)
        spent.clear()
        began = time.process_time()
        turns = team.run(goal, db).spend.steps
        whole = time.process_time() - began
    parts = {part: sum(seconds) for part, seconds in spent.items()}
    parts["langgraph"] = whole - sum(parts.values())
    return {f"in {part}": 1000 * seconds / turns for part, seconds in parts.items()}
