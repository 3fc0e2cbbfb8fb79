"""Re-running a run's decisions on its recorded arrivals. No agent, check or git is called."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

from handrail.errors import Divergence, InputError
from handrail.graph.checkpoints import config_for, is_at_rest, load
from handrail.graph.wiring import TeamGraph
from handrail.nodes import Executor
from handrail.state import (
    Arrival,
    Entry,
    Finished,
    Halt,
    Json,
    Opened,
    Result,
    RunReason,
    StateView,
    read_arrival,
)


def replay(
    wiring: Callable[[Executor], TeamGraph], saver: BaseCheckpointSaver[Any], thread_id: str
) -> Result:
    """Replay a thread through the graph that `wiring` builds around an executor."""
    config = config_for(thread_id)
    recording = _Recording()
    saved = load(wiring(recording).compile(saver), config)
    recorded = StateView(saved.values)
    if not saved.values.get("arrivals"):
        raise InputError(f"run {thread_id!r} has recorded nothing yet")
    recording.arrivals, recording.ledger = saved.values["arrivals"], saved.values["ledger"]
    graph = wiring(recording).compile(InMemorySaver())
    given: Any = {"goal": recorded.whole_goal().to_json()}
    while True:  # once, and once more for each time that the run stopped and was resumed
        result: Result = graph.invoke(given, config, durability="exit")["result"]
        is_whole = recording.is_spent and is_at_rest(saved)
        recording.compare([entry.to_json() for entry in result.ledger], is_whole=is_whole)
        if recording.is_spent:
            return result
        given = {}


class _Recording:
    """An executor that hands out what was recorded, for as long as the decisions are the same."""

    def __init__(self) -> None:
        self.arrivals: list[Json] = []
        self.ledger: list[Json] = []
        self._handed_out = self._compared = 0

    @property
    def is_spent(self) -> bool:
        return self._handed_out == len(self.arrivals)

    def collect(self, view: StateView, *, wind_up: bool) -> Arrival:
        self.compare(view.state["ledger"], is_whole=False)
        if self.is_spent:
            detail = "the recording ends here"
            return Halt(reason=RunReason.CANCELLED, detail=detail, seconds=view.spend.seconds)
        arrival = read_arrival(self.arrivals[self._handed_out])
        self._handed_out += 1
        if view.state["phase"] == "opening" and not isinstance(arrival, Opened):
            raise Divergence(view.state["step"], "status", "running", "stopped")
        if isinstance(arrival, Finished) and arrival.lease_id not in view.leases:
            raise Divergence(view.state["step"], "lease", arrival.lease_id, list(view.leases))
        return arrival

    async def acollect(self, view: StateView, *, wind_up: bool) -> Arrival:
        return self.collect(view, wind_up=wind_up)

    def answer(self, view: StateView, answers: dict[str, str]) -> None:
        """The recorded arrivals hold them."""

    def close(self, view: StateView) -> None:
        """Nothing is running."""

    def compare(self, ledger: list[Json], *, is_whole: bool) -> None:
        """Raise at the first entry that differs. Unless `is_whole`, either may be the longer."""
        unseen = slice(self._compared, None if is_whole else min(len(ledger), len(self.ledger)))
        for recorded, replayed in zip_longest(self.ledger[unseen], ledger[unseen]):
            if recorded != replayed:
                raise _divergence(recorded or {}, replayed or {})
            self._compared += 1


def _divergence(recorded: Json, replayed: Json) -> Divergence:
    field = next(
        name for name in ("kind", *Entry.model_fields) if recorded.get(name) != replayed.get(name)
    )
    step = min(entry["step"] for entry in (recorded, replayed) if entry)
    return Divergence(step, f"ledger.{field}", recorded.get(field), replayed.get(field))
