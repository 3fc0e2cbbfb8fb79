"""The bugs, and how a fix for one is tested."""

import json
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).parent
TEST_SECONDS = 10


@dataclass(frozen=True)
class Bug:
    """A function with one fault. `bugs.toml` describes the fields."""

    name: str
    fault: str
    code: str
    fix: list[str]
    check: str
    held_out: str

    @property
    def fixed_code(self) -> str:
        wrong, right = self.fix
        return self.code.replace(wrong, right)


BUGS = {
    name: Bug(name, **fields)
    for name, fields in tomllib.loads((_HERE / "bugs.toml").read_text()).items()
}


def first_failure(code: str, tests: str, workdir: Path) -> str | None:
    """Run the tests on the code in a new process. Return what failed, or None if all passed.

    If `workdir` is the clone of a turn or a check, handrail puts the process in its sandbox.
    """
    try:
        ran = subprocess.run(
            [sys.executable, "-I", "-S", _HERE / "run_asserts.py"],
            input=json.dumps([code, tests]),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            cwd=workdir,
            env={},  # a model's code gets no key
            timeout=TEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"The code did not finish within {TEST_SECONDS} seconds."
    if not ran.stdout:
        return "The code ended its process."
    failure: str | None = json.loads(ran.stdout)
    return failure
