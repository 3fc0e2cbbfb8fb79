"""What is recorded while a graph of the user's runs.

The entries refer to values in a `state.values.ValueTable`, and so are small.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from handrail.models.base import Record

GRAPH = "graph"
"""The id of the one task, and of the one role, in a run of a `Workflow`."""

Stored = Any
"""A value as the table gives it: a short JSON scalar, or a list with the index of a row."""
Row = list[Any]


class InvocationEntry(TypedDict):
    """A graph or a subgraph was invoked. Invocations are numbered in order, from 0."""

    kind: Literal["invocation"]
    parent: str
    """The id of the node that invoked it. It is empty for the outermost graph."""
    path: str
    """The name of that node, such as `outer/inner`."""
    shape: str
    """A hash of the names of the graph's nodes."""
    input: Stored
    keeps_state: NotRequired[bool]
    """Whether it was compiled with `checkpointer=True`, to keep its state between invocations."""


class CheckpointEntry(TypedDict):
    """The channels of an invocation, before its first superstep or after any."""

    kind: Literal["checkpoint"]
    invocation: int
    id: str
    step: int
    """LangGraph derives the ids of the next nodes from `id` and `step`."""
    values: Stored
    updated: list[str]
    ran: NotRequired[list[str]]
    """The ids of the nodes whose superstep led here."""
    in_place: NotRequired[Stored]
    """If those nodes changed the state in place, the channels before their updates went in."""
    rerouted: NotRequired[list[str]]
    """After an edit, the ids of the nodes whose edges must be followed again."""


class NodeEntry(TypedDict):
    """A node has finished."""

    kind: Literal["node"]
    invocation: int
    id: str
    name: str
    place: str
    """Its place in the superstep, which tells two `Send`s to one node apart."""
    writes: Stored
    """All that it and its edges wrote, as pairs of a channel and a value."""
    goto: NotRequired[Stored]
    """The writes of its own `Command(goto=)`. It is absent if its return was not seen."""
    error: NotRequired[str]
    """What it raised, if the graph's error handler then took over."""
    in_place: NotRequired[bool]
    """Whether the state was changed in place during a superstep of several nodes."""
    is_streamed: NotRequired[bool]
    """Whether its chat models were asked to stream, which changes the fields of their messages."""
    withdrawn: NotRequired[list[str]]
    """Its optional questions that no one has answered."""
    state: NotRequired[Stored]
    """If the run stopped in its superstep, the state with the finished nodes' updates in it."""
    invoked: NotRequired[list[int]]
    inner: NotRequired[list[str]]
    """The ids of the nodes inside it whose superstep never finished."""


class QuestionEntry(TypedDict):
    """A node has called `interrupt`, or the graph has reached a breakpoint."""

    kind: Literal["question"]
    invocation: int
    id: str
    asker: str
    """The id of the node, or that of the checkpoint at a breakpoint."""
    within: list[int]
    """Its invocation, and those around it."""
    index: int
    """How many calls of `interrupt` the node had made before."""
    value: Any
    """What `interrupt` was given, as plain JSON."""
    is_inner: NotRequired[bool]
    """Whether it came from inside the node, from a graph with its own record, such as a team's."""
    is_optional: NotRequired[bool]
    """Whether the node failed after its answer, which stands unless a person gives another."""
    refusal: NotRequired[str]
    """Why an earlier answer did not fit the interrupt's `response_schema`."""


GraphEntry = Annotated[
    InvocationEntry | CheckpointEntry | NodeEntry | QuestionEntry, Field(discriminator="kind")
]


class GraphOutline(Record):
    """A graph's nodes and edges, by which a stored run is drawn without the user's code."""

    nodes: list[str]
    edges: list[tuple[str, str]]
    branches: list[tuple[str, str]]
    """The conditional edges and the destinations of `Command`s, where the graph declares them."""
    outputs: list[str]
    """The keys of the state that are the graph's output."""
    config_keys: list[str] = Field(default_factory=list)
    """The names in the `configurable` of the graph's config. Their values are never stored."""
    has_context: bool = False
