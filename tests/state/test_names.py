"""Names that mean something to LangGraph mean nothing in a run."""

from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from handrail import Role, Team
from handrail.reducers import append, delta
from tests.kit import goal

CHAT = {"role": "user", "content": "Hello"}


@pytest.mark.parametrize("name", ["developer", "user", "role", "type", "value", "__interrupt__"])
def test_a_role_or_a_task_may_have_any_of_them(name):
    crew = Team([Role(id=name, agent=lambda turn: [CHAT])])
    graph, config = crew.graph().compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    results = crew.run(goal(name)), graph.invoke({"goal": goal(name).to_json()}, config)["result"]
    assert [result.tasks[name].output for result in results] == [[CHAT], [CHAT]]


def test_the_one_that_would_overwrite_the_state_is_refused():
    with pytest.raises(ValueError, match="reserves the name '__overwrite__'"):
        Role(id="__overwrite__", agent=print)


def test_a_delta_key_keeps_its_dicts_and_a_messages_key_still_gets_ids():
    class State(MessagesState):
        log: Annotated[list[dict], delta(append)]

    graph = StateGraph(State).add_node("a", lambda state: {"log": [CHAT], "messages": [CHAT]})
    [update] = graph.add_edge(START, "a").compile().stream({}, stream_mode="updates")
    assert update["a"]["log"] == [CHAT] and update["a"]["messages"][0]["id"]
