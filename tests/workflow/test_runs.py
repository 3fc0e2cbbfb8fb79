"""The user's own graph ends, inside its caps and its budget, and can be resumed."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import openai
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from handrail import InputError, Limits, Workflow, current_turn
from handrail.reducers import append, delta, maximum
from handrail.testing import ScriptedModel
from tests.kit import PATIENCE, goal, said, team, until
from tests.provider import Error, Reply
from tests.workflow.kit import (
    State,
    add_one,
    chain,
    counter,
    inner,
    killed,
    note,
    side_by_side,
)


@pytest.mark.conformance
def test_an_endless_loop_stops_at_the_cap_with_its_state_and_goes_on_from_there(db):
    ran = []
    flow = Workflow(counter(node=lambda s: ran.append(1) or add_one(s)), Limits(max_steps=5))
    stopped = flow.run({"count": 0}, db)
    assert (stopped.status, stopped.reason) == ("stopped", "max_steps")
    assert (stopped.output["count"], stopped.spend.steps, len(ran)) == (5, 5, 5)
    assert flow.resume(stopped.run_id, db).output["count"] == 5
    assert flow.resume(stopped.run_id, db, Limits(max_steps=8)).output["count"] == len(ran) == 8


def test_a_graph_that_needs_exactly_its_cap_is_done():
    assert Workflow(counter(3), Limits(max_steps=3)).run({"count": 0}).status == "done"


@pytest.mark.replays_itself
def test_a_loop_that_calls_no_model_is_left_to_the_default_cap():
    result = Workflow(counter(node=lambda state: {})).run({"count": 0})
    assert (result.reason, result.spend.steps) == ("max_steps", 1000)


@pytest.mark.conformance
@pytest.mark.parametrize("how", ["as a node", "inside a node", "with its own thread", "in a pool"])
def test_the_steps_of_a_subgraph_count_and_none_runs_again(how):
    ran = []
    graph = chain(is_inner=True, **{name: note(name, ran) for name in "abc"})
    own, saved = graph.compile(), graph.compile(InMemorySaver())
    node = {
        "as a node": own,
        "inside a node": lambda state: own.invoke(state),
        "with its own thread": lambda state: saved.invoke(
            state, {"configurable": {"thread_id": 1}}
        ),
        "in a pool": lambda state: ThreadPoolExecutor().submit(own.invoke, state).result(),
    }[how]
    flow = Workflow(chain(outer=node, last=note("last", ran)), Limits(max_steps=2))
    stopped = flow.run({"count": 0})
    assert (stopped.reason, ran) == ("max_steps", ["a", "b"])
    done = flow.resume(stopped.run_id, limits=Limits(max_steps=5))
    assert (done.status, done.output["log"], ran) == ("done", [*"abc", "last"], [*"abc", "last"])
    assert said(done, "returned") == ["outer/a", "outer/b", "outer/c", "outer", "last"]
    assert flow.rerun(done.run_id) == done


def test_a_node_that_catches_the_stop_of_its_subgraph_has_not_finished():
    subgraph = inner(a=note("a"), b=note("b"))

    def careful(state):
        try:
            return subgraph.invoke(state)
        except Exception:
            return {"log": ["sorry"]}

    flow = Workflow(chain(careful=careful), Limits(max_steps=1))
    stopped = flow.run({"count": 0})
    assert flow.resume(stopped.run_id, limits=Limits(max_steps=9)).output["log"] == ["a", "b"]


def test_subgraphs_that_one_node_invokes_at_once_each_get_their_own_state_back():
    subgraph = inner(a=lambda s: {"log": [s["count"]]}, b=lambda s: {"log": [-s["count"]]})
    order = [1, 2, 3]

    def each(state):
        logs = {count: subgraph.invoke({"count": count})["log"] for count in order}
        return {"log": [logs[count] for count in (1, 2, 3)]}

    flow = Workflow(chain(each=each), Limits(max_steps=3))
    stopped = flow.run({"count": 0})
    order.reverse()
    done = flow.resume(stopped.run_id, limits=Limits(max_steps=7))
    assert (done.status, done.output["log"]) == ("done", [[1, -1], [2, -2], [3, -3]])


def test_a_subgraph_with_checkpointer_true_keeps_its_state_between_visits():
    subgraph = chain(is_inner=True, a=note("a")).compile(checkpointer=True)
    graph = counter(3, lambda state: {"count": len(subgraph.invoke(state)["log"])})
    plain = graph.compile(InMemorySaver()).invoke({"count": 0}, {"thread_id": "1"})
    flow = Workflow(graph, Limits(max_steps=3))
    stopped = flow.run({"count": 0})
    assert flow.resume(stopped.run_id, limits=Limits(max_steps=6)).output == plain


@pytest.mark.conformance
def test_an_exception_stops_the_run_and_the_mended_node_goes_on(db):
    ran, has_run = [], threading.Event()

    def graph(second):
        def sibling(state):
            has_run.set()
            return note("sibling", ran)(state)

        def late(state):
            has_run.wait(PATIENCE)
            return second(state)

        return side_by_side(good=sibling, outer=inner(first=note("first", ran), second=late))

    stopped = Workflow(graph(lambda state: 1 / 0)).run({"count": 0}, db := db or "runs.db")
    assert (stopped.status, stopped.reason) == ("stopped", "node_failed")
    assert "the node 'outer/second' failed: ZeroDivisionError" in stopped.ledger[-1].reason
    assert "test_runs.py" in str(stopped)
    done = Workflow(graph(note("second"))).resume(stopped.run_id, db)
    assert (done.output["log"], sorted(ran)) == (
        ["sibling", "first", "second"],
        ["first", "sibling"],
    )


def test_a_node_whose_update_a_reducer_refuses_runs_again_once_it_is_mended():
    stopped = Workflow(chain(a=lambda state: {"log": 1})).run({"log": []}, "runs.db")
    assert "TypeError" in stopped.ledger[-1].reason
    assert Workflow(chain(a=note("a"))).resume(stopped.run_id, "runs.db").output == {"log": ["a"]}


def test_a_resume_names_a_next_node_that_the_graph_lacks():
    stopped = Workflow(chain(a=note("a"), b=note("b")), Limits(max_steps=1)).run({}, "runs.db")
    renamed = Workflow(chain(a=note("a"), c=note("c")))
    result = renamed.resume(stopped.run_id, "runs.db", Limits(max_steps=5))
    assert "the next node is 'b', and the graph has no such node" in result.ledger[-1].reason


def test_retries_error_handlers_caches_and_tasks_work_as_in_langgraph():
    tries = []

    def flaky(state):
        tries.append(1)
        return {"log": [1 / (len(tries) % 2 == 0)]}

    double = task(lambda number: number * 2, name="double")
    graph = StateGraph(State)
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ZeroDivisionError)
    graph.add_node("flaky", flaky, retry_policy=policy)
    graph.add_node("cached", note("cached"), cache_policy=CachePolicy())
    graph.add_node("calls", lambda state: {"log": [double(2).result(), double(3).result()]})
    graph.add_node("broken", lambda state: 1 / 0, error_handler=lambda state: {"log": ["handled"]})
    graph.add_edge(START, "flaky").add_edge("flaky", "cached").add_edge("cached", "calls")
    app = graph.add_edge("calls", "broken").compile(cache=InMemoryCache())
    plain, flow = app.invoke({"log": []}), Workflow(app)
    result = flow.run({"log": []})
    assert (result.output, plain["log"][-1]) == (plain, "handled")
    assert flow.replay(result.run_id) == flow.rerun(result.run_id) == result


KILLED = """
from pathlib import Path
from handrail import Workflow
from tests.workflow.kit import die
from tests.workflow.test_runs import fan_out

