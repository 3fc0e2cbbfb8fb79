"""These fail when LangGraph stops calling a function that we wrap, or stops needing the wrap."""

from dataclasses import dataclass
from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph, state as graph_state
from langgraph.pregel import _messages
from typing_extensions import TypedDict

from handrail.reducers import append, delta, maximum


@dataclass
class Scores:
    best: Annotated[int, maximum] = 0
    log: Annotated[list[dict], delta(append)] = None


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (graph_state, "_get_channel"),
        (graph_state, "_coerce_state"),
        (_messages, "_channel_value_with_message_ids"),
    ],
)
def test_langgraph_calls_our_wrapper(module, name, monkeypatch):
    ours, calls = getattr(module, name), []
    assert ours.__module__ == "handrail.patches.langgraph"
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or ours(*a, **k))
    graph = StateGraph(Scores).add_node("a", lambda state: {"best": -1, "log": [{"role": "user"}]})
    graph = graph.add_edge(START, "a").compile(InMemorySaver())
    state = graph.invoke({}, {"configurable": {"thread_id": "1"}})
    assert calls
    assert state == {"best": -1, "log": [{"role": "user"}]}


def test_langgraphs_own_channel_still_starts_a_maximum_at_zero():
    class State(TypedDict):
        best: Annotated[int, lambda current, write: max(current, write)]

    graph = StateGraph(State).add_node("a", lambda state: {"best": -1}).add_edge(START, "a")
    assert graph.compile().invoke({}) == {"best": 0}
