"""The graph as a LangGraph user meets it."""

import ast
import asyncio
import inspect
import json
import threading
from functools import partial
from importlib import import_module
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from handrail import Ask, Goal, InputError, Result, Task, Verdict
from handrail.graph import caps, handoff_gate, lane, replay, waiting, wire
from handrail.nodes.send_back import refuse
from handrail.state import StateView
from tests.kit import PATIENCE, Spy, approve, goal, numbered, team

THREAD = {"configurable": {"thread_id": "thread"}}


def metered(turn):
    with turn.reserve(tokens=100):
        return turn.handoff.attempt


def replayed(crew, saver):
    return replay(partial(wire, crew.roster), saver, "thread")


def test_the_lanes_are_nodes_and_the_gates_and_caps_are_conditional_edges():
    drawn = team(metered).graph().compile().get_graph()
    conditional = {(edge.source, edge.target) for edge in drawn.edges if edge.conditional}
    assert conditional >= {
        ("orchestrator", "collect"),
        ("orchestrator", "finish"),
        ("collect", "worker"),
        ("collect", "reviewer"),
        ("worker", "orchestrator"),
        ("worker", "send_back"),
        ("reviewer", "orchestrator"),
        ("reviewer", "send_back"),
    }


def test_the_team_is_wired_from_public_parts_alone():
    source = ast.parse(inspect.getsource(inspect.getmodule(wire)))
    for node in ast.walk(source):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("handrail."):
            package = import_module(".".join(node.module.split(".")[:2]))
            assert {alias.name for alias in node.names} <= set(package.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "nodes":
            assert node.attr in import_module("handrail.nodes").__all__


def test_a_bare_graph_takes_a_goal_and_gives_a_result(db):
    graph = team(metered, approve).graph(db).compile()
    outputs = [graph.invoke({"goal": numbered(2)}) for _ in range(2)]
    assert [list(output) for output in outputs] == [["result"], ["result"]]
    first, second = (output["result"] for output in outputs)
    assert (first.status, first.spend.tokens, second.spend.tokens) == ("done", 200, 200)
    assert first.run_id != second.run_id


def test_many_ainvoke_calls_run_side_by_side_on_the_callers_loop():
    async def main():
        together = asyncio.Barrier(40)

        async def work(turn):
            await asyncio.wait_for(together.wait(), PATIENCE)

        graph = team(work).graph().compile()
        return await asyncio.gather(*(graph.ainvoke({"goal": goal()}) for _ in range(40)))

    assert {output["result"].status for output in asyncio.run(main())} == {"done"}


def test_the_graph_is_a_node_of_the_users_own():
    class State(TypedDict):
        topic: str
        goal: Goal
        result: Result
        answer: str

    outer = StateGraph(State).add_edge(START, "plan")
    outer.add_sequence(
        [
            ("plan", lambda state: {"goal": goal(Task(id="t", brief=state["topic"]))}),
            ("team", team(lambda turn: turn.handoff.brief.upper()).graph().compile()),
            ("use", lambda state: {"answer": state["result"].tasks["t"].output}),
        ]
    )
    assert outer.compile().invoke({"topic": "owls"})["answer"] == "OWLS"
    assert outer.compile(InMemorySaver()).invoke({"topic": "owls"}, THREAD)["answer"] == "OWLS"


@pytest.mark.parametrize("limit", [7, 25, 26, 27, 28])
def test_near_the_recursion_limit_it_stops_with_a_reason_and_can_go_on(limit):
    work, saver = Spy(metered), InMemorySaver()
    crew = team(work, max_children=3)
    graph = crew.graph().compile(saver)
    stopped = graph.invoke({"goal": numbered(12)}, {**THREAD, "recursion_limit": limit})["result"]
    assert (stopped.status, stopped.reason) == ("stopped", "recursion_limit")
    assert stopped.spend.tokens == 100 * len(work.turns)
    result = graph.invoke({}, THREAD)["result"]
    assert (result.status, len(work.turns)) == ("done", 12)
    assert replayed(crew, saver) == result


def test_going_back_to_an_earlier_checkpoint_refunds_nothing_and_repeats_no_turn():
    work = Spy(metered)
    graph = team(work, max_tokens=300).graph().compile(InMemorySaver())
    graph.invoke({"goal": numbered(5)}, THREAD)
    early = next(s for s in graph.get_state_history(THREAD) if s.values.get("step") == 1)
    result = graph.invoke(None, early.config)["result"]
    assert (result.reason, result.spend.tokens, len(work.turns)) == ("max_tokens", 300, 3)


def test_it_can_be_stepped_with_interrupts_while_turns_run_on():
    saver, release = InMemorySaver(), threading.Event()
    work = Spy(lambda turn: turn.handoff.task_id == "t1" or release.wait(PATIENCE))
    crew = team(work, max_children=2)
    graph = crew.graph().compile(saver, interrupt_before=["worker"])
    assert not graph.invoke({"goal": numbered(2)}, THREAD)
    release.set()
    assert not graph.invoke(None, THREAD)
    result = graph.invoke(None, THREAD)["result"]
    assert (result.status, len(work.turns), replayed(crew, saver)) == ("done", 2, result)


@pytest.mark.parametrize("cut_before", ["worker", "send_back"])
def test_new_input_on_a_thread_that_was_cut_short_takes_no_work_round_its_gate(cut_before):
    saver, crew = InMemorySaver(), team(metered, gates=[lambda handoff: "No."], max_attempts=1)
    graph = crew.graph()
    assert not graph.compile(saver, interrupt_before=[cut_before]).invoke({"goal": goal()}, THREAD)
    task = graph.compile(saver).invoke({}, THREAD)["result"].tasks["t"]
    assert (task.status, task.feedback) == ("failed", ["No."])


def test_all_that_is_saved_is_json():
    crew = team(metered, lambda turn: Verdict(turn.handoff.output == 2))
    graph = crew.graph().compile(InMemorySaver())
    graph.invoke({"goal": goal().to_json()}, THREAD)
    for snapshot in graph.get_state_history(THREAD):
        assert repr(json.loads(json.dumps(snapshot.values))) == repr(snapshot.values)


def test_a_thread_holds_one_run():
    work = Spy(metered)
    graph = team(work).graph().compile(InMemorySaver())
    for _ in range(2):
        assert graph.invoke({"goal": goal("a")}, THREAD)["result"].status == "done"
    assert len(work.turns) == 1
    with pytest.raises(InputError, match="another goal"):
        graph.invoke({"goal": goal("b")}, THREAD)


def test_a_missing_goal_is_named():
    with pytest.raises(InputError, match="needs a goal"):
        team(metered).graph().compile().invoke({"gaol": goal()})


def test_the_compiled_graph_works_with_langgraphs_own_tools():
    config = {"configurable": {"thread_id": "1"}}
    graph = team(metered, approve).graph().compile(InMemorySaver(), interrupt_before=["reviewer"])
    updates = graph.stream({"goal": goal()}, config, stream_mode="updates")
    assert [name for update in updates for name in update][3:6] == [
        "collect",
        "worker",
        "orchestrator",
    ]
    paused = graph.get_state(config)
    assert (paused.next, StateView(paused.values).status("t")) == (("reviewer",), "open")
    assert graph.invoke(None, config)["result"].status == "done"
    history = list(graph.get_state_history(config))
    assert [len(each.values["arrivals"]) for each in history if each.next == ("collect",)] == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize(
    "edge",
    [caps, lane, waiting, handoff_gate(team(metered).roster), lambda state: refuse(state, "No")],
)
def test_an_edge_in_a_graph_with_another_state_says_what_to_do(edge):
    graph = StateGraph(TypedDict("Own", {"draft": str})).add_node("write", lambda state: {})
    graph.add_edge(START, "write").add_conditional_edges("write", edge, {"on": "write"})
    with pytest.raises(InputError, match=r"need a graph on TeamState.*docs/moving\.md"):
        graph.compile().invoke({"draft": ""})


@pytest.mark.parametrize(("limits", "status"), [({}, "waiting"), ({"max_steps": 1}, "stopped")])
def test_the_graph_interrupts_only_where_an_answer_could_move_it_on(limits, status):
    graph = team(lambda turn: Ask("Which?"), **limits).graph().compile(InMemorySaver())
    ended = graph.invoke({"goal": numbered(2).to_json()}, {"configurable": {"thread_id": "1"}})
    assert (ended["result"].status, "__interrupt__" in ended) == (status, status == "waiting")
