"""The commands and their flags. LangGraph is imported only once a command runs."""

import io
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from handrail.errors import InputError, printable

BAD_INPUT = 2
DEFAULT_DB = Path(".handrail/runs.db")

app = App(
    name="handrail",
    help="Run a team of agents on a goal. Exit codes: 0 done, 1 stopped, 2 bad input.",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)

Db = Annotated[Path, Parameter(help="The SQLite file that holds the runs.")]
AsJson = Annotated[bool, Parameter(help="Print the result as JSON, and progress on stderr.")]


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
    max_replans: int | None = None
    """New plans by the coordinator."""
    max_task_usd: float | None = None
    """Dollars on each task."""
    turn_seconds: float | None = None
    """Time for each turn."""
    check_seconds: float | None = None
    """Time for each check."""


@app.command
def run(
    spec: Path, /, *, db: Db = DEFAULT_DB, run_id: str | None = None, json: AsJson = False
) -> int:
    """Run a spec.

    Args:
        spec: A JSON, TOML or YAML file.
        run_id: The name of the run and of its branch. By default, one is made up.
    """
    from handrail.cli import driving

    return driving.run(spec, db, run_id, as_json=json)


@app.command
def resume(
    run: str, /, *, db: Db = DEFAULT_DB, json: AsJson = False, limits: NewLimits | None = None
) -> int:
    """Go on with a run that stopped or was killed.

    Args:
        run: The run's id.
    """
    from handrail.cli import driving

    given = asdict(limits or NewLimits())
    changes = {name: value for name, value in given.items() if value is not None}
    return driving.resume(run, db, changes, as_json=json)


@app.command
def demo(*, folder: Path | None = None) -> int:
    """Repair a small, buggy git project in parallel. It needs no key and no network.

    Args:
        folder: A new or empty folder to make it in. By default, a temporary one.
    """
    from handrail.cli import showing

    return showing.demo(folder)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # whatever the locale, a run goes on
    try:
        code = app(exit_on_error=False, print_error=False)
    except (InputError, CycloptsError) as error:
        print("handrail:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        code = BAD_INPUT
    except KeyboardInterrupt:
        print("handrail: interrupted before any turn", file=sys.stderr)
        code = 1
    sys.exit(code)
