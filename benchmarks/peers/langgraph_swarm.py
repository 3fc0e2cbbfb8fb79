"""langgraph-swarm: agents that pass control to each other with handoff tools."""

from langchain.tools import BaseTool
from langgraph_swarm import create_handoff_tool, create_swarm

from .on_langgraph import agent_of, langgraph_peer, lean_handoff_tool, run_rally
from .peer import Setup
from .scripts import FIRST, PARTNER, Script


def rally(script: Script, setup: Setup) -> None:
    def handoff_to(receiver: str) -> BaseTool:
        if setup.lean:
            return lean_handoff_tool(receiver, active_agent=receiver)
        return create_handoff_tool(agent_name=receiver)

    agents = [agent_of(script, name, tools=[handoff_to(other)]) for name, other in PARTNER.items()]
    run_rally(create_swarm(agents, default_active_agent=FIRST), setup)


PEER = langgraph_peer(
    package="langgraph-swarm",
    rally=rally,
    default_setting="create_swarm, SqliteSaver",
    lean_setting="create_swarm with a handoff tool that keeps the last turn, SqliteSaver",
    schedule=None,
    schedule_setting="one agent is active at a time",
)
