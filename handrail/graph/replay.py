"""Run a graph again on its recorded events. No agent, check or git command is called."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import Durability, StateSnapshot

from handrail.errors import Divergence, InputError, StorageError
from handrail.graph.wiring import TeamGraph, wire
from handrail.models import Goal, Json
from handrail.nodes import Executor
from handrail.runtime.playback import Playback
from handrail.state import Roster, StateView, TeamState
from handrail.state.view import Recording
from handrail.views.snapshot import Result

Wiring = Callable[[Executor], TeamGraph]


def replay(wiring: Wiring, saver: BaseCheckpointSaver[Any], thread_id: str) -> Result:
    """Replay a thread through the graph that `wiring` builds around an executor."""
    unused: Any = None
    saved = load(wiring(unused).compile(saver), config_for(thread_id))
    if not saved.values.get("arrivals"):
        raise InputError(f"run {thread_id!r} has recorded nothing yet")
    recording = Recording.of(StateView(saved.values), has_ended=has_ended(saved))
    return to_the_end(Playback(recording), wiring)


def replay_recording(recording: Recording, roster: Roster, goal: Goal | None = None) -> Result:
    """Through a team's graph, holding its roles and the `goal` against the recorded ones."""
    return to_the_end(Playback(recording, roster, goal), partial(wire, roster))


def replayed_states(
    playback: Playback, wiring: Wiring, saver: BaseCheckpointSaver[Any], durability: Durability
) -> Iterator[Json]:
    """The state after each node. Raises `Divergence` once one differs from the recording."""
    run_id = playback.recording.opened.run_id
    given: Any = {"goal": playback.goal.to_json()}
    graph, config = wiring(playback).compile(saver), config_for(run_id)
    if start := playback.start():
        seed_thread(start, saver, run_id)
        given = {}
    while True:  # once, and once more for each time that the run stopped and was resumed
        state: Json = {}
        try:
            for state in graph.stream(given, config, stream_mode="values", durability=durability):
                yield state
        except Divergence as found:  # LangGraph's frames and notes would bury it
            raise Divergence(*found.args) from None
        playback.compare(StateView(state), is_last=playback.is_spent)
        if playback.is_spent:
            return
        given = {}


def to_the_end(playback: Playback, wiring: Wiring) -> Result:
    for state in replayed_states(playback, wiring, InMemorySaver(), "exit"):
        result: Result = state.get("result")  # type: ignore[assignment]
    return result


def config_for(run_id: str, **more: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": run_id, **more},
        # The caps that end a run are in its state, where a restart cannot reset them.
        "recursion_limit": sys.maxsize,
        # One node runs at a time anyway. This makes the checkpointer's writes go in order too.
        "max_concurrency": 1,
    }


def has_ended(saved: StateSnapshot) -> bool:
    """Whether the last invocation came to its end, and was not cut short."""
    return all(task.name == "human" for task in saved.tasks)


def load(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> StateSnapshot:
    """LangGraph's `get_state`, with one error for every way in which a thread can be damaged."""
    try:
        saved = graph.get_state(config)
        if saved.values.get("arrivals"):
            view = StateView(saved.values)
            _ = view.goal, view.limits, view.spend, view.leases, view.opened, view.event
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        run_id = config["configurable"]["thread_id"]
        raise StorageError(f"the checkpoints of run {run_id!r} are damaged") from error
    return saved


def seed_thread(start: Json, saver: BaseCheckpointSaver[Any], run_id: str) -> None:
    """Make this the first state of a thread, at rest."""
    writes = {**start, "queue": {"add": start["queue"]}, "phase": "over"}
    graph = StateGraph(TeamState).add_node("fork", lambda state: writes).add_edge(START, "fork")
    graph.compile(saver).invoke({}, config_for(run_id), durability="sync")
