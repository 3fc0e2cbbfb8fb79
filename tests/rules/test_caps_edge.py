"""P1: the `caps` edge stops a run by itself, whatever orchestrator is wired in."""

from functools import partial

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from handrail import Failed, Limits, Role, nodes
from handrail.graph import caps, handoff_gate, lane, replay
from handrail.rules.caps import CAPS
from handrail.runtime import LocalExecutor
from handrail.state import Roster, StateView, TeamInput, TeamOutput, TeamState
from tests.kit import Spy, goal, numbered


def blind_to_limits(roster):
    """Ours, with its own test of the caps taken out."""
    decide = nodes.orchestrator(roster)
    return lambda state: decide({**state, "limits": {"max_attempts": 99}, "default_steps": 99})


def tireless(roster):
    """It gives the first task turn after turn, and counts nothing."""

    def decide(state):
        view = StateView(state)
        lease = {"id": f"t/{view.now}", "stage": "work", "task_id": view.task_ids[0]}
        lease |= {"role": "worker", "since": view.now + 1}
        return {"leases": dict.fromkeys(state["leases"]) | {lease["id"]: lease}}

    return decide


def wire(roster, orchestrator, executor):
    graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
    graph.add_node("intake", nodes.intake(roster))
    graph.add_node("orchestrator", orchestrator(roster))
    graph.add_node("collect", nodes.collect(executor))
    graph.add_node("worker", nodes.worker())
    graph.add_node("send_back", nodes.send_back())
    graph.add_node("finish", nodes.finish(roster, executor))
    graph.add_edge(START, "intake").add_edge("intake", "collect")
    graph.add_conditional_edges("orchestrator", caps)
    graph.add_conditional_edges("collect", lane, ["worker", "orchestrator"])
    graph.add_conditional_edges("worker", handoff_gate(roster), ["orchestrator", "send_back"])
    return graph.add_edge("send_back", "orchestrator")


def run(orchestrator, agent, given, **limits):
    roster, saver = Roster([Role(id="worker", agent=agent)], Limits(**limits)), InMemorySaver()
    wiring = partial(wire, roster, orchestrator)
    config = {"configurable": {"thread_id": "1"}, "recursion_limit": 1000}
    graph = wiring(LocalExecutor(roster)).compile(saver)
    stopped = graph.invoke({"goal": given}, config)["result"]
    result = graph.invoke({}, config)["result"]  # a resume starts no turn that the edge refused
    assert (result.reason, result.spend.steps) == (stopped.reason, stopped.spend.steps)
    assert replay(wiring, saver, "1") == result
    return result


def paid(turn):
    with turn.reserve(tokens=10, usd=1):
        return f"work {turn.id}"


@pytest.mark.parametrize("orchestrator", [blind_to_limits, tireless])
@pytest.mark.parametrize(
    "limit",
    [
        {"max_steps": 3},
        {"max_tokens": 30},
        {"max_usd": 3},
        {"max_role_steps": {"worker": 3}},
        {"max_role_usd": {"worker": 3}},
    ],
    ids=lambda limit: next(iter(limit)),
)
def test_no_turn_starts_past_a_cap(orchestrator, limit):
    result = run(orchestrator, agent := Spy(paid), numbered(10), **limit)
    assert (result.status, result.reason) == ("stopped", next(iter(limit)))
    assert (len(agent.turns), result.spend.steps) == (3, 3)


@pytest.mark.parametrize("orchestrator", [blind_to_limits, tireless])
def test_no_turn_starts_past_a_tasks_attempts(orchestrator):
    result = run(orchestrator, agent := Spy(lambda turn: Failed("No")), goal(), max_attempts=2)
    assert (len(agent.turns), result.reason) == (2, "tasks_failed")
    assert "task 't' has used its 2 attempts" in result.ledger[-1].reason


def test_a_run_with_no_limits_given_still_ends():
    result = run(tireless, agent := Spy(lambda turn: turn.id), goal())
    assert (len(agent.turns), result.reason) == (22, "max_steps")


def test_each_cap_is_a_limit():
    assert {cap.name for cap in CAPS} <= {*Limits.model_fields}


def test_a_change_to_one_runs_limits_reaches_no_run_with_equal_limits():
    StateView({"limits": {"max_role_steps": {"writer": 2}}}).limits.max_role_steps.clear()
    other = StateView({"limits": {"max_role_steps": {"writer": 2}}})
    assert other.limits.max_role_steps == {"writer": 2}
