"""Subgraphs that one node invokes side by side finish their running nodes when the graph stops."""

import asyncio

import pytest
from langgraph.types import interrupt

from handrail import Limits, Workflow, current_turn
from tests.workflow.kit import chain, inner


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
