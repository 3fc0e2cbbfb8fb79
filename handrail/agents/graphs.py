"""A LangGraph graph as an agent: what goes in, what comes out, and two repairs in between."""

from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel

from handrail.agents import prompts
from handrail.agents.replies import REPAIRS, BadReply, conforming, verdict
from handrail.agents.turn import Turn
from handrail.metering import was_cut_off
from handrail.state import Done, Json, Return, Stage

_ANSWER_KEYS = ("structured_response", "output")

Exchange = Generator[Any, Any, Return]
"""Yields each input for the graph, is sent the graph's output, and returns the turn's return."""


class GraphAgent:
    """The user's own agent or compiled graph, unchanged."""

    def __init__(self, graph: Runnable[Any, Any]) -> None:
        self._graph = graph
        self._keys = _input_keys(graph)

    def __call__(self, turn: Turn) -> Return | Awaitable[Return]:
        offered = {
            **turn.shared,
            **dict(turn.handoff),
            "handoff": turn.handoff,
            "inbox": turn.inbox,
        }
        prompt = f"{prompts.system_prompt(turn)}\n\n{prompts.request(turn)}"
        if self._keys is None:  # a chain, which takes text
            return drive(self._graph, turn, exchange(turn, prompt))
        given = {key: offered[key] for key in self._keys if offered.get(key) is not None}
        if "messages" in self._keys:
            given["messages"] = [HumanMessage(prompt)]
        return drive(self._graph, turn, exchange(turn, given))


def exchange(
    turn: Turn, given: Any, ending: Callable[[], Return | None] = lambda: None
) -> Exchange:
    repairs = 0
    while True:
        ended = yield given
        try:
            return ending() or _read(turn, given, ended)
        except BadReply as bad:
            if repairs == REPAIRS or not isinstance(given, dict) or "messages" not in given:
                raise
            repairs += 1
            said = [each for each in ended["messages"] if not _is_blank(each)]
            given = {**given, "messages": [*said, HumanMessage(f"That will not do: {bad.fault}.")]}


def drive(graph: Runnable[Any, Any], turn: Turn, talk: Exchange) -> Return | Awaitable[Return]:
    """In the turn's own thread, unless the graph has a node or a tool that is only async."""
    config: RunnableConfig = {"configurable": {"thread_id": turn.id}}

    async def run_async() -> Return:
        try:
            given = next(talk)
            while True:
                given = talk.send(await graph.ainvoke(given, config))
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    if _is_async_only(graph):
        return run_async()
    try:
        given = next(talk)
        while True:
            given = talk.send(graph.invoke(given, config))
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def _read(turn: Turn, given: Any, ended: Any) -> Return:
    answer = _answer(given, ended)
    if isinstance(answer, Return):
        return answer
    if turn.role.lane == "reviewer":
        return verdict(answer)
    if prompts.must_plan(turn):
        raise BadReply("there are no tasks yet, so delegate some", answer)
    output = conforming(turn.role, answer) if turn.lease.stage == Stage.WORK else answer
    updates = ended.get("shared") if isinstance(ended, dict) else None
    return Done(output, shared=updates or {})


def _answer(given: Any, ended: Any) -> Any:
    if isinstance(ended, dict) and isinstance(given, dict):
        if ended.get("__interrupt__"):
            raise RuntimeError("the graph called interrupt(), which a turn cannot wait for")
        for key in _ANSWER_KEYS:
            is_echo = "messages" in ended and ended.get(key) is given.get(key)
            if ended.get(key) is not None and not is_echo:
                return ended[key]
        if not ended.get("messages"):
            return _news(given, ended)
        ended = ended["messages"][-1]
    return _text(ended) if isinstance(ended, BaseMessage) else ended


def _news(given: Any, ended: Json) -> Json:
    """A graph's final state, without what it was given."""
    return {k: v for k, v in ended.items() if k != "shared" and (k not in given or v != given[k])}


def _text(reply: BaseMessage) -> str:
    if was_cut_off(reply):
        raise BadReply("the reply was cut off at its token limit; give a shorter one", reply.text)
    if isinstance(reply, AIMessage) and reply.invalid_tool_calls:
        raise BadReply("a tool call was malformed", reply.invalid_tool_calls)
    if not reply.text.strip() or isinstance(reply, HumanMessage):
        raise BadReply("the reply was empty")
    return str(reply.text)


def _is_blank(message: BaseMessage) -> bool:
    """Providers refuse a history that holds a reply with nothing in it."""
    return isinstance(message, AIMessage) and not (message.text or message.tool_calls)


def _input_keys(graph: Runnable[Any, Any]) -> list[str] | None:
    builder = getattr(getattr(graph, "bound", graph), "builder", None)
    return None if builder is None else list(builder.schemas[builder.input_schema])


def _is_async_only(part: Any) -> bool:
    inner: Iterable[Any] = ()
    if isinstance(part, Pregel):
        inner = (node.bound for node in part.nodes.values())
    elif hasattr(part, "tools_by_name"):
        inner = part.tools_by_name.values()
    elif hasattr(part, "afunc") or hasattr(part, "coroutine"):
        return getattr(part, "func", None) is None
    return any(map(_is_async_only, inner))
