"""The executor of a workflow's replay or rerun: today's graph must do what the recorded one did.

Each superstep starts from its recorded checkpoint, and its result is compared with the next one. So
a node has its recorded id, which finds its calls, and a message has the id that later nodes name.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NoReturn

from langgraph.errors import GraphBubbleUp, GraphDrained, GraphInterrupt
from langgraph.graph.state import CompiledStateGraph

from handrail.agents.function import FunctionAgent, failure
from handrail.agents.recorder import RunningNode, answers_for, reroute, shape_of, substitute
from handrail.agents.user_graph import UserGraph
from handrail.calls import Meter, TurnFacts
from handrail.errors import Divergence
from handrail.models import Halt, Json, Receipt, RunEvent
from handrail.models.graphs import GRAPH, CheckpointEntry, NodeEntry, Stored
from handrail.patches.pregel import Loop, Task, Watcher
from handrail.runtime.context import Location
from handrail.runtime.rerun import Answers, Rerun, failed_in_rerun
from handrail.runtime.turns import Job, new_turn
from handrail.state import Roster, StateView
from handrail.state.graph_log import (
    EDGE_PREFIX,
    SENDS,
    START,
    GraphLog,
    Invocation,
    answers_in,
    is_state_key,
    lacking_settings,
    rows_of,
)
from handrail.state.values import ValueWriter, read_alone
from handrail.state.view import Recording
from handrail.threads import CancelScope, TurnEnded

_USED: dict[str, Callable[[StateView], float]] = {
    "max_steps": lambda view: view.spend.steps,
    "max_tokens": lambda view: view.spend.tokens,
    "max_usd": lambda view: view.spend.usd,
}
_IF_IT_MAY_DIFFER = (
    "\n  if it may differ from run to run, put @handrail.durable on the function that gives it, "
    "or name it in `ignore=`"
)


class GraphReplay(Rerun):
    """Checks the user's graph against a recording, and then hands out the recorded events."""

    def __init__(
        self,
        recording: Recording,
        roster: Roster,
        location: Location,
        *,
        given: Any = None,
        ignore: Sequence[str] = (),
        runs_nodes: bool = False,
        last_step: int | None = None,
    ) -> None:
        """`given` is an input to compare with the recorded one. Only a rerun `runs_nodes`."""
        super().__init__(recording, roster, location, None, ignore, last_step)
        self._graph: UserGraph = roster.roles[GRAPH].agent
        self._given, self.runs_nodes, self._is_checked = given, runs_nodes, False
        self.calls, self.rules = self._calls, self._rules

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        if view.state["leases"] and not self._is_checked:
            self._is_checked, [lease] = True, view.leases.values()
            job = Job(self._context, view, lease, CancelScope())
            found = _Follower(self, job, self._graph).divergences(self._given)
            first = min(found, key=lambda each: each.step, default=None)
            if first and (self._last_step is None or first.step <= self._last_step):
                raise first
        event = super().collect(view, wind_up=wind_up)
        for name, used in _USED.items() if view.state["arrivals"] else ():
            old, new = self._opened.caps.get(name), getattr(view.limits, name)
            limit = view.max_steps if name == "max_steps" else new
            was_reached = isinstance(event, Halt) and event.reason == name
            is_changed = old != new and view.state["phase"] == "running"
            if is_changed and (was_reached or (limit and used(view) > limit)):
                about = (
                    "\n  by this step, the run has reached the lower of the two. "
                    "Give the workflow the limits that the run began with"
                )
                raise Divergence(view.state["step"], f"limits.{name}", old, new, about)
        return event

    def _can_run_again(self, receipt: Receipt) -> bool:
        return False


