"""A graph that is a team's agent goes on at its node, can `interrupt`, and shows its nodes."""

import threading
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from typing_extensions import TypedDict

from handrail import Ask, Limits, Role, Task, Team, current_turn
from handrail.reducers import append
from handrail.testing import ScriptedModel, tool_call
from tests.kit import Spy, goal, team, write
from tests.workflow.kit import chain, killed, note


class Work(TypedDict, total=False):
    brief: str
    log: Annotated[list, append]
    client: object
    output: str


def graph_of(**nodes):
    return chain(schema=Work, **nodes, end=lambda state: {"output": state["log"]})


def ask(value):
    return lambda state: {"log": [interrupt(value)]}


def wrapped(app):
    def agent(turn):
        config = {"configurable": {"thread_id": turn.id}}
        return app.invoke({"brief": turn.handoff.brief}, config)["log"]

    return agent


@pytest.mark.conformance
@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["no saver", "own saver"])
@pytest.mark.parametrize("as_agent", [lambda app: app, wrapped], ids=["graph", "function"])
def test_an_interrupt_is_a_question_and_the_graph_goes_on_from_there(as_agent, saver, db):
    ran = []
    graph = graph_of(a=note("a", ran), ask=ask({"send": "it"}), again=ask("Sure?"))
    crew = team(as_agent(graph.compile(saver())), max_attempts=1)
    waiting = crew.run(goal(), db)
    [question] = waiting.questions
    assert (waiting.status, question.id, question.value) == ("waiting", "t/1", {"send": "it"})
    crew.resume(waiting.run_id, db, answers={"t/1": {"ok": True}})
    done = crew.resume(waiting.run_id, db, answers={"t/2": False})
    assert (done.tasks["t"].output, ran) == (["a", {"ok": True}, False], ["a"])
    assert crew.rerun(done.run_id, db) == done


def test_parallel_interrupts_are_asked_one_after_the_other():
    graph = StateGraph(Work).add_node("x", ask("x")).add_node("y", ask("y"))
    crew = team(graph.add_edge(START, "x").add_edge(START, "y"))
    result = crew.run(goal())
    while result.questions:
        [question] = result.questions
        result = crew.resume(result.run_id, answers={question.id: question.text.upper()})
    assert result.tasks["t"].output == {"log": ["X", "Y"]}


def test_a_breakpoint_is_a_question():
    crew = team(graph_of(a=note("a"), b=note("b")).compile(interrupt_before=["b"]))
    waiting = crew.run(goal())
    assert "before 'b'" in waiting.questions[0].text
    assert crew.resume(waiting.run_id, answers={"t/1": "go"}).tasks["t"].output == ["a", "b"]


def test_a_tool_that_needs_approval_runs_once_it_has_it():
    sent = []

    def send(text: str) -> str:
        """Send a letter."""
        return sent.append(text) or "sent"

    model = ScriptedModel([tool_call("send", text="Hi"), "It is sent."])
    crew = team(create_agent(model, [send], middleware=[HumanInTheLoopMiddleware({"send": True})]))
    waiting = crew.run(goal())
    assert (waiting.questions[0].value["action_requests"][0]["name"], sent) == ("send", [])
    done = crew.resume(waiting.run_id, answers={"t/1": {"decisions": [{"type": "approve"}]}})
    assert (done.tasks["t"].output, sent, len(model.calls)) == ("It is sent.", ["Hi"], 2)
    assert crew.rerun(done.run_id) == done and sent == ["Hi"]


def test_the_edits_from_before_a_question_are_kept(repo):
    project = repo({"a": ""})
    graph = graph_of(edit=lambda state: write(current_turn().workdir, {"a": "new"}), ask=ask("OK?"))
    crew = team(graph, workspace=project.workspace())
    waiting = crew.run(goal(Task(id="t", writes="a")))
    assert project.read(crew.resume(waiting.run_id, answers={"t/1": "yes"}), "a") == "new"


def test_a_function_may_answer_its_graph_or_ask_in_its_own_words():
    app = graph_of(ask=ask("Sure?")).compile(InMemorySaver())

    def agent(turn):
        config = {"configurable": {"thread_id": turn.id}}
        app.invoke({"brief": "Go"}, config)
        return (
            app.invoke(Command(resume="yes"), config)["log"] if turn.handoff.answers else Ask("?")
        )

    waiting = (crew := team(agent)).run(goal())
    assert (waiting.questions[0].text, waiting.questions[0].is_interrupt) == ("?", False)
    assert crew.resume(waiting.run_id, answers={"t/1": "Go on"}).tasks["t"].output == ["yes"]


