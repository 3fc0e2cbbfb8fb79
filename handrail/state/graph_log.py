"""Read the record of a user's graph: its invocations, checkpoints, finished nodes and questions."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, assert_never

from handrail.models import CallRecord, Json, Question
from handrail.models.events import callers_in
from handrail.models.graphs import (
    CheckpointEntry,
    GraphEntry,
    GraphOutline,
    InvocationEntry,
    NodeEntry,
    QuestionEntry,
    Row,
    Stored,
)
from handrail.models.values import as_text
from handrail.state.objects import Objects
from handrail.state.values import ValueTable

Events = Sequence[Mapping[str, Any]]
"""A run's stored events. Those of a graph have `rows` and `entries`."""

Read = Callable[[Stored], Any]

_PARTS = ("rows", "entries")
START, SENDS, WHOLE_STATE = "__start__", "__pregel_tasks", "__root__"
EDGE_PREFIX = "branch:to:"
_CONTROL_PREFIXES = (EDGE_PREFIX, "join:", "__")


def is_state_key(channel: str) -> bool:
    """Return False for a channel by which LangGraph decides what runs next."""
    return channel == WHOLE_STATE or not channel.startswith(_CONTROL_PREFIXES)


class StateReader(ABC):
    """The parts of reading a graph's record that need the user's graph itself."""

    objects: Objects

    @property
    @abstractmethod
    def outline(self) -> GraphOutline: ...

    @abstractmethod
    def state_from(self, channels: Json) -> Json:
        """Return the state that nodes would see, given what the channels have stored."""


@dataclass(eq=False)
class Invocation:
    """One invocation of the graph or of a subgraph."""

    number: int
    entry: InvocationEntry
    checkpoints: list[CheckpointEntry] = field(default_factory=list)
    finished: dict[str, NodeEntry] = field(default_factory=dict)
    """By id, the nodes that have finished since the last checkpoint."""
    has_asked: bool = False
    """Whether a question came from it, or from a subgraph in it."""

    @property
    def kept(self) -> list[NodeEntry]:
        """The `finished` nodes that do not run again at a resume."""
        return [each for each in self.finished.values() if "in_place" not in each]


class GraphLog:
    """The entries of a graph's record, sorted by what they are about."""

    def __init__(self, events: Events = ()) -> None:
        self.invocations: list[Invocation] = []
        self.invoked_by: defaultdict[str, list[Invocation]] = defaultdict(list)
        """By the id of the node that invoked them."""
        self.nodes: dict[str, NodeEntry] = {}
        self.questions: dict[str, QuestionEntry] = {}
        self.asked_by: defaultdict[str, list[str]] = defaultdict(list)
        """The ids of the questions, by the id of the node or the checkpoint that asked them."""
        self.keeping_state: dict[tuple[str, str], Invocation] = {}
        """By its path and shape, the latest invocation of each subgraph that keeps its state."""
        for event in events:
            for entry in event.get("entries", ()):
                self.add(entry)

    def add(self, entry: GraphEntry) -> None:
        if entry["kind"] == "invocation":
            self.invocations.append(invocation := Invocation(len(self.invocations), entry))
            self.invoked_by[entry["parent"]].append(invocation)
            if entry.get("keeps_state"):
                self.keeping_state[entry["path"], entry["shape"]] = invocation
            return
        invocation = self.invocations[entry["invocation"]]
        if entry["kind"] == "checkpoint":
            if entry in invocation.checkpoints[-1:]:  # it comes again to discard the nodes
                for node_id in invocation.finished:
                    del self.nodes[node_id]
            else:
                invocation.checkpoints.append(entry)
            invocation.finished = {}
        elif entry["kind"] == "node":
            invocation.finished[entry["id"]] = self.nodes[entry["id"]] = entry
        elif entry["kind"] == "question":
            self.questions[entry["id"]] = entry
            self.asked_by[entry["asker"]].append(entry["id"])
            for number in entry["within"]:
                self.invocations[number].has_asked = True
        else:
            assert_never(entry)

    def finished_in(self, number: int) -> set[str]:
        """Return the ids of the finished nodes of an invocation, and of the nodes inside them."""
        invocation = self.invocations[number]
        ids = {each for checkpoint in invocation.checkpoints for each in checkpoint.get("ran", ())}
        ids.update(each["id"] for each in invocation.kept)
        nodes = [self.nodes[each] for each in ids]
        inner = (self.finished_in(each) for node in nodes for each in node.get("invoked", ()))
        return ids.union(*inner, *(node.get("inner", ()) for node in nodes))


def calls_up_to(events: Events, calls: Iterable[CallRecord]) -> list[CallRecord]:
    """Return the calls that belong to these first events of a run.

    A node that invokes a subgraph spans several steps, so its later calls may not.
    """
    callers, steps = set(callers_in(events)), sum("nodes" in event for event in events)
    nodes = (node for each in GraphLog(events).invocations for node in each.finished.values())
    finished = {caller for node in nodes for caller in (node["id"], *node.get("inner", ()))}
    return [
        call
        for call in calls
        if call.lease_id in callers
        and (call.steps_before is None or call.steps_before < steps or call.lease_id in finished)
    ]


