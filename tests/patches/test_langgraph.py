"""These fail when LangGraph stops calling a function that we wrap, or stops needing the wrap."""

import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from langgraph.channels import EphemeralValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph, state as graph_state
from langgraph.pregel import _messages
from typing_extensions import TypedDict

from handrail.reducers import append, delta, maximum
from handrail.store import Store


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


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_our_saver_is_called_in_the_graphs_thread(is_ours, monkeypatch):
    threads = {}

    def noting(name, method):
        def note(*arguments):
            threads.setdefault(name, set()).add(threading.current_thread())
            return method(*arguments)

        return note

    with closing(Store(Path("runs.db"))) as store:
        saver = store.saver if is_ours else InMemorySaver()
        for name in ("put", "put_writes"):
            monkeypatch.setattr(type(saver), name, noting(name, getattr(type(saver), name)))
        graph = StateGraph(dict).add_node("a", lambda state: {}).add_edge(START, "a")
        graph.compile(saver).invoke({}, {"configurable": {"thread_id": "1"}}, durability="sync")
    here = {name: each == {threading.current_thread()} for name, each in threads.items()}
    assert here == {"put": is_ours, "put_writes": is_ours}


def test_an_edge_sees_its_nodes_writes_and_copies_no_channel_of_another_edge(monkeypatch):
    class Counted(TypedDict):
        number: int

    copied, copy = [], EphemeralValue.copy
    monkeypatch.setattr(EphemeralValue, "copy", lambda one: copied.append(one) or copy(one))
    graph = StateGraph(Counted).add_node("a", lambda state: {"number": state["number"] + 1})
    graph.add_edge(START, "a").add_conditional_edges("a", lambda s: END if s["number"] else "a")
    assert graph.compile().invoke({"number": -1}) == {"number": 1}
    assert copied == []
