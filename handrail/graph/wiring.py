"""The team's graph. Copy it to make your own: `handrail.graph` exports all these edges."""

from collections.abc import Callable

from langgraph.graph import START, StateGraph

from handrail import nodes
from handrail.graph.edges import caps, lane, waiting
from handrail.graph.gates import audit_gate, handoff_gate, landing_gate, scope_gate, verdict_gate
from handrail.state import Roster, TeamInput, TeamOutput, TeamState

TeamGraph = StateGraph[TeamState, None, TeamInput, TeamOutput]
TeamWiring = Callable[[Roster, nodes.Executor], TeamGraph]
"""A function like `wire`."""


def wire(roster: Roster, executor: nodes.Executor) -> TeamGraph:
    """Build the graph that `Team` runs, uncompiled.

    Args:
        roster: The team's roles and limits.
        executor: What runs the turns, landings and audits.

    Example:
        >>> from handrail import Role
        >>> from handrail.graph import wire
        >>> from handrail.runtime import LocalExecutor
        >>> from handrail.state import Roster
        >>> roster = Roster([Role(id="writer", agent=lambda turn: "Hoot.")])
        >>> graph = wire(roster, LocalExecutor(roster)).compile()
    """
    graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
    graph.add_node("intake", nodes.intake(roster))
    graph.add_node("orchestrator", nodes.orchestrator(roster))
    graph.add_node("collect", nodes.collect(executor))
    graph.add_node("worker", nodes.worker())
    graph.add_node("reviewer", nodes.reviewer())
    graph.add_node("coordinator", nodes.coordinator())
    graph.add_node("recipient", nodes.recipient(roster))
    graph.add_node("lander", nodes.lander())
    graph.add_node("auditor", nodes.auditor())
    graph.add_node("extend", nodes.extend(roster))
    graph.add_node("park", nodes.park())
    graph.add_node("send_back", nodes.send_back())
    graph.add_node("finish", nodes.finish(roster, executor))
    graph.add_node("human", nodes.human(executor))

    after_gate = ["orchestrator", "send_back"]
    after_work_gate = [*after_gate, "extend", "park"]
    graph.add_edge(START, "intake").add_edge("intake", "collect")
    graph.add_conditional_edges("orchestrator", caps)
    graph.add_conditional_edges("collect", lane)
    graph.add_conditional_edges("worker", handoff_gate(roster), after_work_gate)
    graph.add_conditional_edges("coordinator", scope_gate(roster), after_work_gate)
    graph.add_conditional_edges("reviewer", verdict_gate(roster), after_gate)
    graph.add_conditional_edges("lander", landing_gate, after_gate)
    graph.add_conditional_edges("auditor", audit_gate, after_gate)
    for outcome in ("extend", "park", "send_back", "recipient", "human"):
        graph.add_edge(outcome, "orchestrator")
    graph.add_conditional_edges("finish", waiting)
    return graph
