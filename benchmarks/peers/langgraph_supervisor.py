"""langgraph-supervisor: the way to the worker and the way back each count as one handoff."""

from langgraph_supervisor import create_supervisor
from langgraph_supervisor.handoff import METADATA_KEY_HANDOFF_DESTINATION

from .on_langgraph import ScriptedModel, agent_of, langgraph_peer, lean_handoff_tool, run_rally
from .peer import Setup
from .scripts import FIRST, SECOND, Script


def lean_options() -> dict[str, object]:
    """Last-message mode is the default already, and does not stop the history from growing."""
    handoff = lean_handoff_tool(SECOND)
    handoff.metadata = {METADATA_KEY_HANDOFF_DESTINATION: SECOND}
    return {"tools": [handoff], "add_handoff_back_messages": False}


def rally(script: Script, setup: Setup) -> None:
    graph = create_supervisor(
        [agent_of(script, SECOND)],
        model=ScriptedModel(script=script, speaker=FIRST),
        supervisor_name=FIRST,
        **(lean_options() if setup.lean else {}),
    )
    run_rally(graph, setup)


PEER = langgraph_peer(
    package="langgraph-supervisor",
    rally=rally,
    default_setting="create_supervisor in last-message mode, SqliteSaver",
    lean_setting="create_supervisor with a handoff tool that keeps the last turn, SqliteSaver",
    schedule=None,
    schedule_setting="the supervisor's model picks who runs; it takes no dependencies",
)
