"""Read a run's checkpoints in order, as the nodes that ran and the state after each."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from pydantic_core import from_json

from handrail.models import Json, Update
from handrail.reducers.persistent import append_to_log, merge_into_layers
from handrail.state import StateView
from handrail.state.stored import GROWING, blank_state
from handrail.store.checkpoints import next_nodes, or_damaged, whole_values
from handrail.store.store import Store

_PAGE = (
    "SELECT number, ledger, writes, body FROM handrail_checkpoints"
    " WHERE run_id = ? AND number > ? ORDER BY number LIMIT 1000"
)
# With these, a write does not copy the run's history, so reading a whole run takes linear time.
_REDUCERS = (
    GROWING
    | dict.fromkeys(("ledger", "arrivals"), append_to_log)
    | dict.fromkeys(("frontier", "seen"), merge_into_layers)
)


class StoredNode(NamedTuple):
    """A node that has run."""

    run_id: str
    name: str
    writes: Update
    """For a key that does not grow, this has its new value."""
    view: StateView
    refusal: str | None
    """Why the gate after this node sent the work back, if it did."""


def stored_nodes(store: Store, run_id: str, forks: tuple[str, ...] = ()) -> Iterator[StoredNode]:
    """Yield each node of a run. A fork begins with its parent's, if the parent is still stored."""
    with or_damaged(run_id):
        for index, node in enumerate(_own_nodes(store, run_id)):
            if index == 0 and node.name == "fork":  # a later one is the user's own
                yield from _inherited(store, node.view, (*forks, run_id))
            else:
                yield node


def _inherited(store: Store, start: StateView, forks: tuple[str, ...]) -> Iterator[StoredNode]:
    assert start.opened is not None and start.opened.origin is not None
    parent, kept = start.opened.origin.run_id, start.state["arrivals"]
    while "rerouted" in kept[-1].get("entries", [{}])[-1]:  # an edit at the fork
        kept = kept[:-1]
    theirs = store.checkpoints.view(store.checkpoints.latest(parent)).state["arrivals"]
    pairs = zip(kept[1:], theirs[1:], strict=False)
    is_parent = len(kept) <= len(theirs) and all(_is_copy(a, b) for a, b in pairs)
    if is_parent and parent not in forks:  # if not, it is gone, or another run has taken its id
        nodes = stored_nodes(store, parent, forks)
        yield from takewhile(lambda node: len(node.view.state["arrivals"]) <= len(kept), nodes)


def _is_copy(kept: Mapping[str, Any], original: Mapping[str, Any]) -> bool:
    return all(original.get(name) == value for name, value in kept.items() if name != "edited")


def _own_nodes(store: Store, run_id: str) -> Iterator[StoredNode]:
    blank, name = blank_state(), None
    grown = {key: blank[key] for key in GROWING}
    for ledger, others, body in _rows(store, run_id):
        checkpoint, metadata = from_json(body)
        values: Json = checkpoint["channel_values"]
        writes = from_json(others) | ({"ledger": from_json(ledger)} if ledger else {})
        grown |= {key: _REDUCERS[key](grown[key], write) for key, write in writes.items()}
        whole = whole_values(values)
        sent: Json = dict(values.get("__pregel_tasks") or ())
        if name and metadata["source"] == "loop":  # new input discards the node that was next
            writes |= {key: whole[key] for key in checkpoint["updated_channels"] if key in whole}
            refusal = sent["send_back"]["entry"]["reason"] if "send_back" in sent else None
            yield StoredNode(run_id, name, writes, StateView(blank | whole | grown), refusal)
        name = None if "__start__" in values else min([*next_nodes(values), *sent], default=None)


def _rows(store: Store, run_id: str) -> Iterator[list[Any]]:
    number = 0
    while page := store.connection.read(_PAGE, run_id, number):
        number = page[-1][0]
        yield from (list(row[1:]) for row in page)