class _Follower:
    """Runs today's graph along a recording, and collects the differences."""

    def __init__(self, replay: GraphReplay, job: Job, graph: UserGraph) -> None:
        events, self._opened = replay.recording.arrivals, replay.recording.opened
        self.replay, self.job, self._graph = replay, job, graph
        self.log, self.answers = GraphLog(events), answers_in(events)
        self.inherited = GraphLog(
            events[: self._opened.origin.arrivals] if self._opened.origin else ()
        )
        """What a fork has from its parent run, which may have had another graph."""
        self.table = ValueWriter(rows_of(events), graph.objects, job.context.secrets)
        self.lock, self.found = threading.RLock(), list[Divergence]()
        numbers = accumulate("nodes" in event for event in events)
        self.step_of = {
            entry["id"]: number
            for number, event in zip(numbers, events, strict=True)
            for entry in event.get("entries", ())
            if entry["kind"] == "checkpoint"
        }
        self._followed: dict[int, _InvocationFollower] = {}
        self._top: Invocation | None = None

    def divergences(self, given: Any) -> list[Divergence]:
        if not self.log.invocations:
            return []
        root = self.log.invocations[0]
        if given is not None:
            recorded = {"input": self.table.plain(root.entry["input"])}
            now = {"input": self.table.plain(self.table.add(given))}
            for found in self.replay.rules.with_times.differences(recorded, now):
                return [Divergence(0, *found)]
        given = read_alone(self._opened.input, self._graph.objects) if given is None else given
        self._follow(root, replace(self._graph, input=given))
        for invocation, subgraph in () if self.replay.runs_nodes else self._subgraphs():
            given = self.table.read(invocation.entry["input"])
            self._follow(invocation, replace(self._graph, graph=subgraph, input=given))
        return self.found

    def difference(self, step: int, name: str, recorded: Stored, value: Any) -> Divergence | None:
        with self.lock:
            stored = self.table.add(value)
        if stored == (tuple(recorded) if isinstance(recorded, list) else recorded):
            return None
        old, new = (_comparable(self.table.plain(each)) for each in (recorded, stored))
        group, _, key = name.rpartition(".")
        differences = self.replay.rules.comparison.differences({key: old}, {key: new}, group)
        about = _IF_IT_MAY_DIFFER if self.replay.runs_nodes else ""
        return next((Divergence(step, *each, about) for each in differences), None)

    def diverge(self, found: Divergence) -> NoReturn:
        self.found.append(found)
        raise GraphDrained

    def _subgraphs(self) -> Iterator[tuple[Invocation, Any]]:
        """Yield each recorded invocation of a subgraph that LangGraph can find in today's graph."""
        found = self._graph.graph.get_subgraphs(recurse=True)
        by_path = {name.replace("|", "/"): graph for name, graph in found}
        shapes = {(each.entry["path"], each.entry["shape"]) for each in self.log.invocations}
        for invocation in self.log.invocations[1:]:
            path, shape = invocation.entry["path"], invocation.entry["shape"]
            if isinstance(graph := by_path.get(path), CompiledStateGraph):
                is_the_only_one = sum(each[0] == path for each in shapes) == 1
                if is_the_only_one or shape == shape_of(sorted(graph.nodes)):
                    yield invocation, graph.copy({"checkpointer": None})

    def _follow(self, invocation: Invocation, graph: UserGraph) -> None:
        self._top, root = invocation, RunningNode(self._watch, name=invocation.entry["path"])
        self.turn = turn = new_turn(self.job, self.job.context.folder, [], root)
        graph = replace(graph, graph=graph.graph.copy({"cache": None}))
        with turn.meter.in_use():
            returned = FunctionAgent(graph)(turn, self.job.cancel_scope)
        followed = self._followed.get(invocation.number)
        if not self.found and (not followed or followed.target):
            raised = getattr(returned, "output", None)
            failed = failure(raised, turn) if isinstance(raised, BaseException) else returned
            step, field = followed.where() if followed else (0, "input")
            reason = getattr(failed, "reason", "the graph ended")
            self.found.append(found := failed_in_rerun(step, field, None, reason, reason))
            if lacking := lacking_settings(graph.outline, self.replay.recording.arrivals):
                found.add_note(f"Also, {lacking}. Give `config=` and `context=` to the Workflow.")

    def _watch(self, parent: RunningNode, loop: Loop) -> Watcher:
        with self.lock, parent.passing_on_stops():
            invocation = self._recorded(parent, loop) if parent.id else self._top
            assert invocation is not None
            parent.invoked.append(invocation.number)
        if not loop.has_checkpointer:
            loop.take_over_pauses(lets_interrupts_out=True)
        self._followed[invocation.number] = _InvocationFollower(self, invocation, parent, loop)
        return self._followed[invocation.number]

    def _recorded(self, parent: RunningNode, loop: Loop) -> Invocation:
        """Return the recorded invocation that has the input of this one."""
        node, recorded = self.log.nodes.get(parent.id), self.log.invoked_by[parent.id]
        numbers = node.get("invoked", ()) if node else [each.number for each in recorded]
        unused = [self.log.invocations[each] for each in numbers if each not in parent.invoked]
        if not (unused or node):  # the run had stopped by then
            raise GraphDrained
        step, name = self._followed[parent.within[-1]].where()[0], f"inputs.{parent.name}"
        shape, stored = shape_of(loop.node_names), self.table.add(loop.input)
        unused.sort(
            key=lambda each: (each.entry["shape"] != shape, each.entry["input"] != [*stored])
        )
        differences = []
        for each in unused:
            if not (found := self.difference(step, name, each.entry["input"], loop.input)):
                return each
            differences.append(found)
        about = "\n  the node invoked a graph that the recording does not have"
        extra = Divergence(step, name, None, self.table.plain(stored), about)
        return self.diverge(next(iter(differences), extra))


