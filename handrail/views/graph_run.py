"""What happened in a run of a `Workflow`: which nodes ran, what they wrote and where they led.

All of it is read from the stored events as plain JSON, so none of the user's code is needed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, zip_longest
from typing import Any

from handrail.models import CallRecord
from handrail.models.graphs import CheckpointEntry, NodeEntry, Row, Stored
from handrail.state import StateView
from handrail.state.graph_log import (
    EDGE_PREFIX,
    SENDS,
    START,
    GraphLog,
    Invocation,
    is_state_key,
    rows_of,
)
from handrail.state.values import Pairs, ValueTable
from handrail.views.layout import Edge

END = "__end__"
_GATE_COUNTS = "gates_and_caps"


def is_shown_key(channel: str) -> bool:
    """Return whether a channel is the user's own, and not LangGraph's or that of `add_gate`."""
    return is_state_key(channel) and channel != _GATE_COUNTS


def full_name(path: str, name: str) -> str:
    """Return the name of a node in the subgraph that the node `path` invokes."""
    return f"{path}/{name}" if path else name


def counted(names: Iterable[str]) -> str:
    """List the names, and say how often each comes."""
    return ", ".join(_times(name, count) for name, count in Counter(names).items())


def _times(text: str, count: int) -> str:
    return f"{text} ({count:,} times)" if count > 1 else text


@dataclass(frozen=True)
class Visit:
    """One run of a node. That of `__start__` has the graph's input as its update."""

    step: int | None
    """None if the node has finished, and others of its superstep have not."""
    path: str
    """The name of the node whose subgraph it is in. It is empty in the outermost graph."""
    entry: NodeEntry

    @property
    def name(self) -> str:
        return self.entry["name"]

    @property
    def callers(self) -> list[str]:
        """The ids under which its model calls are stored."""
        return [*self.entry.get("inner", ()), self.entry["id"]]


class _SharingTable(ValueTable):
    """Reads each row once, since the updates of a long chat may all have the same messages."""

    def __init__(self, rows: list[Row]) -> None:
        super().__init__(rows)
        self._values: dict[int, Any] = {}

    def plain(self, stored: Stored) -> Any:
        if not isinstance(stored, list | tuple):
            return stored
        if stored[0] not in self._values:
            self._values[stored[0]] = super().plain(stored)
        return self._values[stored[0]]


