"""`add_gate` and `add_cap`: gates and caps for a plain LangGraph graph, with no runtime.

An edge does not write to the state. So each adds a node after the user's node, which keeps the
count, and a conditional edge that leads on from there.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, get_type_hints

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._runnable import RunnableCallable, coerce_to_runnable
from langgraph.graph import END, START, StateGraph
from langgraph.graph._branch import BranchSpec
from langgraph.graph.state import _pick_mapper
from langgraph.types import Send

from handrail.errors import InputError
from handrail.graph.gated_keys import (
    COUNTS,
    Counts,
    Graph,
    PrivateState,
    Values,
    counts_of,
    counts_update,
    feedback_update,
    require_keys,
    reset_at_start,
)
from handrail.graph.same_work import fingerprint, is_repeat


def add_gate(
    graph: Graph,
    node: str,
    gate: Callable[..., str | Awaitable[str | None] | None],
    *,
    then: str = END,
    otherwise: str = END,
    max_attempts: int = 3,
    work: Callable[[Any], object] | None = None,
) -> None:
    """Judge a node's work, and run the node again with feedback until the work is admitted.

    Call this in place of `graph.add_edge(node, then)`. It adds the node `{node}_gate`, and a
    conditional edge from there.

    Args:
        graph: A `StateGraph` that is not compiled yet. Its state needs the keys of `GatedState`.
        node: The name of the node whose work is judged.
        gate: Takes the state, and returns None to admit the work or a string to refuse it. The
            string is added to `feedback`. A gate may be async, and may call `interrupt`.
        then: Where the graph goes when the work is admitted.
        otherwise: Where the graph goes when the gate gives up. `stop_reason` is then
            `max_attempts`, or `repeat` if the gate has refused the same work twice.
        max_attempts: The gate gives up at this many refusals. The count starts again once the
            work is admitted or given up.
        work: Takes the state, and returns what is compared to notice the same work. By default
            that is the whole state, and of a list that grows, the items that were added.

    Example:
        >>> from langgraph.graph import END, START, StateGraph
        >>> from handrail.graph import add_gate
        >>> from handrail.state import GatedState
        >>> class State(GatedState):
        ...     draft: str
        >>> def has_sources(state):
        ...     return None if "Sources" in state["draft"] else "Name your sources."
        >>> graph = StateGraph(State).add_node("writer", lambda state: {"draft": "Owls hunt."})
        >>> add_gate(graph.add_edge(START, "writer"), "writer", has_sources, then=END)
        >>> graph.compile().invoke({})["stop_reason"]
        'repeat'
    """
    _check_arguments(graph, node, "max_attempts", max_attempts, then=then, otherwise=otherwise)
    require_keys(graph, "feedback", "stop_reason")
    if then != END and (node, then) in graph.edges:
        raise InputError(
            f"the edge from {node!r} to {then!r} would take refused work past the gate. "
            "Remove that add_edge: add_gate takes its place"
        )
    function, name = _UserFunction(graph, gate), f"{node}_gate"

    def work_in(values: Values) -> Values:
        if work:
            return {"work": work(function.state(values))}
        not_work = {"feedback", "stop_reason", COUNTS, *graph.managed}
        return {key: value for key, value in values.items() if key not in not_work}

    def record(values: Values, reason: object) -> Values:
        if reason is None:
            return counts_update(graph, values, node, Counts())
        if not isinstance(reason, str):
            raise InputError(
                f"the gate on {node!r} returned {reason!r}. Return None to admit the work, or a "
                "string that says what is wrong with it"
            )
        refused, latest = counts_of(values, node).get("refused", []), work_in(values)
        if is_repeat(latest, refused):
            counts = Counts(stop_reason="repeat")
        elif len(refused) + 1 >= max_attempts:
            counts = Counts(stop_reason="max_attempts")
        else:
            counts = Counts(refused=[*refused, fingerprint(latest)])
        return feedback_update(graph, values, reason) | counts_update(graph, values, node, counts)

    def choose(values: Values) -> str:
        counts = counts_of(values, node)
        if "stop_reason" in counts:
            return otherwise
        return node if "refused" in counts else then

    graph.add_node(name, function.followed_by(record), input_schema=function.input_schema)
    graph.add_edge(node, name)
    graph.add_conditional_edges(name, choose, [then, node, otherwise])
    reset_at_start(graph, COUNTS, "feedback", "stop_reason")


def add_cap(
    graph: Graph,
    node: str,
    route: Callable[..., Any] | Runnable[Any, Any],
    path_map: dict[Hashable, str] | list[str] | None = None,
    *,
    max_visits: int,
    otherwise: str = END,
) -> None:
    """Add conditional edges from a node, with a limit on how often the node runs.

    Call this in place of `graph.add_conditional_edges(node, route, path_map)`. It adds the nodes
    `{node}_cap`, which counts the visits, and `{node}_max_visits`, which sets `stop_reason`.

    Args:
        graph: A `StateGraph` that is not compiled yet. Its state needs the key `stop_reason`.
        node: The name of the node that the edges start from.
        route: Takes the state, and returns a node's name, a `Send`, or a list of them. It may be
            async.
        path_map: The nodes that `route` may choose, or a dict from its answers to nodes. As in
            LangGraph, the drawing needs either this or a `Literal` return type on `route`.
        max_visits: How often the node may run in one invocation. After its last visit, `route`
            is followed only if it leaves the loop.
        otherwise: Where the graph goes in place of staying in the loop. `stop_reason` is then
            `max_visits`.

    Example:
        >>> from langgraph.graph import START, StateGraph
        >>> from handrail.graph import add_cap
        >>> from handrail.state import GatedState
        >>> graph = StateGraph(GatedState).add_node("editor", lambda state: print("Once more."))
        >>> add_cap(graph.add_edge(START, "editor"), "editor", lambda state: "editor", max_visits=2)
        >>> graph.compile().invoke({})["stop_reason"]
        Once more.
        Once more.
        'max_visits'
    """
    _check_arguments(graph, node, "max_visits", max_visits, otherwise=otherwise)
    require_keys(graph, "stop_reason")
    function = _UserFunction(graph, route, path_map)
    name, stop_name, ends = f"{node}_cap", f"{node}_max_visits", function.ends

    def count(state: Values) -> Values:
        visits = counts_of(state, node).get("visits", 0) + 1
        return counts_update(graph, state, node, Counts(visits=visits))

    def stop(state: Values) -> Values:
        # If `otherwise` leads back to the node, that visit is a last one too.
        counts = Counts(visits=max_visits - 1, stop_reason="max_visits")
        return counts_update(graph, state, node, counts)

    def choose(values: Values, answer: Any) -> Any:
        visits = counts_of(values, node)["visits"]
        if visits < max_visits:
            return answer
        answers: Iterable[Any] = answer if isinstance(answer, list | tuple) else [answer]
        targets = {
            each.node if isinstance(each, Send) else ends.get(each, each) for each in answers
        }
        # Past the limit, the graph has come back in a way that its edges do not show.
        stays = targets - {END} if visits > max_visits else _may_reach(graph, targets, node)
        return stop_name if stays else answer

    # With no path map, only `destinations` can show the way out in a drawing.
    drawn = None if ends else (stop_name,)
    graph.add_node(name, count, input_schema=function.input_schema, destinations=drawn)
    graph.add_node(stop_name, stop, input_schema=function.input_schema)
    graph.add_edge(node, name).add_edge(stop_name, otherwise)
    paths = {**ends, stop_name: stop_name} if ends else None
    graph.add_conditional_edges(name, function.followed_by(choose), paths)
    reset_at_start(graph, COUNTS, "stop_reason")


def _check_arguments(graph: object, node: str, limit_name: str, limit: int, **targets: str) -> None:
    """Whether the nodes exist is left to `compile`, as they may be added later."""
    if not isinstance(graph, StateGraph):
        raise InputError(
            f"graph is a {type(graph).__name__}. Give the StateGraph, and compile it afterwards"
        )
    if type(limit) is not int or limit < 1:
        raise InputError(f"{limit_name} is {limit!r}. Give a whole number, 1 or more")
    for argument, name in {"node": node, **targets}.items():
        if not isinstance(name, str) or name == START or (argument, name) == ("node", END):
            raise InputError(f"{argument} is {name!r}. Give the name of one of your nodes")
    if {(node, f"{node}_gate"), (node, f"{node}_cap")} & graph.edges:
        raise InputError(
            f"{node!r} has a gate or a cap already, and a second would take work past the first. "
            "Join two gates into one function with `or`, and put a cap on the node after a gate"
        )


class _UserFunction:
    """A gate or a route, which is called as LangGraph calls a route."""

    def __init__(self, graph: Graph, function: Any, path_map: Any = None) -> None:
        self._runnable = coerce_to_runnable(function, name=None, trace=True)
        spec = BranchSpec.from_path(self._runnable, path_map, infer_schema=True)
        self._schema = spec.input_schema or graph.state_schema
        self._keys = list(get_type_hints(self._schema))
        hints: dict[str, Any] = {}
        for schema in (self._schema, graph.state_schema, PrivateState):
            hints |= get_type_hints(schema, include_extras=True)
        self.input_schema: type[Any] = type("GatedInput", (), {"__annotations__": hints})
        """What the added nodes read: the function's keys, the state's keys and the counts."""
        self.ends = spec.ends or {}
        """The node that each answer leads to, if the function declares its answers."""

    def state(self, values: Values) -> Any:
        """Give the state in the type that the function takes, without the counts."""
        own = {key: values[key] for key in self._keys if key in values}
        return make(own) if (make := _pick_mapper(self._keys, self._schema)) else own

    def followed_by(self, use: Callable[[Values, Any], Any]) -> RunnableCallable:
        """Make a node or an edge that calls the function, and gives its answer to `use`."""

        def call(values: Values, config: RunnableConfig) -> Any:
            return use(values, self._runnable.invoke(self.state(values), config))

        async def acall(values: Values, config: RunnableConfig) -> Any:
            return use(values, await self._runnable.ainvoke(self.state(values), config))

        return RunnableCallable(call, acall, trace=False)


def _may_reach(graph: Graph, starts: Iterable[str], goal: str) -> bool:
    """Whether the graph's edges may lead from any of `starts` to `goal`."""
    seen, waiting = {END}, set(starts)
    while waiting := waiting - seen:
        seen |= waiting
        waiting = {target for node in waiting for target in _successors(graph, node)}
    return goal in seen


def _successors(graph: Graph, node: str) -> Iterable[str]:
    yield from (target for source, target in graph.edges if source == node)
    yield from (target for sources, target in graph.waiting_edges if node in sources)
    for branch in graph.branches.get(node, {}).values():
        yield from branch.ends.values() if branch.ends else graph.nodes
    if node in graph.nodes:
        yield from graph.nodes[node].ends or ()
