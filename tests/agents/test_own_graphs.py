"""A graph that was not written for handrail never gives a wrong result silently."""

import threading

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from handrail import Limits, Role, Task, Team, current_turn
from handrail.testing import ScriptedModel, tool_call
from tests.kit import PATIENCE, approve, entries, goal, team, until, write


def graph_of(*nodes, keys=("brief", "output"), checkpointer=None):
    graph = StateGraph(TypedDict("State", dict.fromkeys(keys, str)))
    graph.add_sequence([(f"n{place}", node) for place, node in enumerate(nodes)])
    return graph.add_edge(START, "n0").compile(checkpointer)


def at_length(**settings):
    model = ScriptedModel(lambda call: "word " * 4000)
    writers = {
        "function": lambda turn: model.invoke("Write").text,
        "graph": graph_of(lambda state: {"output": model.invoke("Write").text}),
        "agent": create_agent(model),
    }
    return {name: Role(id="writer", agent=each, **settings) for name, each in writers.items()}


@pytest.mark.parametrize("kind", ["function", "graph", "agent"])
def test_a_cap_that_is_far_off_cuts_no_long_reply(kind):
    result = Team([at_length()[kind]], Limits(max_tokens=1_000_000, max_attempts=1)).run(goal())
    assert result.tasks["t"].output == "word " * 4000 and 5000 < result.spend.tokens < 5100


def test_a_limit_that_the_user_chose_is_theirs_to_handle():
    result = Team([at_length(max_output_tokens=5)["function"]]).run(goal())
    assert result.tasks["t"].output == "word " * 4


def test_a_reply_that_the_budget_cuts_off_inside_a_tool_never_reaches_the_model():
    def look_up() -> str:
        """Look it up."""
        return ScriptedModel(lambda call: "word " * 4000).invoke("Tell").text

    model = ScriptedModel([tool_call("look_up"), "Found."])
    crew = Team(
        [Role(id="a", agent=model, tools=[look_up])], Limits(max_tokens=3000, max_attempts=1)
    )
    stopped = crew.run(goal())
    assert (stopped.reason, len(model.calls)) == ("max_tokens", 1)
    assert crew.resume(stopped.run_id, limits=Limits(max_tokens=50_000)).status == "done"
    assert [call.messages[-1].text for call in model.calls[1:]] == ["word " * 4000]


def test_a_graph_that_never_learnt_its_task_has_not_done_it():
    graph = graph_of(lambda state: {"output": f"On {state.get('topic')}"}, keys=["topic", "output"])
    result = team(graph).run(goal())
    assert "was not told its task" in result.tasks["t"].feedback[0] and result.spend.steps == 1


def test_a_graph_may_ask_for_its_task():
    graph = graph_of(lambda state: {"notes": current_turn().handoff.brief}, keys=["notes"])
    assert team(graph).run(goal()).tasks["t"].output == {"notes": "Do t"}


def test_a_nested_team_keeps_its_edits_when_the_turn_around_it_is_ended(repo):
    project, is_over, results = repo({"a": ""}), threading.Event(), []

    def edit(turn):
        write(turn.workdir, {"a": "half done"})
        run.cancel()
        is_over.wait(PATIENCE)

    def nest(turn):
        inner = team(edit, workspace=project.workspace())
        results.append(inner.run(goal(Task(id="t", writes="a"))))

    run = team(nest).start(goal())
    run.finish()
    until(lambda: results)
    is_over.set()
    assert (results[0].reason, project.kept("a")) == ("cancelled", ["half done"])


@pytest.mark.parametrize(
    ("key", "message"),
    [("topic", "the graph's input has no 'topic'"), ("other", "KeyError: 'other'")],
)
def test_an_input_key_that_handrail_does_not_fill_is_named(key, message):
    graph = graph_of(lambda state: state[key], keys=["topic", "output"])
    assert team(graph, max_attempts=1).run(goal()).tasks["t"].feedback[0].startswith(message)


def test_a_graph_whose_turn_is_over_starts_no_further_node():
    began, is_over, threads, later = threading.Event(), threading.Event(), [], []

    def slow(state):
        threads.append(threading.current_thread())
        began.set()
        run.cancel()
        is_over.wait(PATIENCE)

    run = team(graph_of(slow, later.append)).start(goal())
    assert run.finish().reason == "cancelled" and began.is_set()
    is_over.set()
    threads[0].join(PATIENCE)
    assert later == []


def test_a_graph_with_a_shared_key_alone_is_called():
    shared = TypedDict("Shared", {"title": str})  # noqa: UP013
    graph = graph_of(lambda state: {"title": "t"}, keys=["title"])
    assert team(graph, shared=shared).run(goal()).tasks["t"].output == {"title": "t"}


def test_a_rejection_keeps_its_reasons_under_any_name():
    review = ScriptedModel(lambda call: '{"approved": false, "feedback": "Too short", "more": ""}')
    result = team(lambda turn: "work", review, max_attempts=1).run(goal())
    assert result.tasks["t"].feedback == ["feedback: Too short"]


def test_a_gate_that_takes_the_handoff_for_text_is_told_so():
    crew = team(lambda turn: "[1]", gates=[lambda text: None if "[1]" in text else "Cite"])
    assert "the work is its `output`" in crew.run(goal()).tasks["t"].feedback[0]


def test_a_reviewer_whose_lane_was_left_out_is_remarked_on():
    crew = Team([Role(id="writer", agent=lambda turn: "work"), Role(id="editor", agent=approve)])
    [notice] = entries(crew.run(goal(Task(id="t", role="writer"))), "notice")
    assert (
        notice.reason == 'no task or role names the worker editor; a reviewer has lane="reviewer"'
    )


def test_langchains_own_usage_callback_counts_a_scripted_model():
    with get_usage_metadata_callback() as usage:
        reply = ScriptedModel(["Owls hunt."]).invoke("Write")
    assert usage.usage_metadata == {"scripted": reply.usage_metadata}


@pytest.mark.parametrize("kind", ["retrying", "function"])
def test_a_tool_call_that_nothing_ran_does_not_pass_for_the_work(kind):
    calls = tool_call("look_up", word="owl").tool_calls
    model = ScriptedModel(lambda call: AIMessage("Let me look.", tool_calls=calls))
    agent = model.with_retry() if kind == "retrying" else lambda turn: model.invoke("Write")
    task = team(agent).run(goal()).tasks["t"]
    assert task.status == "failed" and "'look_up', which nothing ran" in task.feedback[0]


@pytest.mark.parametrize("kind", ["function", "graph"])
def test_a_models_reply_may_be_given_as_it_is(kind):
    model = ScriptedModel(["Owls hunt."])
    graph = graph_of(lambda state: {"output": model.invoke("Write")})
    agent = graph if kind == "graph" else lambda turn: model.invoke("Write")
    assert team(agent).run(goal()).tasks["t"].output == "Owls hunt."


def test_a_chain_that_gives_nothing_has_not_done_its_work():
    task = team(ScriptedModel(lambda call: " ") | StrOutputParser()).run(goal()).tasks["t"]
    assert task.status == "failed" and "the chain gave nothing" in task.feedback[0]


def test_a_key_that_is_changed_in_place_is_part_of_the_answer():
    def note(state):
        state["tried"].append("a guide")
        return state

    result = team(graph_of(note, keys=("brief", "tried"))).run(goal())
    assert result.tasks["t"].output == {"tried": ["a guide"]}
