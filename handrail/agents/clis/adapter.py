"""The interface between `CliAgent` and the adapter for each coding CLI."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.calls.providers import ProviderError
from handrail.live_output import Show
from handrail.models import CodingCli, Json, Role, Usage

UNREACHABLE = ProviderError("reconnect", "the provider cannot be reached", may_be_billed=False)
_LONGEST_EVENT = 20_000_000


@dataclass(frozen=True)
class Launch:
    """The settings for one start of a CLI. A turn may need several."""

    role: Role
    cli: CodingCli
    workdir: Path
    scratch: Path
    """A private folder. The CLI's standard output goes to `scratch / "events"`."""
    may_edit: bool
    writable: Sequence[Path] | None
    """Writable paths other than the clone and the temporary folder, or None with no sandbox."""
    check: str | None
    schema: Json | None
    """The JSON schema that the last reply must fit."""
    tokens: int | None
    usd: float | None
    """The tokens and dollars that are reserved. Each is None if the run has no such cap."""
    show: Show
    """Receives the CLI's messages and tool calls as text, for live output."""


@dataclass
class Report:
    """What a CLI's events have reported so far."""

    usage: Usage | None = None
    reply: Any = None
    error: str | None = "it ended without a result"
    provider_error: ProviderError | None = None
    is_over_cap: bool = False
    is_out_of_calls: bool = False


class CliAdapter(ABC):
    """Builds the command line for one launch, and reads the events that it writes."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._report = launch, Report()
        self._events = EventFile(launch.scratch / "events")

    @abstractmethod
    def arguments(self) -> list[str]: ...

    def environment(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def read(self) -> Report:
        """Add the events since the last call to the report. Ignore unknown events."""

    def is_over_budget(self) -> bool:
        """Return whether the CLI has no result yet, and has spent more than was reserved."""
        return bool(self.read().error) and self.has_used(share=1)

    def has_used(self, share: float) -> bool:
        used = self._report.usage or Usage()
        limits = [(used.tokens, self._launch.tokens), (used.usd, self._launch.usd)]
        return any(cap is not None and spent > share * cap for spent, cap in limits)


class EventFile:
    """Reads a file of JSON lines while another process is still writing it."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read_new(self) -> Iterator[Json]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while line := file.readline(_LONGEST_EVENT):
                if not line.endswith(b"\n") and len(line) < _LONGEST_EVENT:
                    return
                self._offset += len(line)
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(event, dict):
                    yield event
