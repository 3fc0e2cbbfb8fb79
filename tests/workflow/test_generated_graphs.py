"""Whatever a graph's shape, stopping, stepping, forking and replaying it do not change its result.

The reference is the same graph under plain LangGraph, with each answer given on the spot.
"""

import asyncio
import itertools
import operator
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import pytest
from hypothesis import HealthCheck, assume, example, given, settings, strategies as st
from langchain_core.messages import AIMessage
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from handrail import Limits, Workflow

pytestmark = pytest.mark.replays_itself

INPUT = {"latest": 7}
MOST_STEPS = 16
ONE_WAY = ("edge", "branch", "cycle", "goto")
SEVERAL_WAYS = ("fan out", "join", "send", "goto and send")


def overwrite(_, new):
    return new


class Given(TypedDict):
    latest: Annotated[int, overwrite]


class DictState(Given):
    log: Annotated[list, operator.add]
    names: Annotated[set, operator.or_]
    messages: Annotated[list, add_messages]


class ModelState(BaseModel):
    latest: Annotated[int, overwrite] = 0
    log: Annotated[list, operator.add] = []
    names: Annotated[set, operator.or_] = set()
    messages: Annotated[list, add_messages] = []


@dataclass(frozen=True)
class Node:
    leaves_by: str = "edge"
    """How the next nodes are chosen: from `ONE_WAY` or `SEVERAL_WAYS`, or "parent"."""
    reach: int = 1
    """How far away the other node is, for a way that needs one besides the next."""
    questions: int = 0
    is_async: bool = False
    is_deferred: bool = False
    subgraph: "Graph | None" = None
    invocations: int = 0
    """How often its function invokes the subgraph. With 0, the subgraph itself is the node."""

    @property
    def needs_loop(self):
        return self.is_async or bool(self.subgraph and self.subgraph.needs_loop)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    is_pydantic: bool = False

    @property
    def needs_loop(self):
        return any(node.needs_loop for node in self.nodes)


@st.composite
def graphs(draw, depth=0):
    # A command to the parent cancels the nodes beside it, so such a graph runs one at a time.
    goes_to_parent = depth > 0 and draw(st.sampled_from([False, False, True]))
    ways = ONE_WAY if goes_to_parent else ONE_WAY + SEVERAL_WAYS
    nodes = []
    for _ in range(draw(st.integers(1, 3) if depth else st.integers(2, 5))):
        has_subgraph = depth < 2 and draw(st.sampled_from([False, False, False, True]))
        subgraph = draw(graphs(depth + 1)) if has_subgraph else None
        is_led = goes_to_parent and subgraph and subgraph.nodes[-1].leaves_by == "parent"
        node = Node(
            leaves_by="edge" if is_led else draw(st.sampled_from(ways)),
            reach=draw(st.integers(1, 3)),
            questions=draw(st.sampled_from([0, 0, 0, 0, 1, 2])),
            is_async=draw(st.sampled_from([False] * 5 + [True])),
            is_deferred=draw(st.sampled_from([False] * 4 + [True])),
            subgraph=subgraph,
            invocations=draw(st.sampled_from([0, 0, 1, 2])) if has_subgraph else 0,
        )
        nodes.append(node)
    return Graph((*nodes, *[Node("parent")] * goes_to_parent), draw(st.booleans()))


# These are always tried, as a few generated graphs may miss what they have.
NESTED = Graph(
    (
        Node(subgraph=Graph((Node(subgraph=Graph((Node(questions=1),)), invocations=2),), True)),
        Node("goto", subgraph=Graph((Node(is_async=True), Node("parent"))), invocations=1),
        Node(questions=1),
    )
)
WIDE = Graph(
    (
        Node("join", questions=1),
        Node("goto and send", is_async=True),
        Node("cycle", questions=2),
        Node(is_deferred=True),
    ),
    is_pydantic=True,
)


def digest(state):
    """Return a number that changes with any value in the state, and with its type or order."""
    values = dict(state)
    said = [(type(each).__name__, each.id, each.content) for each in values["messages"]]
    return zlib.crc32(
        repr((values["latest"], values["log"], sorted(values["names"]), said)).encode()
    )


def answer_to(question):
    return [question["number"] % 100, question["index"]]


