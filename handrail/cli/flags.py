"""The exit codes, and the arguments that several commands share, with their `--help` text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from handrail.address import Address, as_given
from handrail.errors import InputError

DONE, STOPPED, BAD_INPUT, WAITING = range(4)
DEFAULT_DB = Path(".handrail/runs.db")


def _address(_: type, tokens: Sequence[Token]) -> Address:
    return as_given(tokens[0].value)


def _amount(_: type, tokens: Sequence[Token]) -> float:
    """Read a number. Cyclopts would take `none` for a flag that was not given."""
    try:
        return float(tokens[0].value)
    except ValueError:
        raise ValueError("it must be a number") from None


def _count(hint: type, tokens: Sequence[Token]) -> int:
    """Read a whole number. Cyclopts would round 2.6 up, past the limit that was asked for."""
    if not (number := _amount(hint, tokens)).is_integer():
        raise ValueError("it must be a whole number")
    return int(number)


_Count = Annotated[int | None, Parameter(converter=_count)]
_Amount = Annotated[float | None, Parameter(converter=_amount)]
_AS_ADDRESS = Parameter(converter=_address, n_tokens=1, accepts_keys=False, metavar="PATH|URL")
Db = Annotated[
    Address,
    _AS_ADDRESS,
    Parameter(help="The SQLite file or postgresql:// URL that holds the runs."),
]
OptionalDb = Annotated[Address | None, _AS_ADDRESS]
RunId = Annotated[str, Parameter(help="The run's id. `handrail status` lists the runs.")]
SpecPath = Annotated[Path, Parameter(help="The spec file, in TOML, YAML or JSON.")]
Executor = Annotated[
    str | None,
    Parameter(help="Run the agents on remote workers, through temporal://HOST:PORT/NAMESPACE."),
]
Only = Annotated[
    list[str] | None,
    Parameter(
        help="Run only this task and those that it comes after, and cancel the others. Repeat the "
        "flag for more tasks."
    ),
]
AsJson = Annotated[bool, Parameter(help="Print JSON.")]
ResultAsJson = Annotated[bool, Parameter(help="Print the result as JSON, and progress on stderr.")]
Agent = Annotated[
    str | None,
    Parameter(
        help="The agent for each role that has none in the spec: codex, claude, provider:model, "
        "module:function, or a command."
    ),
]
Objective = Annotated[
    str | None,
    Parameter(help="What the team should achieve. Overrides the spec.", allow_leading_hyphen=True),
]


@Parameter(name="*", group="New limits")
@dataclass(frozen=True, kw_only=True)
class NewLimits:
    max_children: _Count = None
    """How many turns may run at once. A turn is one call of an agent."""
    max_checks: _Count = None
    """How many checks and guards may run at once."""
    max_steps: _Count = None
    """Turns for the whole run, including those already taken."""
    max_tokens: _Count = None
    """Tokens for the whole run, including those already spent."""
    max_usd: _Amount = None
    """Dollars for the whole run, including those already spent."""
    max_seconds: _Amount = None
    """Running time for the whole run. Time while it is stopped does not count."""
    max_attempts: _Count = None
    """Attempts at each task."""
    max_handoffs: _Count = None
    """How often each task may be transferred or split, or wake a role with a message."""
    max_tasks: _Count = None
    """Tasks in the whole run, including those that agents add."""
    max_depth: _Count = None
    """Levels of tasks and subtasks. The goal's own tasks are level 1."""
    max_replans: _Count = None
    """How often the coordinator may make a new plan."""
    max_task_usd: _Amount = None
    """Dollars for each task, including its reviews."""
    max_role_steps: list[str] | None = None
    """Turns for one role, as ROLE=NUMBER."""
    max_role_usd: list[str] | None = None
    """Dollars for one role, as ROLE=NUMBER."""
    turn_seconds: _Amount = None
    """Time for each turn."""
    check_seconds: _Amount = None
    """Time for each check, guard or setup command."""
    grace_seconds: _Amount = None
    """Time that running turns get to finish after a stop."""


@Parameter(name="*", group="Watching in tmux")
@dataclass(frozen=True, kw_only=True)
class TmuxFlags:
    tmux: bool = False
    """Open a tmux session with the status and a pane for each lane. The flags below imply it."""
    attach: bool = False
    """Attach to the session at once. The run continues when you detach."""
    replace: bool = False
    """Take over an earlier run's session that has the same name."""
    session_name: str | None = None
    """The name of the session. Overrides the spec."""
    tmux_socket: Path | None = None
    """The tmux server's socket, as for `tmux -S`."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """The flags that `run`, `resume`, `retry` and `sync` share."""

    db: Db = DEFAULT_DB
    executor: Executor = None
    json: ResultAsJson = False
    only: Only = None
    wait: bool = False
    """When only an answer can move the run on, stay up until `handrail answer` gives it."""
    tmux_flags: TmuxFlags | None = None


def limit_changes(limits: NewLimits | None) -> dict[str, Any]:
    """Return the limits that were given on the command line, as arguments for `Limits`."""
    return {
        name: dict(map(_parse_share, value)) if isinstance(value, list) else value
        for name, value in asdict(limits or NewLimits()).items()
        if value is not None
    }


def _parse_share(text: str) -> tuple[str, str]:
    role, _, share = text.rpartition("=")
    if not role:
        raise InputError(f"give a role's limit as ROLE=NUMBER, such as writer=5, not {text!r}")
    return role, share
