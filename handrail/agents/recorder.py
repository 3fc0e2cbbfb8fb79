"""Record a graph of the user's while it runs, and let a recorded one go on where it was.

This takes the place of a checkpointer. A graph, and each subgraph that its nodes invoke, starts as
usual. If the record has that invocation, it is then moved to its last checkpoint and is given the
results of the nodes that have finished since.
"""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from itertools import chain
from typing import Any, cast

from langgraph.errors import GraphBubbleUp, GraphDrained, GraphInterrupt, is_invalid_resume

from handrail.models import Json
from handrail.models.graphs import CheckpointEntry, GraphEntry, NodeEntry, QuestionEntry, Stored
from handrail.patches.pregel import Loop, Task, Watcher, Writes, is_transient
from handrail.secrets import Secrets
from handrail.state.graph_log import (
    EDGE_PREFIX,
    SENDS,
    START,
    Events,
    GraphLog,
    Invocation,
    is_state_key,
    rows_of,
)
from handrail.state.objects import Objects
from handrail.state.values import ValueTable, ValueWriter


class CannotResume(Exception):
    """The stored state does not fit this graph, or this process."""


@dataclass(eq=False)
class RunningNode:
    """A node that is running. The code around the outermost graph is one too, with an empty id."""

    on_invoke: Callable[["RunningNode", Loop], Watcher | None]
    id: str = ""
    name: str = ""
    parent: "RunningNode | None" = None
    within: list[int] = field(default_factory=list)
    """The invocations that it is in, the outermost first."""
    invoked: list[int] = field(default_factory=list)
    inner: dict[str, None] = field(default_factory=dict)
    """The ids of the nodes that have run inside it, and that are in no finished superstep."""
    stopped_by: BaseException | None = None
    """What has stopped a graph that it invoked. Even if it catches that, it has not finished."""
    is_over: bool = False
    """Whether it has ended. A thread that it started may still invoke graphs."""
    has_raised: bool = False
    has_error_handler: bool = False

    @property
    def is_in_a_node_that_raised(self) -> bool:
        return bool(
            self.parent and (self.parent.has_raised or self.parent.is_in_a_node_that_raised)
        )

    def watch(self, loop: Loop) -> Watcher | None:
        return None if loop.is_left_alone or self.is_over else self.on_invoke(self, loop)

    def unused(self, recorded: list[Invocation]) -> list[Invocation]:
        """Return the recorded invocations that this run of the node has not made yet."""
        used = set(self.invoked) if len(recorded) > len(self.invoked) else None
        return [each for each in recorded if each.number not in used] if used is not None else []

    def child(self, task: Task, invocation: int) -> "RunningNode":
        name = f"{self.name}/{task.name}" if self.name else task.name
        return RunningNode(self.on_invoke, task.id, name, self, [*self.within, invocation])

    @contextmanager
    def passing_on_stops(self, *, with_interrupts: bool = True) -> Iterator[None]:
        try:
            yield
        except (GraphDrained, GraphInterrupt) as stop:
            if with_interrupts or isinstance(stop, GraphDrained):
                self.stopped_by = stop
            raise


