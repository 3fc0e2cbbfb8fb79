"""P2 for agents that handrail did not build."""

import asyncio
import time
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from pydantic import BaseModel

from handrail import Goal, Limits, Role, Task, Team, current_turn
from handrail.calls import current_meter
from handrail.testing import ScriptedModel, tool_call
from tests.kit import entries, goal, numbered, team, until
from tests.provider import READ, WRITTEN, Error, Reply

pytestmark = pytest.mark.conformance


def costing(tokens, reply="work"):
    message = AIMessage(reply) if isinstance(reply, str) else reply
    usage = {"input_tokens": tokens - 1, "output_tokens": 1, "total_tokens": tokens}
    return message.model_copy(update={"usage_metadata": usage})


def calling(name, inner):
    @tool(name)
    def ask() -> str:
        """Ask another agent."""
        return inner.invoke({"messages": "Go"})["messages"][-1].text

    return ask


def test_every_nested_call_is_charged_though_the_innermost_agent_raises():
    @tool
    def explode() -> str:
        """Go wrong."""
        raise RuntimeError("boom")

    third = create_agent(ScriptedModel([costing(300, tool_call("explode"))]), [explode])
    second = create_agent(ScriptedModel([costing(200, tool_call("c"))]), [calling("c", third)])
    first = create_agent(ScriptedModel([costing(100, tool_call("b"))]), [calling("b", second)])
    result = team(first, max_attempts=1).run(goal())
    assert (result.spend.tokens, result.spend.by_role["worker"].tokens) == (600, 600)
    assert "boom" in result.tasks["t"].feedback[0]


@pytest.mark.parametrize("brief", ["plain words " * 9, "龍🐉" * 15, "}{;[" * 25])
def test_eight_lanes_of_an_agent_with_no_output_limit_keep_the_cap_and_use_most_of_it(brief):
    bills = []

    def greedy(call):
        read, written = len(call.text.encode()), min(call.max_tokens, 300)
        bills.append(read + written)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return AIMessage("work", usage_metadata=usage)

    crew = team(create_agent(ScriptedModel(greedy)), max_children=8, max_tokens=5000)
    result = crew.run(goal(*(Task(id=str(number), brief=brief) for number in range(20))))
    assert 4000 < result.spend.tokens == sum(bills) <= 5000


def test_what_a_provider_has_counted_is_not_bounded_by_its_bytes_again():
    def read() -> str:
        """Read a page."""
        return "word " * 1000

    model = ScriptedModel([tool_call("read")] * 6 + ["work"], max_tokens=50)
    result = team(create_agent(model, [read]), max_tokens=32_000).run(goal())
    assert result.status == "done"
    assert 32_000 - result.spend.tokens < len(model.calls[-1].text) / 4


def test_all_that_is_new_in_a_long_conversation_is_bounded_by_its_bytes():
    def greedy(call):
        new = call.text.count("🐉") * 4
        read, written = call.text.count("word") + new, call.max_tokens if new else 1
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return AIMessage("work", usage_metadata=usage)

    def work(turn):
        return [model.invoke("word " * 3000 + end).text for end in ("", "🐉" * 3500)]

    model = ScriptedModel(greedy)
    result = team(work, max_tokens=22_000).run(goal())
    assert result.status == "done" and 21_900 < result.spend.tokens <= 22_000


def test_a_call_that_has_waited_is_bounded_by_what_was_counted_meanwhile(provider):
    model, meters = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1"), []

    def work(turn):
        meters.append(current_meter())
        return model.invoke("word " * 640).text

    def reply(request):
        until(lambda: len(provider.requests) > 1 or sum(each._waiting for each in meters) == 3)
        return Reply("Hi", read=800, written=200)

    provider.script = reply
    tasks = (Task(id=str(number)) for number in range(4))
    assert team(work, max_children=4, max_tokens=5000).run(goal(*tasks)).status == "done"


def test_a_call_is_bounded_by_what_was_counted_before_a_resume(provider):
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1")
    provider.script = [Reply("Hi", read=800, written=200)]
    crew = team(
        lambda turn: model.invoke("word " * 640).text, max_children=1, max_steps=2, max_tokens=4500
    )
    stopped = crew.run(numbered(4))
    assert (stopped.reason, provider.billed) == ("max_steps", 2000)
    result = crew.resume(stopped.run_id, limits=Limits(max_steps=10))
    assert (result.status, provider.billed) == ("done", 4000)


def test_outside_a_turn_and_under_no_cap_a_model_is_called_as_it_always_was():
    model = ScriptedModel(lambda call: "work")
    team(create_agent(model)).run(goal())
    team(create_agent(model), max_tokens=900).run(goal())
    model.invoke("Hello")
    assert [call.max_tokens is None for call in model.calls] == [True, False, True]


async def astreamed(model):
    return "".join([chunk.text async for chunk in model.astream("Hello")])


