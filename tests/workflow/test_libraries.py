"""Graphs that other libraries build run unchanged, with every promise."""

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

from handrail import Divergence, Limits, Workflow
from handrail.testing import ScriptedModel, tool_call
from tests.workflow.kit import killed

pytestmark = [
    pytest.mark.replays_itself,
    # langgraph-supervisor builds its agent with a function that LangGraph has deprecated.
    pytest.mark.filterwarnings("ignore:create_react_agent has been moved"),
]

INPUT = {"messages": [{"role": "user", "content": "What do owls eat?"}]}


class Models:
    """Makes models whose reply depends only on the request, so that any process can continue."""

    def __init__(self, on_call=lambda number: None):
        self.calls, self.looked_up, self._on_call = [], [], on_call

    def replying(self, *replies, by=lambda call: sum(m.type == "tool" for m in call.messages)):
        def script(call):
            self.calls.append(call.text)
            self._on_call(len(self.calls))
            reply = replies[min(by(call), len(replies) - 1)]
            if isinstance(reply, AIMessage):
                reply = reply.model_copy(deep=True)
                reply.tool_calls[0]["id"] = f"{reply.tool_calls[0]['name']}-{len(call.messages)}"
            return reply

        return ScriptedModel(script)

    def look_up(self, word: str) -> str:
        """Look a word up."""
        self.looked_up.append(word)
        return f"{word}: mice"


def swarm(models, prompt="Answer briefly."):
    def agent(name, other, *replies):
        tools = [models.look_up, create_handoff_tool(agent_name=other)]
        return create_agent(models.replying(*replies), tools, system_prompt=prompt, name=name)

    alice = agent("alice", "bob", tool_call("transfer_to_bob"), "", "", "They eat mice.")
    bob = agent(
        "bob", "alice", "", tool_call("look_up", word="owl"), tool_call("transfer_to_alice")
    )
    return create_swarm([alice, bob], default_active_agent="alice")


def supervisor(models, prompt="Answer briefly."):
    expert = models.replying("", tool_call("look_up", word="owl"), "Mice, says the book.")
    agents = [create_agent(expert, [models.look_up], system_prompt=prompt, name="expert")]
    boss = models.replying(tool_call("transfer_to_expert"), "They eat mice.")
    return create_supervisor(agents, model=boss, prompt="Delegate.")


def deep_agent(models, prompt="Answer briefly."):
    helper = {
        "name": "reader",
        "description": "Looks things up.",
        "system_prompt": prompt,
        "tools": [models.look_up],
        "model": models.replying(tool_call("look_up", word="owl"), "Mice, says the book."),
    }
    model = models.replying(
        tool_call("write_file", file_path="/plan.md", content="Ask the reader."),
        tool_call("task", description="Look up owls.", subagent_type="reader"),
        tool_call("read_file", file_path="/plan.md"),
        "They eat mice.",
    )
    return create_deep_agent(model, subagents=[helper])


LIBRARIES = pytest.mark.parametrize("build", [swarm, supervisor, deep_agent])


def comparable(state):
    """The state without the ids and the times, which differ between any two runs."""

    def shown(message: BaseMessage):
        calls = [(each["name"], each["args"]) for each in getattr(message, "tool_calls", ())]
        return type(message), message.name, message.text, calls

    files = {path: file["content"] for path, file in state.get("files", {}).items()}
    return state | {"messages": list(map(shown, state["messages"])), "files": files}


def plainly(build):
    graph = build(models := Models())
    state = (graph if hasattr(graph, "invoke") else graph.compile()).invoke(INPUT)
    assert (state["messages"][-1].text, models.looked_up) == ("They eat mice.", ["owl"])
    return comparable(state), models.calls


@LIBRARIES
def test_with_no_cap_it_gives_the_same_state_as_under_plain_langgraph(build):
    result = Workflow(build(models := Models())).run(INPUT)
    assert (comparable(result.output), models.calls) == plainly(build)
    assert (result.status, result.spend.tokens > 0) == ("done", True)


@pytest.mark.conformance
@LIBRARIES
def test_it_stops_at_each_cap_and_goes_on_with_no_call_made_twice(build):
    flow = Workflow(graph := build(models := Models()), limits := Limits(max_steps=1))
    result = flow.run(INPUT, "runs.db")
    for cap in range(2, 99):
        assert (result.reason, result.spend.steps) == ("max_steps", cap - 1)
        assert result.output["messages"][0].text == "What do owls eat?"
        result = Workflow(graph, limits).resume(result.run_id, "runs.db", Limits(max_steps=cap))
        if result.status == "done":
            break
    assert (comparable(result.output), models.calls, models.looked_up) == (*plainly(build), ["owl"])
    assert flow.rerun(result.run_id, "runs.db").status == "done"


def test_agents_that_hand_over_for_ever_stop_at_the_cap_or_as_a_repeat():
    def ping_pong(models):
        def agent(name, other):
            model = models.replying(tool_call(f"transfer_to_{other}"))
            return create_agent(model, [create_handoff_tool(agent_name=other)], name=name)

        return create_swarm([agent("a", "b"), agent("b", "a")], default_active_agent="a")

    capped = Workflow(ping_pong(models := Models()), Limits(max_steps=5)).run(INPUT)
    assert (capped.reason, len(models.calls), len(capped.output["messages"])) == ("max_steps", 3, 5)
    assert Workflow(ping_pong(models := Models())).run(INPUT).reason == "repeat"
    assert len(models.calls) < 20


KILLED = """
from handrail import Workflow
from tests.workflow.kit import die
from tests.workflow.test_libraries import INPUT, Models, {0}

Workflow({0}(Models(lambda number: number == 3 and die()))).run(INPUT, "runs.db", "run")
"""


@pytest.mark.slow
@LIBRARIES
def test_it_is_killed_inside_a_subgraph_and_resumed(build):
    killed(KILLED.format(build.__name__))
    result = Workflow(build(models := Models())).resume("run", "runs.db")
    state, calls = plainly(build)
    assert (comparable(result.output), models.calls) == (state, calls[2:])


@LIBRARIES
def test_it_is_stepped_and_a_fork_at_any_step_pays_only_for_what_follows(build):
    state, calls = plainly(build)
    run = Workflow(build(models := Models())).start(INPUT)
    steps = [(step, len(models.calls)) for step in run]
    assert [len(step.calls) for step, _ in steps if step.calls] == [1] * len(calls)
    assert any("/" in name for step, _ in steps for name in step.updates)
    for step, made in steps:
        models.calls.clear()
        assert (comparable(run.fork(step).finish().output), models.calls) == (state, calls[made:])


@LIBRARIES
def test_a_fork_with_another_question_asks_that(build):
    run = Workflow(build(models := Models())).start(INPUT)
    run.finish()
    fork = run.fork(0, {"messages": [("user", "And larks?")]})
    models.calls.clear()
    assert (fork.finish().status, "And larks?" in models.calls[0]) == ("done", True)
    assert fork.rerun().output["messages"][1].text == "And larks?"


@LIBRARIES
def test_it_is_rerun_offline_and_a_changed_prompt_is_noticed(build):
    run = Workflow(build(Models())).start(INPUT)
    recorded, path = comparable(run.finish().output), run.save("run.jsonl")
    flow = Workflow(build(models := Models()))
    assert comparable(flow.replay(path).output) == comparable(flow.rerun(path).output) == recorded
    with pytest.raises(Divergence, match="Answer at length"):
        Workflow(build(models, "Answer at length.")).rerun(path)
    assert (models.calls, models.looked_up) == ([], [])
