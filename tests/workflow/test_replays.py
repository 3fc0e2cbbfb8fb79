"""A recorded run is a test of the user's graph: of its edges and reducers, or of its nodes too."""

import itertools
import operator
import threading
import time
import uuid
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core.messages import RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from typing_extensions import TypedDict

from handrail import Divergence, Limits, Workflow
from handrail.testing import Recorded, ScriptedModel
from tests.kit import PATIENCE
from tests.provider import Reply
from tests.workflow.kit import State, chain, counter, inner, note


def never(state):
    raise AssertionError("a replay calls no node")


def recording(graph, given, limits=None):
    run = Workflow(graph, limits).start(given)
    run.finish()
    return run.save("run.jsonl")


def divergence(check, *arguments, **options):
    with pytest.raises(Divergence) as found:
        check(*arguments, **options)
    return found.value.step, found.value.field, found.value.recorded, found.value.replayed


def test_a_replay_calls_no_node_and_notices_a_changed_edge():
    path = recording(counter(3), {"count": 0})
    assert Workflow(counter(3, never)).replay(path).output["count"] == 3
    assert divergence(Workflow(counter(2, never)).replay, path) == (2, "next", ["add"], [])
    assert divergence(Workflow(counter(4, never)).replay, path) == (3, "next", [], ["add"])


def test_a_replay_notices_a_changed_reducer():
    class Reversed(TypedDict):
        log: Annotated[list, lambda old, new: new + old]

    path = recording(chain(a=note("a"), b=note("b")), {})
    changed = Workflow(chain(schema=Reversed, a=never, b=never))
    assert divergence(changed.replay, path) == (2, "values.log[0]", "a", "b")


def test_a_replay_notices_a_changed_edge_in_a_subgraph():
    path = recording(chain(outer=inner(a=note("a"), b=note("b"))), {"count": 0})
    assert Workflow(chain(outer=inner(a=never, b=never))).replay(path).status == "done"
    changed = Workflow(chain(outer=inner(a=never, c=never, b=never)))
    assert divergence(changed.replay, path) == (1, "next", ["outer/b"], ["outer/c"])


def test_an_edge_that_raises_is_a_divergence():
    path = recording(counter(2), {"count": 0})
    broken = Workflow(chain(add=never).add_conditional_edges("add", lambda state: state["gone"]))
    step, field, _, replayed = divergence(broken.replay, path)
    assert (step, field, replayed.startswith("KeyError: 'gone'")) == (1, "updates.add", True)


def test_a_changed_input_or_cap_is_noticed():
    path = recording(counter(), {"count": 0}, Limits(max_steps=3))
    flow = Workflow(counter(), Limits(max_steps=3))
    assert flow.replay(path, input={"count": 0}).reason == "max_steps"
    assert divergence(flow.replay, path, input={"count": 1}) == (0, "input.count", 0, 1)
    for cap in (2, 4):
        changed = Workflow(counter(), Limits(max_steps=cap))
        assert divergence(changed.replay, path) == (3, "limits.max_steps", 3, cap)


def test_ids_that_a_reducer_makes_do_not_lead_a_replay_or_a_rerun_astray():
    def forget(state):
        return {"messages": [RemoveMessage(state["messages"][0].id)]}

    graph = chain(schema=MessagesState, say=lambda state: {"messages": "Hi"}, forget=forget)
    path = recording(graph, {"messages": ["Go"]})
    for check in (Workflow(graph).replay, Workflow(graph).rerun):
        assert [each.text for each in check(path).output["messages"]] == ["Hi"]


def writer(model, prompt="Write on owls", finish=str):
    def write(state):
        return {"log": [finish(model.invoke(prompt).text)]}

    return chain(plan=note("plan"), outer=inner(write=write))