class Recorder:
    """Keeps the record of the graphs that one job invokes. A subclass stores it."""

    def __init__(
        self, events: Events, answers: Mapping[str, str], objects: Objects, secrets: Secrets
    ) -> None:
        """`events` have the record so far. `answers` are JSON texts, by the id of the question."""
        self.log, self.table = GraphLog(events), ValueWriter(rows_of(events), objects, secrets)
        self.answers, self.lock = answers, threading.RLock()
        self.root = RunningNode(self._watch)
        self.has_ended = False
        """Whether the outermost graph has reached its end."""
        self._unsaved: list[GraphEntry] = []
        self._saved_rows = len(self.table.rows)

    def store(self, progress: Json) -> None:
        """Store the fields of a `GraphProgress`."""
        raise NotImplementedError

    async def run(self, node: RunningNode, task: Task, work: Callable[[], Any]) -> Any:
        """Await `work()`, which runs the node. Raise `GraphDrained` to stop the graph here."""
        return await work()

    def count_step(self) -> None:
        """Called before a superstep is applied. Raise `GraphDrained` to leave it for later."""

    def next_by_order(self, parent: RunningNode) -> Invocation | None:
        """Return the invocation that `parent` now continues, whatever its input, if one is due."""
        raise NotImplementedError

    def lets_interrupts_out(self, parent: RunningNode, loop: Loop) -> bool | None:
        """Return whether a pause is raised to `parent`, or None if it is no question of ours."""
        raise NotImplementedError

    def cannot_resume(self, invocation: Invocation, error: CannotResume) -> None:
        """Raise if an invocation that cannot be restored must not start again either."""
        raise NotImplementedError

    def restored(self, invocation: Invocation) -> None:
        """Called when an invocation goes on from its record."""

    def add(self, entry: GraphEntry) -> None:
        self.log.add(entry)
        self._unsaved.append(entry)

    def save(self, **step: list[str]) -> None:
        """Store the new entries. If the last one ends a step, give its `nodes` and `callers`."""
        with self.lock:
            if self._unsaved:
                rows = self.table.rows
                self.store({"rows": rows[self._saved_rows :], "entries": self._unsaved, **step})
                self._unsaved, self._saved_rows = [], len(rows)

    def _watch(self, parent: RunningNode, loop: Loop) -> Watcher | None:
        if (lets_out := self.lets_interrupts_out(parent, loop)) is not None:
            loop.take_over_pauses(lets_interrupts_out=lets_out)
        with self.lock:
            shape, given = shape_of(loop.node_names), self.table.add(loop.input)
            invocation = self._resumed(parent, loop, shape, given)
            is_new, invocation = not invocation, invocation or self._new(parent, loop, shape, given)
            parent.invoked.append(invocation.number)
            watcher = _InvocationRecorder(self, invocation, parent, loop)
            watcher.asks = lets_out is not None
            if is_new:
                watcher.add_checkpoint([])
        return watcher

    def _resumed(
        self, parent: RunningNode, loop: Loop, shape: str, given: Stored
    ) -> Invocation | None:
        """Restore the invocation that this one repeats, if there is one.

        It must have the same input, as a node may invoke several at once, in any order. Only one
        that has asked a question is taken by order alone, or its answer could never be used.
        """
        unused = parent.unused(self.log.invoked_by[parent.id])
        alike = [each for each in unused if each.entry["shape"] == shape]
        same = (each for each in alike if _as_json(each.entry["input"]) == _as_json(given))
        wanted = cache(lambda: _without_message_ids(self.table.plain(given)))
        renamed = (
            each
            for each in alike
            if _without_message_ids(self.table.plain(each.entry["input"])) == wanted()
        )
        asking = (each for each in alike if each.has_asked)
        if found := self.next_by_order(parent) or next(chain(same, renamed, asking), None):
            try:
                restore(loop, found, self.table)
            except CannotResume as error:
                self.cannot_resume(found, error)
                return None
            self.restored(found)
        return found

    def _new(self, parent: RunningNode, loop: Loop, shape: str, given: Stored) -> Invocation:
        kept_from = self.log.keeping_state.get((parent.name, shape)) if loop.keeps_state else None
        if kept_from:
            state = read_checkpoint(loop, kept_from.checkpoints[-1], self.table)
            values = {key: value for key, value in state.items() if is_state_key(key)}
            loop.restore(values | {START: loop.input}, loop.checkpoint)
        elif loop.is_subgraph and loop.thread_id:  # an earlier try of its node had the same id
            loop.forget_thread()
        entry: GraphEntry = {
            "kind": "invocation",
            "parent": parent.id,
            "path": parent.name,
            "shape": shape,
            "input": _as_json(given),
        }
        self.add({**entry, "keeps_state": True} if loop.keeps_state else entry)  # type: ignore[arg-type]
        return self.log.invocations[-1]