Workflow(fan_out(die)).run({"count": 0}, "runs.db", "run")
"""


def fan_out(last):
    def mark(name):
        with Path("ran").open("a") as file:
            file.write(f"{name} ")
        return {"log": [name]}

    def slow(state):
        until(lambda: "after" in Path("ran").read_text())
        last()
        return mark("slow")

    quick = inner(a=lambda state: mark("quick"), b=lambda state: mark("after") and until(is_let_go))

    def is_let_go():
        return Path("go").exists()

    graph = chain(first=lambda state: mark("first"), slow=slow).add_node("quick", quick)
    return graph.add_edge("first", "quick")


@pytest.mark.slow
def test_after_a_kill_only_the_nodes_that_were_running_run_again():
    killed(KILLED)
    Path("go").touch()
    done = Workflow(fan_out(lambda: None)).resume("run", "runs.db")
    assert done.output["log"] == ["first", "quick", "slow"]
    assert sorted(Path("ran").read_text().split()) == ["after", "after", "first", "quick", "slow"]


def asking(provider, **options):
    client = openai.OpenAI(base_url=f"{provider.url}/v1", **options)

    def ask(text):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message

    return ask


@pytest.mark.conformance
def test_all_nodes_share_one_budget_and_no_call_is_paid_twice(provider):
    ask, provider.script = asking(provider), [Reply("Hi", read=20, written=80)]

    def twice(state):
        with suppress(BaseException):  # a node that hides the refusal has still not finished
            return {"log": [ask(f"{state['count']}{part}").content for part in "ab"]}
        return {"log": ["sorry"]}

    graph = StateGraph(State).add_node(twice)
    graph.add_conditional_edges(START, lambda _: [Send("twice", {"count": n}) for n in range(8)])
    flow = Workflow(graph, Limits(max_tokens=1000, max_children=1))
    stopped = flow.run({"count": 0})
    assert (stopped.reason, set(stopped.output["log"])) == ("max_tokens", {"Hi"})
    assert 700 <= stopped.spend.tokens == provider.billed <= 1000
    before = sum(each.get("max_completion_tokens", 80) < 80 for each in provider.requests)
    done = flow.resume(stopped.run_id, limits=Limits(max_tokens=100_000))
    assert (done.output["log"], len(provider.requests)) == (["Hi"] * 16, 16 + before)
    assert done.spend.tokens == provider.billed


def test_a_process_that_a_node_starts_is_inside_the_budget(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    program = (
        "import json, os, urllib.request as web\n"
        "body = json.dumps({'model': 'gpt-4o', 'messages': []}).encode()\n"
        "key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
        "web.urlopen(web.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, key))"
    )

    def node(state):
        subprocess.run([sys.executable, "-c", program], check=True)

    result = Workflow(chain(a=node)).run({})
    assert (result.status, result.spend.tokens) == ("done", provider.billed) != ("done", 0)


def test_a_refused_key_stops_the_run_at_its_node(provider):
    ask, provider.script = asking(provider), [Error(401, "bad key")]
    flow = Workflow(chain(a=lambda state: {"log": [ask("Hi").content]}))
    stopped = flow.run({})
    provider.script = ["Hello"]
    assert (stopped.reason, flow.resume(stopped.run_id).output["log"]) == ("provider", ["Hello"])


def test_a_node_can_reserve_for_a_cost_of_its_own():
    def paid(state):
        with current_turn().reserve(usd=0.4):
            return add_one(state)

    result = Workflow(counter(node=paid), Limits(max_usd=1)).run({"count": 0})
    assert (result.reason, result.output["count"], result.spend.usd) == ("max_usd", 2, 0.8)


def test_a_team_in_a_node_and_a_workflow_in_a_turn_spend_the_outer_budget():
    model = ScriptedModel(lambda call: "word " * 40)
    crew = team(lambda turn: model.invoke("Hi").text)
    outer = Workflow(chain(a=lambda state: {"log": [crew.run(goal()).spend.tokens]})).run({})
    assert (outer.spend.steps, outer.output["log"]) == (1, [outer.spend.tokens]) != (1, [0])
    flow = Workflow(chain(a=lambda state: {"log": [model.invoke("Hi").text]}))
    assert team(lambda turn: flow.run({}).status).run(goal()).spend.tokens == outer.spend.tokens


def talk(reply, prompt=lambda state: state["messages"], turns=30):
    model = ScriptedModel(reply)

    def speak(state):
        return {"messages": [model.invoke(prompt(state))]}

    graph = chain(schema=MessagesState, bull=speak, bear=speak)
    graph.add_conditional_edges("bear", lambda s: "bull" if len(s["messages"]) < turns else [])
    return graph, model


OPINION = "the market will surely rise because earnings are strong and rates are falling now"


def reworded(call):
    words = OPINION.split()
    at = len(call.text) % len(words)
    return " ".join(words[at:] + words[:at])


def as_one_prompt(state):
    return "Debate.\n" + "\n".join(f"Analyst: {each.text}" for each in state["messages"])


@pytest.mark.parametrize("reply", [lambda call: "I agree.", reworded])
@pytest.mark.parametrize("prompt", [lambda state: state["messages"], as_one_prompt])
def test_a_cycle_whose_model_calls_bring_nothing_new_ends_as_repeat(reply, prompt):
    graph, model = talk(reply, prompt, turns=99)
    result = Workflow(graph).run({"messages": [HumanMessage("Will it rise?")]})
    assert (result.reason, len(model.calls) <= 20) == ("repeat", True)
    assert len(result.output["messages"]) == len(model.calls) + 1


@pytest.mark.parametrize(
    ("reply", "prompt", "limits"),
    [
        (lambda call: "yes", lambda state: f"Is item {len(state['messages'])} spam?", {}),
        (lambda call: f"Point {len(call.messages)}.", lambda state: state["messages"], {}),
        (
            lambda call: "yes",
            lambda s: "Is it {}?\nText {}".format(*divmod(len(s["messages"]), 5)),
            {},
        ),
        (lambda call: "I agree.", lambda state: state["messages"], {"min_novelty": 0}),
    ],
    ids=["new requests", "new replies", "new pairs of old lines", "switched off"],
)
def test_a_cycle_that_gets_somewhere_is_no_repeat(reply, prompt, limits):
    graph, _ = talk(reply, prompt)
    assert Workflow(graph, Limits(**limits)).run({"messages": ["Go"]}).status == "done"


def test_the_same_call_many_times_in_one_superstep_is_no_cycle():
    model = ScriptedModel(lambda call: "42")
    sample = inner(ask=lambda state: {"log": [model.invoke("How many?").text]})
    graph = StateGraph(State).add_node("sample", lambda s: {"log": sample.invoke(s)["log"]})
    graph.add_conditional_edges(START, lambda state: [Send("sample", state)] * 8)
    assert Workflow(graph, Limits(max_children=1)).run({"count": 0}).output["log"] == ["42"] * 8


@pytest.mark.parametrize("lanes", [None, 1, 2])
def test_the_graphs_own_concurrency_stands_unless_max_children_is_given(lanes):
    running, widths, met = set(), [], threading.Barrier(lanes or 4, timeout=PATIENCE)

    def work(state):
        running.add(me := object())
        met.wait()
        widths.append(len(running))
        met.wait()
        running.remove(me)

    pair = side_by_side(a=work, b=work).compile()
    limits = Limits(max_children=lanes) if lanes else None
    result = Workflow(side_by_side(x=pair, y=pair), limits).run({})
    assert (result.status, max(widths)) == ("done", lanes or 4)


@pytest.mark.conformance
def test_a_stop_lets_the_running_node_finish_and_starts_no_other():
    ran = []

    def stopping(state):
        run.stop()
        until(lambda: run._driver.session._relay._has_sent_stop)
        return note("a", ran)(state)

    flow = Workflow(chain(a=stopping, b=note("b", ran)), Limits(grace_seconds=PATIENCE))
    stopped = (run := flow.start({})).finish()
    assert (stopped.reason, stopped.output["log"], ran) == ("cancelled", ["a"], ["a"])
    assert (flow.resume(run.run_id).status, ran) == ("done", ["a", "b"])


@pytest.mark.parametrize(
    ("limit", "reason", "text"),
    [
        ("turn_seconds", "node_failed", "'outer/stuck' took over"),
        ("max_seconds", "max_seconds", ""),
    ],
)
def test_a_node_that_hangs_cannot_keep_the_run_from_ending(limit, reason, text):
    is_over = threading.Event()
    graph = chain(a=note("a"), outer=inner(stuck=lambda state: is_over.wait(PATIENCE) and {}))
    result = Workflow(graph, Limits(**{limit: 0.5})).run({"count": 0})
    is_over.set()
    assert (result.reason, result.output["log"]) == (reason, ["a"])
    assert text in result.ledger[-1].reason


def test_a_recursion_limit_ends_in_a_result_and_can_be_raised():
    flow = Workflow(counter(9))
    stopped = flow.run({"count": 0}, config={"recursion_limit": 4})
    assert (stopped.reason, stopped.output["count"]) == ("recursion_limit", 4)
    assert flow.resume(stopped.run_id).output["count"] == 9


@pytest.mark.conformance
def test_async_nodes_run_from_sync_code():
    async def node(state):
        await asyncio.sleep(0)
        return add_one(state)

    assert Workflow(counter(3, node)).run({"count": 0}).output["count"] == 3


def test_arun_runs_the_graph_on_the_callers_loop():
    async def main():
        loops = []

        async def node(state):
            loops.append(asyncio.get_running_loop())
            return add_one(state)

        flow = Workflow(counter(3, node), Limits(max_steps=2))
        stopped = await flow.arun({"count": 0})
        done = await flow.aresume(stopped.run_id, limits=Limits(max_steps=3))
        assert (done.status, loops) == ("done", [asyncio.get_running_loop()] * 3)

    asyncio.run(main())


class Source(BaseModel):
    title: str


@dataclass
class Draft:
    words: tuple = ()
    sources: set = field(default_factory=set)


class Typed(BaseModel):
    sources: Annotated[list[Source], delta(append)] = []
    draft: Draft = Draft()
    best: Annotated[int | None, maximum] = None
    messages: Annotated[list, add_messages] = []


def test_the_state_keeps_its_types_through_a_resume():
    def first(state):
        update = {"sources": [Source(title="Owls")], "draft": Draft(("a", 1), {2}), "best": -3}
        return Command(update=update | {"messages": AIMessage("Hi", id="1")}, goto="second")

    def second(state):
        return {"sources": [Source(title=state.sources[0].title * len(state.draft.words))]}

    graph = chain(schema=Typed, first=first).add_node(second)
    stopped = Workflow(graph, Limits(max_steps=1)).run(Typed(), "runs.db")
    done = Workflow(graph).resume(stopped.run_id, "runs.db", Limits(max_steps=2))
    assert done.output == graph.compile().invoke(Typed())
    assert type(done.output["messages"][0]) is AIMessage


def test_the_output_is_that_of_the_output_schema():
    class Output(TypedDict):
        count: int

    graph = StateGraph(State, output_schema=Output).add_node("a", note("a")).add_edge(START, "a")
    run = Workflow(graph).start({"count": 1})
    assert (run.finish().output, run.state.values) == ({"count": 1}, {"count": 1, "log": ["a"]})


class WithClient(TypedDict, total=False):
    client: object
    session: Annotated[str, UntrackedValue]


def test_an_object_that_cannot_be_stored_works_in_its_process_and_is_named_in_another():
    client, graph = (
        threading.Lock(),
        chain(schema=WithClient, a=lambda state: state, b=lambda state: state),
    )
    flow = Workflow(graph, Limits(max_steps=1))
    stopped = flow.run({"client": client}, "runs.db")
    elsewhere = Workflow(graph).resume(stopped.run_id, "runs.db", Limits(max_steps=2))
    assert "a value of the type lock, which cannot be stored" in said(stopped, "notice")[0]
    assert "the state's key 'client' holds a lock, which cannot be" in elsewhere.ledger[-1].reason
    done = flow.resume(stopped.run_id, "runs.db", Limits(max_steps=2))
    assert done.status == "done" and done.output["client"] is client


def test_no_key_and_no_untracked_value_is_stored(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key := "sk-0123456789abcdefghijklmnop")
    graph = chain(schema=WithClient, a=lambda state: {"client": key, "session": "un" + "tracked!"})
    run = Workflow(graph).start({}, "runs.db")
    assert run.finish().output == {"client": key, "session": "untracked!"}
    stored = b"".join(path.read_bytes() for path in [run.save("r.jsonl"), Path("runs.db")])
    assert b"[MY_API_KEY]" in stored and key.encode() not in stored and b"untracked!" not in stored
    with pytest.raises(InputError, match="the input holds the value of MY_API_KEY"):
        Workflow(graph).run({"client": f"Bearer {key}"})


def test_the_graph_and_its_checkpointer_are_left_alone():
    app = counter(2).compile(saver := InMemorySaver())
    with pytest.warns(UserWarning, match="does not continue the thread"):
        Workflow(app).run({"count": 0}, config={"configurable": {"thread_id": "1"}})
    assert (app.checkpointer, list(saver.list(None))) == (saver, [])


def test_mistakes_are_named():
    with pytest.raises(InputError, match="needs a StateGraph, compiled or not, and not a function"):
        Workflow(add_one)
    with pytest.raises(InputError, match="a new run needs the graph's input"):
        Workflow(counter(1)).run(Command(resume=1))
    with pytest.raises(InputError, match="Give LangGraph's config as `config=`"):
        Workflow(counter(1)).run({"count": 0}, {"configurable": {}})
    Workflow(counter(1)).run({"count": 0}, "runs.db", "flow")
    team(lambda turn: "done").run(goal(), "runs.db", "team")
    with pytest.raises(InputError, match="run 'flow' was made by a Workflow"):
        team(print).resume("flow", "runs.db")
    with pytest.raises(InputError, match="run 'team' was made by a Team"):
        Workflow(counter(1)).replay("team", "runs.db")


def test_a_loop_over_the_items_of_an_earlier_reply_is_no_repeat():
    claims = [f"Claim {letter} holds." for letter in "abcdefghijkl"]
    model = ScriptedModel(lambda call: "\n".join(claims) if call.text == "List" else "yes")

    def judge(state):
        model.invoke(f"True?\n{state['log'][state['count']]}")
        return add_one(state)

    graph = chain(list=lambda state: {"log": model.invoke("List").text.splitlines()}, judge=judge)
    graph.add_conditional_edges("judge", lambda state: "judge" if state["count"] < 12 else [])
    assert Workflow(graph).run({"count": 0}).status == "done"


def test_a_node_that_fails_again_on_its_recorded_reply_asks_for_another():
    model = ScriptedModel(["Sure, here it is", "[1]"])
    flow = Workflow(chain(parse=lambda state: {"log": json.loads(model.invoke("JSON?").text)}))
    stopped = flow.run({})
    done = flow.resume(stopped.run_id)
    assert (stopped.reason, done.output["log"], len(model.calls)) == ("node_failed", [1], 2)
    assert flow.rerun(done.run_id) == done


def test_an_edge_that_fails_is_named():
    graph = chain(a=note("a")).add_conditional_edges("a", lambda state: "typo", {"on": "a"})
    assert "an edge after the node 'a' failed: KeyError: 'typo'" in str(Workflow(graph).run({}))


def test_no_retry_loop_in_an_async_node_catches_a_refused_call():
    model, caught = ScriptedModel(lambda call: "Hi"), []

    async def stubborn(state):
        for _ in range(3):
            try:
                return {"log": [(await model.ainvoke("word " * 500)).text]}
            except Exception as error:
                caught.append(error)
        return {}

    result = Workflow(chain(a=stubborn), Limits(max_tokens=50)).run({})
    assert (result.reason, caught) == ("max_tokens", [])


def test_nodes_and_agents_have_the_callers_context_variables():
    tenant, context = ContextVar("tenant", default="nobody"), copy_context()
    context.run(tenant.set, "Ann")

    async def later(state):
        return {"log": [tenant.get()]}

    for node in (later, lambda state: {"log": [tenant.get()]}):
        assert context.run(Workflow(chain(a=node)).run, {}).output["log"] == ["Ann"]
    assert context.run(team(lambda turn: tenant.get()).run, goal()).tasks["t"].output == "Ann"


def test_a_workflows_own_lower_cap_holds_on_a_resume_until_it_is_raised():
    db = "runs.db"

    def spend(state):
        with current_turn().reserve(usd=1):
            return add_one(state)

    graph = counter(9, spend)
    Workflow(graph, Limits(max_steps=2)).run({"count": 0}, db, "run")
    flow = Workflow(graph, Limits(max_usd=3))
    result = flow.resume("run", db, Limits(max_steps=5))
    assert (result.reason, result.spend.usd) == ("max_usd", 3)
    assert flow.resume("run", db, Limits(max_usd=20)).reason == "max_steps"
    assert flow.resume("run", db, Limits(max_steps=6)).spend.usd == 6
    result = Workflow(graph, Limits(max_usd=7)).resume("run", db, Limits(max_steps=50))
    assert (result.reason, result.spend.usd) == ("max_usd", 7)


@pytest.mark.replays_itself
def test_a_cap_that_is_edited_in_the_workflow_counts_on_a_resume_and_in_a_rerun():
    def capped(steps):
        return Workflow(counter(9), Limits(max_steps=steps))

    capped(2).run({"count": 0}, "db", "run")
    assert capped(4).resume("run", "db").output["count"] == 4
    assert capped(2).resume("run", "db").output["count"] == 4
    result = capped(100).resume("run", "db")
    assert result.status == "done"
    assert capped(100).rerun("run", "db") == capped(100).replay("run", "db") == result


def test_a_nodes_exception_is_logged_with_its_traceback(caplog):
    def divide(state):
        return {"count": 1 // 0}

    assert list(Workflow(chain(a=divide)).stream({"count": 0}, stream_mode="updates")) == []
    [record] = caplog.records
    assert record.levelname == "WARNING" and "in divide" in record.getMessage()


def test_the_turns_id_stays_the_same_after_a_question():
    ids = []
    flow = Workflow(chain(a=lambda state: ids.append(current_turn().id) or interrupt("Go on?")))
    flow.resume(flow.run({}, run_id="run").run_id, answers={"a/1": {}})
    assert ids == ["run/graph/1"] * 2


def test_a_plain_function_is_pointed_to_a_team():
    with pytest.raises(InputError, match=r"not a function\. To run a plain function.*Team\("):
        Workflow(add_one)


@pytest.mark.parametrize(("role", "reason"), [("system", "repeat"), ("user", "max_steps")])
def test_a_clock_in_the_system_prompt_does_not_hide_a_loop(role, reason):
    model = ScriptedModel(lambda call: "Still looking.")

    def ask(state):
        model.invoke([(role, f"It is 2026-01-05 12:00:{state['count']:02}.25"), ("user", "Go on")])
        return {"count": state["count"] + 1}

    assert Workflow(counter(node=ask), Limits(max_steps=20)).run({"count": 0}).reason == reason
