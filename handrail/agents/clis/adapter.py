"""The interface between `CliAgent` and the adapter for each coding CLI."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from handrail.agents.clis.routes import Escape, Route
from handrail.live_output import Show
from handrail.models import CodingCli, Json, Role

_LONGEST_EVENT = 20_000_000

Variables = dict[str, str | None]
"""Changes to the environment. None removes a variable."""


@dataclass(frozen=True)
class Connection:
    """How a CLI reaches the gateway."""

    address: str
    token: str
    route: Route


@dataclass(frozen=True)
class Launch:
    """The settings for one start of a CLI."""

    workdir: Path
    scratch: Path
    """A private folder, which the CLI can read."""
    may_edit: bool
    writable: Sequence[Path] | None
    """Writable paths other than the clone and the temporary folder, or None with no sandbox."""
    check: str | None
    schema: Json | None
    """The JSON schema that the last reply must fit."""
    connection: Connection | None
    """None if the CLI's calls cannot go through the gateway."""
    has_cap: bool
    session: str | None
    """The id of the session to continue."""


@dataclass
class Report:
    """What a CLI's events have reported so far."""

    session: str | None = None
    has_model_replied: bool = False
    has_ended: bool = False
    reply: Any = None
    error: str | None = None
    lacks_credentials: bool = False


class CliAdapter(ABC):
    """Reads one CLI's settings, builds its command line, and reads the events that it prints."""

    key_variables: ClassVar[tuple[str, ...]]
    """The variables that the CLI takes a credential from."""

    def __init__(self, role: Role, cli: CodingCli, program: str, folder: Path) -> None:
        """`folder` is the team's, from which a relative path in `cli.args` starts."""
        self._role, self._cli, self._program, self._folder = role, cli, program, folder

    @abstractmethod
    def route(self) -> Route | Escape:
        """Find the provider and the payer. Raise `InputError` if `cli.pays` cannot be followed."""

    @abstractmethod
    def command(self, launch: Launch) -> tuple[list[str], Variables]:
        """Return a command that reads its prompt on stdin, with its variables."""

    @abstractmethod
    def read(self, event: Json, launch: Launch, report: Report, show: Show) -> None:
        """Add an event to the report, and show it as live output. Ignore an unknown event."""


class EventFile:
    """Reads a file of JSON lines while another process is still writing it."""

    def __init__(self, path: Path) -> None:
        self.path, self._offset = path, 0

    def read_new(self) -> Iterator[Json]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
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
