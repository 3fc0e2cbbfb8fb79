"""Run the user's shell commands: checks, the guard and the setup."""

import errno
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from handrail.models import CheckRun
from handrail.process import MAX_PRINTED_BYTES, Launcher
from handrail.process.bash import strict_argv
from handrail.threads import CancelScope, Stopped

KEPT_BYTES = 8_000

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LEAST_FREE_BYTES = 256 * 1024
FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Shell:
    """Runs a command in bash for at most `seconds`. It fails if any part of the command fails."""

    launcher: Launcher
    cancel_scope: CancelScope
    seconds: float

    def run(self, command: str, cwd: Path, stdin: str = "") -> CheckRun:
        argv = strict_argv(command)
        cancel_scope = self.cancel_scope.within(self.seconds)
        ran = self.launcher.run(argv, cwd, cancel_scope, stdin=stdin, keep=KEPT_BYTES, merged=True)
        if ran.exit_code is None and cancel_scope.is_stopping:
            raise Stopped
        if ran.exit_code:
            require_space(cwd)
        # The agent that reads this works in another clone, where only relative paths mean anything.
        output = _COLOUR.sub("", ran.stdout + ran.stderr).replace(f"{cwd}/", "")
        if ran.has_flooded:
            output += f"\n[it printed more than {MAX_PRINTED_BYTES:,} bytes, and was ended]"
        return CheckRun(command=command, exit_code=ran.exit_code, output=output)


def require_space(folder: Path) -> None:
    """Raise `OSError` if `folder` or the temporary folder is full, which may explain a failure."""
    for each in (folder, Path(tempfile.gettempdir())):
        with suppress(FileNotFoundError):
            usage = shutil.disk_usage(each)
            if usage.total and usage.free < _LEAST_FREE_BYTES and os.access(each, os.W_OK):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(each))
