import copy
from collections import ChainMap
from dataclasses import dataclass, field
from functools import reduce
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from handrail import reducers as r

keys = st.sampled_from("abcd")
small = st.integers(-5, 5)
nested = st.recursive(small, lambda inner: st.dictionaries(keys, inner), max_leaves=6)
records = st.lists(st.fixed_dictionaries({"id": keys, "value": small}), max_size=4)
items = st.lists(small, max_size=4)

# Each reducer, with its empty value and the writes that it takes.
CASES = {
    "append": (r.append, [], items),
    "union of lists": (r.union, [], st.lists(small | items, max_size=4)),
    "union of sets": (r.union, set(), st.sets(small)),
    "deep_merge": (r.deep_merge, {}, st.dictionaries(keys, nested)),
    "merge_by_id": (r.merge_by_id, [], records),
    "merge_by_key": (r.merge_by_key, {}, st.dictionaries(keys, st.none() | small)),
    "add": (r.add, 0, small),
    "maximum": (r.maximum, 0, small),
    "write_once": (r.write_once, [], items),
    "replace": (r.replace, [], items),
    "sorted_queue": (r.sorted_queue, [], st.fixed_dictionaries({"add": items, "drop": items})),
}
# Writes that remove or cut off a branch are instructions, and cannot be merged with each other.
ASSOCIATIVE = sorted(CASES.keys() - {"deep_merge", "merge_by_key", "sorted_queue"})


@pytest.mark.parametrize("name", CASES)
@given(st.data())
def test_no_argument_is_mutated(name, data):
    reducer, value, writes = CASES[name]
    kept = []
    for write in data.draw(st.lists(writes, max_size=5)):
        kept.append(((value, write), copy.deepcopy((value, write))))
        value = reducer(value, write)
    assert all(arguments == before for arguments, before in kept)


@pytest.mark.parametrize("name", CASES)
@given(st.data())
def test_a_delta_channel_gives_one_result_however_writes_are_batched(name, data):
    reducer, empty, writes = CASES[name]
    batches = data.draw(st.lists(st.lists(writes, max_size=3), max_size=4))
    every_write = [write for batch in batches for write in batch]
    live, loaded = (r.delta(reducer).from_checkpoint(empty) for _ in range(2))
    for batch in batches:
        live.copy().update(batch)  # as a conditional edge does
        live.update(batch)
    loaded.replay_writes([("task", "key", write) for write in every_write])
    assert live.get() == loaded.get() == reduce(reducer, every_write, empty)


@pytest.mark.parametrize("name", CASES)
@given(st.data())
def test_a_value_of_a_delta_channel_stays_as_it_was_for_as_long_as_it_is_held(name, data):
    reducer, expected, writes = CASES[name]
    live, held = r.delta(reducer).from_checkpoint(expected), []
    for write, holds in data.draw(st.lists(st.tuples(writes, st.integers(0, 6)), max_size=12)):
        live.update([write])
        expected = reducer(expected, write)
        held = [*held, (live.get(), expected)][-holds:] if holds else []
        assert live.get() == expected
        assert all(value == as_it_was for value, as_it_was in held)


def test_changing_a_value_that_a_delta_key_once_had_does_not_change_the_key():
    live = r.delta(r.append).from_checkpoint([])
    for number in range(20):
        earlier = live.get()
        live.update([[number]])
        earlier.append("stray")
        del earlier
    assert live.get() == list(range(20))


def test_a_conditional_edge_does_not_make_a_write_cost_twice():
    def noted(current, write):
        calls.append(write)
        return current + write

    class State(TypedDict):
        log: Annotated[list[int], r.delta(noted)]

    calls = []
    graph = StateGraph(State).add_node("a", lambda state: {"log": [len(state["log"])]})
    graph.add_edge(START, "a")
    graph.add_conditional_edges("a", lambda state: END if len(state["log"]) == 5 else "a")
    assert graph.compile().invoke({})["log"] == list(range(5))
    assert len(calls) == 5


@pytest.mark.parametrize("name", CASES)
@given(st.data())
def test_a_fold_is_the_writes_one_by_one_and_changes_no_argument(name, data):
    reducer, empty, writes = CASES[name]
    given = data.draw(st.sampled_from([empty, None])), data.draw(st.lists(st.none() | writes))
    before = copy.deepcopy(given)
    assert r.fold(reducer, *given) == reduce(reducer, given[1], given[0])
    assert given == before


@dataclass
class Point:
    x: object
    note: str = field(default="", compare=False)


class Row(BaseModel):
    x: object


@dataclass
class Caseless:
    text: str

    def __eq__(self, other):
        return isinstance(other, Caseless) and self.text.lower() == other.text.lower()


unhashable = st.recursive(
    st.sampled_from(
        [0, 1, 1.0, True, "a", None, {1}, frozenset({1}), Caseless("a"), Caseless("A")]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.dictionaries(keys, inner, max_size=2)
        | st.builds(Point, inner, keys)
        | st.builds(Row, x=inner)
    ),
    max_leaves=3,
)


@given(st.lists(unhashable, max_size=8))
def test_a_union_keeps_the_first_of_equal_items_of_any_type(found):
    distinct = [item for place, item in enumerate(found) if item not in found[:place]]
    assert list(map(id, r.union([], found + copy.deepcopy(found)))) == list(map(id, distinct))


def test_many_writes_at_once_cost_one_copy():
    class Log(list):
        def __add__(self, write):
            copies.append(write)
            return Log([*self, *write])

    copies = []
    assert r.fold(r.append, Log(), [[1], [2]]) == [1, 2] and copies == [[1]]


