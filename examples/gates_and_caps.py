"""An orchestrator, a worker and a reviewer, in a plain LangGraph graph with a gate and a cap."""

from typing import Annotated

from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from handrail.graph import add_cap, add_gate
from handrail.reducers import append, merge_by_key


class State(BaseModel):
    topics: list[str]
    status: str = "working"
    draft: str = ""
    notes: Annotated[dict[str, str], merge_by_key] = {}
    feedback: Annotated[list[str], append] = []
    stop_reason: str | None = None


def orchestrator(state: State):
    left = [topic for topic in state.topics if topic not in state.notes]
    return {"topics": left, "status": "working" if left else "done"}


def worker(state: State):  # a model would read the feedback
    return {"draft": f"On {state.topics[0]}." + (" Sources: a guide." if state.feedback else "")}


def reviewer(state: State):  # a topic whose draft it does not keep is given out again
    return {"notes": {state.topics[0]: state.draft}} if len(state.draft) < 80 else {}


graph = StateGraph(State).add_node(orchestrator).add_node(worker).add_node(reviewer)
graph.add_edge(START, "orchestrator").add_edge("reviewer", "orchestrator")
add_cap(graph, "orchestrator", lambda s: s.status, {"working": "worker", "done": END}, max_visits=5)
add_gate(graph, "worker", lambda s: None if "Sources" in s.draft else "Cite.", then="reviewer")
result = State(**graph.compile().invoke({"topics": ["owls", "larks"]}))

assert (list(result.notes), result.feedback) == (["owls", "larks"], ["Cite."])
print(result.notes)
