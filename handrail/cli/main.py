"""The entry point: each error that a user can mend is one line and an exit code."""

import io
import sys

from cyclopts import CycloptsError

from handrail.cli.commands import app
from handrail.cli.flags import BAD_INPUT, STOPPED
from handrail.errors import Divergence, InputError, RunStopped, StorageError, printable
from handrail.secrets import without_passwords


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # whatever the locale, a run goes on
    try:
        code = app(exit_on_error=False, print_error=False)
    except (InputError, CycloptsError) as error:
        code = _complain(error, BAD_INPUT)
    except (Divergence, RunStopped, StorageError, OSError) as error:
        code = _complain(error, STOPPED)
    except KeyboardInterrupt as interrupt:
        code = _complain(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]), STOPPED)
    sys.exit(code)


def _complain(error: object, code: int) -> int:
    said = without_passwords(str(error))
    print("handrail:", "\n".join(map(printable, said.splitlines())), file=sys.stderr)
    return code