class _InvocationRecorder:
    """Records one invocation of a graph."""

    def __init__(
        self, recorder: Recorder, invocation: Invocation, parent: RunningNode, loop: Loop
    ) -> None:
        self._recorder, self._invocation, self._loop = recorder, invocation, loop
        self._parent, self._log, self._table = parent, recorder.log, recorder.table
        self.asks = True
        """Whether its interrupts are questions for a person, and not for the code around it."""
        self._is_alone = False
        """Whether the superstep has one node, whose result can be stored with the checkpoint."""
        self._in_place = _InPlaceWatch(loop, self._stored)

    def before_superstep(self) -> None:
        latest = self._invocation.checkpoints[-1]
        ran = (self._log.nodes[each]["name"].rpartition("/")[2] for each in latest.get("ran", ()))
        if "rerouted" not in latest and (where := self._loop.breakpoint(ran)):
            with self._parent.passing_on_stops():
                if not self._answers_for(latest["id"]):
                    text = f"The graph has paused {where}. Any answer lets it go on."
                    self._ask(latest["id"], self._parent.name or "breakpoint", 0, text)
                    raise GraphInterrupt
        self._is_alone = len(self._loop.tasks) == 1
        with self._recorder.lock:
            self._in_place.begin_superstep()
        self._recorder.has_ended |= self._loop.is_done and not self._parent.id

    async def run_node(self, task: Task) -> Any:
        if task.is_call:  # it is a part of the node that called it
            caller = task.caller
            assert isinstance(caller, RunningNode)
            value = await self._call(task, caller)
            self._add_node(task, caller.child(task, self._invocation.number), is_urgent=True)
            return value
        node = self._parent.child(task, self._invocation.number)
        node.has_error_handler = self._loop.has_error_handler(task.name)
        try:
            with self._parent.passing_on_stops(with_interrupts=self.asks):
                value = await self._recorder.run(node, task, lambda: self._call(task, node))
        finally:
            node.is_over = True
            self._parent.inner |= {**node.inner, node.id: None}
        self._add_node(task, node, is_urgent=not self._is_alone)
        return value

    def finish_superstep(self, apply_writes: Callable[[], None]) -> None:
        recorder, tasks = self._recorder, self._loop.tasks
        latest, finished = self._invocation.checkpoints[-1], self._invocation.finished
        is_step = "rerouted" not in latest and any(task.name != START for task in tasks)
        with recorder.lock, self._parent.passing_on_stops():
            for task in tasks:
                if task.id not in finished:  # a cache gave its result, or a handler took its error
                    self._add_node(task, self._parent.child(task, self._invocation.number))
                elif self._in_place.is_found:  # what it returned may have changed since
                    writes = self._stored(task.writes)
                    recorder.add({**finished[task.id], "writes": writes, "in_place": True})
            if is_step:
                recorder.count_step()
            nodes, before = [finished[task.id] for task in tasks], self._channels()
            try:
                apply_writes()
            except Exception:
                recorder.add(latest)  # so that its nodes run again, once they are mended
                raise
            in_place = None if before == latest["values"] else before
            self.add_checkpoint([each["id"] for each in nodes], in_place)
            if is_step:
                callers = [id_ for each in nodes for id_ in (*each.get("inner", ()), each["id"])]
                for caller in callers:
                    self._parent.inner.pop(caller, None)
                recorder.save(nodes=[each["name"] for each in nodes], callers=callers)

    def add_checkpoint(self, ran: list[str], in_place: Stored = None) -> None:
        checkpoint_id, step, updated = self._loop.checkpoint
        entry: CheckpointEntry = {
            "kind": "checkpoint",
            "invocation": self._invocation.number,
            "id": checkpoint_id,
            "step": step,
            "values": self._channels(),
            "updated": updated,
        }
        if in_place:
            entry["in_place"] = in_place
        self._recorder.add({**entry, "ran": ran} if ran else entry)

    def _channels(self) -> Stored:
        return _as_json(self._table.add_pairs(self._loop.values(), self._loop.untracked))

    async def _call(self, task: Task, node: RunningNode) -> Any:
        if rerouted := self._invocation.checkpoints[-1].get("rerouted"):
            return await reroute(task, rerouted, self._log, self._loop, self._table)
        task.give_answers(answers := self._answers_for(task.id))
        try:
            value = await task.run(node)
        except GraphInterrupt as paused:
            if not (interrupts := paused.args[0]) or node.stopped_by or not self.asks:
                raise
            inner: Json = {"is_inner": True} if task.is_inner(interrupts[0]) else {}
            self._ask(task.id, node.name, len(answers), interrupts[0].value, **inner)
            raise
        except Exception as error:
            if answers and is_invalid_resume(error) and not node.stopped_by:
                asked = self._log.questions[self._log.asked_by[task.id][-1]]
                self._ask(task.id, node.name, asked["index"], asked["value"], refusal=str(error))
                raise GraphInterrupt from None
            if node.stopped_by and not isinstance(error, GraphBubbleUp):
                raise node.stopped_by from None
            if answers and not (isinstance(error, GraphBubbleUp) or self._open_questions(task.id)):
                asked = self._log.questions[self._log.asked_by[task.id][-1]]
                more: Json = {"is_optional": True, "refusal": f"the node then raised {error!r}"}
                self._ask(task.id, node.name, asked["index"], asked["value"], **more)
            raise
        if node.stopped_by:
            raise node.stopped_by
        return value

    def _open_questions(self, asker: str) -> list[str]:
        return [
            each for each in self._log.asked_by.get(asker, ()) if each not in self._recorder.answers
        ]

    def _answers_for(self, asker: str) -> list[tuple[Any, bool]]:
        return answers_for(asker, self._log, self._recorder.answers)

    def _ask(self, asker: str, name: str, index: int, value: Any, **more: Any) -> None:
        with self._recorder.lock:
            plain, more = self._table.plain(self._table.add([value, more]))
            entry: QuestionEntry = {
                "kind": "question",
                "invocation": self._invocation.number,
                "id": f"{name}/{len(self._log.questions) + 1}",
                "asker": asker,
                "within": [*self._parent.within, self._invocation.number],
                "index": index,
                "value": plain,
            }
            self._recorder.add(cast(QuestionEntry, entry | more))
            self._recorder.save()

    def _stored(self, writes: Writes) -> Stored:
        return _as_json(self._table.add_pairs(self._loop.storable(writes), self._loop.untracked))

    def _add_node(self, task: Task, node: RunningNode, *, is_urgent: bool = False) -> None:
        with self._recorder.lock:
            entry: NodeEntry = {
                "kind": "node",
                "invocation": self._invocation.number,
                "id": task.id,
                "name": node.name,
                "place": task.place,
                "writes": self._stored(task.writes),
            }
            if task.goto is not None:
                entry["goto"] = self._stored(task.goto)
            if task.error is not None:
                entry["error"] = type(task.error).__name__
            if not task.is_call and self._in_place.finds_change(task):
                entry["in_place"] = True
            if task.is_streamed:
                entry["is_streamed"] = True
            if withdrawn := self._open_questions(task.id):
                entry["withdrawn"] = withdrawn
            if node.invoked:
                entry["invoked"] = node.invoked
            if node.inner:
                entry["inner"] = list(node.inner)
            self._recorder.add(entry)
            if is_urgent:
                self._recorder.save()


