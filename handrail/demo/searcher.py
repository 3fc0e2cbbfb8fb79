"""A command agent that knows no answer: it tries small edits until the task's check passes.

Use it on any Python project: `command = ["python", "-m", "handrail.demo.searcher"]`.
"""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from handrail.demo.edits import edits


def search(handoff: dict[str, Any]) -> dict[str, Any]:
    if not (check := handoff["check"]):
        return {"kind": "failed", "reason": "the task has no check to search against"}
    began = _children_cpu()
    passed, report = _run(check, cpu_seconds=600)
    if passed:
        return {"kind": "done", "output": "The check already passes."}
    # An edit can make a loop endless. CPU time tells that from a busy machine.
    patience = int(2 + 5 * (_children_cpu() - began))
    tries = 0
    for path in sorted({file for glob in handoff["writes"] for file in Path().glob(glob)}):
        if path.suffix != ".py":
            continue
        source = path.read_bytes()
        # Functions that the failure names are the likeliest.
        for edit in sorted(edits(source), key=lambda edit: not _names(report, edit.function)):
            tries += 1
            path.write_bytes(edit.applied(source))
            if _run(check, patience)[0]:
                found = f"{path}:{edit.line} is now `{edit.text}`, found on try {tries}."
                return {"kind": "done", "output": found}
        path.write_bytes(source)
    return {"kind": "failed", "reason": f"none of {tries} small edits makes the check pass"}


def _names(report: str, function: str) -> bool:
    return re.search(rf"(?<![a-zA-Z]){re.escape(function)}(?![a-zA-Z])", report) is not None


def _children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _run(check: str, cpu_seconds: int) -> tuple[bool, str]:
    # Bytecode is matched to its source by size and by the second, which these edits defeat.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    limited = f"ulimit -t {cpu_seconds}\n{check}"
    with TemporaryFile() as output:
        ran = subprocess.run(["/bin/sh", "-c", limited], stdout=output, stderr=output, env=env)
        output.seek(0)
        return ran.returncode == 0, output.read(1_000_000).decode(errors="replace")


if __name__ == "__main__":
    print(json.dumps(search(json.load(sys.stdin)["handoff"])))
