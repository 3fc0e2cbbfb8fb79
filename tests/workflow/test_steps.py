"""Stepping through the user's own graph, and forking it."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from handrail import InputError, Limits, Workflow
from handrail.testing import ScriptedModel
from tests.kit import said
from tests.workflow.kit import State, add_one, chain, counter, inner, note


@pytest.mark.conformance
def test_a_step_is_one_superstep_at_any_depth_and_nothing_runs_ahead(db):
    ran = []
    graph = chain(a=note("a", ran), outer=inner(b=note("b", ran), c=note("c", ran)))
    run, steps = Workflow(graph).start({"count": 7}, db), []
    for step in run:
        assert ran == [*"abc"][: step.number]
        steps.append(step)
    assert [step.nodes for step in steps] == [["a"], ["outer/b"], ["outer/c"], ["outer"]]
    assert (steps[1].updates, steps[1].changed) == ({"outer/b": {"log": ["b"]}}, ["log"])
    assert [run.at(n).values["log"] for n in (0, 1, 3, 4)] == [[], ["a"], ["a"], [*"abc"]]
    assert run.diff(0, 1) == {"values.log": ([], ["a"]), "spend.steps": (0, 1)}
    assert list(run.steps) == steps and run.steps[2].updates == steps[2].updates
    assert run.result.status == "done"


def test_a_node_that_is_sent_to_twice_has_a_list_of_updates():
    graph = StateGraph(State).add_node("each", lambda count: {"log": [count]})
    graph.add_conditional_edges(START, lambda state: [Send("each", 1), Send("each", 2)])
    assert Workflow(graph).start({}).step().updates == {"each": [{"log": [1]}, {"log": [2]}]}


def test_a_step_has_the_calls_of_its_own_nodes():
    model = ScriptedModel(lambda call: call.text.upper())

    def ask(text):
        return lambda state: {"log": [model.invoke(text).text]}

    def leave(state):
        return Command(graph=Command.PARENT, update=ask("up")(state))

    run = Workflow(chain(a=ask("one"), outer=inner(b=ask("two"), leave=leave))).start({"count": 0})
    asked = [[call.request["messages"][0]["content"] for call in step.calls] for step in run]
    assert asked == [["one"], ["two"], ["up"]]
    assert [step.spend.tokens > 0 for step in run.steps] == [True] * 3


def test_changing_a_snapshot_changes_nothing_in_the_run():
    run = Workflow(chain(a=note("a"), b=note("b"))).start({})
    run.step().state.values["log"].append("mine")
    assert run.finish().output["log"] == ["a", "b"]


@pytest.mark.conformance
def test_a_run_that_is_closed_between_steps_goes_on_from_there():
    ran = []
    flow = Workflow(chain(a=note("a", ran), b=note("b", ran)))
    with flow.start({}, "runs.db") as run:
        run.step()
    assert ran == ["a"]
    assert (flow.open(run.run_id, "runs.db").step().nodes, ran) == (["b"], ["a", "b"])


def test_time_between_steps_is_not_a_nodes_time(pauses):
    run = Workflow(chain(outer=inner(a=note("a"), b=note("b")))).start({"count": 0})
    run.step()
    pauses.append(10_000)
    assert run.finish().status == "done"


def test_async_stepping_may_use_a_new_loop_for_each_step():
    async def node(state):
        return add_one(state)

    run = Workflow(counter(3, node)).start({"count": 0})
    assert [asyncio.run(run.astep()).state.values["count"] for _ in range(3)] == [1, 2, 3]
    assert run.finish().status == "done"


def test_an_async_node_may_invoke_a_subgraph_that_is_sync():
    subgraph = inner(a=note("a"), b=note("b"))

    async def outer(state):
        return subgraph.invoke(state)

    async def main():
        return [step.nodes async for step in Workflow(chain(outer=outer)).start({"count": 0})]

    assert asyncio.run(main()) == [["outer/a"], ["outer/b"], ["outer"]]


@pytest.mark.conformance
def test_a_fork_keeps_the_first_steps_and_has_its_own_budget(db):
    model = ScriptedModel(lambda call: f"On {call.text}.")

    def write(state):
        return {"log": [model.invoke(str(state["count"])).text], **add_one(state)}

    run = Workflow(counter(3, write)).start({"count": 0}, db)
    whole, fork = run.finish(), run.fork(1)
    result = fork.finish()
    assert (result.output, len(model.calls)) == (whole.output, 5)
    assert (result.spend.steps, result.spend.tokens) == (2, whole.spend.tokens * 2 // 3)
    assert [len(step.calls) for step in fork.steps] == [1, 1, 1]
    assert fork.rerun() == result and run.state.values == whole.output


def routed():
    graph = chain(write=note("write")).add_node("high", note("high")).add_node("low", note("low"))
    return graph.add_conditional_edges("write", lambda s: "high" if s["count"] > 5 else "low")


@pytest.mark.conformance
def test_values_go_through_the_reducers_and_the_edges_as_in_update_state():
    values = {"count": 9, "log": ["mine"]}
    app, config = routed().compile(InMemorySaver(), interrupt_after=["write"]), {"thread_id": "1"}
    app.invoke({"count": 0}, config)
    plain = app.invoke(None, app.update_state({"configurable": config}, values))

    run = Workflow(routed()).start({"count": 0})
    fork = run.fork(run.step(), values=values)
    assert fork.state.values == {"count": 9, "log": ["write", "mine"]}
    result = fork.finish()
    assert (result.output, result.spend.steps) == (plain, 1)
    assert said(result, "edited") == ["the user wrote to the state's keys: count, log"]
    assert [step.nodes for step in fork.steps] == [["write"], ["high"]]
    assert fork.replay() == fork.rerun() == result
    assert run.finish().output["log"] == ["write", "low"]


def test_a_fork_before_any_step_and_a_fork_of_a_fork_can_be_edited():
    run = Workflow(routed()).start({"count": 0})
    run.finish()
    twice = run.fork(0, {"count": 9}).fork(0, {"log": ["mine"]})
    assert twice.finish().output["log"] == ["mine", "write", "high"]


def test_an_edit_keeps_a_nodes_own_goto_and_can_name_a_message():
    graph = StateGraph(MessagesState).add_node("b", lambda s: {"messages": str(len(s["messages"]))})
    graph.add_node("a", lambda state: Command(update={"messages": AIMessage("Hi")}, goto="b"))
    run = Workflow(graph.add_edge(START, "a")).start({"messages": ["Go"]})
    step = run.step()
    gone = RemoveMessage(step.state.values["messages"][-1].id)
    result = run.fork(step, {"messages": [gone]}).finish()
    assert [each.text for each in result.output["messages"]] == ["Go", "1"]


def test_an_edit_inside_a_subgraph_starts_it_again_and_withdraws_its_question():
    subgraph = inner(
        a=lambda s: {"log": [s["count"]]}, b=lambda s: {"count": s["count"] or interrupt("?")}
    )
    run = Workflow(chain(outer=subgraph)).start({"count": 0})
    assert run.finish().status == "waiting"
    assert run.fork(-1, {"count": 4}).finish().output == {"count": 4, "log": [4]}
    assert run.fork(-1).finish().status == "waiting"


def test_a_fork_can_have_another_graph_and_other_limits():
    run = Workflow(chain(a=note("a"), b=note("b"))).start({})
    run.finish()
    other = chain(a=note("new a"), c=note("c"), d=note("d"))
    fork = run.fork(1, graph=other, limits=Limits(max_steps=1))
    result = fork.finish()
    assert (result.reason, result.output["log"]) == ("max_steps", ["a", "c"])
    assert fork.rerun() == result


@pytest.mark.conformance
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_fork_runs_every_node_of_the_next_step_again(db, is_nested):
    def search(state, config):
        return {"log": [config["configurable"]["model"]]}

    graph = chain(plan=lambda state: {}).add_node(search)
    graph.add_conditional_edges("plan", lambda state: [Send("search", {})] * 3)
    graph = chain(outer=graph.compile()) if is_nested else graph
    run = Workflow(graph, config={"configurable": {"model": "old"}}).start({}, db)
    run.finish()
    fork = run.fork(1, config={"configurable": {"model": "new"}})
    assert fork.finish().output["log"] == ["new"] * 3
    assert fork.rerun() == fork.replay() == fork.result


@pytest.mark.conformance
@pytest.mark.parametrize("how", ["fork", "load"])
def test_a_node_that_spans_steps_keeps_only_the_calls_made_by_then(db, how, tmp_path):
    model = ScriptedModel(lambda call: "Yes.")

    def ask(name):
        return lambda state: {"log": [model.invoke(name).text]}

    def outer(state):
        ask("before")(state)
        subgraph.invoke({})
        return ask("after")(state)

    subgraph = inner(inside=ask("inside"))
    flow = Workflow(chain(first=ask("first"), outer=outer))
    (run := flow.start({}, db)).finish()
    run.save(path := tmp_path / "run.jsonl")
    for step, expected in {1: ["before", "inside", "after"], 2: ["after"], 3: []}.items():
        model.calls.clear()
        later = run.fork(step) if how == "fork" else flow.load(path, step)
        assert later.finish() == later.rerun()
        assert [call.messages[0].text for call in model.calls] == expected


def test_a_fork_asks_the_model_again_for_each_node_of_the_next_step():
    model = ScriptedModel(lambda call: "Yes.")
    graph = chain(plan=lambda state: {}).add_node("each", lambda n: {"log": [model.invoke(n).text]})
    graph.add_conditional_edges("plan", lambda state: [Send("each", n) for n in "abc"])
    (run := Workflow(graph).start({})).finish()
    assert (run.fork(1).finish().status, len(model.calls)) == ("done", 6)


@pytest.mark.conformance
def test_an_opened_run_has_the_result_that_it_ended_with(db):
    flow = Workflow(counter(), Limits(max_steps=2))
    with flow.start({"count": 0}, db, run_id="r") as run:
        assert run.result is None and run.step() and run.result is None
        result = run.finish()
    assert flow.open("r", db).result == result and result.reason == "max_steps"


@pytest.mark.parametrize(
    ("values", "message"),
    [({"cuont": 1}, "cuont.*count"), ({"log": 1}, "the reducer of 'log' refuses"), ([1], "a dict")],
)
def test_bad_values_are_refused_and_leave_no_run(values, message):
    run = Workflow(routed()).start({"count": 0})
    with pytest.raises(InputError, match=message):
        run.fork(run.step(), values, run_id="fork")
    assert run.fork(1, run_id="fork").finish().status == "done"
