"""LangGraph's streams, config, store and context work through a workflow, a run and a team."""

import asyncio
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_store, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import get_runtime
from langgraph.store.memory import InMemoryStore
from typing_extensions import TypedDict

from handrail import InputError, Limits, Workflow
from handrail.testing import ScriptedModel
from tests.kit import goal, team
from tests.workflow.kit import chain, counter, inner, note

CONFIG = {"configurable": {"bird": "owl"}}


@dataclass
class Context:
    user: str


def store_with(fact):
    store = InMemoryStore()
    store.put(("facts",), "owl", {"text": fact})
    return store


def what_it_sees(*_):
    get_stream_writer()("looking")
    bird, user = get_config()["configurable"]["bird"], get_runtime().context.user
    return f"{user}: {get_store().get(('facts',), bird).value['text']}"


def speaking():
    model = ScriptedModel(lambda call: call.messages[-1].text)
    return lambda *_: model.invoke(what_it_sees()).text


def chat_graph():
    speak = speaking()
    return chain(schema=MessagesState, speak=lambda state: {"messages": [("ai", speak())]})


def test_a_workflows_nodes_get_the_config_the_store_and_the_context_also_after_a_resume():
    graph = chain(a=note("a"), outer=inner(see=lambda state: {"log": [what_it_sees()]}))
    flow = Workflow(graph.compile(store=store_with("hunts")), Limits(max_steps=1), config=CONFIG)
    stopped = flow.run({"count": 0}, context=Context("Ann"))
    done = flow.resume(stopped.run_id, limits=Limits(max_steps=9), context=Context("Bo"))
    assert done.output["log"] == ["a", "Bo: hunts"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream_mode": "values"},
        {"stream_mode": ["updates", "custom"], "subgraphs": True},
        {"stream_mode": ["custom", "updates"], "version": "v2"},
    ],
)
def test_a_workflow_streams_what_its_graph_would(options):
    def loud(state):
        get_stream_writer()("working")
        return {"log": ["loud"]}

    def without_ids(chunks):
        return [(len(each[0]), *each[1:]) if options.get("subgraphs") else each for each in chunks]

    async def collect(chunks):
        return [chunk async for chunk in chunks]

    app, given = chain(a=loud, outer=inner(b=loud)).compile(), {"count": 0}
    plain = without_ids(app.stream(given, **options))
    assert without_ids(Workflow(app).stream(given, **options)) == plain
    assert without_ids(asyncio.run(collect(Workflow(app).astream(given, **options)))) == plain


@pytest.mark.conformance
def test_a_run_streams_messages_from_where_it_is_and_then_has_its_result():
    model = ScriptedModel(["one", "two"])

    def speak(state):
        return {"messages": model.invoke("Go")}

    run = Workflow(chain(schema=MessagesState, a=speak, b=speak)).start({"messages": []})
    run.step()
    streamed = [(each.text, about["langgraph_node"]) for each, about in run.stream("messages")]
    assert (streamed, run.result.status) == ([("two", "b")], "done")


@pytest.mark.replays_itself
def test_leaving_a_stream_early_stops_the_run():
    run = Workflow(counter(), Limits(max_steps=10**9)).start({"count": 0})
    for _ in run.stream():
        break
    assert run.result.reason == "cancelled"


AGENTS = {
    "function": speaking,
    "graph": chat_graph,
    "function with a graph": lambda: (
        lambda turn, app=chat_graph().compile(): app.invoke({"messages": []})["messages"][-1].text  # noqa: B008
    ),
}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_teams_run_streams_from_its_agents_and_gives_them_its_settings(agent):
    run = team(AGENTS[agent]()).start(goal())
    settings = {"config": CONFIG, "context": Context("Ann"), "store": store_with("hunts")}
    (mode, custom), (_, (message, about)), *_ = run.stream(["custom", "messages"], **settings)
    assert (mode, custom, message.text) == ("custom", "looking", "Ann: hunts")
    assert (about["role"], about["task_id"]) == ("worker", "t")
    assert run.result.tasks["t"].output == "Ann: hunts"


