"""The graph: its wiring, its gates and caps as conditional edges, and the `Team` that drives it."""

from handrail.graph.caps import caps, lane, waiting
from handrail.graph.gates import audit_gate, handoff_gate, landing_gate, scope_gate, verdict_gate
from handrail.graph.replaying.replay import replay
from handrail.graph.run import Run
from handrail.graph.team import Team
from handrail.graph.wiring import wire
from handrail.nodes import Fault, refuse

__all__ = [
    "Fault",
    "Run",
    "Team",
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
