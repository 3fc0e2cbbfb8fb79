"""How a run is a LangGraph thread."""

import sys
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from handrail.errors import StorageError
from handrail.state import Json, StateView, TeamState


def config_for(run_id: str, **more: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": run_id, **more},
        # The caps that end a run are in its state, where a restart cannot reset them.
        "recursion_limit": sys.maxsize,
        # One node runs at a time anyway. This makes the checkpointer's writes go in order too.
        "max_concurrency": 1,
    }


def is_at_rest(saved: StateSnapshot) -> bool:
    """Whether the last invocation came to its end, and was not cut short."""
    return all(task.name == "human" for task in saved.tasks)


def load(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> StateSnapshot:
    """LangGraph's `get_state`, with one error for every way in which a thread can be damaged."""
    try:
        saved = graph.get_state(config)
        if saved.values.get("arrivals"):
            view = StateView(saved.values)
            _ = view.goal, view.limits, view.spend, view.leases, view.opened, view.arrival
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        run_id = config["configurable"]["thread_id"]
        raise StorageError(f"the checkpoints of run {run_id!r} are damaged") from error
    return saved


def plant(start: Json, saver: BaseCheckpointSaver[Any], run_id: str) -> None:
    """Make this the first state of a thread, at rest."""
    writes = {**start, "queue": {"add": start["queue"]}, "phase": "over"}
    graph = StateGraph(TeamState).add_node("fork", lambda state: writes).add_edge(START, "fork")
    graph.compile(saver).invoke({}, config_for(run_id), durability="sync")
