"""The reducers as keys of a user's own compiled graph."""

import operator
from dataclasses import field, make_dataclass
from typing import Annotated, Any, NotRequired

import pytest
from hypothesis import given, settings, strategies as st
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import InvalidUpdateError
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Overwrite, interrupt
from pydantic import Field, create_model
from typing_extensions import ReadOnly, TypeAliasType, TypedDict

from handrail import reducers as r
from tests.reducers.cases import CASES, by_id, hints

THREAD = {"configurable": {"thread_id": "1"}}
# A subgraph writes its whole value back to its parent, which these take as a further write.
NOT_FOR_A_WHOLE_VALUE = {"sorted_queue"}


def typed_dict(hint, default=None):
    return TypedDict("State", {"key": hint, "other": int}, total=False)


def data_class(hint, default):
    return make_dataclass(
        "State", [("key", hint, field(default_factory=default)), ("other", int, 0)]
    )


def model(hint, default):
    return create_model("State", key=(hint, Field(default_factory=default)), other=(int, 0))


@st.composite
def states(draw, reducer, kind):
    place, hint = draw(st.sampled_from(list(enumerate(hints(reducer, kind)))))
    make = draw(st.sampled_from([typed_dict, data_class, model]))
    return make(hint, kind if place < 4 else lambda: None)


def writing(write):
    return lambda state: {"key": write}


def graph_of(state, steps):
    """Each step's writes are made by nodes that run side by side."""
    graph, before = StateGraph(state), START
    for step, writes in enumerate(steps):
        names = [f"write {step}.{place}" for place in range(len(writes))]
        for name, write in zip(names, writes, strict=True):
            graph.add_node(name, writing(write))
        graph.add_conditional_edges(before, lambda _, names=names: names, names)
        graph.add_node(before := f"join {step}", lambda _: {"other": 1})
        for name in names:
            graph.add_conditional_edges(name, lambda _, join=before: join, [before])
    return graph


def draw_case(name, data):
    reducer, kind, writes, expected = CASES[name]
    steps = data.draw(st.lists(st.lists(writes, min_size=1, max_size=2), min_size=1, max_size=3))
    value = expected([write for step in steps for write in step])
    return data.draw(states(reducer, kind)), steps, value


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=20)
@given(st.data())
def test_a_key_holds_the_plain_fold_of_its_writes(name, data):
    state, steps, value = draw_case(name, data)
    held = graph_of(state, steps).compile().invoke({"other": 0})["key"]
    assert (held, type(held)) == (value, type(value))


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(st.data())
def test_so_it_does_when_resumed_at_every_step_and_when_forked(name, data):
    state, steps, value = draw_case(name, data)
    graph = graph_of(state, steps).compile(InMemorySaver(), interrupt_before="*")
    graph.invoke({"other": 0}, THREAD)
    before_any_write = graph.get_state(THREAD).config
    for start in (THREAD, before_any_write):
        graph.invoke(None, start)
        while graph.get_state(THREAD).next:
            graph.invoke(None, THREAD)
        assert graph.get_state(THREAD).values["key"] == value


@pytest.mark.parametrize("name", sorted(CASES.keys() - NOT_FOR_A_WHOLE_VALUE))
@settings(max_examples=10)
@given(st.data())
def test_so_it_does_when_the_first_write_is_in_a_subgraph(name, data):
    state, steps, value = draw_case(name, data)
    idle = StateGraph(state).add_node("idle", lambda _: {"other": 1}).add_edge(START, "idle")
    outer = StateGraph(state).add_sequence(
        [("idle", idle.compile()), ("inner", graph_of(state, steps).compile())]
    )
    graph = outer.add_edge(START, "idle").compile(InMemorySaver())
    assert graph.invoke({"other": 0}, THREAD)["key"] == value
    assert graph.get_state(THREAD).values["key"] == value


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("wrap", [lambda reducer: reducer, r.delta])
@pytest.mark.parametrize("make", [typed_dict, model])
def test_a_key_reads_as_empty_before_any_write(name, wrap, make):
    reducer, kind, *_ = CASES[name]
    seen = []
    state = make(Annotated[kind, wrap(reducer)], lambda: None)

    def read(state):
        seen.append((state if isinstance(state, dict) else state.model_dump())["key"])

    StateGraph(state).add_node(read).add_edge(START, "read").compile().invoke({"other": 0})
    assert seen == [kind()]


