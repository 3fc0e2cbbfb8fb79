"""The `collect` node, which is the only way for the outside world to get into the state."""

from collections import Counter
from typing import Any, Protocol

from langchain_core.runnables import Runnable, RunnableConfig

from handrail.models import (
    GraphProgress,
    Json,
    Kind,
    Opened,
    Question,
    Reason,
    Receipt,
    RunEvent,
    Update,
    is_turn,
)
from handrail.models.graphs import GRAPH
from handrail.state import Draft, StateView, TeamState
from handrail.state.graph_log import question_from
from handrail.state.shared import SharedWrite

# One more turn and an orderly stop take five supersteps. The rest is for the user's own nodes.
_SUPERSTEPS_TO_STOP = 10


class Node(Protocol):
    def __call__(self, state: TeamState) -> Update: ...


class Executor(Protocol):
    """Runs the leases outside the graph's supersteps. A replay puts a recording in its place.

    `handrail.runtime.LocalExecutor` is the one to use in your own wiring.

    Example:
        >>> from handrail import Role, Team
        >>> from handrail.runtime import LocalExecutor
        >>> executor: Executor = LocalExecutor(Team([Role(id="writer", agent=print)]).roster)
    """

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """Start each lease that is not running yet, and return the first event that happens.

        With `wind_up`, start nothing, let the running turns finish, and return a `Halt`.
        """

    async def acollect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        """Do the same as `collect`, without blocking the event loop."""

    def answer(self, view: StateView, answers: dict[str, str]) -> None:
        """Store these answers, and bring them in when the run is next opened."""

    def close(self, view: StateView) -> None:
        """End whatever still runs, and release the run's lock."""


def collect(executor: Executor) -> Runnable[TeamState, Update]:
    """Make the node that starts the leases, waits for the next event, and adds it to the state.

    Args:
        executor: What runs the turns, landings and audits.

    Example:
        >>> def add_to(graph, executor):
        ...     graph.add_node("collect", collect(executor))
    """
    return Collect(executor)


class Collect(Runnable[TeamState, Update]):
    """It has an async side too, or concurrent `ainvoke` calls would queue for a few threads."""

    name = "collect"

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    def invoke(self, input: TeamState, config: RunnableConfig | None = None, **_: Any) -> Update:
        event = self.executor.collect(StateView(input), wind_up=_must_wind_up(input))
        return _add(Draft(input), event)

    async def ainvoke(
        self, input: TeamState, config: RunnableConfig | None = None, **_: Any
    ) -> Update:
        event = await self.executor.acollect(StateView(input), wind_up=_must_wind_up(input))
        return _add(Draft(input), event)


def _must_wind_up(state: TeamState) -> bool:
    return state["supersteps_left"] < _SUPERSTEPS_TO_STOP


def _add(draft: Draft, event: RunEvent) -> Update:
    draft.writes["arrivals"] = [stored := event.to_json()]
    if isinstance(event, GraphProgress):
        _add_progress(draft, event)
    elif isinstance(event, Receipt) and is_turn(stored):
        draft.count("step")
        if event.role in draft.state["limits"].get("max_role_steps", ()):
            draft.set_role_usage(event.role, collected=draft.role_usage(event.role).collected + 1)
    if isinstance(event, Opened):
        draft.writes |= {"phase": "running", "limits": event.limits, "head": event.head or ""}
        if event.shares or draft.state.get("shares"):
            draft.writes["shares"] = event.shares
        if event.shared:
            admit_shared(draft, event.shared)
    draft.book(event.charges)
    for each in event.incidents:
        draft.log(each.kind, Reason(each.code, each.reason), each.task_id, each.role)
    draft.merge("spend", {"seconds": event.seconds})
    return draft.update()


def _add_progress(draft: Draft, event: GraphProgress) -> None:
    for entry in event.entries:
        if entry["kind"] == "question":
            ask(draft, question_from(entry, entry["id"], GRAPH))
        elif entry["kind"] == "node" and "withdrawn" in entry:
            draft.merge("questions", dict.fromkeys(entry["withdrawn"]))
    if event.nodes:
        draft.count("step")
        draft.merge("spend", {"steps": draft.state["spend"].get("steps", 0) + 1})
        runs = Counter(event.nodes).items()
        text = ", ".join(name + f" ({count} times)" * (count > 1) for name, count in runs)
        draft.log(Kind.RETURNED, Reason("superstep", text))


def ask(draft: Draft, question: Question, role: str | None = None) -> None:
    draft.merge("questions", {question.id: question.to_json()})
    code = "approval" if question.is_approval else "question"
    reason = Reason(code, f"[{question.id}] {question.text}", id=question.id)
    draft.log(Kind.ASKED, reason, None if draft.is_workflow else question.task_id, role)


def admit_shared(draft: Draft, values: Json) -> None:
    """Apply the updates to shared keys that the user gave, at the start or at a fork."""
    write = SharedWrite.of_user(values, draft.state["shared"], draft.now)
    # A fork of a fork may have the same events, but its ledger is always longer.
    draft.merge("shared", {f"user {len(draft.state['ledger'])}": write.to_json()})


def log_shared(draft: Draft, values: Json) -> None:
    text = f"the user wrote to the shared keys: {', '.join(values)}"
    draft.log(Kind.EDITED, Reason("shared", text, keys=list(values)))
