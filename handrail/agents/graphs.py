"""A LangGraph graph as an agent: what goes in, what comes out, and two repairs in between."""

from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl

from handrail.agents import prompts
from handrail.agents.replies import (
    INTERRUPTED,
    PLAN,
    REPAIRS,
    BadReply,
    conforming,
    is_interrupted,
    plan_in,
    text_of,
    verdict,
)
from handrail.agents.turn import Turn
from handrail.calls import TurnFailed
from handrail.errors import InputError
from handrail.models import Done, Failed, Json, Return, Stage

_ANSWER_KEYS = ("structured_response", "output")
_HOW_TO_FILL = (
    "handrail fills `messages`, shared keys, and those named like a handoff's fields, such as "
    "`brief`. For others, make the agent a function that invokes the graph"
)

Exchange = Generator[Any, Any, Return]
"""Yields each input for the graph, is sent the graph's output, and returns the turn's return."""


class GraphAgent:
    """The user's own agent or compiled graph, unchanged."""

    def __init__(self, role_id: str, graph: Runnable[Any, Any]) -> None:
        bare = _bare(graph)
        # Such a pause leaves no mark on the state, which would pass for the finished work.
        if isinstance(bare, Pregel) and (bare.interrupt_before_nodes or bare.interrupt_after_nodes):
            raise InputError(
                f"role {role_id!r}: its graph is compiled to pause, which a turn cannot wait for; "
                "return an Ask, or give the task `approval`"
            )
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
            return converse(self._graph, turn, exchange(turn, prompt))
        given = {key: offered[key] for key in self._keys if offered.get(key) is not None}
        if "messages" in self._keys:
            given["messages"] = [HumanMessage(prompt)]
        telling = {*offered, *turn.roster.shared.names, "messages"}
        if turn.role.lane != "reviewer":
            telling.remove("output")  # that is where its answer goes
        is_told = not telling.isdisjoint(self._keys)

        def if_it_never_knew() -> Failed | None:
            said = f"the graph was not told its task: {_HOW_TO_FILL}"
            return None if is_told or turn.reached.is_set() else Failed(said, retry=False)

        return converse(self._graph, turn, exchange(turn, given, if_it_never_knew))


def exchange(
    turn: Turn, given: Any, ending: Callable[[], Return | None] = lambda: None
) -> Exchange:
    repairs = 0
    while True:
        ended = yield _to_spare(given)
        try:
            return ending() or _read(turn, given, ended)
        except BadReply as bad:
            if repairs == REPAIRS or not isinstance(given, dict) or "messages" not in given:
                raise
            repairs += 1
            said = [each for each in ended["messages"] if not _is_blank(each)]
            given = {**given, "messages": [*said, HumanMessage(f"That will not do: {bad.fault}.")]}


def _to_spare(given: Any) -> Any:
    """A node may change its input in place, and what it changed is found by comparing."""
    if not isinstance(given, dict):
        return given
    return {key: value if key == "messages" else deepcopy(value) for key, value in given.items()}


def converse(
    graph: Runnable[Any, Any], turn: Turn, talk: Exchange, **configurable: object
) -> Return | Awaitable[Return]:
    """In the turn's own thread, unless a part of the graph is only async."""
    config: RunnableConfig = {"configurable": {"thread_id": turn.id, **configurable}}
    given, control = next(talk), RunControl()
    # A thread cannot be ended, but its graph can be kept from the next node.
    turn.account.on_close.append(control.request_drain)
    how: Json = {"control": control} if isinstance(_bare(graph), Pregel) else {}

    async def go_on_async(given: Any) -> Return:
        try:
            while True:
                with _naming_unfilled_keys(graph, given):
                    ended = await graph.ainvoke(given, config, **how)
                given = talk.send(ended)
        except StopIteration as finished:
            return cast(Return, finished.value)

    try:
        while not _is_async_only(graph):
            with _naming_unfilled_keys(graph, given):
                ended = graph.invoke(given, config, **how)
            given = talk.send(ended)
    except StopIteration as finished:
        return cast(Return, finished.value)
    except NotImplementedError as error:
        # Middleware is hidden in a closure, and says so only when it is reached.
        if "Synchronous implementation" not in str(error):
            raise
    return go_on_async(given)


@contextmanager
def _naming_unfilled_keys(graph: Runnable[Any, Any], given: Any) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        if not any(error.args == (key,) and key not in given for key in _input_keys(graph) or ()):
            raise
        raise TurnFailed(f"the graph's input has no {error}: {_HOW_TO_FILL}") from error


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
    if turn.lease.stage == Stage.WORK:
        conforming(turn.role, answer)  # here, a misfit can still be repaired
    updates = ended.get("shared") if isinstance(ended, dict) else None
    return Done(answer, shared=updates or {})


def _answer(given: Any, ended: Any, *, is_review: bool) -> Any:
    if isinstance(ended, dict) and isinstance(given, dict):
        if is_interrupted(ended):
            return Failed(INTERRUPTED)
        for key in _ANSWER_KEYS:
            # The work under review comes back as it went in, and must not pass for the verdict.
            is_echo = (is_review or "messages" in ended) and ended.get(key) == given.get(key)
            if ended.get(key) is not None and not is_echo:
                return ended[key]
        said = ended.get("messages")
        if not said or (isinstance(said[-1], HumanMessage) and _news(given, ended)):
            return _news(given, ended)
        ended = ended["messages"][-1]
    elif isinstance(given, str) and (ended is None or not str(ended).strip()):
        raise BadReply("the chain gave nothing")
    return text_of(ended) if isinstance(ended, BaseMessage) else ended


def _news(given: Any, ended: Json) -> Json:
    """A graph's final state, without what it was given."""
    ours = {key: value for key, value in ended.items() if key not in ("shared", "messages")}
    return {key: value for key, value in ours.items() if key not in given or value != given[key]}


def _is_blank(message: BaseMessage) -> bool:
    """Providers refuse a history that holds a reply with nothing in it."""
    return isinstance(message, AIMessage) and not (message.text or message.tool_calls)


def _input_keys(graph: Runnable[Any, Any]) -> list[str] | None:
    builder = getattr(_bare(graph), "builder", None)
    return None if builder is None else list(builder.schemas[builder.input_schema])


def _bare(graph: Runnable[Any, Any]) -> object:
    return getattr(graph, "bound", graph)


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