@pytest.mark.conformance
def test_a_chat_model_role_streams_its_messages():
    [(message, _)] = team(ScriptedModel("Owls hunt.")).start(goal()).stream()
    assert message.text == "Owls hunt."
    with pytest.raises(InputError, match="stream mode of a team"):
        list(team(print).start(goal()).stream("updates"))


class Outer(TypedDict, total=False):
    goal: dict
    result: object


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_team_as_a_node_passes_everything_on_to_its_agents(agent, is_async):
    graph = StateGraph(Outer).add_node("team", team(AGENTS[agent]()).graph().compile())
    app = graph.add_edge(START, "team").compile(store=store_with("hunts"))
    given = {"goal": goal().to_json()}, CONFIG
    options = {"context": Context("Ann"), "stream_mode": ["custom", "messages", "updates"]}

    async def collect():
        return [chunk async for chunk in app.astream(*given, subgraphs=True, **options)]

    chunks = (
        asyncio.run(collect()) if is_async else [*app.stream(*given, subgraphs=True, **options)]
    )
    assert [chunk for _, mode, chunk in chunks if mode == "custom"] == ["looking"]
    assert next(chunk[0].text for _, mode, chunk in chunks if mode == "messages") == "Ann: hunts"
    [last] = [chunk for path, mode, chunk in chunks if mode == "updates" and not path]
    assert last["team"]["result"].tasks["t"].output == "Ann: hunts"


def test_an_agent_keeps_its_own_store_and_stays_out_of_the_outer_checkpointer():
    own = chat_graph().compile(store=store_with("is wise"))
    app = team(own).graph().compile(saver := InMemorySaver())
    config = {"configurable": {"thread_id": "1", "bird": "owl"}}
    output = app.invoke({"goal": goal().to_json()}, config, context=Context("Ann"))
    assert output["result"].tasks["t"].output == "Ann: is wise"
    assert {each.config["configurable"]["checkpoint_ns"] for each in saver.list(None)} == {""}


def test_callbacks_see_the_model_calls_of_a_workflow():
    class Counter(BaseCallbackHandler):
        calls = 0

        def on_llm_end(self, *_, **__):
            self.calls += 1

    flow = Workflow(create_agent(ScriptedModel("Hi")))
    flow.run({"messages": ["Go"]}, config={"callbacks": [counted := Counter()]})
    assert counted.calls == 1


def test_a_stream_that_has_no_result_to_read_warns_of_a_stop():
    with pytest.warns(UserWarning, match="the node 'a' failed: ZeroDivisionError"):
        assert list(Workflow(chain(a=lambda state: 1 / 0)).stream({})) == []


def test_a_resume_without_a_part_of_the_config_or_the_context_is_refused():
    db = "runs.db"

    def see(state, config):
        return {"log": [config["configurable"].get("model", "default")]}

    graph, given = chain(a=see, b=see), {"configurable": {"model": "a-small-one"}}
    Workflow(graph, Limits(max_steps=1)).run({}, db, "run", config=given, context=Context("Ann"))
    flow, more = Workflow(graph), Limits(max_steps=9)
    with pytest.raises(InputError, match="the configurable key 'model' and a context, which"):
        flow.resume("run", db, more)
    with pytest.raises(InputError, match="has had a context, which"):
        flow.resume("run", db, more, config=given)
    with pytest.raises(InputError, match="has had the configurable key 'model', which"):
        flow.open("run", db).fork(1, limits=more, context=Context("Bo")).finish()
    other = {"configurable": {"model": "large"}}
    fork = flow.open("run", db).fork(1, limits=more, config=other, context=Context("Bo"))
    assert fork.finish().output["log"] == ["a-small-one", "large"]
    done = flow.resume("run", db, more, config=given, context=Context("Ann"))
    assert done.output["log"] == ["a-small-one"] * 2
    assert flow.resume("run", db) == done


def test_a_recursion_limit_of_25_holds_though_it_is_langchains_default():
    result = Workflow(counter(30)).run({"count": 0}, config={"recursion_limit": 25})
    assert result.reason == "recursion_limit"
