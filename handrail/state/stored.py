"""`TeamState` for those who read a stored run, and so have no need to import LangGraph."""

from handrail.models import Json
from handrail.reducers.merging import Reducer, append, deep_merge, merge_by_key, sorted_queue


def first_record(current: Json, write: Json) -> Json:
    """`write_once` for a key that starts at `{}`, so that it can be stored as its writes."""
    return current or write


GROWING: dict[str, Reducer] = {
    "surface": first_record,
    "limits": deep_merge,
    "tasks": merge_by_key,
    "frontier": deep_merge,
    "queue": sorted_queue,
    "leases": merge_by_key,
    "arrivals": append,
    "seen": merge_by_key,
    "shared": merge_by_key,
    "mail": merge_by_key,
    "questions": merge_by_key,
    "tallies": merge_by_key,
    "ledger": append,
}
"""The keys that are stored as their writes, each with its reducer."""


def blank_state() -> Json:
    """Each key as LangGraph starts it."""
    return {
        **{key: {} for key in (*GROWING, "spend", "concluded")},
        **{key: [] for key in ("queue", "arrivals", "ledger")},
        **dict.fromkeys(("default_steps", "last_charge", "step", "closed"), 0),
        **dict.fromkeys(("head", "contract_phase"), ""),
    }