WAYS = {
    "invoke": lambda model: model.invoke("Hello").text,
    "batch": lambda model: model.batch(["Hello"])[0].text,
    "stream": lambda model: "".join(chunk.text for chunk in model.stream("Hello")),
    "stream by keyword": lambda model: "".join(chunk.text for chunk in model.stream(input="Hello")),
    "events": lambda model: model.stream_events("Hello", version="v3").output.text,
    "ainvoke": lambda model: asyncio.run(model.ainvoke("Hello")).text,
    "astream": lambda model: asyncio.run(astreamed(model)),
    "streaming agent": lambda model: "".join(
        chunk.text
        for chunk, _ in create_agent(model).stream({"messages": "Hello"}, stream_mode="messages")
    ),
}


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_call_a_model_is_limited_and_settled_once(way, provider):
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1")
    result = team(lambda turn: WAYS[way](model), max_tokens=2000).run(goal())
    [charge], [request] = entries(result, "charged"), provider.requests
    assert (result.tasks["t"].output, charge.usage.tokens) == ("Hi", READ + WRITTEN)
    assert request["max_completion_tokens"] < 2000


def test_a_stream_that_is_dropped_half_way_counts_in_full(provider):
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1", max_tokens=5000)
    result = team(lambda turn: next(model.stream("Hello")).text).run(goal())
    assert result.spend.tokens > 5000


def test_a_call_inside_the_agents_own_reservation_is_not_charged_twice():
    def work(turn):
        with turn.reserve(tokens=500) as charge:
            charge.settle(tokens=model.invoke("Hello").usage_metadata["total_tokens"])
        model.invoke("And again")

    model = ScriptedModel([costing(100), costing(20)])
    assert team(work).run(goal()).spend.tokens == 120


def test_a_model_with_no_price_stops_the_run_before_its_first_call():
    model = ScriptedModel(["work"])
    result = team(create_agent(model), max_usd=1).run(goal())
    assert (result.reason, model.calls) == ("provider", [])
    assert "Give the role a price" in result.ledger[-1].reason


def test_an_agent_with_async_tools_and_a_checkpointer_can_reach_its_turn():
    async def whoami() -> str:
        """Say which task this is."""
        return current_turn().handoff.task_id

    model = ScriptedModel(
        lambda call: call.messages[2].text if call.messages[2:] else tool_call("whoami")
    )
    result = team(create_agent(model, [whoami], checkpointer=InMemorySaver())).run(goal("a", "b"))
    assert [task.output for task in result.tasks.values()] == ["a", "b"]
    assert len(entries(result, "charged")) == 4


def test_an_agents_structured_response_is_its_verdict():
    class Judgement(BaseModel):
        approved: bool
        findings: list[str]

    model = ScriptedModel([tool_call("Judgement", approved=False, findings=["No."])])
    crew = team(lambda turn: "work", create_agent(model, response_format=Judgement), max_attempts=1)
    assert crew.run(goal()).tasks["t"].feedback == ["No."]


@pytest.mark.parametrize(
    ("update", "output"), [({"output": "OWLS"}, "OWLS"), ({"length": 4}, {"length": 4})]
)
def test_a_graph_with_no_messages_gets_the_handoffs_fields(update, output):
    class State(TypedDict):
        brief: str
        output: str
        length: int

    graph = StateGraph(State).add_edge(START, "work")
    graph.add_node("work", lambda state: update if state == {"brief": "owls"} else {})
    result = team(graph.compile()).run(goal(Task(id="t", brief="owls")))
    assert result.tasks["t"].output == output


def spend(tokens, then=lambda: None):
    def work(turn):
        with turn.reserve(tokens=tokens) as charge:
            charge.settle(tokens=tokens)
        return then()

    return work


def nesting(inner, how="run", tasks=1):
    async def awaited():
        return (await inner.arun(numbered(tasks))).status

    return {
        "run": lambda: inner.run(numbered(tasks)).status,
        "arun": awaited,
        "graph": lambda: inner.graph().compile().invoke({"goal": numbered(tasks)})["result"].status,
    }[how]


@pytest.mark.parametrize("how", ["run", "arun", "graph"])
def test_nested_teams_spend_their_parents_budget_and_the_shares_add_up(how):
    third = team(spend(300, then=lambda: 1 / 0), max_attempts=1)
    second = team(spend(200, then=nesting(third, how)))
    roles = [
        Role(id="outer", agent=spend(100, then=nesting(second, how))),
        Role(id="other", agent=spend(7)),
    ]
    result = Team(roles).run(goal(Task(id="a", role="outer"), Task(id="b", role="other")))
    assert result.spend.tokens == 607
    assert {role: usage.tokens for role, usage in result.spend.by_role.items()} == {
        "outer": 600,
        "other": 7,
    }


