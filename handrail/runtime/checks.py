"""Running the user's shell commands: checks, the guard and the setup."""

from pathlib import Path

from handrail import process
from handrail.state import CheckRun
from handrail.threads import Leash

KEPT_BYTES = 8_000


def run_check(command: str, cwd: Path, leash: Leash, seconds: float, stdin: str = "") -> CheckRun:
    argv = ["/bin/sh", "-c", command]
    ran = process.run(argv, cwd, leash.within(seconds), stdin=stdin, keep=KEPT_BYTES, merged=True)
    # The agent that reads this works in another clone, where only relative paths mean anything.
    output = ran.stdout.replace(f"{cwd}/", "")
    return CheckRun(command=command, exit_code=ran.exit_code, output=output)
