"""The rim of the graph: the one node through which the outside world gets in."""

from typing import Any, Protocol

from langchain_core.runnables import Runnable, RunnableConfig

from handrail.models import Opened, Reason, RunEvent, Update, is_turn
from handrail.state import Draft, StateView, TeamState
from handrail.state.view import SharedView

# One more lap and an orderly stop take five supersteps. The rest is for the user's own nodes.
_SUPERSTEPS_TO_STOP = 10


class Executor(Protocol):
    """Runs the leases, outside the graph's supersteps. A replay swaps it for a recording."""

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """Start each lease that is not running yet, and return the first thing to happen.

        With `wind_up`, start nothing, let the running turns finish, and return a `Halt`.
        """

    async def acollect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """The same, without blocking the event loop."""

    def answer(self, view: StateView, answers: dict[str, str]) -> None:
        """Keep these answers, and bring them in when the run is next opened."""

    def close(self, view: StateView) -> None:
        """End whatever still runs, and let go of the run."""


def collect(executor: Executor) -> Runnable[TeamState, Update]:
    return _Collect(executor)


class _Collect(Runnable[TeamState, Update]):
    """With no async twin, concurrent `ainvoke` calls would queue for the loop's few threads."""

    name = "collect"

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def invoke(self, input: TeamState, config: RunnableConfig | None = None, **_: Any) -> Update:
        event = self._executor.collect(SharedView(input), wind_up=_must_wind_up(input))
        return _book(input, event)

    async def ainvoke(
        self, input: TeamState, config: RunnableConfig | None = None, **_: Any
    ) -> Update:
        event = await self._executor.acollect(SharedView(input), wind_up=_must_wind_up(input))
        return _book(input, event)


def _must_wind_up(state: TeamState) -> bool:
    return state["supersteps_left"] < _SUPERSTEPS_TO_STOP


def _book(state: TeamState, event: RunEvent) -> Update:
    draft = Draft(state)
    draft.writes["arrivals"] = [stored := event.to_json()]
    if is_turn(stored):
        draft.count("step")
    if isinstance(event, Opened):
        draft.writes |= {"phase": "running", "limits": event.limits, "head": event.head or ""}
    draft.book(event.charges)
    for incident in event.incidents:
        draft.log(
            incident.kind, Reason(incident.code, incident.reason), incident.task_id, incident.role
        )
    draft.merge("spend", {"seconds": event.seconds})
    return draft.update()


class Node(Protocol):
    def __call__(self, state: TeamState) -> Update: ...
