"""Ten times the writes take about ten times the work. Calls are counted, and nothing is timed."""

import sys
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from handrail import Done, reducers as r
from tests.kit import numbered, team

MOST_GROWTH = 11


class Row(BaseModel):
    name: str


KEYS = {
    "merge_by_id": (r.merge_by_id, list[dict], lambda name: [{"id": name}]),
    "deep_merge": (r.deep_merge, dict, lambda name: {"by": {name: 1}}),
    "merge_by_key": (r.merge_by_key, dict, lambda name: {name: 1}),
    "union of text": (r.union, list[str], lambda name: [name]),
    "union of dicts": (r.union, list[dict], lambda name: [{"name": name}]),
    "union of models": (r.union, list[Row], lambda name: [Row(name=name)]),
}


def calls(work, size):
    """Of Python's functions and of built-in ones, in this thread."""
    count, profiler = 0, sys.getprofile()

    def on_event(*_):
        nonlocal count
        count += 1

    sys.setprofile(on_event)
    try:
        work(size)
    finally:
        sys.setprofile(profiler)
    return count


def growth(work, size):
    work(1)  # imports and caches
    return calls(work, 10 * size) / calls(work, size)


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize("wrap", [lambda reducer: reducer, r.delta])
def test_a_write_costs_no_more_in_a_long_graph(name, wrap):
    reducer, kind, write = KEYS[name]

    class State(TypedDict):
        key: Annotated[kind, wrap(reducer)]
        left: int

    graph = StateGraph(State).add_edge(START, "a")
    graph.add_node("a", lambda now: {"key": write(str(now["left"])), "left": now["left"] - 1})
    compiled = graph.add_conditional_edges("a", lambda now: "a" if now["left"] else END).compile()
    assert growth(lambda size: compiled.invoke({"left": size}), 30) <= MOST_GROWTH


@pytest.mark.replays_itself  # a replay would be counted too
@pytest.mark.parametrize("name", ["merge_by_id", "deep_merge", "union of dicts"])
def test_a_shared_update_costs_no_more_in_a_long_run(name):
    reducer, kind, write = KEYS[name]

    class Secrets(TypedDict):
        key: Annotated[kind, reducer]

    crew = team(
        lambda turn: Done("work", shared={"key": write(turn.handoff.task_id)}), shared=Secrets
    )

    def run(size):
        assert crew.run(numbered(size)).status == "done"

    assert growth(run, 10) <= MOST_GROWTH