class _InPlaceWatch:
    """Notices when nodes that run side by side change the state's objects in place.

    They then see each other's changes, which a result that is restored from the record would not.
    """

    def __init__(self, loop: Loop, stored: Callable[[Writes], Stored]) -> None:
        self._loop, self._stored = loop, stored
        self.is_found = False
        self._at_start: Stored = None
        self._seen: set[str] = set()

    def begin_superstep(self) -> None:
        self.is_found, self._seen = False, set()
        self._at_start = self._stored(self._loop.values()) if len(self._loop.tasks) > 1 else None

    def finds_change(self, finished: Task) -> bool:
        """Look once for each node, and not for each of its `Send`s, as it reads the whole state."""
        if self._at_start and not (self.is_found or finished.name in self._seen):
            self._seen.add(finished.name)
            values = dict(self._loop.values())
            self.is_found = self._stored([*values.items()]) != self._at_start or any(
                value is values.get(key) and isinstance(value, dict | list)
                for key, value in finished.writes
            )
        return self.is_found


def shape_of(node_names: list[str]) -> str:
    return blake2b(json.dumps(node_names).encode(), digest_size=4).hexdigest()


def answers_for(asker: str, log: GraphLog, answers: Mapping[str, str]) -> list[tuple[Any, bool]]:
    """Return the answers to a node's questions. Raise `GraphInterrupt` if one is still open."""
    asked = (log.questions[each] for each in log.asked_by.get(asker, ()))
    latest = {q["index"]: q["id"] for q in asked if q["id"] in answers or "is_optional" not in q}
    if not answers.keys() >= {*latest.values()}:
        raise GraphInterrupt
    return [
        (json.loads(answers[each]), "is_inner" in log.questions[each]) for each in latest.values()
    ]