class _InvocationFollower:
    """Follows one recorded invocation."""

    def __init__(
        self, follower: _Follower, invocation: Invocation, parent: RunningNode, loop: Loop
    ) -> None:
        self._follower, self._invocation = follower, invocation
        self._parent, self._loop, self._table = parent, loop, follower.table
        inherited = follower.inherited.invocations[invocation.number : invocation.number + 1]
        own = invocation.checkpoints[len(inherited[0].checkpoints) - 1 if inherited else 0 :]
        supersteps = [(before, after) for before, after in pairwise(own) if "ran" in after]
        self._coming = iter(supersteps)
        self._failed_node = ""
        self._begin_superstep()

    def where(self) -> tuple[int, str]:
        """Return the number of the step that is being followed, and what has gone wrong in it."""
        step_of = self._follower.step_of
        step = step_of[self.target["id"]] if self.target else step_of[self._source["id"]] + 1
        return step, f"updates.{self._failed_node}" if self._failed_node else "values"

    def before_superstep(self) -> None:
        """The checkpoints say what is next, and the recorded run has passed its breakpoints."""

    async def run_node(self, task: Task) -> Any:
        follower, log = self._follower, self._follower.log
        if task.is_call:
            assert isinstance(task.caller, RunningNode)
            task.give_answers(answers_for(task.id, log, follower.answers))
            return await task.run(task.caller)
        node, entry = self._parent.child(task, self._invocation.number), self._entry_of(task)
        is_begun = task.id in log.invoked_by or self._parent.id in log.nodes
        with self._parent.passing_on_stops(with_interrupts=not self._loop.has_checkpointer):
            if follower.found or not (entry or (is_begun and follower.replay.runs_nodes)):
                raise GraphDrained
            try:
                return await self._run_on_recorded_calls(task, node)
            except Exception as error:
                self._failed_node = "" if isinstance(error, GraphBubbleUp) else node.name
                raise

    def finish_superstep(self, apply_writes: Callable[[], None]) -> None:
        follower = self._follower
        with self._parent.passing_on_stops():
            if not (target := self.target) or follower.found:
                raise GraphDrained
            apply_writes()
            step, values = self.where()[0], dict(self._loop.values())
            recorded = dict(self._table.pairs(target["values"]))
            sends = self._table.plain(recorded[SENDS]) if SENDS in recorded else []
            old = _next_nodes(recorded, [send["node"] for send in sends])
            new = _next_nodes(values, [send.node for send in values.get(SENDS, ())])
            # An edge or a reducer may have made a change in place, and has then made it twice.
            skipped = {*self._loop.untracked, *self._changed_in_place}
            keys = [key for key in recorded | values if key not in skipped]
            for key in filter(is_state_key, keys):
                self._compare(step, f"values.{key}", recorded.get(key), values.get(key))
            if old != new:
                follower.diverge(Divergence(step, "next", self._named(old), self._named(new)))
            self._compare(step, "sends", recorded.get(SENDS), values.get(SENDS))
        self._begin_superstep()

    def _entry_of(self, task: Task) -> NodeEntry | None:
        """Find a node's record. In a subgraph that is replayed alone, its id is another."""
        nodes = self._follower.log.nodes
        return nodes.get(task.id) or self._by_place.get(task.place)

    def _named(self, nodes: list[str]) -> list[str]:
        return [f"{self._parent.name}/{name}".lstrip("/") for name in nodes]

    def _begin_superstep(self) -> None:
        self._source: CheckpointEntry
        self.target: CheckpointEntry | None
        self._source, self.target = next(self._coming, (self._invocation.checkpoints[-1], None))
        ran = map(self._follower.log.nodes.__getitem__, self.target["ran"] if self.target else ())
        self._by_place = {each["place"]: each for each in ran}
        values, today = {}, dict(self._loop.values())
        pairs = dict(self._table.pairs(self._source["values"]))
        self._changed_in_place: Json = {}
        if self.target and "in_place" in self.target and not self._follower.replay.runs_nodes:
            changed = self._table.pairs(self.target["in_place"])  # by nodes that are not called
            self._changed_in_place = {key: new for key, new in changed if new != pairs.get(key)}
            pairs |= self._changed_in_place
        for key, stored in pairs.items():
            values[key] = self._table.read(stored, missing := list[str]())
            if missing and key in today:  # the recording lacks an object, so use this run's own
                values[key] = today[key]
        source = self._source
        self._loop.restore(values, (source["id"], source["step"], source["updated"]))

    async def _run_on_recorded_calls(self, task: Task, node: RunningNode) -> Any:
        follower, step = self._follower, self.where()[0]
        replay, entry = follower.replay, self._entry_of(task)
        is_run = replay.runs_nodes and task.id not in follower.inherited.nodes
        is_run &= not (entry and "goto" not in entry and "error" not in entry)  # it was cached
        answers = Answers([], replay.calls[entry["id"] if entry else task.id], replay.rules, step)
        task.set_streamed(bool(entry and "is_streamed" in entry))
        meter, value = self._meter(task, answers), None
        try:
            with meter.in_use():
                meter.switch_on()
                if rerouted := self._source.get("rerouted"):
                    return await reroute(task, rerouted, follower.log, self._loop, self._table)
                if entry and not is_run:
                    return await substitute(task, entry, self._table)
                task.give_answers(answers_for(task.id, follower.log, follower.answers))
                value = await task.run(node)
        except GraphInterrupt as paused:
            if entry and paused.args[0] and not node.stopped_by:
                about = "\n  the node asked a question that the recording does not have"
                asked = paused.args[0][0].value
                follower.diverge(Divergence(step, f"questions.{node.name}", None, asked, about))
            raise
        except TurnEnded:
            node.stopped_by = GraphDrained()
        finally:
            # A node that the run's end cut short has not made all of its calls.
            if answers.divergence and (entry or self._parent.id in follower.log.nodes):
                follower.found.append(_in_node(answers.divergence, node.name))
        if node.stopped_by or answers.divergence:
            raise GraphDrained
        if not entry or task.name == START:
            return value
        if found := answers.missing():
            follower.diverge(_in_node(found, node.name))
        # After a change in place, an update depends on how far the other nodes had got.
        if "in_place" not in entry:
            old = [pair for pair in self._table.pairs(entry["writes"]) if self._is_compared(pair)]
            self._compare_updates(
                step, node.name, old, list(filter(self._is_compared, task.writes))
            )
        return value

    def _meter(self, task: Task, answers: Answers) -> Meter:
        job, facts = self._follower.job, TurnFacts(role=self._follower.turn.role, rerun=answers)
        return Meter(job.context.meter, job.payer._replace(lease_id=task.id), facts)

    def _is_compared(self, write: tuple[str, Any]) -> bool:
        return is_state_key(write[0]) and write[0] not in self._loop.untracked

    def _compare_updates(self, step: int, name: str, old: list[Any], new: list[Any]) -> None:
        recorded, given = dict(old), dict(new)
        for key in recorded | given:
            self._compare(step, f"updates.{name}.{key}", recorded.get(key), given.get(key))

    def _compare(self, step: int, name: str, recorded: Stored, value: Any) -> None:
        if found := self._follower.difference(step, name, recorded, value):
            self._follower.diverge(found)


def _comparable(plain: Any) -> Any:
    """Leave out what a team inside the graph has spent, since a rerun pays for nothing."""
    if not isinstance(plain, dict):
        return plain
    if plain.keys() >= {"run_id", "ledger", "tasks"}:
        tasks = {name: task | {"spend": None} for name, task in plain["tasks"].items()}
        return plain | {"spend": None, "ledger": None, "tasks": tasks}
    return {key: _comparable(value) for key, value in plain.items()}


def _next_nodes(channels: Json, sent: list[str]) -> list[str]:
    edges = (key.removeprefix(EDGE_PREFIX) for key in channels if key.startswith(EDGE_PREFIX))
    return sorted(edges) + sent


def _in_node(found: Divergence, name: str) -> Divergence:
    about = f"{found.about}\n  in the node {name!r}"
    return Divergence(found.step, found.field, found.recorded, found.replayed, about)
