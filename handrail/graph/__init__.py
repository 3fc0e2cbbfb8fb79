"""The graph: its wiring, and its gates and caps as conditional edges.

Start with `wiring.py`. See docs/graph.md for how to wire the same parts in your own way, and
docs/gates.md for `add_gate` and `add_cap`, which work in any LangGraph graph.
"""

from handrail.graph.edges import caps, lane, waiting
from handrail.graph.gates import audit_gate, handoff_gate, landing_gate, scope_gate, verdict_gate
from handrail.graph.plain import add_cap, add_gate
from handrail.graph.replay import replay
from handrail.graph.wiring import wire
from handrail.nodes.send_back import refuse
from handrail.rules.gates import Fault

__all__ = [
    "Fault",
    "add_cap",
    "add_gate",
    "audit_gate",
    "caps",
    "handoff_gate",
    "landing_gate",
    "lane",
    "refuse",
    "replay",
    "scope_gate",
    "verdict_gate",
    "waiting",
    "wire",
]
