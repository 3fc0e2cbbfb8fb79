"""A team with the user's own wiring keeps all that a team can do."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt
from typing_extensions import TypedDict

from handrail import Ask, Divergence, InputError, Role, Split, Task, Team, nodes
from handrail.graph import caps, handoff_gate, lane, refuse, wire
from handrail.reducers import append, delta
from handrail.runtime import LocalExecutor
from handrail.state import Kind, TeamInput, TeamOutput, TeamState
from handrail.testing import Recorded, ScriptedModel
from tests.kit import Spy, approve, goal, said, statuses
from tests.pages import ROOT, blocks

TASKS = goal("a", Task(id="b", after="a"))


class State(TeamState):
    lengths: Annotated[list[int], lambda lengths, length: [*lengths, length]]
    last: str


def measure(state):
    draft = nodes.Draft(state)
    task_id = draft.receipt().task_id
    length = len(draft.output(task_id).split())
    draft.log(Kind.NOTICE, f"{length} words, after {state['lengths']}", task_id)
    return draft.update() | {"lengths": length, "last": task_id}


def is_polite(handoff):
    return "Be polite." if "!" in handoff.output else None


def wiring(node=measure, *, most=5, state=State, name="measure", change=lambda graph: None):
    """One worker, then `node`, then a gate on the length. `change` gets the finished graph."""

    def length_gate(state):
        words = nodes.Draft(state).receipt().returned.output.split()
        return refuse(state, "Too long.") if len(words) > most else "orchestrator"

    def build(roster, executor):
        graph = StateGraph(state, input_schema=TeamInput, output_schema=TeamOutput)
        graph.add_node("intake", nodes.intake(roster))
        graph.add_node("orchestrator", nodes.orchestrator(roster))
        graph.add_node("collect", nodes.collect(executor))
        graph.add_node("worker", nodes.worker())
        graph.add_node(name, node)
        graph.add_node("send_back", nodes.send_back())
        graph.add_node("finish", nodes.finish(roster, executor))
        graph.add_edge(START, "intake").add_edge("intake", "collect")
        graph.add_conditional_edges("orchestrator", caps)
        graph.add_conditional_edges("collect", lane, ["worker", "orchestrator"])
        routes = {"orchestrator": name, "send_back": "send_back"}
        graph.add_conditional_edges("worker", handoff_gate(roster, is_polite), routes)
        graph.add_conditional_edges(name, length_gate, ["orchestrator", "send_back"])
        graph.add_edge("send_back", "orchestrator")
        change(graph)
        return graph

    return build


def wordy(turn):
    """Nine words at task a's first attempt, and four from then on."""
    return "word " * (9 if (turn.handoff.task_id, turn.handoff.attempt) == ("a", 1) else 4)


def writers(agent=wordy, wire=None):
    return Team([Role(id="writer", agent=agent)], wire=wire or wiring())


NOTICES = ["9 words, after []", "4 words, after [9]", "4 words, after [9, 4]"]


@pytest.mark.conformance
def test_a_run_goes_through_the_users_nodes_and_gates_and_replays(db):
    result = (crew := writers()).run(TASKS, db)
    assert (result.status, said(result, "refused")) == ("done", ["Too long."])
    assert said(result, "notice") == NOTICES
    assert crew.replay(result.run_id, db) == result
    assert crew.open(result.run_id, db).state.view.state["lengths"] == [9, 4, 4]


def test_a_replay_notices_a_change_to_the_wiring():
    (run := writers().start(TASKS)).finish()
    for other in (wiring(most=9), wire):
        with pytest.raises(Divergence) as raised:
            writers(wire=other).replay(run.save("run.jsonl"))
        assert raised.value.step == 1


def test_the_teams_graph_is_the_users():
    result = writers().graph().compile().invoke({"goal": TASKS})["result"]
    assert said(result, "notice") == NOTICES