def build(graph, finished, ask=interrupt, path="", after_parent=END):
    """Compile a graph. Each of its functions adds `(path, digest)` to `finished` as it returns."""
    schema = ModelState if graph.is_pydantic else DictState
    builder = StateGraph(schema, input_schema=Given, output_schema=DictState)
    names = [f"n{place}" for place in range(len(graph.nodes))]

    def add(place, node):
        name, own_path = names[place], f"{path}{names[place]}"
        following, other = ((names + [END] * 4)[place + far] for far in (1, 1 + node.reach))
        inner = node.subgraph and build(node.subgraph, finished, ask, f"{own_path}/", following)

        def sends(state):
            if following == END:
                return []
            copies = range(digest(state) % 3)
            return [Send(following, schema(**dict(state) | {"latest": each})) for each in copies]

        def branch(state):
            return following if digest(state) % 2 else other

        def cycle(state):
            visits = sum(each.startswith(own_path) for each, _ in dict(state)["log"])
            return names[max(place + 1 - node.reach, 0)] if visits < 2 else following

        def inputs(state):
            return [{"latest": dict(state)["latest"] + each} for each in range(node.invocations)]

        def finish(state, outputs):
            number = digest(state)
            answers = [ask({"number": number, "index": each}) for each in range(node.questions)]
            number = zlib.crc32(repr((number, answers, list(map(digest, outputs)))).encode())
            update = {
                "latest": number,
                "log": [(own_path, number)],
                "names": {own_path},
                "messages": [AIMessage(str(number), id=f"message {number % 4}")],
            }
            finished.append((own_path, number))
            match node.leaves_by:
                case "goto":
                    return Command(update=update, goto=branch(state))
                case "goto and send":
                    return Command(update=update, goto=[other, *sends(state)])
                case "parent":
                    return Command(update=update, goto=after_parent, graph=Command.PARENT)
            return update

        def function(state):
            return finish(state, [inner.invoke(each) for each in inputs(state)])

        async def async_function(state):
            await asyncio.sleep(0)
            return finish(state, [await inner.ainvoke(each) for each in inputs(state)])

        is_subgraph = inner and not node.invocations
        action = inner if is_subgraph else async_function if node.needs_loop else function
        builder.add_node(name, action, defer=node.is_deferred, input_schema=schema)
        match node.leaves_by:
            case "branch" | "cycle" | "send":
                route = {"branch": branch, "cycle": cycle, "send": sends}[node.leaves_by]
                builder.add_conditional_edges(name, route)
            case "fan out":
                builder.add_edge(name, following).add_edge(name, other)
            case "join" if place + 3 < len(names):
                builder.add_edge(name, following).add_edge(name, names[place + 2])
                joins.append((names[place + 1 : place + 3], names[place + 3]))
            case "join" if place:
                joins.append((names[place - 1 : place + 1], following))
            case way if is_subgraph or way in ("edge", "join"):
                builder.add_edge(name, following)

    joins = []
    for place, node in enumerate(graph.nodes):
        add(place, node)
    for sources, target in joins:
        builder.add_edge(sources, target)
    return builder.add_edge(START, names[0]).compile()


@dataclass
class Reference:
    output: dict
    finished: Counter
    steps: int


def under_langgraph(graph):
    finished, supersteps, states = [], set(), []
    compiled = build(graph, finished, ask=answer_to)

    async def follow():
        chunks = compiled.astream(INPUT, stream_mode=["values", "debug"], subgraphs=True)
        async for namespace, mode, chunk in chunks:
            if mode == "values" and not namespace:
                states.append(chunk)
            elif (
                mode == "debug" and chunk["type"] == "task_result" and not chunk["payload"]["error"]
            ):
                supersteps.add((namespace, chunk["step"]))
                assume(len(supersteps) <= MOST_STEPS)

    asyncio.run(follow())
    return Reference(states[-1], Counter(finished), len(supersteps))


def answers_for(questions):
    return {each.id: answer_to(each.value) for each in questions}


def answered(result, resume):
    """Answer one question at a time, until the run waits for none."""
    while result.status == "waiting":
        result = resume(answers_for(result.questions[:1]))
    return result


def for_generated_graphs(examples):
    def decorate(check):
        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @example(NESTED)
        @example(WIDE)
        @given(graphs())
        def test(graph):
            with TemporaryDirectory() as folder:
                check(graph, under_langgraph(graph), Path(folder, "runs.db"))

        return test

    return decorate


@for_generated_graphs(10)
def test_a_run_that_is_capped_at_every_step_ends_as_under_langgraph(graph, expected, db):
    compiled = build(graph, finished := [])

    def flow():
        return Workflow(compiled, Limits(max_steps=1))

    def resume(answers):
        return flow().resume("run", db, answers=answers)

    result = flow().run(INPUT, db, "run")
    for cap in itertools.count(1):
        result = answered(result, resume)
        assert result.spend.steps == cap, result
        if result.status == "done":
            break
        assert (result.status, result.reason) == ("stopped", "max_steps")
        result = flow().resume("run", db, Limits(max_steps=cap + 1))

    assert result.output == expected.output
    assert Counter(finished) == expected.finished
    assert len(flow().open("run", db).steps) == cap == expected.steps
    assert flow().replay("run", db) == result
    assert Counter(finished) == expected.finished
    assert flow().rerun("run", db) == result


@for_generated_graphs(4)
def test_a_run_that_is_closed_after_every_step_ends_as_under_langgraph(graph, expected, db):
    compiled, numbers = build(graph, finished := []), []

    def flow():
        return Workflow(compiled)

    run = flow().start(INPUT, db, "run")
    while True:
        with run:
            step = run.step()
        if step:
            numbers.append(step.number)
        elif run.result.status != "waiting":
            break
        run = flow().open("run", db, answers={} if step else answers_for(run.result.questions))

    assert (run.result.status, run.result.output) == ("done", expected.output)
    assert Counter(finished) == expected.finished
    assert numbers == list(range(1, expected.steps + 1))
    assert flow().replay("run", db) == flow().rerun("run", db) == run.result


@for_generated_graphs(6)
def test_a_fork_at_any_step_of_a_stepped_run_ends_as_under_langgraph(graph, expected, db):
    finished = []
    flow = Workflow(build(graph, finished))
    run = flow.start(INPUT, db)
    steps = list(run)
    while run.result.status == "waiting":
        run.answer(answers_for(run.result.questions))
        steps += run
    assert (run.result.status, run.result.output) == ("done", expected.output)
    assert Counter(finished) == expected.finished
    assert len(steps) == expected.steps

    left = expected.finished.copy()
    for number, step in enumerate([None, *steps]):
        for name, updates in step.updates.items() if step else ():
            for update in updates if isinstance(updates, list) else [updates]:
                left -= Counter(each for each in update.get("log", ()) if each[0] == name)
        finished.clear()
        fork = run.fork(number, run_id=f"fork{number}")
        result = answered(
            fork.finish(), lambda answers, fork=fork: flow.resume(fork.run_id, db, answers=answers)
        )
        assert (result.status, result.output) == ("done", expected.output), (number, result)
        assert Counter(finished) <= left, number
        if number == len(steps) // 2:
            assert fork.replay() == fork.rerun() == result
