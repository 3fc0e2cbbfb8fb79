"""Small graphs of a user's, for the tests of how their runs are shown."""

import operator
from typing import Annotated

from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt

from handrail.testing import ScriptedModel


class State(MessagesState, total=False):
    count: int
    notes: Annotated[list, operator.add]


FIRST = {"messages": [("user", "Write about owls")], "count": 0}


def count(state):
    return {"count": state["count"] + 1}


def essay():
    """`writer` makes two drafts, and then the subgraph `review` reads them and asks a person."""
    model = ScriptedModel(lambda call: f"Draft {len(call.messages)}", model_name="gpt-4o")

    def write(state):
        return {"messages": [model.invoke(state["messages"])], **count(state)}

    review = StateGraph(State).add_node("read", lambda state: {"notes": ["read"]})
    review.add_node("ask", lambda state: {"notes": [interrupt("Publish it?")]})
    review.add_edge(START, "read").add_edge("read", "ask")
    graph = StateGraph(State).add_node("writer", write).add_node("review", review.compile())
    graph.add_conditional_edges("writer", lambda s: "writer" if s["count"] < 2 else "review")
    return graph.add_edge(START, "writer").add_edge("review", END)


def chain(**nodes):
    return StateGraph(State).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))
