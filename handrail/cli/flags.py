"""The flags that several commands take."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from handrail.address import Address, as_given
from handrail.errors import InputError

DONE, STOPPED, BAD_INPUT, WAITING = range(4)
"""The exit codes."""
DEFAULT_DB = Path(".handrail/runs.db")


def _address(_: type, tokens: Sequence[Token]) -> Address:
    return as_given(tokens[0].value)


_AS_ADDRESS = Parameter(converter=_address, n_tokens=1, accepts_keys=False, metavar="PATH|URL")
Db = Annotated[
    Address,
    _AS_ADDRESS,
    Parameter(help="The SQLite file or postgresql:// URL that holds the runs."),
]
AnyDb = Annotated[Address | None, _AS_ADDRESS]
Executor = Annotated[
    str | None,
    Parameter(help="Have workers take the turns, through temporal://HOST:PORT/NAMESPACE."),
]
Verbatim = Annotated[str, Parameter(allow_leading_hyphen=True)]
JustJson = Annotated[bool, Parameter(help="Print JSON.")]
AsJson = Annotated[bool, Parameter(help="Print the result as JSON, and progress on stderr.")]
Agent = Annotated[
    str | None,
    Parameter(
        help="For the roles that have none: codex, claude, provider:model, module:function, "
        "or a command."
    ),
]
Objective = Annotated[
    str | None, Parameter(help="In place of the spec's.", allow_leading_hyphen=True)
]


@Parameter(name="*", group="New limits")
@dataclass(frozen=True, kw_only=True)
class NewLimits:
    max_children: int | None = None
    """Turns at once."""
    max_steps: int | None = None
    """Turns started, in all."""
    max_tokens: int | None = None
    """Tokens, in all."""
    max_usd: float | None = None
    """Dollars, in all."""
    max_seconds: float | None = None
    """Time being driven, in all."""
    max_attempts: int | None = None
    """Attempts at each task."""
    max_handoffs: int | None = None
    """Transfers of each task."""
    max_tasks: int | None = None
    """Tasks that ever exist."""
    max_depth: int | None = None
    """Levels of tasks."""
    max_replans: int | None = None
    """New plans by the coordinator."""
    max_task_usd: float | None = None
    """Dollars on each task."""
    max_role_steps: list[str] | None = None
    """One role's share of the turns, as ROLE=NUMBER."""
    max_role_usd: list[str] | None = None
    """One role's share of the dollars, as ROLE=NUMBER."""
    turn_seconds: float | None = None
    """Time for each turn."""
    check_seconds: float | None = None
    """Time for each check."""
    grace_seconds: float | None = None
    """Time that running turns get to finish after a stop."""


@Parameter(name="*", group="Visible lanes")
@dataclass(frozen=True, kw_only=True)
class InTmux:
    tmux: bool = False
    """Open a tmux session with the status and a pane for each lane. The flags below imply it."""
    attach: bool = False
    """Attach to it at once. The run goes on when you detach."""
    replace: bool = False
    """Take over the session of an earlier run that has its name."""
    session_name: str | None = None
    """In place of the spec's."""
    tmux_socket: Path | None = None
    """The tmux server's socket, as for `tmux -S`."""


def changes_in(limits: NewLimits | None) -> dict[str, Any]:
    given = asdict(limits or NewLimits())
    return {
        name: dict(map(_share, value)) if isinstance(value, list) else value
        for name, value in given.items()
        if value is not None
    }


def _share(text: str) -> tuple[str, str]:
    role, _, share = text.rpartition("=")
    if not role:
        raise InputError(f"a role's share is given as ROLE=NUMBER, not as {text!r}")
    return role, share
