"""What the measures ask of a peer. Each peer's module has one `Peer`, named `PEER`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from .scripts import Script


class Task(TypedDict):
    id: str
    seconds: float
    estimate: float
    after: list[str]
    writes: list[str]


@dataclass(frozen=True)
class Setup:
    """How a rally departs from the peer's defaults. `Setup()` departs in nothing."""

    db: Path | None = None
    """The SQLite file for the peer's store."""
    lean: bool = False
    """Whether to keep the history short."""
    most_turns: int | None = None
    """What to raise the peer's turn limit to."""


@dataclass(frozen=True, kw_only=True)
class Peer:
    package: str
    """The distribution whose version is reported."""

    rally: Callable[[Script, Setup], str | None]
    """Let two agents hand work back and forth. If nothing raises, it may say how that ended."""
    default_setting: str
    lean_setting: str

    schedule: Callable[[Script, Sequence[Task], int], None] | None
    """Run tasks in so many lanes, each by an agent that speaks as the task's id."""
    schedule_setting: str
    """How it schedules, or why it cannot."""

    spend: Callable[[Script, Sequence[str], int], None]
    """Run the named agents at once under a cap of so many tokens, with only what is built in."""
    spend_setting: str
    spend_hooked: Callable[[Script, Sequence[str], int], None] | None = None
    """The same, with a hook of ours that compares the peer's own count of tokens with the cap."""
    spend_hooked_setting: str = ""
