"""The graph that drives a `Workflow`. The user's graph runs beside it, as the job of a lease."""

from typing import Literal

from langgraph.graph import START, StateGraph

from handrail import nodes
from handrail.graph.wiring import TeamGraph
from handrail.nodes.workflow import workflow_orchestrator
from handrail.state import Roster, TeamInput, TeamOutput, TeamState


def wire_workflow(roster: Roster, executor: nodes.Executor) -> TeamGraph:
    """Build the graph, uncompiled. A step of the user's graph takes one superstep of it."""
    graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
    graph.add_node("intake", nodes.intake(roster))
    graph.add_node("collect", nodes.collect(executor))
    graph.add_node("orchestrator", workflow_orchestrator())
    graph.add_node("finish", nodes.finish(roster, executor))
    graph.add_edge(START, "intake").add_edge("intake", "collect")
    graph.add_conditional_edges("collect", _by_event)
    graph.add_conditional_edges("orchestrator", _while_leased)
    return graph


def _by_event(state: TeamState) -> Literal["collect", "orchestrator", "finish"]:
    kind = state["arrivals"][-1]["kind"]
    if kind in ("progress", "billed"):
        return "collect"
    return "finish" if kind == "halt" else "orchestrator"


def _while_leased(state: TeamState) -> Literal["collect", "finish"]:
    return "collect" if state["leases"] else "finish"
