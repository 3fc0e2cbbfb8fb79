"""What a graph of the user's costs as a `Workflow`, beside the same graph on LangGraph's saver."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

from benchmarks.apart import apart, by_name
from benchmarks.calls.provider import GPT, serving
from benchmarks.calls.texts import prose
from benchmarks.cost import counting_graph
from benchmarks.work import AMPLE_TOKENS, new_db
from handrail import Limits, Workflow
from tests.provider import Reply

Graph = StateGraph[Any, Any, Any, Any]
Runner = Callable[[Graph, dict[str, Any], Path], dict[str, Any]]

_ROUNDS, _STEPS, _FEW_STEPS, _MANY_STEPS = 7, 300, 100, 1000
_TURNS, _QUESTION_BYTES, _REPLY_BYTES = 200, 100, 500
_ENOUGH_STEPS = 2000


def workflow_cost() -> dict[str, list[float]]:
    return by_name(apart(_beside_the_saver) for _ in range(_ROUNDS))


def workflow_growth() -> dict[str, list[float]]:
    return by_name(apart(_few_and_many_steps) for _ in range(_ROUNDS))


def workflow_storage() -> dict[str, dict[str, float]]:
    return {
        "Plain nodes": apart(_chat_with_plain_nodes),
        "A chat model": apart(_chat_with_a_model),
    }


def _as_workflow(graph: Graph, given: dict[str, Any], db: Path) -> dict[str, Any]:
    result = Workflow(graph, Limits(max_steps=_ENOUGH_STEPS, max_tokens=AMPLE_TOKENS)).run(
        given, db
    )
    assert result.status == "done", result
    return result.output


def _on_the_saver(graph: Graph, given: dict[str, Any], db: Path) -> dict[str, Any]:
    config = {"configurable": {"thread_id": "run"}, "recursion_limit": _ENOUGH_STEPS}
    with SqliteSaver.from_conn_string(str(db)) as saver:
        return graph.compile(saver).invoke(given, config, durability="sync")


_SIDES = {"workflow": _as_workflow, "saver": _on_the_saver}


def _beside_the_saver() -> dict[str, float]:
    """The sides take turns, so that a slow spell of the machine falls on both."""
    for run in _SIDES.values():
        _node_ms(run, 10)
    turns = by_name({side: _node_ms(run, _STEPS) for side, run in _SIDES.items()} for _ in range(3))
    return {side: fmean(samples) for side, samples in turns.items()}


def _few_and_many_steps() -> dict[str, float]:
    """Half of the short runs come before the long one, and half after it."""
    _node_ms(_as_workflow, 10)
    few = [_node_ms(_as_workflow, _FEW_STEPS) for _ in range(3)]
    many = _node_ms(_as_workflow, _MANY_STEPS)
    few += [_node_ms(_as_workflow, _FEW_STEPS) for _ in range(3)]
    return {"few": fmean(few), "many": many}


def _node_ms(run: Runner, steps: int) -> float:
    graph = counting_graph(steps)
    with new_db() as db:
        began = time.process_time()
        output = run(graph, {"number": 0}, db)
        cpu = time.process_time() - began
    assert output == {"number": steps}
    return 1000 * cpu / steps


def _chat_with_plain_nodes() -> dict[str, float]:
    return _chat(lambda messages: AIMessage(prose(_REPLY_BYTES, len(messages))))


def _chat_with_a_model() -> dict[str, float]:
    from langchain_openai import ChatOpenAI

    with serving(lambda request: Reply(prose(_REPLY_BYTES, len(request["messages"])))) as bill:
        figures = _chat(ChatOpenAI(model=GPT, use_responses_api=False).invoke)
    assert len(bill) == len(_SIDES) * _TURNS
    return figures


def _chat(reply_to: Callable[[list[AnyMessage]], AnyMessage]) -> dict[str, float]:
    """Return each side's bytes, and its CPU a node."""

    def user(state: MessagesState) -> MessagesState:
        return {"messages": [HumanMessage(prose(_QUESTION_BYTES, len(state["messages"])))]}

    def assistant(state: MessagesState) -> MessagesState:
        return {"messages": [reply_to(state["messages"])]}

    def route(state: MessagesState) -> str:
        return END if len(state["messages"]) == 2 * _TURNS else "user"

    graph = StateGraph(MessagesState).add_sequence([user, assistant]).add_edge(START, "user")
    graph.add_conditional_edges("assistant", route)
    figures = {}
    for side, run in _SIDES.items():
        with new_db() as db:
            began = time.process_time()
            messages = run(graph, {"messages": []}, db)["messages"]
            figures[f"{side} ms"] = 1000 * (time.process_time() - began) / len(messages)
            figures[f"{side} kb"] = sum(file.stat().st_size for file in db.parent.iterdir()) / 1000
        assert len(messages) == 2 * _TURNS
    return figures | {"text kb": sum(len(each.text.encode()) for each in messages) / 1000}
