"""Running the user's shell commands: checks, the guard and the setup."""

from dataclasses import dataclass
from pathlib import Path

from handrail.process import MAX_PRINTED_BYTES, Launcher
from handrail.process.bash import strict_argv
from handrail.runtime.disk import require_space
from handrail.state import CheckRun
from handrail.threads import Leash, Stopped

KEPT_BYTES = 8_000


@dataclass(frozen=True)
class Shell:
    launcher: Launcher
    leash: Leash
    seconds: float

    def run(self, command: str, cwd: Path, stdin: str = "") -> CheckRun:
        argv = strict_argv(command)
        leash = self.leash.within(self.seconds)
        ran = self.launcher.run(argv, cwd, leash, stdin=stdin, keep=KEPT_BYTES, merged=True)
        if ran.exit_code is None and leash.is_stopping:
            raise Stopped
        if ran.exit_code:
            require_space(cwd)
        # The agent that reads this works in another clone, where only relative paths mean anything.
        output = (ran.stdout + ran.stderr).replace(f"{cwd}/", "")
        if ran.has_flooded:
            output += f"\n[it printed more than {MAX_PRINTED_BYTES:,} bytes, and was ended]"
        return CheckRun(command=command, exit_code=ran.exit_code, output=output)
