"""An edge cannot write to the state, so a gate tells its decision to whoever is listening."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps

from langgraph.types import Send

from handrail import tracing
from handrail.state import Decision, TeamState
from handrail.state.route import require_run

Edge = Callable[[TeamState], str | Send]

_heard: ContextVar[list[Decision] | None] = ContextVar("handrail_decisions", default=None)


@contextmanager
def listening() -> Iterator[list[Decision]]:
    heard: list[Decision] = []
    before = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(before)


def tell(gate: str, refusal: str | None, admission: str = "it has no objection") -> None:
    if (heard := _heard.get()) is not None:
        heard.append(Decision(gate=gate, admitted=refusal is None, reason=refusal or admission))


def telling(gate: str, admission: str) -> Callable[[Edge], Edge]:
    def decorate(edge: Edge) -> Edge:
        @wraps(edge)
        def judge(state: TeamState) -> str | Send:
            require_run(state)
            task_id = state["arrivals"][-1].get("task_id")
            about: tracing.Attributes = {"handrail.gate": gate, "handrail.task.id": task_id}
            with tracing.span(f"gate {gate}", about) as note:
                way = edge(state)
                note({"handrail.gate.admitted": not isinstance(way, Send)})
            tell(gate, way.arg["entry"]["reason"] if isinstance(way, Send) else None, admission)
            return way

        return judge

    return decorate