class GraphRun:
    """A run of a workflow, up to the state in `view`."""

    def __init__(self, view: StateView) -> None:
        assert view.opened and view.reopened and view.reopened.graph
        self.outline, self.step = view.reopened.graph, view.state["step"]
        self.forked_at = view.opened.origin.step if view.opened.origin else -1
        """The last step that a fork has from its parent run. It is -1 if this is no fork."""
        self._events = view.state["arrivals"]
        self._log, self._table = GraphLog(self._events), _SharingTable(rows_of(self._events))

    @cached_property
    def visits(self) -> list[Visit]:
        """Every run of a node, in the order of the steps."""
        log = self._log
        first = (each for each in log.nodes.values() if each["name"] == START)
        visits = [Visit(0, "", each) for each in first]
        steps = (event["entries"][-1] for event in self._events if event.get("nodes"))
        for number, checkpoint in enumerate(steps, 1):
            path = log.invocations[checkpoint["invocation"]].entry["path"]
            visits += [Visit(number, path, log.nodes[each]) for each in checkpoint["ran"]]
        for invocation in self._unfinished:
            finished = (each for each in invocation.finished.values() if each["name"] != START)
            visits += [Visit(None, invocation.entry["path"], each) for each in finished]
        return visits

    @property
    def latest(self) -> list[Visit]:
        """The visits of the latest step."""
        return [visit for visit in self.visits if visit.step == self.step]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each node has run, by its full name."""
        counts = Counter(visit.name for visit in self.visits if visit.name != START)
        for visit in self.visits:
            # A node that leaves its subgraph with `Command.PARENT` is in no finished superstep.
            for number in visit.entry.get("invoked", ()):
                counts.update(self._coming(self._log.invocations[number]))
        return Counter(dict.fromkeys(self.outline.nodes, 0) | counts)

    @cached_property
    def next_nodes(self) -> list[str]:
        """The nodes that are running, or that run when the run goes on. A name may repeat."""
        coming = Counter(name for each in self._unfinished for name in self._coming(each))
        finished = Counter(visit.name for visit in self.visits if visit.step is None)
        return list((coming - finished).elements())

    @cached_property
    def taken(self) -> dict[str, Counter[Edge]]:
        """How often each edge was taken, by the path of its graph. Names are without the path."""
        taken = defaultdict[str, Counter[Edge]](Counter)
        for invocation in self._log.invocations:
            path, checkpoints = invocation.entry["path"], invocation.checkpoints
            for checkpoint, following in zip_longest(checkpoints, checkpoints[1:]):
                if following and "rerouted" in following:  # a fork has decided them again
                    continue
                for node in map(self._log.nodes.__getitem__, checkpoint.get("ran", ())):
                    source = node["name"].removeprefix(full_name(path, ""))
                    taken[path].update((source, to) for to in self.targets(node, path))
        return dict(taken)

    def targets(self, node: NodeEntry, path: str) -> list[str]:
        """Return the nodes that a node's edges, `Command`, `Send`s or error led to."""
        targets = list(self._triggered(self._table.pairs(node["writes"])))
        if "error" in node:
            handlers = f"__error_handler__{node['name']}", "__default_error_handler__"
            return [name for name in handlers if not path and name in self.outline.nodes][:1]
        # LangGraph writes nothing for an edge to the end.
        always_ends = not path and (node["name"], END) in self.outline.edges
        return [*targets, END] if always_ends or not targets else targets

    def update(self, visit: Visit) -> Pairs:
        """Return what a node wrote to the state. A key may come more than once."""
        return self._shown(visit.entry["writes"])

    @cached_property
    def state(self) -> dict[str, Any]:
        """The latest state of the outermost graph."""
        checkpoints = self._log.invocations[0].checkpoints if self._log.invocations else []
        return dict(self._shown(checkpoints[-1]["values"])) if checkpoints else {}

    @property
    def output(self) -> dict[str, Any]:
        return {key: value for key, value in self.state.items() if key in self.outline.outputs}

    def latest_steps(self, count: int) -> str:
        """Name the nodes of the last steps. Steps in a row with the same nodes count as one."""
        steps = (counted(event["nodes"]) for event in self._events if event.get("nodes"))
        runs = [(nodes, len(list(same))) for nodes, same in groupby(steps)]
        parts = [f"{nodes} ({times:,} steps)" if times > 1 else nodes for nodes, times in runs]
        return " → ".join(["..."] * (len(parts) > count) + parts[-count:])

    def calls_by_visit(self, calls: Iterable[CallRecord]) -> dict[str | None, list[CallRecord]]:
        """Sort calls by the id of their node. Those of nodes that did not finish are under None."""
        owners = {caller: visit.entry["id"] for visit in self.visits for caller in visit.callers}
        found = defaultdict[str | None, list[CallRecord]](list)
        for call in calls:
            found[owners.get(call.lease_id)].append(call)
        return found

    @cached_property
    def _unfinished(self) -> list[Invocation]:
        """The outermost graph, and the subgraphs whose outer node has not finished."""
        found: dict[int, Invocation] = {}
        for entry in (entry for event in self._events for entry in event.get("entries", ())):
            if entry["kind"] == "checkpoint":
                if entry["invocation"] == 0:  # so a subgraph that a fork has left is dropped
                    found.clear()
                found[entry["invocation"]] = self._log.invocations[entry["invocation"]]
        return [each for each in found.values() if each.entry["parent"] not in self._log.nodes]

    def _coming(self, invocation: Invocation) -> list[str]:
        """Return the full names of the nodes in an invocation's next superstep."""
        latest: CheckpointEntry | None = next(reversed(invocation.checkpoints), None)
        if latest is None or "rerouted" in latest:  # the edges have yet to decide
            return []
        channels = self._table.pairs(latest["values"])
        triggers = [(key, value) for key, value in channels if key in latest["updated"]]
        return [full_name(invocation.entry["path"], name) for name in self._triggered(triggers)]

    def _triggered(self, channels: Pairs) -> Iterator[str]:
        for key, value in channels:
            if key == SENDS:
                sends = self._table.plain(value)
                yield from (each["node"] for each in (sends if type(sends) is list else [sends]))
            elif key.startswith((EDGE_PREFIX, "join:")):
                yield key.rpartition(":")[2]  # LangGraph allows no colon in a node's name

    def _shown(self, stored: Stored) -> Pairs:
        pairs = self._table.pairs(stored)
        return [(key, self._table.plain(value)) for key, value in pairs if is_shown_key(key)]
