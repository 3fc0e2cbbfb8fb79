"""Run a LangGraph graph, or any other `Runnable`, as an agent."""

from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl

from handrail.agents import memory, prompts, replies
from handrail.agents.replies import INTERRUPTED, MAX_REPAIRS, PLAN_FORMAT, BadReply
from handrail.agents.turn import Turn
from handrail.calls import TurnFailed, stop_reason
from handrail.models import Ask, Done, Failed, Json, Return, Stage

_ANSWER_KEYS = ("structured_response", "output")
_HOW_TO_FILL = (
    "handrail fills `messages`, shared keys, and those named like a handoff's fields, such as "
    "`brief`. For others, make the agent a function that invokes the graph"
)

RepairLoop = Generator[Any, Any, Return]
"""Yields a graph's inputs and is sent its outputs, so that sync and async calls can share it."""


class GraphAgent:
    """Fills a graph's input from the turn, and reads a return from the graph's output."""

    def __init__(self, graph: StateGraph[Any] | Runnable[Any, Any]) -> None:
        graph = graph.compile() if isinstance(graph, StateGraph) else graph
        self._graph = graph
        self._keys = _input_keys(graph)

    def __call__(self, turn: Turn) -> Return | Awaitable[Return]:
        handoff = turn.handoff
        available = {**turn.shared, **dict(handoff), "handoff": handoff, "inbox": turn.inbox}
        prompt = prompts.single_prompt(turn)
        if prompts.may_split(turn):
            prompt += f"\n\nTo delegate tasks, reply with JSON alone: {PLAN_FORMAT}"
        if self._keys is None:  # a chain, which takes text
            return run_graph(self._graph, turn, repair_loop(turn, prompt))
        inputs = {key: available[key] for key in self._keys if available.get(key) is not None}
        if "messages" in self._keys:
            inputs["messages"] = memory.opening_messages(turn, prompt)
        task_keys = {*available, *turn.roster.shared.names, "messages"}
        if turn.role.lane != "reviewer":
            task_keys.remove("output")  # a worker's graph puts its answer there
        gets_task = not task_keys.isdisjoint(self._keys)

        def fail_if_task_unseen() -> Failed | None:
            reason = f"the graph was not told its task: {_HOW_TO_FILL}"
            return None if gets_task or turn.was_accessed.is_set() else Failed(reason, retry=False)

        return run_graph(self._graph, turn, repair_loop(turn, inputs, fail_if_task_unseen))


def repair_loop(
    turn: Turn, inputs: Any, early_return: Callable[[], Return | None] = lambda: None
) -> RepairLoop:
    """Parse the graph's output, and send a bad reply back at most `MAX_REPAIRS` times.

    If `early_return` gives a return, that is used and the output is not read.
    """
    repairs = 0
    while True:
        output = yield _copy_inputs(inputs)
        is_chat = isinstance(inputs, dict) and "messages" in inputs and isinstance(output, dict)
        messages = output.get("messages") if is_chat else None
        last = messages[-1] if messages else None
        if isinstance(last, AIMessage) and stop_reason(last) == "pause_turn":
            inputs = {**inputs, "messages": messages}  # it goes on when it gets its reply back
            continue
        try:
            returned = early_return() or _parse_return(turn, inputs, output)
            if messages and isinstance(returned, Done | Ask):
                memory.remember(turn, messages)
            return returned
        except BadReply as error:
            if repairs == MAX_REPAIRS or not isinstance(inputs, dict) or "messages" not in inputs:
                raise
            repairs += 1
            history = [each for each in output["messages"] if not _is_blank(each)]
            history.append(HumanMessage(f"That reply was refused: {error.problem}."))
            inputs = {**inputs, "messages": history}


def _copy_inputs(inputs: Any) -> Any:
    """Copy the inputs, since a node may change them in place and `_changes` compares them."""
    if not isinstance(inputs, dict):
        return inputs
    return {key: value if key == "messages" else deepcopy(value) for key, value in inputs.items()}