def rows_of(events: Events) -> list[Row]:
    return [row for event in events for row in event.get("rows", ())]


def last_number(events: Events) -> int:
    """Return how many of the jobs' payloads the events have."""
    return next((each["number"] for each in reversed(events) if each["kind"] == "progress"), 0)


def question_from(entry: QuestionEntry, question_id: str, task_id: str) -> Question:
    text = as_text(entry["value"])
    if refusal := entry.get("refusal"):
        text += f"\nThe last answer does not fit: {refusal}"
        text += ". Give another, or resume with none to keep it" * ("is_optional" in entry)
    return Question(
        id=question_id, task_id=task_id, text=text, is_interrupt=True, value=entry["value"]
    )


def answers_in(events: Events) -> dict[str, str]:
    return {name: text for event in events for name, text in event.get("answers", {}).items()}


def settings_in(events: Events) -> tuple[list[str], bool]:
    """Return the `configurable` keys that a workflow's run has had, and if it has had a context."""
    graphs = [event["graph"] for event in events if "graph" in event]
    keys = {key for graph in graphs for key in graph.get("config_keys", ())}
    return sorted(keys), any(graph.get("has_context") for graph in graphs)


def lacking_settings(given: GraphOutline, events: Events) -> str | None:
    """Say what the run has had of LangGraph's config and context, and the `given` graph lacks."""
    keys, has_context = settings_in(events)
    lacking = [f"the configurable key {key!r}" for key in keys if key not in given.config_keys]
    lacking += ["a context"] if has_context and not given.has_context else []
    return f"the run has had {' and '.join(lacking)}, which it now lacks" if lacking else None


def graph_state(events: Events, reader: StateReader | None, keys: Iterable[str] | None) -> Any:
    """Return the outermost graph's latest state, or only these keys of it.

    Without a `reader` it is plain JSON.
    """
    own = (each for each in _latest_first(events) if each.get("invocation") == 0)
    latest = next(filter(None, (each.get("values") or each.get("state") for each in own)), None)
    if latest is None:
        return {}
    table = _table(events, reader)
    state = dict(_state_pairs(table, latest, table.read if reader else table.plain))
    state = reader.state_from(state) if reader else state
    if WHOLE_STATE in state:
        return state[WHOLE_STATE]
    return state if keys is None else {key: state[key] for key in keys if key in state}


def latest_updates(events: Events, reader: StateReader | None) -> Json:
    """Return what each node of the latest step wrote to the state, by the node's name.

    A node that ran several times in the step, or wrote a key twice, has a list of updates.
    """
    last = next((at for at in reversed(range(len(events))) if events[at].get("nodes")), None)
    if last is None:
        return {}
    ids = dict.fromkeys(events[last]["entries"][-1]["ran"])
    table, found = _table(events, reader), dict[str, NodeEntry]()
    for entry in _latest_first(events):
        if entry["kind"] == "node" and entry["id"] in ids:
            found.setdefault(entry["id"], entry)
            if len(found) == len(ids):
                break
    return _updates_of(map(found.__getitem__, ids), table, table.read if reader else table.plain)


def latest_notes(calls: Iterable[CallRecord]) -> list[Json]:
    """Return a turn's notes on its graphs, from the last time that the turn was started."""
    notes = [call.response for call in calls if call.kind == "graph"]
    return notes[max((at for at, note in enumerate(notes) if "before" in note), default=0) :]


def joined_notes(notes: list[Json]) -> Json:
    """Return the `rows` and `entries` of a turn's notes, with those that it went on from."""
    parts = [part for note in notes for part in (note.get("before", {}), note)]
    return {key: [each for part in parts for each in part.get(key, ())] for key in _PARTS}


def updates_in_turn(calls: Iterable[CallRecord]) -> Json:
    """Do what `latest_updates` does, for all the nodes that a team's agent ran in a turn."""
    notes = latest_notes(calls)
    table = ValueTable(joined_notes(notes)["rows"])
    entries = (each for note in notes for each in note.get("entries", ()))
    nodes = {each["id"]: each for each in entries if each["kind"] == "node"}
    shown = (each for each in nodes.values() if not each["name"].endswith(START))
    return _updates_of(shown, table, table.read)


def _updates_of(nodes: Iterable[NodeEntry], table: ValueTable, read: Read) -> Json:
    updates = defaultdict[str, list[Any]](list)
    for node in nodes:
        pairs = _state_pairs(table, node["writes"], read)
        has_repeats = len(dict(pairs)) < len(pairs)
        updates[node["name"]] += [dict([each]) for each in pairs] if has_repeats else [dict(pairs)]
    return {name: each[0] if len(each) == 1 else each for name, each in updates.items()}


def _table(events: Events, reader: StateReader | None) -> ValueTable:
    return ValueTable(rows_of(events), reader.objects if reader else None)


def _state_pairs(table: ValueTable, stored: Stored, read: Read) -> list[tuple[str, Any]]:
    return [(key, read(value)) for key, value in table.pairs(stored) if is_state_key(key)]


def _latest_first(events: Events) -> Iterator[GraphEntry]:
    for event in reversed(events):
        yield from reversed(event.get("entries", ()))
