"""The team's graph. It uses only the public parts, so copy it to make your own."""

import sys
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from handrail import nodes
from handrail.errors import StorageError
from handrail.graph.caps import caps, lane, waiting
from handrail.graph.gates import audit_gate, handoff_gate, landing_gate, scope_gate, verdict_gate
from handrail.state import Roster, StateView, TeamInput, TeamOutput, TeamState

TeamGraph = StateGraph[TeamState, None, TeamInput, TeamOutput]


def wire(roster: Roster, executor: nodes.Executor) -> TeamGraph:
    graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
    graph.add_node("orchestrator", nodes.orchestrator(roster))
    graph.add_node("collect", nodes.collect(executor))
    graph.add_node("worker", nodes.worker())
    graph.add_node("reviewer", nodes.reviewer())
    graph.add_node("coordinator", nodes.coordinator())
    graph.add_node("recipient", nodes.recipient(roster))
    graph.add_node("lander", nodes.lander())
    graph.add_node("auditor", nodes.auditor())
    graph.add_node("hand_off", nodes.hand_off(roster))
    graph.add_node("extend", nodes.extend(roster))
    graph.add_node("park", nodes.park())
    graph.add_node("accept", nodes.accept())
    graph.add_node("send_back", nodes.send_back())
    graph.add_node("finish", nodes.finish(roster, executor))
    graph.add_node("human", nodes.human(executor))

    onwards = ["hand_off", "extend", "park", "send_back"]
    graph.add_edge(START, "orchestrator")
    graph.add_conditional_edges("orchestrator", caps)
    graph.add_conditional_edges("collect", lane)
    graph.add_conditional_edges("worker", handoff_gate(roster), onwards)
    graph.add_conditional_edges("coordinator", scope_gate(roster), onwards)
    graph.add_conditional_edges("reviewer", verdict_gate(roster), ["accept", "send_back"])
    graph.add_conditional_edges("lander", landing_gate, ["accept", "send_back"])
    graph.add_conditional_edges("auditor", audit_gate, ["orchestrator", "send_back"])
    for outcome in (*onwards, "accept", "recipient", "human"):
        graph.add_edge(outcome, "orchestrator")
    graph.add_conditional_edges("finish", waiting)
    return graph


def config_for(run_id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": run_id},
        # The caps that end a run are in its state, where a restart cannot reset them.
        "recursion_limit": sys.maxsize,
        # One node runs at a time anyway. This makes the checkpointer's writes go in order too.
        "max_concurrency": 1,
    }


def is_at_rest(saved: StateSnapshot) -> bool:
    """Whether the last invocation came to its end, and was not cut short."""
    return all(task.name == "human" for task in saved.tasks)


def load(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> StateSnapshot:
    """LangGraph's `get_state`, with one error for every way in which a thread can be damaged."""
    try:
        saved = graph.get_state(config)
        if saved.values.get("arrivals"):
            view = StateView(saved.values)
            _ = view.goal, view.limits, view.spend, view.leases, view.opened, view.arrival
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        run_id = config["configurable"]["thread_id"]
        raise StorageError(f"the checkpoints of run {run_id!r} are damaged") from error
    return saved