def test_a_state_that_cannot_be_stored_fails_with_its_key_instead_of_asking_for_ever():
    crew = team(
        graph_of(a=lambda state: {"client": threading.Lock()}, ask=ask("?")), max_attempts=1
    )
    failed = crew.resume(crew.run(goal()).run_id, answers={"t/1": "yes"})
    assert "the state's key 'client' holds a lock" in failed.tasks["t"].feedback[-1]


def test_a_reviewer_cannot_interrupt():
    result = team(lambda turn: "Owls.", graph_of(ask=ask("?"))).run(goal())
    assert "only a turn at the work itself can ask" in result.tasks["t"].feedback[0]


def spending(ran, saver=None):
    model = ScriptedModel(lambda call: "word " * 80)

    def look_up(word: str) -> str:
        """Look a word up."""
        return ran.append(word) or "found"

    def node(name):
        def paid(state):
            tool(look_up).invoke({"word": name})
            return {"log": [len(model.invoke(name).text)]}

        return paid

    return graph_of(a=node("a"), b=node("b"), c=node("c")).compile(saver)


@pytest.mark.conformance
@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["no saver", "own saver"])
def test_after_a_cap_the_graph_goes_on_at_its_node(saver):
    crew = team(spending(ran := [], saver()), max_tokens=250)
    stopped = crew.run(goal())
    assert (stopped.reason, ran) == ("max_tokens", [*"abc"])
    done = crew.resume(stopped.run_id, limits=Limits(max_tokens=9000))
    assert (done.tasks["t"].output, ran) == ([400] * 3, [*"abcc"])
    assert crew.rerun(done.run_id) == done


def test_a_graph_starts_again_if_its_role_has_been_told_something_else():
    graph = spending(ran := [])
    stopped = team(graph, max_tokens=250).run(goal(), "runs.db")
    changed = Team(
        [Role(id="worker", agent=graph, instructions="Be brief.")], Limits(max_tokens=250)
    )
    changed.resume(stopped.run_id, "runs.db", Limits(max_tokens=9000))
    assert ran == [*"abcabc"]


def test_a_graph_that_has_sent_a_message_starts_again_so_that_it_is_not_lost():
    model, reader = ScriptedModel(lambda call: "word " * 80), Spy(lambda turn: "Read.")
    graph = graph_of(
        send=lambda state: current_turn().send("reader", "Hi"),
        pay=lambda state: {"log": [model.invoke("Go").text]},
    )
    roles = [Role(id="worker", agent=graph), Role(id="reader", agent=reader)]
    crew = Team(roles, Limits(max_tokens=20))
    stopped = crew.run(goal(Task(id="t", role="worker")))
    crew.resume(stopped.run_id, limits=Limits(max_tokens=9000))
    assert [message.payload for message in reader.turns[0].inbox] == ["Hi"]


KILLED = """
from langgraph.checkpoint.memory import InMemorySaver
from tests.agents.test_graph_turns import graph_of
from tests.kit import goal, team
from tests.workflow.kit import die, note

graph = graph_of(a=note("a"), b=lambda state: die()).compile(InMemorySaver())
team(graph).run(goal(), "runs.db", "run")
"""


@pytest.mark.slow
def test_after_a_kill_a_graph_with_its_own_checkpointer_goes_on_at_its_node():
    killed(KILLED)
    app = graph_of(a=note("a", ran := []), b=note("b", ran)).compile(InMemorySaver())
    assert (team(app).resume("run", "runs.db").tasks["t"].output, ran) == (["a", "b"], ["b"])
    assert app.get_state({"configurable": {"thread_id": "run/t/1"}}).values["log"] == ["a", "b"]


@pytest.mark.parametrize("as_agent", [lambda app: app, wrapped], ids=["graph", "function"])
def test_the_graphs_nodes_show_inside_the_step(as_agent):
    step = team(as_agent(graph_of(a=note("a")).compile())).start(goal()).step()
    assert step.updates == {"a": {"log": ["a"]}, "end": {"output": ["a"]}}
