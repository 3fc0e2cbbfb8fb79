"""Run a graph again on its recorded events. Only a rerun calls the agents, and no check runs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import Durability, StateSnapshot

from handrail.errors import Divergence, InputError, StorageError
from handrail.graph.wiring import TeamGraph, TeamWiring
from handrail.models import Goal, Json
from handrail.nodes import Executor
from handrail.reducers.channels import WritesChannel
from handrail.reducers.persistent import append_to_log, merge_into_layers
from handrail.runtime.context import Location
from handrail.runtime.playback import Playback
from handrail.runtime.rerun import Rerun
from handrail.state import Roster, StateView, TeamState
from handrail.state.schema import own_values
from handrail.state.view import Recording
from handrail.views.snapshot import Result

Wiring = Callable[[Executor], TeamGraph]


def replay(wiring: Wiring, saver: BaseCheckpointSaver[Any], thread_id: str) -> Result:
    """Run a thread of your own graph again on its recorded events, and give the result.

    Args:
        wiring: A function that takes an executor and returns your uncompiled graph.
        saver: The checkpointer that has the thread.
        thread_id: The thread to replay.

    Raises:
        Divergence: If a node or an edge now decides something else.

    Example:
        >>> from functools import partial
        >>> from handrail import Goal, Role, Task, Team
        >>> from handrail.graph import replay, wire
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> team, saver = Team([Role(id="writer", agent=lambda turn: "Hoot.")]), InMemorySaver()
        >>> given = {"goal": Goal(id="birds", tasks=[Task(id="owls")]).to_json()}
        >>> graph = team.graph().compile(saver)
        >>> ran = graph.invoke(given, {"configurable": {"thread_id": "1"}})
        >>> replay(partial(wire, team.roster), saver, "1") == ran["result"]
        True
    """
    unused: Any = None  # reading the state needs no executor
    saved = _load(wiring(unused).compile(saver), config_for(thread_id))
    if not saved.values.get("arrivals"):
        raise InputError(f"run {thread_id!r} has recorded nothing yet")
    # No node is pending, unless it waits for a person.
    has_ended = all(task.name == "human" for task in saved.tasks)
    recording = Recording.of(StateView(saved.values), has_ended=has_ended)
    return replay_to_end(Playback(recording), wiring)


def replay_recording(
    recording: Recording, wire: TeamWiring, roster: Roster, goal: Goal | None = None
) -> Result:
    """Replay through a team's graph. Its roles and the `goal` must match the recorded ones."""
    return replay_to_end(
        Playback(recording, roster, goal), partial(wire_for_long_runs, wire, roster)
    )


def rerun_recording(
    recording: Recording,
    wire: TeamWiring,
    roster: Roster,
    location: Location,
    goal: Goal | None,
    ignore: Sequence[str],
) -> Result:
    """Do the same as `replay_recording`, and run the agents again on their recorded calls."""
    with Rerun(recording, roster, location, goal, ignore) as rerun:
        return replay_to_end(rerun, partial(wire_for_long_runs, wire, roster))


def replayed_states(
    playback: Playback, wiring: Wiring, saver: BaseCheckpointSaver[Any] | None = None
) -> Iterator[Json]:
    """Give the state after each node. Raises `Divergence` once one differs from the recording."""
    run_id = playback.recording.opened.run_id
    durability: Durability = "sync" if saver else "exit"
    # This saver reads only what it has written itself, so pickle is safe.
    saver = saver or InMemorySaver(serde=JsonPlusSerializer(pickle_fallback=True))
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
        playback.compare(StateView(state), is_last=playback.is_exhausted)
        if playback.is_exhausted:
            return
        given = {}  # an empty input resumes the thread


def replay_to_end(playback: Playback, wiring: Wiring) -> Result:
    for state in replayed_states(playback, wiring):
        result: Result = state.get("result")  # type: ignore[assignment]
    return result


def config_for(run_id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": run_id},
        # The caps that end a run are in its state, where a restart cannot reset them.
        "recursion_limit": sys.maxsize,
        # One node runs at a time anyway. This makes the checkpointer's writes go in order too.
        "max_concurrency": 1,
    }


def _load(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> StateSnapshot:
    """Call `get_state`, and raise `StorageError` in whatever way the thread is damaged."""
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
    """Store a state as the first checkpoint of a thread, as if an invocation had ended in it."""
    writes = {**start, "queue": {"add": start["queue"]}, "phase": "over"}
    graph = StateGraph(TeamState).add_node("fork", lambda state: writes).add_edge(START, "fork")
    for key in own_values(start):  # these are whole values, which no reducer may take as writes
        graph.channels[key] = LastValue(object, key)
    graph.compile(saver).invoke({}, config_for(run_id), durability="sync")


def wire_for_long_runs(wire: TeamWiring, roster: Roster, executor: Executor) -> TeamGraph:
    """Build a team's graph so that a write does not copy the whole history of the run.

    Compile it only with a saver of ours, since these keys are then not plain JSON in memory.
    """
    graph = wire(roster, executor)
    for key, empty, reducer in (
        ("ledger", list, append_to_log),
        ("arrivals", list, append_to_log),
        ("frontier", dict, merge_into_layers),
        ("seen", dict, merge_into_layers),
    ):
        graph.channels[key] = channel = WritesChannel(reducer, empty)
        channel.key = key
    return graph
