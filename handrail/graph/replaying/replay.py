"""Re-running a run's decisions on its recorded arrivals. No agent, check or git is called."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Durability

from handrail.errors import Divergence, InputError
from handrail.graph.driving.checkpoints import config_for, is_at_rest, load, plant
from handrail.graph.replaying.playback import Playback
from handrail.graph.wiring import TeamGraph, wire
from handrail.nodes import Executor
from handrail.state import Goal, Json, Recording, Result, Roster, StateView

Wiring = Callable[[Executor], TeamGraph]


def replay(wiring: Wiring, saver: BaseCheckpointSaver[Any], thread_id: str) -> Result:
    """Replay a thread through the graph that `wiring` builds around an executor."""
    unused: Any = None
    saved = load(wiring(unused).compile(saver), config_for(thread_id))
    if not saved.values.get("arrivals"):
        raise InputError(f"run {thread_id!r} has recorded nothing yet")
    recording = Recording.of(StateView(saved.values), is_at_rest=is_at_rest(saved))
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
        plant(start, saver, run_id)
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
