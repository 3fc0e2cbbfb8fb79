"""A plain LangGraph graph, whose nodes call the model themselves."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Annotated, TypedDict

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send

from .on_langgraph import ScriptedModel, langgraph_peer, run_rally
from .peer import Setup, Task
from .scripts import FIRST, GOAL, PARTNER, Script


def rally(script: Script, setup: Setup) -> None:
    def speak(model: ScriptedModel, state: MessagesState) -> Command:
        said = {"messages": [model.invoke(state["messages"])]}
        receiver = PARTNER[model.speaker]
        if setup.lean:
            return Command(goto=Send(receiver, said))
        return Command(goto=receiver, update=said)

    graph = StateGraph(MessagesState)
    for name in PARTNER:
        graph.add_node(name, partial(speak, ScriptedModel(script=script, speaker=name)))
    run_rally(graph.add_edge(START, FIRST), setup)


class Progress(TypedDict):
    done: Annotated[set[str], operator.or_]


def schedule(script: Script, tasks: Sequence[Task], lanes: int) -> None:
    models = {task["id"]: ScriptedModel(script=script, speaker=task["id"]) for task in tasks}

    # Sending all that is ready leaves fewer lanes idle than sending one task for each lane.
    def dispatch(progress: Progress) -> Command:
        done = progress["done"]
        ready = [task for task in tasks if task["id"] not in done and done >= set(task["after"])]
        return Command(goto=[Send("work", task) for task in ready])

    def work(task: Task) -> Progress:
        models[task["id"]].invoke(GOAL)
        return {"done": {task["id"]}}

    graph = StateGraph(Progress).add_node(dispatch).add_node(work)
    graph.add_edge(START, "dispatch").add_edge("work", "dispatch")
    graph.compile().invoke({"done": set()}, {"max_concurrency": lanes})


PEER = langgraph_peer(
    package="langgraph",
    rally=rally,
    default_setting="two nodes on MessagesState, SqliteSaver",
    lean_setting="two nodes that Send only the last message, SqliteSaver",
    schedule=schedule,
    schedule_setting="Send all that is ready, in waves, with max_concurrency",
)
