"""What a driver and a worker say to each other. Through Temporal, that is only names."""

from importlib.metadata import version
from typing import Literal

from pydantic import Field

from handrail.state import Json, Limits, RunReason
from handrail.state.record import Record

VERSION = version("handrail")


class Errand(Record):
    """An activity's input."""

    version: str
    run_id: str
    driver: str
    """Its mark."""
    db: str
    """As it may be shown."""
    sqlite_host: str | None = None
    ticket: str
    checkpoint: str
    """One that holds the lease."""
    trace: dict[str, str] = Field(default_factory=dict)


class Reply(Record):
    """An activity's result. Once it is `recorded`, the worker has ended the order too."""

    worker: str
    ending: Literal["recorded", "halted", "cut", "trouble"]
    """The run is `halted`, the turn was `cut` short, or it met `trouble` that may pass."""
    detail: str = ""
    reason: RunReason = RunReason.EXECUTOR
    """Of a halt."""


class Seed(Record):
    """What it takes, beside the commits, to make clones like those of the driver."""

    name: str
    start: str
    remote: str | None
    """Where `start` is. With none, it is in the store."""
    hashing: str
    files: dict[str, str]
    """Of the git folder: the tags, and what is shallow or excluded."""
    filters: list[str] = Field(default_factory=list)
    """The names of those in use. But for `lfs`, a worker needs them in a checkout of its own."""
    import_roots: list[str]


class Terms(Record):
    """What a driver puts in the store for its workers, as it opens the run."""

    limits: Limits
    team: Json
    seed: Seed | None


class WorkerDied(Exception):
    """Its heartbeats have stopped."""


class IdTaken(Exception):
    """The turn's id is that of an activity which will not do it, such as another database's."""


class Unreachable(Exception):
    """Temporal has given no answer, so the activity may or may not be running."""
