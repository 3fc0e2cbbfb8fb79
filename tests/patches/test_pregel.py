"""These fail when LangGraph's loop stops doing something that our hooks in it rely on."""

import asyncio
from contextvars import copy_context

import pytest
from langgraph.config import get_store
from langgraph.graph import START
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from handrail.patches import pregel, runnable_config
from tests.workflow.kit import chain, inner, note


class Spy:
    """A parent and a watcher that notes what it is told."""

    def __init__(self, begin=lambda loop: None):
        self.seen, self.loops, self._begin = [], [], begin

    def watch(self, loop):
        self.loops.append(loop)
        self._begin(loop)
        return self

    def before_superstep(self):
        pass

    async def run_node(self, task):
        task.give_answers([("answer", False)])
        value = await task.run(self)
        self.seen.append((task.name, task.goto))
        return value

    def finish_superstep(self, apply_writes):
        apply_writes()
        self.seen.append("superstep")

    def invoke(self, graph, is_async=False):
        def call():
            pregel.switch_on(self)
            given = {"count": 0}
            return asyncio.run(graph.ainvoke(given)) if is_async else graph.invoke(given)

        return copy_context().run(call)


@pytest.mark.parametrize("is_async", [False, True])
def test_each_graph_node_and_superstep_comes_through_the_hooks(is_async):
    up = inner(up=lambda state: Command(graph=Command.PARENT, goto="ask"))
    graph = chain(outer=up).add_node("ask", lambda state: {"log": [interrupt("?")]})
    assert (spy := Spy()).invoke(graph.compile(), is_async)["log"] == ["answer"]
    starts = [(START, []), "superstep"] * 2
    assert spy.seen == [
        *starts,
        ("outer", [("branch:to:ask", None)]),
        "superstep",
        ("ask", []),
        "superstep",
    ]
    assert [loop.is_subgraph for loop in spy.loops] == [False, True]


def test_the_channels_alone_say_which_node_is_next():
    values, graph = {"log": ["earlier"], "branch:to:b": None}, chain(a=note("a"), b=note("b"))
    spy = Spy(lambda loop: loop.restore(values, (loop.checkpoint[0], 1, ["branch:to:b"])))
    assert spy.invoke(graph.compile()) == {"log": ["earlier", "b"]}


def test_the_hooks_do_nothing_to_a_graph_outside_a_turn():
    (spy := Spy()).invoke(graph := chain(a=note("a")).compile())
    spy.seen.clear()
    assert (graph.invoke({}), spy.seen) == ({"log": ["a"]}, [])


def test_the_store_in_a_config_replaces_a_graphs_own_unless_it_is_for_an_agent():
    own = InMemoryStore()
    agent = chain(a=lambda state: {"log": [get_store() is own]}).compile(store=own)

    def outer(state, config):
        given = runnable_config.for_an_agent(config, {})
        runnable_config.set_config(None)
        return {"log": agent.invoke({}, config)["log"] + agent.invoke({}, given)["log"]}

    assert chain(outer=outer).compile().invoke({})["log"] == [False, True]
    assert Pregel._defaults.__module__ == runnable_config.__name__