def restore(loop: Loop, invocation: Invocation, table: ValueTable) -> None:
    """Move a graph to the end of a recorded invocation. Raise `CannotResume` if it does not fit."""
    latest = invocation.checkpoints[-1]
    values = read_checkpoint(loop, latest, table)
    coming = [key.removeprefix(EDGE_PREFIX) for key in values if key.startswith(EDGE_PREFIX)]
    for name in [*coming, *(send.node for send in values.get(SENDS, ()))]:
        if name not in loop.node_names:
            raise CannotResume(f"the next node is {name!r}, and the graph has no such node")
    loop.restore(values, (latest["id"], latest["step"], latest["updated"]))
    for node in invocation.kept:
        with suppress(CannotResume):  # then the node runs again
            loop.restore_writes(node["id"], _read_pairs(loop, node["writes"], table))


def read_checkpoint(loop: Loop, checkpoint: CheckpointEntry, table: ValueTable) -> Json:
    return dict(_read_pairs(loop, checkpoint["values"], table))


async def reroute(task: Task, ran: list[str], log: GraphLog, loop: Loop, table: ValueTable) -> None:
    """Follow a finished node's edges again. Its updates are in the state already."""
    [node] = (log.nodes[each] for each in ran if log.nodes[each]["place"] == task.place)
    await substitute(task, node, table, lambda key: is_transient(loop.channels.get(key)))


async def substitute(
    task: Task, node: NodeEntry, table: ValueTable, is_wanted: Callable[[str], bool] = bool
) -> None:
    """Send what a node once returned through today's edges, in place of calling the node."""
    if "error" in node:
        raise RuntimeError(f"the node {node['name']!r} raised {node['error']}")
    goto = table.read_pairs(node["goto"]) if "goto" in node else None
    writes = [
        (key, value)
        for key, value in table.read_pairs(node["writes"])
        if (is_wanted(key) if is_state_key(key) else goto is None)
    ]
    await task.write(writes, goto)


def _read_pairs(loop: Loop, stored: Stored, table: ValueTable) -> Writes:
    pairs = []
    for key, each in table.pairs(stored):
        value = table.read(each, missing := list[str]())
        if missing and key not in loop.untracked:
            where = f"the state's key {key!r}" if is_state_key(key) else "the next node's input"
            raise CannotResume(f"{where} holds {missing[0]}")
        pairs += [] if missing else [(key, value)]
    return pairs


def _without_message_ids(plain: Any) -> Any:
    """A message that a node makes gets a new id each time, from its reducer."""
    if isinstance(plain, dict):
        is_message = "content" in plain and not plain.keys().isdisjoint(("type", "role"))
        kept = (key for key in plain if not (is_message and key == "id"))
        return {key: _without_message_ids(plain[key]) for key in kept}
    return list(map(_without_message_ids, plain)) if isinstance(plain, list) else plain


def _as_json(stored: Stored) -> Stored:
    return list(stored) if isinstance(stored, tuple) else stored