@pytest.mark.conformance
@pytest.mark.parametrize("node_count", [1, 4, 5, 6, 7, 10])
def test_a_run_closed_after_any_node_resumes_with_the_users_keys(node_count):
    work = Spy(wordy)
    with writers(work).start(TASKS, "runs.db", "run") as run:
        for _ in range(node_count):  # stepping stores each node by itself
            run.step(node=True)
    result = writers(work).resume("run", "runs.db")
    assert (result.status, said(result, "notice")) == ("done", NOTICES)
    assert work.task_ids == ["a", "a", "b"]


KILLED = """
import os, signal
from tests.engine.test_own_wiring import TASKS, measure, wiring, writers

def measure_or_die(state):
    return os.kill(os.getpid(), signal.SIGKILL) if state["step"] == 2 else measure(state)

writers(wire=wiring(measure_or_die)).run(TASKS, "runs.db", "run")
"""


@pytest.mark.slow
def test_a_run_that_is_killed_in_the_users_node_resumes_and_repeats_no_turn():
    ran = subprocess.run([sys.executable, "-c", KILLED], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert ran.returncode == -signal.SIGKILL
    result = writers(work := Spy(wordy)).resume("run", "runs.db")
    assert (said(result, "notice"), work.task_ids) == (NOTICES, ["b"])


def test_a_node_that_raises_can_be_mended_and_no_turn_is_repeated():
    work = Spy(wordy)
    with pytest.raises(ZeroDivisionError):
        writers(work, wiring(lambda state: 1 / 0)).run(TASKS, "runs.db", "run")
    assert said(writers(work).resume("run", "runs.db"), "notice") == NOTICES
    assert work.task_ids == ["a", "a", "b"]


@pytest.mark.parametrize("name", ["measure", "fork"])
def test_steps_show_the_users_nodes_and_read_back_the_same(name, db):
    run = writers(wire=wiring(name=name)).start(TASKS, db)
    steps = list(run)
    assert steps[0].nodes[-4:] == ["worker", name, "send_back", "orchestrator"]
    assert "lengths" in steps[0].changed
    assert [step.state.view.state["last"] for step in steps] == ["a", "a", "b"]
    assert "is_polite" in [decision.gate for decision in steps[0].gates]
    assert list(run.steps) == steps
    assert "Too long." in steps[0]._repr_html_()


def test_past_steps_find_a_gate_that_follows_the_users_node():
    def gate_later(roster, executor):
        graph = wire(roster, executor)
        graph.branches["note"] = graph.branches.pop("worker")
        return graph.add_node("note", lambda state: None).add_edge("worker", "note")

    role = Role(
        id="writer", agent=lambda turn: "Go!"[: 4 - turn.handoff.attempt], gates=[is_polite]
    )
    steps = list(run := Team([role], wire=gate_later).start(goal()))
    assert [step.gates[-1].admitted for step in steps] == [False, True]
    assert list(run.steps) == steps


def test_past_steps_are_read_when_an_edge_takes_the_runtime():
    def onwards(state, runtime: Runtime):
        return "orchestrator"

    def change(graph):
        graph.branches.pop("measure")
        graph.add_conditional_edges("measure", onwards, ["orchestrator"])

    steps = list(run := writers(wire=wiring(change=change)).start(TASKS))
    assert (len(steps), list(run.steps)) == (2, steps)


@pytest.mark.conformance
def test_a_fork_keeps_the_wiring_and_the_values_of_the_users_keys(db):
    (run := writers().start(TASKS, db)).finish()
    fork = run.fork(2, [Role(id="writer", agent=lambda turn: "Hoot.")])
    assert (fork.state.view.state["lengths"], fork.state.view.state["last"]) == ([9, 4], "a")
    result = fork.finish()
    assert said(result, "notice")[-1] == "1 words, after [9, 4]"
    assert fork.replay() == result == writers().replay(fork.save("fork.jsonl"))
    assert ["measure" in step.nodes for step in fork.steps] == [True] * 3


def test_a_recording_is_rerun_and_loaded_through_the_wiring():
    def model(*more):
        return ScriptedModel(["one two three four five six", "one", "two", *more])

    result = (run := writers(model()).start(TASKS)).finish()
    path = run.save("run.jsonl")
    assert run.rerun() == result == writers(model()).rerun(path)
    loaded = writers(ScriptedModel(["three more words"])).load(path, 2)
    assert said(loaded.finish(), "notice")[-1] == "3 words, after [6, 1]"


def test_recorded_records_replays_and_goes_on_through_the_wiring():
    Recorded(Path("run.jsonl"), record=True).run(writers(), TASKS)
    recorded, crew = Recorded(Path("run.jsonl")), writers(work := Spy(wordy))
    assert said(recorded.run(crew, TASKS), "notice") == NOTICES
    assert said(recorded.go_on(crew, TASKS, 1), "notice") == NOTICES
    assert work.turns == []


class Counted(TypedDict):
    count: int


class WithCount(TeamState, Counted):
    pass


def counter(state):
    graph = StateGraph(state)
    graph.add_node("one", lambda state: {"count": state.get("count", 0) + 1})
    graph.add_node("ten", lambda state: {"count": state["count"] + 10})
    return graph.add_edge(START, "one").add_edge("one", "ten").compile()


def test_a_subgraph_is_one_node():
    crew = writers(wire=wiring(counter(Counted), state=WithCount))
    with crew.start(TASKS, "runs.db", "run") as run:
        first = run.step()
    (run := crew.open("run", "runs.db")).finish()
    assert [step.state.view.state["count"] for step in run.steps] == [11, 22, 33]
    assert run.steps[0].nodes == first.nodes
    assert first.nodes[-4:] == ["worker", "measure", "send_back", "orchestrator"]


def test_a_team_that_runs_inside_another_graphs_node_is_stored():
    def work(state):
        return {"count": len(writers().run(TASKS, "runs.db", "run").tasks)}

    outer = StateGraph(Counted).add_node("work", work).add_edge(START, "work")
    outer.compile(InMemorySaver()).invoke({}, {"configurable": {"thread_id": "1"}})
    assert said(writers().replay("run", "runs.db"), "notice") == NOTICES


def asks_and_splits(turn):
    handoff = turn.handoff
    if handoff.task_id == "t" and not handoff.answers:
        return Ask("Which bird?")
    if handoff.task_id == "t" and not handoff.inputs:
        return Split([Task(id="part", brief="Owls")])
    return "Hoot."


def test_the_wiring_in_the_docs_lets_an_agent_ask_and_split():
    [code] = [code for _, code in blocks(ROOT / "docs/graph.md") if "def wire(" in code]
    exec(code, names := {})
    result = (crew := writers(asks_and_splits, names["wire"])).run(goal())
    [question] = result.questions
    result = crew.resume(result.run_id, answers={question.id: "Owls"})
    assert (result.status, len(result.tasks)) == ("done", 2)


@pytest.mark.parametrize(
    ("returned", "missing"),
    [(Ask("Which?"), "park"), (Split([Task(id="part")]), "extend"), ("Hoot.", "reviewer")],
)
def test_a_missing_node_is_named_and_the_run_goes_on_once_it_is_there(returned, missing):
    work = Spy(
        lambda turn: "Hoot." if turn.handoff.inputs or turn.handoff.task_id != "t" else returned
    )
    roles = [Role(id="writer", agent=work), Role(id="critic", agent=approve, lane="reviewer")]
    crew = Team(roles, wire=wiring(lambda state: None))
    with pytest.raises(KeyError, match=f"the graph needs `nodes.{missing}`"):
        crew.run(goal(), "runs.db", "run")
    result = Team(roles).resume("run", "runs.db")
    assert result.status == ("waiting" if missing == "park" else "done")
    assert [turn.id for turn in work.turns].count("run/t/1") == 1
    with pytest.raises(KeyError, match=f"the graph needs `nodes.{missing}`"):
        crew.graph().compile().invoke({"goal": goal()})


def test_a_node_with_no_edge_is_named_and_its_work_skips_no_gate_on_a_resume():
    work, dead_end = Spy(wordy), wiring(change=lambda graph: graph.branches.pop("measure"))
    with pytest.raises(InputError, match="ended after the node 'measure'"):
        writers(work, dead_end).run(TASKS, "runs.db", "run")
    result = writers(work).resume("run", "runs.db")
    assert statuses(result) == {"a": "accepted", "b": "accepted"}
    assert (said(result, "refused"), work.task_ids) == (["Too long."], ["a", "a", "b"])


def test_a_cycle_of_the_users_nodes_does_not_run_for_ever(monkeypatch):
    monkeypatch.setattr("handrail.engine.driver._MAX_NODES_IN_A_ROW", 20)
    endless = wiring(
        lambda state: Command(goto="measure"), change=lambda graph: graph.branches.pop("measure")
    )
    with pytest.raises(InputError, match="the cycle through 'measure'"):
        writers(work := Spy(wordy), endless).run(TASKS, "runs.db", "run")
    assert said(writers(work).resume("run", "runs.db"), "notice") == NOTICES
    assert work.task_ids == ["a", "a", "b"]


class Clashing(TeamState):
    step: str


class Growing(TeamState):
    log: Annotated[list[str], delta(append)]


async def waits(state):
    return {}


def with_no_list(roster, executor):
    graph = wiring(change=lambda graph: graph.branches.pop("worker"))(roster, executor)
    return graph.add_conditional_edges("worker", handoff_gate(roster))


MISTAKES = {
    r"function of `\(roster, executor\)`": lambda executor: None,
    "wire must be a function": "graph",
    "not compiled, not a CompiledStateGraph": lambda *given: wire(*given).compile(),
    "must be TeamState": wiring(state=Counted),
    "has a key 'step' already": lambda *given: StateGraph(Clashing),
    "'log' is stored whole": wiring(state=Growing),
    "no node 'send_back'": wiring(change=lambda graph: graph.nodes.pop("send_back")),
    "the executor that `wire` gets": lambda roster, _: wire(roster, LocalExecutor(roster)),
    "'measure' is async": wiring(waits),
    "subgraph 'measure' has TeamState's key": wiring(counter(WithCount), state=WithCount),
    "unknown node `typo`": wiring(change=lambda graph: graph.add_edge("finish", "typo")),
    "from START to 'intake'": wiring(
        change=lambda graph: graph.add_edge(START, "measure").edges.remove((START, "intake"))
    ),
    "'finish' waits for": wiring(change=lambda graph: graph.add_edge(["worker"], "finish")),
    "may lead to 'extend'": with_no_list,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wiring_that_cannot_run_is_refused_when_the_team_is_made(message):
    with pytest.raises(InputError, match=message):
        writers(wire=MISTAKES[message])


LATER_MISTAKES = {
    "'last' must hold plain JSON": wiring(lambda state: {"last": {"a", "set"}}),
    "returned the whole state": wiring(lambda state: state),
    "interrupt": wiring(lambda state: interrupt("Go on?")),
    "measure and orchestrator at once": wiring(
        change=lambda graph: graph.add_edge("worker", "orchestrator")
    ),
}


@pytest.mark.parametrize("message", LATER_MISTAKES)
def test_a_node_that_a_resume_could_not_follow_is_refused_and_damages_nothing(message):
    work = Spy(wordy)
    with pytest.raises(InputError, match=message):
        writers(work, LATER_MISTAKES[message]).run(TASKS, "runs.db", "run")
    assert said(writers(work).resume("run", "runs.db"), "notice") == NOTICES
    assert work.task_ids == ["a", "a", "b"]
