"""Factories for the graph's nodes. Only `collect` and `finish` touch the executor."""

from handrail.nodes.collect import Executor, collect
from handrail.nodes.extend import extend
from handrail.nodes.finish import finish, result_of as result_of
from handrail.nodes.intake import intake
from handrail.nodes.lanes import auditor, coordinator, lander, recipient, reviewer, worker
from handrail.nodes.orchestrator import orchestrator
from handrail.nodes.people import human, park
from handrail.nodes.send_back import refuse, send_back
from handrail.rules.gates import Fault
from handrail.state import Draft

__all__ = [
    "Draft",
    "Executor",
    "Fault",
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
    "refuse",
    "reviewer",
    "send_back",
    "worker",
]