@pytest.mark.parametrize(
    ("reducer", "write"), [(r.maximum, -3), (r.maximum, -1.5), (r.write_once, True)]
)
def test_handing_back_an_unwritten_key_is_no_write_even_across_an_interrupt(reducer, write):
    graph = StateGraph(typed_dict(Annotated[type(write), reducer]))
    graph.add_node("echo", lambda state: state).add_node(
        "ask", lambda _: interrupt("Go on?") and {}
    )
    graph.add_node("write", writing(write)).add_edge(["echo", "ask"], "write")
    compiled = graph.add_edge(START, "echo").add_edge(START, "ask").compile(InMemorySaver())
    compiled.invoke({"other": 0}, THREAD)
    assert compiled.invoke(Command(resume=True), THREAD)["key"] == write


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"replace"}))
@settings(max_examples=5)
@given(st.data())
def test_none_is_no_value_and_changes_nothing(name, data):
    state, steps, value = draw_case(name, data)
    graph = graph_of(state, [[None], *steps, [None]]).compile()
    assert graph.invoke({"other": 0})["key"] == value


@pytest.mark.parametrize(
    "hint",
    [
        NotRequired[Annotated[int, r.maximum]],
        Annotated[NotRequired[int], r.maximum],
        ReadOnly[Annotated[int, r.maximum]],
        TypeAliasType("Best", Annotated[int, r.maximum]),
        Annotated[object, r.maximum],
    ],
)
def test_a_reducer_is_found_however_the_key_is_annotated(hint):
    assert graph_of(typed_dict(hint), [[-1], [-3]]).compile().invoke({})["key"] == -1


@pytest.mark.parametrize("note", [r.union, r.delta(r.union)])
def test_an_overwrite_takes_the_place_of_the_value_and_of_its_steps_other_writes(note):
    state = typed_dict(Annotated[list[int], note])
    graph = graph_of(state, [[[1]], [Overwrite([2]), [4]], [[1, 2]]]).compile(InMemorySaver())
    assert graph.invoke({}, THREAD)["key"] == graph.get_state(THREAD).values["key"] == [2, 1]
    with pytest.raises(InvalidUpdateError):
        graph_of(state, [[Overwrite([1]), Overwrite([2])]]).compile().invoke({})


@pytest.mark.parametrize("note", [r.merge_by_id, r.delta(r.merge_by_id)])
def test_a_graph_keeps_nothing_from_one_invocation_to_the_next(note):
    graph = graph_of(typed_dict(Annotated[list, note]), [[[{"id": 1}]]]).compile()
    graph.invoke({"key": [{"id": 2}]})
    assert graph.invoke({}) == {"key": [{"id": 1}], "other": 1}


def test_records_are_still_found_in_a_long_list():
    writes = [[{"id": number % 450, "value": number}] for number in range(1000)]
    live = r.delta(r.merge_by_id).from_checkpoint([])
    for write in writes:
        live.copy().update([[{"id": "of a branch that is dropped"}]])
        live.update([write])
    assert live.get() == by_id(writes)


def test_the_right_record_is_replaced_after_a_node_has_sorted_the_list_in_place():
    graph = StateGraph(typed_dict(Annotated[list[dict], r.merge_by_id]))
    graph.add_node("sort", lambda state: state["key"].sort(key=operator.itemgetter("id")))
    graph.add_node("write", writing([{"id": 2, "new": True}]))
    compiled = graph.add_edge(START, "sort").add_edge("sort", "write").compile()
    ended = compiled.invoke({"key": [{"id": 2}, {"id": 1}]})
    assert ended["key"] == [{"id": 1}, {"id": 2, "new": True}]


def test_a_key_keeps_its_type_in_the_graphs_schema():
    state = model(Annotated[int, r.maximum, Field(le=9)], int)
    graph = StateGraph(state).add_node("a", writing(1)).add_edge(START, "a").add_edge("a", END)
    described = graph.compile().get_input_jsonschema()["properties"]["key"]
    assert (described["type"], described["maximum"]) == ("integer", 9)


def test_a_key_with_another_reducer_is_left_to_langgraph():
    channel = StateGraph(typed_dict(Annotated[Any, operator.add])).channels["key"]
    assert type(channel) is BinaryOperatorAggregate
