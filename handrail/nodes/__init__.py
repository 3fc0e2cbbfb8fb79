"""The graph's nodes. Each function here makes the node that has its name.

All nodes are pure functions of the state, except `collect`, `human` and `finish`, which call the
executor. `handrail.graph.wire` puts them together, and you can wire them in your own way.

Example:
    >>> from handrail import nodes
    >>> from handrail.state import TeamState
    >>> from langgraph.graph import StateGraph
    >>> graph = StateGraph(TeamState).add_node("worker", nodes.worker())
"""

from handrail.nodes.collect import Executor, collect
from handrail.nodes.extend import extend
from handrail.nodes.finish import finish
from handrail.nodes.intake import intake
from handrail.nodes.lanes import auditor, coordinator, lander, recipient, reviewer, worker
from handrail.nodes.orchestrator import orchestrator
from handrail.nodes.people import human, park
from handrail.nodes.send_back import send_back
from handrail.state import Draft

__all__ = [
    "Draft",
    "Executor",
    "auditor",
    "collect",
    "coordinator",
    "extend",
    "finish",
    "human",
    "intake",
    "lander",
    "orchestrator",
    "park",
    "recipient",
    "reviewer",
    "send_back",
    "worker",
]
