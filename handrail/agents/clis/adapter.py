"""What handrail needs to know of one CLI."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from handrail.calls.providers import ProviderError
from handrail.live_output import Show
from handrail.models import CodingCli, Json, Role, Usage

_LONGEST_EVENT = 20_000_000


@dataclass(frozen=True)
class Launch:
    role: Role
    cli: CodingCli
    workdir: Path
    scratch: Path
    """A folder for this launch alone. Its standard output goes to `scratch / "events"`."""
    may_edit: bool
    writable: Sequence[Path] | None
    """What the sandbox allows beside its clone and its temporary folder. None with no sandbox."""
    check: str | None
    schema: Json | None
    """What its last reply must fit."""
    tokens: int | None
    usd: float | None
    """What is reserved, where there is such a cap."""
    show: Show
    """For what it says and does, in words."""


@dataclass
class Report:
    """What a CLI's events have said so far."""

    usage: Usage | None = None
    reply: Any = None
    error: str | None = "it ended without a result"
    provider_error: ProviderError | None = None
    is_over_cap: bool = False
    is_out_of_calls: bool = False


class CliAdapter(Protocol):
    """One for each launch."""

    def __init__(self, launch: Launch) -> None: ...

    def arguments(self) -> list[str]: ...

    def environment(self) -> dict[str, str]: ...

    def read(self) -> Report:
        """Take in the events since the last call. Unknown ones are passed over."""


class Events:
    """A file of JSON lines that is still being written."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0

    def new(self) -> Iterator[Json]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._read)
            while line := file.readline(_LONGEST_EVENT):
                if not line.endswith(b"\n") and len(line) < _LONGEST_EVENT:
                    return
                self._read += len(line)
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(event, dict):
                    yield event
