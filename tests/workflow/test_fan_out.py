"""What runs side by side finishes when the graph stops, and its work is in the result."""

import asyncio
import threading

import pytest
from langgraph.types import interrupt

from handrail import Limits, Workflow, current_turn
from tests.kit import PATIENCE
from tests.workflow.kit import chain, inner, note, side_by_side


async def with_gather(*branches):
    await asyncio.gather(*branches)


async def with_a_task_group(*branches):
    async with asyncio.TaskGroup() as group:
        for branch in branches:
            group.create_task(branch)


def spend():
    with current_turn().reserve(tokens=100):
        return {}


STOPS = {
    "max_tokens": (spend, Limits(max_tokens=50)),
    "max_steps": (dict, Limits(max_steps=1)),
    "node_failed": (lambda: 1 / 0, Limits()),
    None: (lambda: interrupt("Go on?"), Limits()),
}


@pytest.mark.parametrize(
    ("fan_out", "reason"),
    [*((with_gather, each) for each in STOPS), (with_a_task_group, "max_tokens")],
)
def test_a_branch_that_stops_the_graph_lets_the_other_finish_its_node(fan_out, reason):
    ran, (stop, limits) = [], STOPS[reason]
    has_begun, has_stopped = asyncio.Event(), asyncio.Event()

    async def slow(state):
        has_begun.set()
        await has_stopped.wait()
        await asyncio.sleep(0.2)  # a graph that does not wait for it ends meanwhile
        ran.append("slow")

    async def stopping(state):
        await has_begun.wait()
        has_stopped.set()
        stop()

    async def fan(state):
        first = inner(slow=slow, later=lambda state: ran.append("later"))
        second = inner(stopping=stopping, later=lambda state: {})
        await fan_out(first.ainvoke({}), second.ainvoke({}))

    result = Workflow(chain(fan=fan), limits).run({})
    assert (result.reason, ran) == (reason, ["slow"])


@pytest.mark.conformance
@pytest.mark.parametrize("reason", ["max_tokens", None])
def test_the_output_so_far_has_the_finished_nodes_of_an_unfinished_step(reason, db):
    (stop, limits), done = STOPS[reason], {"a": threading.Event(), "c": threading.Event()}

    def working(name):
        return lambda state: done[name].set() or note(name)(state)

    def stopping(state):
        assert all(each.wait(PATIENCE) for each in done.values())
        stop()
        return {"log": ["b"]}

    flow = Workflow(side_by_side(c=working("c"), b=stopping, a=working("a")), limits)
    result = flow.run({"log": ["first"]}, db, "run")
    assert (result.reason, result.output) == (reason, {"log": ["first", "a", "c"]})
    assert flow.open("run", db).state.values == flow.rerun("run", db).output == result.output
    answers = {each.id: "yes" for each in result.questions}
    ended = flow.resume("run", db, Limits(max_tokens=500), answers=answers)
    assert ended.output == {"log": ["first", "a", "b", "c"]}


def test_a_cap_that_is_set_to_none_is_lifted():
    graph = chain(a=lambda state: spend())
    assert Workflow(graph, Limits(max_tokens=50)).run({}, "db", "r").reason == "max_tokens"
    assert Workflow(graph).resume("r", "db").reason == "max_tokens"
    assert Workflow(graph, Limits(max_tokens=None)).resume("r", "db").status == "done"