def test_a_delta_key_may_be_in_two_schemas_of_a_graph():
    class Output(TypedDict):
        log: Annotated[list[str], r.delta(r.append)]

    class State(Output):
        note: str

    graph = StateGraph(State, output_schema=Output).add_node("a", lambda _: {"log": ["a"]})
    assert graph.add_edge(START, "a").compile().invoke({"note": ""}) == {"log": ["a"]}


@pytest.mark.parametrize("name", ASSOCIATIVE)
@given(st.data())
def test_writes_may_be_merged_with_each_other_first(name, data):
    reducer, _, writes = CASES[name]
    a, b, c = (data.draw(writes) for _ in range(3))
    assert reducer(reducer(a, b), c) == reducer(a, reducer(b, c))


@given(st.lists(CASES["sorted_queue"][2]))
def test_a_sorted_queue_is_a_sorted_set(changes):
    expected = set()
    for change in changes:
        expected = expected - {*change["drop"]} | {*change["add"]}
    assert reduce(r.sorted_queue, changes, []) == sorted(expected)


@pytest.mark.parametrize(
    ("reducer", "current", "write", "merged"),
    [
        (r.append, [1], [1, 2], [1, 1, 2]),
        (r.union, [2, {"a": 1}], [1, 2, {"a": 1}, 1], [2, {"a": 1}, 1]),
        (r.union, {1}, {2}, {1, 2}),
        (r.deep_merge, {"a": {"b": 1, "c": [1]}}, {"a": {"c": [2]}}, {"a": {"b": 1, "c": [2]}}),
        (r.deep_merge, {"a": {"b": 1}}, {"a": None}, {"a": None}),
        (r.deep_merge, {"a": ChainMap({"b": 1})}, {"a": {"c": 2}}, {"a": {"b": 1, "c": 2}}),
        (r.deep_merge, {"a": {"b": 1}}, {"a": (2,)}, {"a": (2,)}),
        (r.merge_by_key, {"a": 1}, {"never": None}, {"a": 1}),
        (r.sorted_queue, [1, 2, 3], {"add": [1, 2]}, [1, 2, 3]),
        (
            r.merge_by_id,
            [{"id": 1, "old": True}, {"id": 2}],
            [{"id": 3}, {"id": 1}],
            [{"id": 1}, {"id": 2}, {"id": 3}],
        ),
        (r.merge_by_id, [{"id": 1}], [SimpleNamespace(id=1)], [SimpleNamespace(id=1)]),
        (r.merge_by_key, {"a": {"b": 1}, "c": 2}, {"a": {"d": 1}, "c": None}, {"a": {"d": 1}}),
        (r.add, 2, 3, 5),
        (r.maximum, 3, 2, 3),
        (r.write_once, None, "first", "first"),
        (r.write_once, False, True, False),
        (r.union, (2, 1), (1, 3), (2, 1, 3)),
        (r.sorted_queue, None, [2, 1, 2], [1, 2]),
        (r.write_once, "first", "second", "first"),
        (r.replace, "first", "second", "second"),
    ],
)
def test_what_each_reducer_does(reducer, current, write, merged):
    assert reducer(current, write) == merged


def test_append_refuses_a_bare_string_rather_than_split_it():
    with pytest.raises(TypeError):
        r.append([], "word")
    with pytest.raises(TypeError):
        r.fold(r.append, [], [["first"], "word"])


@pytest.mark.parametrize("write", [[1], {"ad": [1]}, {"add": [1], "remove": [2]}])
def test_a_sorted_queue_shows_what_it_takes_rather_than_lose_a_write(write):
    with pytest.raises(TypeError, match=r'takes {"add"'):
        r.sorted_queue([], write)


def test_a_delta_key_may_be_optional():
    class State(TypedDict):
        tags: Annotated[list[str] | None, r.delta(r.union)]

    graph = StateGraph(State).add_node("a", lambda _: {"tags": ["a", "a"]})
    assert graph.add_edge(START, "a").compile().invoke({}) == {"tags": ["a"]}


def test_they_work_in_a_plain_langgraph_graph():
    class State(TypedDict):
        log: Annotated[list[str], r.delta(r.append)]
        tags: Annotated[set[str], r.union]
        facts: Annotated[dict, r.deep_merge]
        rows: Annotated[list[dict], r.merge_by_id]
        cost: Annotated[int, r.add]
        best: Annotated[int, r.maximum]
        first: Annotated[str, r.write_once]
        last: Annotated[str, r.replace]

    def node(name, number):
        return lambda state: {
            "log": [name],
            "tags": {name, "both"},
            "facts": {"by": {name: number}},
            "rows": [{"id": 1, "by": name}],
            "cost": number,
            "best": number,
            "first": name,
            "last": name,
        }

    graph = StateGraph(State).add_node("a", node("a", 5)).add_node("b", node("b", 2))
    graph.add_edge(START, "a").add_conditional_edges("a", lambda state: "b", ["b"])
    compiled, config = graph.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    assert (
        compiled.invoke({}, config)
        == compiled.get_state(config).values
        == {
            "log": ["a", "b"],
            "tags": {"a", "b", "both"},
            "facts": {"by": {"a": 5, "b": 2}},
            "rows": [{"id": 1, "by": "b"}],
            "cost": 7,
            "best": 5,
            "first": "a",
            "last": "b",
        }
    )


def test_a_delta_key_is_not_stored_whole_again_as_its_writes_add_up():
    assert r.delta(r.append).from_checkpoint([]).snapshot_frequency >= 1_000_000