def test_a_rerun_runs_the_nodes_on_the_recorded_calls_and_notices_a_change_in_them():
    path, offline = recording(writer(ScriptedModel("Owls hunt.")), {"count": 0}), ScriptedModel([])
    assert Workflow(writer(offline)).rerun(path).output["log"] == ["plan", "Owls hunt."]
    prompt = divergence(Workflow(writer(offline, "Write on larks")).rerun, path)
    assert prompt == (2, "calls[0].messages[0].content", "Write on owls", "Write on larks")
    update = divergence(Workflow(writer(offline, finish=str.upper)).rerun, path)
    assert update == (2, "updates.outer/write.log[0]", "Owls hunt.", "OWLS HUNT.")
    assert offline.calls == []


@pytest.mark.parametrize(
    ("node", "field"),
    [
        (lambda state: {"log": ["Hi"]}, "calls[0]"),
        (lambda state: 1 / 0, "updates.a"),
        (lambda state: interrupt("Sure?"), "questions.a"),
        (lambda state: inner(b=note("Hi")).invoke(state), "inputs.a"),
    ],
    ids=["a call left out", "an exception", "a new question", "a new subgraph"],
)
def test_a_rerun_notices(node, field):
    model = ScriptedModel("Hi")
    path = recording(chain(a=lambda state: {"log": [model.invoke("Go").text]}), {"count": 0})
    assert divergence(Workflow(chain(a=node)).rerun, path)[:2] == (1, field)


def test_an_edge_that_asks_a_model_is_answered_from_the_recording():
    def graph(model):
        loop = chain(a=note("a"))
        return loop.add_conditional_edges("a", lambda state: model.invoke(str(state)).text)

    path = recording(graph(ScriptedModel(["a", "__end__"])), {})
    assert Workflow(graph(ScriptedModel([]))).replay(path).output["log"] == ["a", "a"]


def test_ids_may_differ_in_a_rerun_and_so_may_what_is_ignored():
    graph = chain(
        a=lambda state: {"log": [uuid.uuid4(), f"id {uuid.uuid4()}"], "count": time.time_ns()}
    )
    path = recording(graph, {})
    assert divergence(Workflow(graph).rerun, path)[1] == "updates.a.count"
    assert Workflow(graph).rerun(path, ignore=["count"]).status == "done"


def test_a_run_that_stopped_inside_a_subgraph_can_be_rerun():
    model = ScriptedModel(lambda call: "Hi")
    subgraph = inner(a=note("a"), b=note("b"), c=never)

    def outer(state):
        model.invoke("First")
        return subgraph.invoke(state)

    limits = Limits(max_steps=2)
    path = recording(chain(outer=outer), {"count": 0}, limits)
    assert (Workflow(chain(outer=outer), limits).rerun(path).reason, len(model.calls)) == (
        "max_steps",
        1,
    )


def test_the_fixture_records_once_and_then_replays_reruns_and_loads():
    model, given = ScriptedModel(["Owls hunt.", "Owls sleep."]), {"count": 0}
    flow = Workflow(writer(model))
    Recorded(Path("owls.jsonl"), record=True).run(flow, given)
    recorded = Recorded(Path("owls.jsonl"))
    assert recorded.run(flow, given) == recorded.rerun(flow, given) and len(model.calls) == 1
    assert divergence(recorded.run, flow, {"count": 1})[1] == "input.count"
    changed = Workflow(chain(schema=State, plan=note("plan"), outer=note("other")))
    assert recorded.load(changed, given, 1).finish().output["log"] == ["plan", "other"]
    assert recorded.load(flow, given, 1).finish().output["log"] == ["plan", "Owls sleep."]


def test_a_date_in_the_input_is_data():
    flow = Workflow(chain(a=note("a")))
    path = recording(flow.graph, {"log": ["2024-05-10"]})
    assert divergence(flow.rerun, path, input={"log": ["2019-01-02"]})[1] == "input.log[0]"


def test_a_node_that_changes_the_state_in_place_can_be_replayed():
    path = recording(chain(a=note("a"), b=lambda state: state["log"].append("b")), {})
    assert Workflow(chain(a=never, b=never)).replay(path).output["log"] == ["a", "b"]


