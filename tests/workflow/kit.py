"""Small graphs for the tests of `Workflow`."""

import operator
import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

ROOT = Path(__file__).parents[2]


class State(TypedDict, total=False):
    count: int
    log: Annotated[list, operator.add]


class Counted(TypedDict):
    """The input of a subgraph that must not hand the parent's `log` back to its reducer."""

    count: int


def note(name, ran=None):
    """A node that adds its name to `log`, and to the list `ran`."""

    def node(state):
        if ran is not None:
            ran.append(name)
        return {"log": [name]}

    return node


def chain(*, schema=State, is_inner=False, **nodes):
    graph = StateGraph(schema, input_schema=Counted if is_inner else None)
    for name, node in nodes.items():
        graph.add_node(name, node)
    for source, target in pairwise([START, *nodes]):
        graph.add_edge(source, target)
    return graph


def inner(**nodes):
    return chain(is_inner=True, **nodes).compile()


def side_by_side(**nodes):
    graph = StateGraph(State)
    for name, node in nodes.items():
        graph.add_node(name, node).add_edge(START, name)
    return graph


def add_one(state):
    return {"count": state["count"] + 1}


def counter(until=None, node=add_one):
    """A loop of one node, which ends when the count reaches `until`."""
    graph = chain(add=node)
    return graph.add_conditional_edges(
        "add", lambda state: "__end__" if state["count"] == until else "add"
    )


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(program):
    """Run a program that must end by calling `die`."""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert ran.returncode == -signal.SIGKILL, ran.stderr