def run_graph(
    graph: Runnable[Any, Any], turn: Turn, loop: RepairLoop, **configurable: object
) -> Return | Awaitable[Return]:
    """Run `loop` in this thread, or return a coroutine if part of the graph is async only."""
    outer = turn.config.get("configurable", {}) if turn.config else {}
    own = {"thread_id": turn.id, "checkpoint_ns": "", **configurable}
    config: RunnableConfig = {"configurable": outer | own}
    inputs, control = next(loop), RunControl()
    # A thread cannot be killed, but a drain stops the graph before its next node.
    turn.account.on_close.append(control.request_drain)
    options: Json = {"control": control} if isinstance(_unbound(graph), Pregel) else {}

    async def run_async(inputs: Any) -> Return:
        try:
            while True:
                with _explain_missing_keys(graph, inputs):
                    output = await graph.ainvoke(inputs, config, **options)
                inputs = loop.send(output)
        except StopIteration as finished:
            return cast(Return, finished.value)

    try:
        while not is_async_only(graph):
            with _explain_missing_keys(graph, inputs):
                output = graph.invoke(inputs, config, **options)
            inputs = loop.send(output)
    except StopIteration as finished:
        return cast(Return, finished.value)
    except NotImplementedError as error:
        if not needs_a_loop(error):
            raise
    return run_async(inputs)


@contextmanager
def _explain_missing_keys(graph: Runnable[Any, Any], inputs: Any) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        if not any(error.args == (key,) and key not in inputs for key in _input_keys(graph) or ()):
            raise
        raise TurnFailed(f"the graph's input has no {error}: {_HOW_TO_FILL}") from error


def _parse_return(turn: Turn, inputs: Any, output: Any) -> Return:
    answer = _find_answer(inputs, output, is_review=turn.role.lane == "reviewer")
    if isinstance(answer, Return):
        return answer
    if turn.role.lane == "reviewer":
        return replies.parse_verdict(answer)
    if prompts.may_split(turn) and (split := replies.parse_plan(answer)):
        return split
    if prompts.must_plan(turn):
        problem = f"there are no tasks yet. Delegate some, or reply with JSON: {PLAN_FORMAT}"
        raise BadReply(problem, answer)
    if turn.lease.stage == Stage.WORK:
        replies.validate_output(turn.role, answer)  # here, where the graph can still repair it
    updates = output.get("shared") if isinstance(output, dict) else None
    return Done(answer, shared=updates or {})


def _find_answer(inputs: Any, output: Any, *, is_review: bool) -> Any:
    if isinstance(output, dict) and isinstance(inputs, dict):
        if replies.is_interrupted(output):
            return Failed(INTERRUPTED)
        for key in _ANSWER_KEYS:
            # The work under review comes back unchanged, and must not be taken for the verdict.
            is_echo = (is_review or "messages" in output) and output.get(key) == inputs.get(key)
            if output.get(key) is not None and not is_echo:
                return output[key]
        messages = output.get("messages")
        if not messages or (isinstance(messages[-1], HumanMessage) and _changes(inputs, output)):
            return _changes(inputs, output)
        output = messages[-1]
    elif isinstance(inputs, str) and (output is None or not str(output).strip()):
        raise BadReply("the chain gave nothing")
    return replies.text_of(output) if isinstance(output, BaseMessage) else output


def _changes(inputs: Any, output: Json) -> Json:
    """Return the keys of a graph's final state that differ from its inputs."""
    own = {key: value for key, value in output.items() if key not in ("shared", "messages")}
    return {key: value for key, value in own.items() if key not in inputs or value != inputs[key]}


def _is_blank(message: BaseMessage) -> bool:
    """Return whether this is an empty reply, which providers refuse in a history."""
    return isinstance(message, AIMessage) and not (message.text or message.tool_calls)


def _input_keys(graph: Runnable[Any, Any]) -> list[str] | None:
    """Return the keys of the graph's input, or None if it is not a state graph."""
    builder = getattr(_unbound(graph), "builder", None)
    return None if builder is None else list(builder.schemas[builder.input_schema])


def _unbound(graph: Runnable[Any, Any]) -> object:
    return getattr(graph, "bound", graph)


def needs_a_loop(error: Exception) -> bool:
    """Recognise async-only middleware. It is hidden in a closure, so only calling it finds it."""
    return isinstance(error, NotImplementedError) and "Synchronous implementation" in str(error)


def is_async_only(part: Any) -> bool:
    inner: Iterable[Any] = ()
    if isinstance(part, Pregel):
        if any(node.timeout for node in part.nodes.values()):
            return True
        edges = getattr(getattr(part, "builder", None), "branches", {}).values()
        routers = [branch.path for branches in edges for branch in branches.values()]
        inner = [*(node.bound for node in part.nodes.values()), *routers]
    elif hasattr(part, "tools_by_name"):
        inner = part.tools_by_name.values()
    elif hasattr(part, "afunc") or hasattr(part, "coroutine"):
        return getattr(part, "func", None) is None
    return any(map(is_async_only, inner))