@pytest.mark.parametrize("update", [[], ["c"]])
def test_so_can_one_that_updates_that_key_too_and_whose_edge_reads_it(update):
    def change(state):
        state["log"].append("b")
        return {"log": update}

    def flow(b, wanted="b"):
        graph = chain(a=note("a"), b=b).add_node("end", note("end"))
        return Workflow(graph.add_conditional_edges("b", lambda s: ["end"] * (wanted in s["log"])))

    (run := flow(change).start({})).finish()
    path = run.save("run.jsonl")
    assert flow(never).replay(path).output["log"] == ["a", "b", *update, "end"]
    with pytest.raises(Divergence, match="next"):
        flow(never, wanted="x").replay(path)


def test_a_resumed_run_whose_prompts_have_the_time_can_be_rerun():
    model, seconds = ScriptedModel(lambda call: "word " * 40), itertools.count(10)

    def node(state):
        return {"log": [model.invoke(f"12:00:{next(seconds)} Q{n}").text for n in range(4)]}

    flow = Workflow(chain(a=node), Limits(max_tokens=150))
    done = flow.resume(flow.run({}).run_id, limits=Limits(max_tokens=9000))
    assert (len(model.calls) > 4, flow.rerun(done.run_id)) == (True, done)


def test_a_rerun_of_a_node_that_writes_to_the_store_between_questions():
    model = ScriptedModel(lambda call: f"Profile {len(call.messages[0].text)}")

    def review(state, store: BaseStore):
        state["log"].append("changed in place")
        for _ in range(2):
            edit, old = interrupt("Send it?"), store.get(("user",), "profile")
            profile = model.invoke(f"{wording} {old and old.value} with {edit}").text
            store.put(("user",), "profile", {"text": profile})
        return {"count": len(state["log"])}

    def read(state, store: BaseStore):
        return {"log": [store.get(("user",), "profile").value]}

    def flow():
        return Workflow(chain(review=review, read=read).compile(store=InMemoryStore()))

    wording, run = "Update", flow().start({"log": []})
    while questions := run.finish().questions:
        run.answer({questions[0].id: "shorter"})
    path = run.save("run.jsonl")
    assert flow().rerun(path).output == run.result.output
    assert len(model.calls) == 3
    wording = "Change"
    assert divergence(flow().rerun, path)[0] == 1


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_run_whose_tokens_were_streamed_reruns(provider, is_nested):
    provider.script = [Reply("Owls hunt.")]
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1", api_key="none")

    def answer(state):
        return {"messages": [model.invoke(state["messages"])]}

    graph = chain(schema=MessagesState, first=answer, second=answer)
    graph = chain(schema=MessagesState, outer=graph.compile()) if is_nested else graph
    run = Workflow(graph).start({"messages": ["Owls?"]})
    run.step()
    assert list(run.stream(stream_mode="messages", subgraphs=True))
    assert [request.get("stream") for request in provider.requests] == [False, True]
    assert run.rerun() == run.result


class Signals(TypedDict):
    data: Annotated[dict, operator.or_]


@pytest.mark.conformance
@pytest.mark.parametrize("first", ["changes", "only returns"])
def test_nodes_that_share_a_dict_in_place_lose_nothing_to_a_resume(db, first):
    model, has_returned = ScriptedModel(lambda call: "buy"), threading.Event()

    def quick(state):
        if first == "changes":
            state["data"]["signals"]["quick"] = model.invoke("Quickly?").text
        has_returned.set()
        return {"data": state["data"]}

    def late(state):
        has_returned.wait(PATIENCE)
        state["data"]["signals"]["late"] = interrupt("Well?")
        return {"data": state["data"]}

    graph = StateGraph(Signals).add_node(quick).add_node(late)
    flow = Workflow(graph.add_edge(START, "quick").add_edge(START, "late"))
    flow.run({"data": {"signals": {}}}, db, "r")
    result = flow.resume("r", db, answers={"late/1": "sell"})
    expected = {"late": "sell"} | ({"quick": "buy"} if first == "changes" else {})
    assert (result.output["data"]["signals"], len(model.calls)) == (expected, len(expected) - 1)
    assert flow.replay("r", db) == flow.rerun("r", db) == result
