"""The `handrail` command. An error that the user can fix becomes a message and an exit code."""

import gc
import io
import sys

from cyclopts import CycloptsError

from handrail.cli.commands import app
from handrail.cli.flags import BAD_INPUT, STOPPED
from handrail.errors import Divergence, InputError, RunStopped, StorageError, printable
from handrail.secrets import without_passwords


def main() -> None:
    gc.set_threshold(2_000_000)  # importing and reading a run make many objects, and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # no locale can then crash a run
    try:
        code = app(exit_on_error=False, print_error=False)
    except (InputError, CycloptsError) as error:
        code = _print_error(error, BAD_INPUT)
    except (Divergence, RunStopped, StorageError, OSError) as error:
        code = _print_error(error, STOPPED)
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ())
        code = _print_error(" ".join(["Interrupted.", *notes]), STOPPED)
    sys.exit(code)


def _print_error(error: object, code: int) -> int:
    message = without_passwords(str(error))
    print("handrail:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    return code