@pytest.mark.parametrize("cap", [{"max_tokens": 5000}, {"max_task_usd": 2.5}])
def test_the_parents_cap_holds_over_all_nested_lanes_and_uses_no_attempt(cap):
    calls = []

    def work(turn):
        with turn.reserve(tokens=1000, usd=1):
            calls.append(turn.id)

    inner = nesting(team(work, max_children=4), tasks=8)
    result = team(lambda turn: inner(), max_children=2, **cap).run(numbered(2))
    assert result.spend.tokens == 1000 * len(calls) == (5000 if "max_tokens" in cap else 4000)
    assert all(task.reason in (None, "max_task_usd") for task in result.tasks.values())
    assert result.status == "stopped"


def test_a_nested_command_does_not_start_on_its_parents_empty_budget():
    inner = team(["echo", '{"kind": "done", "usage": {"tokens": 60}}'])
    result = team(lambda turn: inner.run(numbered(5)).status, max_tokens=100).run(goal())
    assert (result.reason, result.spend.tokens) == ("max_tokens", 120)


def test_a_team_that_nests_itself_ends():
    runs = []

    def work(turn):
        runs.append(turn.run_id)
        return crew.run(goal()).status

    crew = Team([Role(id="worker", agent=work)], Limits(max_attempts=1, max_depth=3))
    crew.run(goal())
    assert len(runs) == 3


@pytest.mark.parametrize("work", ['{"approved": true}', "An essay."])
@pytest.mark.parametrize("approved", [True, False])
def test_a_reviewing_graph_is_never_answered_by_the_work_itself(work, approved):
    class State(TypedDict):
        output: str
        approved: bool

    graph = StateGraph(State).add_edge(START, "judge")
    graph.add_node("judge", lambda state: {"approved": approved})
    assert (team(lambda turn: work, graph).run(goal()).status == "done") == approved


@pytest.mark.parametrize(
    "batch", [lambda m: m.batch(["Hi"] * 6), lambda m: asyncio.run(m.abatch(["Hi"] * 6))]
)
def test_a_turns_parallel_calls_wait_for_each_others_refunds(batch):
    model = ScriptedModel(lambda call: time.sleep(0.02) or costing(10))
    result = team(lambda turn: len(batch(model)), max_tokens=5000).run(goal())
    assert (result.status, result.spend.tokens) == ("done", 60)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 50_000, "use_responses_api": True},
        {"extra_body": {"max_tokens": 50_000}},
        {"n": 4},
    ],
)
def test_the_limit_reaches_the_provider_however_the_user_set_theirs(settings, provider):
    provider.script = [Error(400)]
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1", **settings)
    team(create_agent(model), max_tokens=3000, max_attempts=1).run(goal())
    [request] = provider.requests
    assert (
        0 < max(v for k, v in request.items() if k.startswith("max_")) * request.get("n", 1) < 3000
    )


def test_a_model_that_wraps_others_is_charged_for_their_calls():
    inner = ScriptedModel(lambda call: costing(100))

    class BestOfFive(ScriptedModel):
        pass

    outer = BestOfFive(lambda call: [inner.invoke("Hi") for _ in range(5)][-1])
    assert team(outer, max_tokens=2000).run(goal()).spend.tokens == 500


def test_a_reply_from_langchains_cache_is_free(provider):
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1", cache=InMemoryCache())
    result = team(lambda turn: [model.invoke("Hi").text for _ in range(3)]).run(goal())
    assert (len(provider.requests), result.spend.tokens) == (1, READ + WRITTEN)


def test_graphs_with_an_async_edge_or_async_middleware_or_a_key_of_their_own():
    class State(MessagesState):
        report: str

    async def route(state):
        return END

    @wrap_model_call
    async def passing(request, handler):
        return await handler(request)

    graph = StateGraph(State).add_node("work", lambda state: {"report": "Owls"})
    graph.add_edge(START, "work").add_conditional_edges("work", route)
    agent = create_agent(ScriptedModel(["Larks"]), middleware=[passing])
    outputs = [team(each).run(goal()).tasks["t"].output for each in (graph, agent)]
    assert outputs == [{"report": "Owls"}, "Larks"]


def test_an_agent_with_no_tool_for_it_can_coordinate():
    lead = create_agent(ScriptedModel(['{"tasks": [{"id": "a", "brief": "Do it"}]}', "Done."]))
    roles = [Role(id="lead", agent=lead, lane="orchestrator"), Role(id="a", agent=lambda turn: "")]
    result = Team(roles).run(Goal(id="g", objective="The aim"))
    assert (list(result.tasks), result.output) == (["a"], "Done.")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_limit_fails_the_turn_though_the_agent_catches_it(is_streamed):
    model = ScriptedModel(lambda call: "Fine.")

    def work(turn):
        try:
            return [list(model.stream("Go")) if is_streamed else model.invoke("Go") for _ in "123"]
        except BaseException:
            return "Sorry, something went wrong."

    crew = Team([Role(id="w", agent=work, max_model_calls=2)], Limits(max_attempts=1))
    task = crew.run(goal()).tasks["t"]
    assert task.status == "failed" and "it used its 2 model calls" in task.feedback[0]
