"""A LangGraph graph as an agent: what goes in, what comes out, and two repairs in between."""

from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any, cast

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel

from handrail.agents import prompts
from handrail.agents.replies import PLAN, REPAIRS, BadReply, conforming, plan_in, verdict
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
        if prompts.may_split(turn):
            prompt += f"\n\nTo delegate tasks, reply with JSON alone: {PLAN}"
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


def drive(
    graph: Runnable[Any, Any], turn: Turn, talk: Exchange, **configurable: object
) -> Return | Awaitable[Return]:
    """In the turn's own thread, unless a part of the graph is only async."""
    config: RunnableConfig = {"configurable": {"thread_id": turn.id, **configurable}}
    given = next(talk)

    async def go_on_async(given: Any) -> Return:
        try:
            while True:
                given = talk.send(await graph.ainvoke(given, config))
        except StopIteration as finished:
            return cast(Return, finished.value)

    try:
        while not _is_async_only(graph):
            given = talk.send(graph.invoke(given, config))
    except StopIteration as finished:
        return cast(Return, finished.value)
    except NotImplementedError as error:
        # Middleware is hidden in a closure, and says so only when it is reached.
        if "Synchronous implementation" not in str(error):
            raise
    return go_on_async(given)


def _read(turn: Turn, given: Any, ended: Any) -> Return:
    answer = _answer(given, ended, is_review=turn.role.lane == "reviewer")
    if isinstance(answer, Return):
        return answer
    if turn.role.lane == "reviewer":
        return verdict(answer)
    if prompts.may_split(turn) and (split := plan_in(answer)):
        return split
    if prompts.must_plan(turn):
        raise BadReply(f"there are no tasks yet. Delegate some, or reply with JSON: {PLAN}", answer)
    output = conforming(turn.role, answer) if turn.lease.stage == Stage.WORK else answer
    updates = ended.get("shared") if isinstance(ended, dict) else None
    return Done(output, shared=updates or {})


def _answer(given: Any, ended: Any, *, is_review: bool) -> Any:
    if isinstance(ended, dict) and isinstance(given, dict):
        if ended.get("__interrupt__"):
            raise RuntimeError("the graph called interrupt(), which a turn cannot wait for")
        for key in _ANSWER_KEYS:
            # The work under review comes back as it went in, and must not pass for the verdict.
            is_echo = (is_review or "messages" in ended) and ended.get(key) == given.get(key)
            if ended.get(key) is not None and not is_echo:
                return ended[key]
        said = ended.get("messages")
        if not said or (isinstance(said[-1], HumanMessage) and _news(given, ended)):
            return _news(given, ended)
        ended = ended["messages"][-1]
    return _text(ended) if isinstance(ended, BaseMessage) else ended


def _news(given: Any, ended: Json) -> Json:
    """A graph's final state, without what it was given."""
    ours = {key: value for key, value in ended.items() if key not in ("shared", "messages")}
    return {key: value for key, value in ours.items() if key not in given or value != given[key]}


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
        edges = getattr(getattr(part, "builder", None), "branches", {}).values()
        inner = [node.bound for node in part.nodes.values()]
        inner = [*inner, *(branch.path for branches in edges for branch in branches.values())]
    elif hasattr(part, "tools_by_name"):
        inner = part.tools_by_name.values()
    elif hasattr(part, "afunc") or hasattr(part, "coroutine"):
        return getattr(part, "func", None) is None
    return any(map(_is_async_only, inner))
