"""The JSON that the state holds, and how the keys that grow are rebuilt from their writes.

Each `TypedDict` is the stored form of a record in `models`. It lists the fields that are read
without parsing the record, which matters when there are 100,000 tasks. A field that has its default
value is left out. Nothing here imports LangGraph, so reading a stored run starts quickly.
"""

from enum import IntEnum
from typing import Any, Literal, Required

from typing_extensions import TypedDict

from handrail.models import Json
from handrail.models.limits import merge_limits
from handrail.reducers.merging import Reducer, append, deep_merge, merge_by_key, sorted_queue


class TaskJson(TypedDict, total=False):
    id: Required[str]
    role: str
    after: list[str]
    need: int
    writes: list[str]
    shares: list[str]
    reviewers: list[str]
    check: str | Json


class PlannedJson(TypedDict, total=False):
    task: Required[TaskJson]
    dependants: list[str]
    name: str
    parent: str
    parts: list[str]


class ProgressJson(TypedDict, total=False):
    status: str
    waits: int
    claims: list[str]
    without: list[str]
    role: str
    reviewers: list[str]
    notes: list[tuple[int, str]]


class LeaseJson(TypedDict, total=False):
    stage: Required[str]
    since: Required[int]
    task_id: str
    role: str
    takes_lane: bool
    is_checking: bool


class EntryJson(TypedDict, total=False):
    step: Required[int]
    kind: Required[str]
    reason: Required[str]
    task_id: str
    role: str
    gate: str


class EventJson(TypedDict, total=False):
    kind: Required[
        Literal[
            "opened",
            "receipt",
            "landing",
            "audit",
            "progress",
            "checking",
            "answered",
            "billed",
            "halt",
        ]
    ]
    sync: Json
    seconds: float
    charges: list[Json]
    lease_id: str
    task_id: str
    role: str
    stage: str
    returned: Json
    change: Json
    glimpse: Json
    edited: Json
    shared: Json
    limits: Json
    edited_caps: list[str]
    caps: Json
    answers: dict[str, str]
    notes: list[Json]
    amendment: Json
    retries: dict[str, str]
    origin: Json
    input: Json
    number: int
    entries: list[Json]
    nodes: list[str]
    callers: list[str]


QueueItem = list[Any]
"""What a task is sorted by, and then its id."""


class Urgency(IntEnum):
    """The queue is sorted by this first, so that begun tasks finish before others start."""

    LANDING = 0
    """The goal's own turn has this too, as neither waits for a lane."""
    REVIEW = 1
    REWORK = 2
    FRESH = 3


def first_record(current: Json, write: Json) -> Json:
    """Keep the first write, until one has the key `amended`. It starts from `{}`, for `delta`."""
    amended: Json | None = write.get("amended")
    return amended or current or write


GROWING: dict[str, Reducer] = {
    "surface": first_record,
    "limits": merge_limits,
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
    """Give each key the value that LangGraph starts it with."""
    return {
        **{key: {} for key in (*GROWING, "spend", "concluded", "sync")},
        **{key: [] for key in ("queue", "arrivals", "ledger", "shares")},
        **dict.fromkeys(("default_steps", "last_charge", "step", "closed"), 0),
        **dict.fromkeys(("head", "contract_phase"), ""),
    }
